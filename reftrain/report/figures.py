"""From a record to what reports show of it: its figures, and what was tested."""

import math
from dataclasses import replace

from reftrain.checks.peaks import first_telling_step
from reftrain.record.model import Record
from reftrain.report.results import Figures, Run, most

_MOST_STEPS = 10_000


def _precision(record: Record) -> str:
    facts = record.environment
    if record.subject == "reftrain":
        return f"MXFP8 {facts['mxfp8']}" if facts["mxfp8"] else f"{record.spec['precision']['dtype']}, no MXFP8"
    if not record.expected.fp8_format:
        return "no FP8"
    how = "emulated" if facts.get("figures") == "emulated" else "native"
    return f"Transformer Engine's {how} FP8, recipe {record.spec.get('fp8_recipe', 'unknown')}"


def _probed_label(record: Record) -> str:
    facts, ranks = record.environment, record.expected.ranks
    if facts.get("figures") == "traced":
        return f"one of {ranks} ranks at full size, traced without values; {_precision(record)}"
    which = f"largest of {ranks} ranks" if len(record.ranks) > 1 else "one rank"
    if record.subject == "megatron":
        versions = f"Megatron {facts.get('megatron')}, Transformer Engine {facts.get('transformer_engine')}"
        return f"{which} on {facts.get('device')}: {facts.get('memory')}, measured; {versions}; {_precision(record)}"
    kernels = f" with {facts['mxfp8_backend']} kernels" if facts["mxfp8"] else ""
    return (
        f"{which} on {facts['device']} over {facts['collectives']}: "
        f"{facts['memory']}, {facts['figures']}; {_precision(record)}{kernels}"
    )


def _shown_losses(record: Record) -> dict[int, float]:
    """Of a long log, every tenth or hundredth. They are all judged."""
    if not record.losses:
        return {}
    losses = max(record.losses, key=lambda losses: (not losses.averaged, len(losses.values)))
    values = losses.values
    if len(values) <= _MOST_STEPS or not record.logged:
        return dict(values)
    stride = losses.steps_apart() * 10 ** math.ceil(math.log10(len(values) / _MOST_STEPS))
    return {step: loss for step, loss in values if step % stride == 0 or step == values.first_not_finite}


def _whole(size: float) -> int | None:
    return round(size) if math.isfinite(size) else None


def _with_probed_memory(figures: Figures, record: Record) -> Figures:
    phases = [phase for rank in record.ranks for phase in rank.phases]
    side_by_side = zip(*(rank.phases for rank in record.ranks), strict=False)
    return replace(
        figures,
        label=_probed_label(record),
        peak_bytes=most(phase.peak_bytes for phase in phases),
        reserved_bytes=most(phase.reserved_bytes for phase in phases),
        nvml_bytes=most(phase.nvml_bytes for phase in phases),
        resting_bytes=most(rank.phases[-1].resting_bytes for rank in record.ranks if rank.phases),
        load_peak_bytes=most(phase.peak_bytes for phase in record.phases("load")),
        phases=[max(same, key=lambda phase: phase.peak_bytes) for same in side_by_side],
    )


def _with_logged_memory(figures: Figures, record: Record) -> Figures:
    precision = f"; {_precision(record)}" if record.expected.fp8_format else ""
    if not record.peaks:
        return replace(figures, label=f"no memory figures{precision}")
    peaks = max(record.peaks, key=lambda peaks: (peaks.values.last_step, peaks.values.last_value))
    label = f"measured on {peaks.rank_name}, {peaks.moment(peaks.values.last_step)}, from {peaks.source}"
    if peaks.values.last_step < first_telling_step(record):
        label += ", too early to be the run's peak"
    return replace(
        figures,
        label=label + precision,
        peak_bytes=_whole(peaks.values.last_value),
        reserved_bytes=peaks.reserved_bytes,
        resting_bytes=_whole(peaks.resting.last_value),
    )


def figures_of(run: Run) -> Figures:
    record = run.record
    figures = Figures(
        run.group,
        run.case,
        label="",
        resumed=record.resumed,
        gather=record.expected.gather,
        overlap=record.expected.overlap_gather,
        losses=_shown_losses(record),
    )
    return _with_probed_memory(figures, record) if record.has("memory") else _with_logged_memory(figures, record)


_LIBRARIES = {
    "transformer_engine": "Transformer Engine",
    "torch": "torch",
    "triton": "Triton",
    "cuda": "CUDA",
    "python": "Python",
}


def what_was_tested(record: Record) -> str:
    """In one sentence: the subject, its version, the device and the libraries."""
    facts = record.environment
    if record.subject == "reftrain":
        subject = f"the reference trainer of reftrain {facts.get('reftrain')}"
    elif facts.get("megatron"):
        subject = f"Megatron {facts['megatron']}"
    else:
        return "Tested: Megatron, from its logs, which give neither its version nor the device."
    if record.labels.get("load_fix") == "True":
        subject += " and the load fix"
    libraries = ", ".join(f"{title} {facts[name]}" for name, title in _LIBRARIES.items() if facts.get(name))
    device = f" on {facts['device']}" if facts.get("device") else ""
    return f"Tested: {subject}{device}{f', with {libraries}' if libraries else ''}."
