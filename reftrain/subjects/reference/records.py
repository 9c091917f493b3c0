"""What the reference trainer's settings call for."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from reftrain.config.spec import BLOCK, ModelSpec, Spec, spec_from_dict
from reftrain.errors import InputError
from reftrain.files import read_as
from reftrain.record.expected import Expected, Ledger, Timeline
from reftrain.record.model import AUDITED_PARTS, Part, Record
from reftrain.subjects.reference.job import read_job
from reftrain.subjects.reference.ledger import count_elements, resting_bytes
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.model.parameters import parameters

_FACTS = ("device", "collectives", "figures", "memory", "mxfp8", "mxfp8_backend")
_FACTS_OF_A_PAIR = ("reftrain", "torch", "device", "figures", "memory", "mxfp8_backend")
# Where files go, what is logged, and when the run stops.
_INCIDENTAL = re.compile(
    r"log\.\w+|checkpoint\.(save|interval|load|load_step)|parallel\.timeout_minutes|device|exit_interval"
)
# Restated here, so that the trainer's own list can be wrong.
_FP8_LAYERS = r"\.(qkv|projection|fc1|fc2)$"


def with_expectations(record: Record) -> Record:
    """Ready for the rules."""
    problem = f"{record.name} is not a whole record"
    spec = read_as(Spec, record.spec, f"{problem}: its spec cannot be read")
    layout = spec.parallel
    if not 0 < layout.expert_parallel <= layout.ranks or any(
        not 0 <= rank.rank < layout.ranks for rank in record.ranks
    ):
        raise InputError(f"{problem}: its ranks do not fit its spec")
    for fact in _FACTS:
        if fact not in record.environment:
            raise InputError(f"{problem}: its environment has no {fact}")

    absent: dict[Part, str] = {}
    if not record.labels and not any(rank.audit for rank in record.ranks):
        absent |= dict.fromkeys(sorted(AUDITED_PARTS), "only the suite's runs are audited")
    if not record.losses:
        absent["losses"] = "the record has no step"
    if not record.peaks:
        absent["peaks"] = "the record has no step"
    return replace(record, expected=_expected(record, spec), absent=absent)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str | None]]:
    for key, value in settings.items():
        name = prefix + key
        if isinstance(value, dict):
            yield name, "given"
            yield from _flat(value, f"{name}.")
        else:
            yield name, None if _INCIDENTAL.fullmatch(name) else str(value)


@cache
def _default_model() -> ModelSpec:
    return read_job([str(SCENARIO), "--mock-data"], environment={}).spec.model


def _chosen(value: Any) -> Any:
    """Without the fields that hold their defaults, so that a field added in a later release changes no digest."""
    if not is_dataclass(value):
        return value
    values = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _chosen(held) for field, held in values if held != field.default}


def _spec_digest(record: Record) -> str:
    """Of what decides the figures: not of folders, nor of logging."""
    spec = spec_from_dict(record.spec)
    data = replace(spec.data, path=spec.data.path and Path(spec.data.path).name)
    saves, loads = spec.checkpoint.save and "yes", spec.checkpoint.load and "yes"
    deciding = _chosen(replace(spec, data=data, checkpoint=replace(spec.checkpoint, save=saves, load=loads)))
    del deciding["log"]
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


def _timeline(spec: Spec) -> Timeline:
    data = spec.data
    evaluated_shares = [share for share in data.split[1:] if share] if data.eval_iters else []
    return Timeline(
        last_step=spec.iterations,
        exit_interval=spec.exit_interval,
        evaluation_interval=data.eval_interval if data.eval_iters and data.split[1] else None,
        closing_evaluations=len(evaluated_shares),
        saves=bool(spec.checkpoint.save),
        save_interval=spec.checkpoint.interval,
    )


def _expected(record: Record, spec: Spec) -> Expected:
    precision, moe = spec.precision, spec.model.moe
    facts = {name: record.environment.get(name) for name in _FACTS_OF_A_PAIR}
    ranks = [rank.rank for rank in record.ranks]
    dtype = "bfloat16" if precision.dtype == "bf16" else "float32"
    collectives = {"float32 reduce", f"{dtype} gather"}
    if precision.gather == "on":
        collectives.add("uint8 gather")
    return Expected(
        settings=dict(_flat({**record.spec, "environment": facts})),
        under_test={
            "precision.gather": "gather",
            "checkpoint.schedule_from": "resume",
            "checkpoint.finetune": "resume",
        },
        spec_digest=_spec_digest(record),
        ranks=spec.parallel.ranks,
        gather=precision.gather,
        overlap_reduce=spec.parallel.overlap_reduce,
        overlap_gather=spec.parallel.overlap_gather,
        load_folder=spec.checkpoint.load if record.resumed or record.labels else None,
        load_step=spec.checkpoint.load_step,
        finetunes=spec.checkpoint.finetune,
        asynchronous_save=spec.checkpoint.asynchronous,
        timeline=_timeline(spec),
        rounded=precision.dtype != "fp32",
        fp8_format=precision.fp8,
        fp8_layers=_FP8_LAYERS,
        parameters=[parameter.name for parameter in parameters(spec.model)],
        element_formats={None: (), "e4m3": ("e4m3", "e4m3"), "hybrid": ("e4m3", "e5m2")}[precision.fp8],
        router_dtype=None if moe is None else "float32" if moe.fp32_router else dtype,
        row_multiple=BLOCK if precision.pad_routing else 1,
        collectives=frozenset(collectives),
        has_oracle_tolerances=spec.model == _default_model(),
        ledgers={
            rank: Ledger(resting_bytes(spec, rank, after_forward=False), resting_bytes(spec, rank)) for rank in ranks
        },
        gather_saving_bytes={rank: 2 * count_elements(spec, rank).quantized for rank in ranks},
        # On a GPU, attention's backward pass repeats its bits only in deterministic mode.
        deterministic=spec.deterministic or str(record.environment["device"]).endswith("CPU"),
        accounts_for_every_byte=True,
        builds_its_moments=True,
        gather_keeps_the_shards=True,
        overlaps_every_step=True,
        quantizes_only_masters=True,
        loads_weights_from_masters=True,
    )
