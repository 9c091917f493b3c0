"""The golden values of Megatron's functional tests, which are samples of a TensorBoard file."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from reftrain.errors import InputError
from reftrain.record.logged import Logged, Losses, Peaks, Series
from reftrain.record.model import Record
from reftrain.subjects.megatron.logs.events import FP32_ROUNDING, LOSS_TAG, PEAK_TAG, RESTING_TAG

SOURCE = "golden values"


def is_golden(fields: dict[str, Any]) -> bool:
    return any(isinstance(fields.get(tag), dict) and "values" in fields[tag] for tag in (LOSS_TAG, PEAK_TAG))


def _values(path: Path, fields: dict[str, Any], tag: str) -> dict[int, float | None]:
    """The string "nan" stands for a step that TensorBoard did not have, so it is None here. Null is a real NaN."""
    metric = fields.get(tag, {"values": {}})
    values = metric.get("values") if isinstance(metric, dict) else None
    if not isinstance(values, dict):
        raise InputError(f"{path}: the values of {tag!r} do not name their steps, as they do from Megatron 0.14 on")
    found: dict[int, float | None] = {}
    for step, value in values.items():
        try:
            if not 0 <= int(step) < 2**63 or isinstance(value, bool):
                raise ValueError(step)
            found[int(step)] = None if value == "nan" else math.nan if value is None else float(value)
        except (OverflowError, TypeError, ValueError):
            raise InputError(f"{path}: {tag!r} has {value!r:.40} at step {step!r:.40}; both must be numbers") from None
    return dict(sorted(found.items()))


def _series(values: dict[int, float | None]) -> Series:
    return Series((step, value) for step, value in values.items() if value is not None)


def read_golden(path: Path, fields: dict[str, Any]) -> Record:
    logged, losses = Logged(), _values(path, fields, LOSS_TAG)
    values = _series(losses)
    if values:
        steps = list(losses)
        digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
        logged.losses = [Losses(SOURCE, values, rounding=5e-6, interval=math.gcd(*steps[1:]) or None, digest=digest)]
        if values.first_step > steps[0]:
            logged.resumed = True
        if values.last_step < steps[-1]:
            logged.finished = False
    for tag in (tag for tag in fields if tag.endswith("loss") and tag != LOSS_TAG):
        step = _series(_values(path, fields, tag)).first_not_finite
        if step is not None:
            logged.not_finite = f"step {step}: the {SOURCE} have a {tag} that is not finite"
    if peaks := _series(_values(path, fields, PEAK_TAG)):
        resting = _series(_values(path, fields, RESTING_TAG))
        logged.peaks = [Peaks(SOURCE, None, values=peaks, rounding=peaks.last_value * FP32_ROUNDING, resting=resting)]
    return Record.of_logs({}, logged)
