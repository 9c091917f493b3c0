"""What the traced arms say, in sentences."""

from collections.abc import Mapping

from reftrain.emulator.gpus import Properties
from reftrain.record.explanation import Footprint
from reftrain.record.model import in_mib

ON_TOP = "Fragmentation, NCCL's buffers and the CUDA context come on top, and often take several GiB."


def peak_of(arm: Footprint) -> int:
    return arm.peak_phase.peak_bytes


def _place(arm: Footprint) -> str:
    phase = arm.peak_phase
    when = f"step {phase.iteration}" if phase.name == "step" else f"the {phase.name}"
    stage = next(number for number, stage in enumerate(arm.stages) if stage.rank == arm.rank)
    return (
        f"on pipeline stage {stage} (rank {arm.rank:,}), in {when}" if arm.stages[1:] else f"on every rank, in {when}"
    )


def _room(peak: int, gpu: Properties) -> str:
    room = gpu.total_memory - peak
    return f"fits, with {in_mib(room)} to spare" if room >= 0 else f"does not fit, by {in_mib(-room)}"


def on_fitting(own: Footprint, gpu: Properties, start: str | None) -> str:
    """`start` is "resume" or "fine-tune" if a run that began with a load sets the peak."""
    sentence = f"On {gpu.name} GPUs of {in_mib(gpu.total_memory)}, the job {_room(peak_of(own), gpu)}."
    when = f" of a {start}" if start else ""
    return f"{sentence} Its peak is {in_mib(peak_of(own))}, {_place(own)}{when}. {ON_TOP}"


def on_the_other_start(other: Footprint, own: Footprint, gpu: Properties, start: str) -> str:
    """Nothing, unless that start is more than 1% apart."""
    if abs(peak_of(other) - peak_of(own)) < peak_of(own) / 100:
        return ""
    return f" {start} it peaks at {in_mib(peak_of(other))} and {_room(peak_of(other), gpu)}."


def on_gather(arms: Mapping[str, Footprint], start: str) -> str:
    savings = {
        when: peak_of(arms[f"{kind}-off"]) - peak_of(arms[f"{kind}-on"])
        for kind, when in (("scratch", "from scratch"), ("resume", f"on a {start}"))
        if f"{kind}-off" in arms and f"{kind}-on" in arms
    }
    pays = [saved > 0 for saved in savings.values()]
    amounts = [f"by {in_mib(abs(saved))} {when}" for when, saved in savings.items()]
    verbs = ["lowers" if saved >= 0 else "raises" for saved in savings.values()]
    outcome = "pays" if all(pays) else "pays only in part" if any(pays) else "does not pay"
    if len(set(verbs)) == 1:
        return f"Gather {outcome}: it {verbs[0]} the peak {' and '.join(amounts)}."
    return f"Gather {outcome}: it {verbs[0]} the peak {amounts[0]}, but {verbs[1]} it {amounts[1]}."


def with_fixed_loads(stock: Footprint, loads: list[Footprint]) -> int:
    """The run's peak, if each stage's load were the repaired one."""
    others = [phase.peak_bytes for stage in stock.stages for phase in stage.phases if phase.name != "load"]
    return max(*others, *map(peak_of, loads))


def on_the_load_fix(stock: Footprint, loads: list[Footprint], gpu: Properties, start: str, *, is_whole: bool) -> str:
    before, after = (max(stage.load_peak_bytes or 0 for stage in stages) for stages in (stock.stages, loads))
    peak = with_fixed_loads(stock, loads)
    if after >= before:
        why = "this load holds none of the copies that it removes" if is_whole else "not all of its repairs apply"
        return f"--load-fix would save nothing: {why}."
    sentence = f"--load-fix would lower the load's peak from {in_mib(before)} to {in_mib(after)}"
    if peak >= peak_of(stock):
        return f"{sentence}, but the job's peak is elsewhere."
    return f"{sentence}. A {start} then peaks {in_mib(peak_of(stock) - peak)} lower, and {_room(peak, gpu)}."
