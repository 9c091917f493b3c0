"""Megatron's TensorBoard file, which its last rank writes: losses, memory, and the arguments as text.

The golden values of its functional tests are samples of such a file.
"""

import hashlib
import json
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from reftrain.errors import InputError
from reftrain.record.logged import Logged, Losses, Peaks, Series
from reftrain.record.model import Record
from reftrain.subjects.megatron.logs.arguments import Arguments

_TENSORBOARD = "TensorBoard"
_GOLDEN = "golden values"
LOSS_TAG, PEAK_TAG, RESTING_TAG = "lm loss", "mem-max-allocated-bytes", "mem-allocated-bytes"
FP32_ROUNDING = 2**-24
_TEXT = "/text_summary"
_WANTED = re.compile(f"loss(?! v|-)|{PEAK_TAG}|{RESTING_TAG}|{_TEXT}".encode())
_HEADER = struct.Struct("<QI")  # an event's length, and that length's checksum


def _length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return int(length) if masked_crc32c(header[:8]) == checksum else None


def is_event_file(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _length(head[: _HEADER.size]) is not None


def _events(path: Path) -> Iterator[Any]:
    """TensorBoard's own loader takes damage for the end of the file, and checks every unwanted byte in Python."""
    with path.open("rb") as file:
        size = path.stat().st_size
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            damaged = InputError(f"{path} is damaged at byte {file.tell() - _HEADER.size:,}")
            if (length := _length(header)) is None:
                raise damaged
            if file.tell() + length + 4 > size:  # the writer was cut off
                return
            data, checksum = file.read(length), int.from_bytes(file.read(4), "little")
            if _WANTED.search(data):
                if masked_crc32c(data) != checksum:
                    raise damaged
                try:
                    yield Event.FromString(data)
                except DecodeError as error:
                    raise damaged from error


def read_events(path: Path) -> Record:
    arguments, logged = Arguments(), Logged()
    losses, peaks = Losses(_TENSORBOARD), Peaks(_TENSORBOARD, None)
    series = {LOSS_TAG: losses.values, PEAK_TAG: peaks.values, RESTING_TAG: peaks.resting}
    for event in _events(path):
        for value in event.summary.value:
            if value.tag.endswith(_TEXT) and value.tensor.string_val:
                arguments[value.tag.removesuffix(_TEXT)] = value.tensor.string_val[0].decode(errors="replace")
                continue
            for number in [value.simple_value] if value.HasField("simple_value") else value.tensor.float_val[:1]:
                if value.tag in series:
                    series[value.tag].add(event.step, number)
                elif value.tag.endswith("loss") and not (math.isfinite(number) or logged.not_finite):
                    logged.not_finite = f"step {event.step}: {_TENSORBOARD} has a {value.tag} that is not finite"
    if losses.values:
        with path.open("rb") as file:
            losses.digest = hashlib.file_digest(file, "sha256").hexdigest()
        losses.interval = arguments.count("tensorboard_log_interval")
        logged.losses = [losses]
    if peaks.values:
        peaks.rank, peaks.rounding = arguments.count("rank"), peaks.values.last_value * FP32_ROUNDING
        logged.peaks = [peaks]
    if step := arguments.count("iteration"):
        logged.resumed, logged.loaded_step = True, step
    return Record.of_logs(arguments, logged)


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
        logged.losses = [Losses(_GOLDEN, values, rounding=5e-6, interval=math.gcd(*steps[1:]) or None, digest=digest)]
        if values.first_step > steps[0]:
            logged.resumed = True
        if values.last_step < steps[-1]:
            logged.finished = False
    for tag in (tag for tag in fields if tag.endswith("loss") and tag != LOSS_TAG):
        step = _series(_values(path, fields, tag)).first_not_finite
        if step is not None:
            logged.not_finite = f"step {step}: the {_GOLDEN} have a {tag} that is not finite"
    if peaks := _series(_values(path, fields, PEAK_TAG)):
        resting = _series(_values(path, fields, RESTING_TAG))
        logged.peaks = [Peaks(_GOLDEN, None, values=peaks, rounding=peaks.last_value * FP32_ROUNDING, resting=resting)]
    return Record.of_logs({}, logged)
