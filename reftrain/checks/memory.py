"""Memory rules. Each holds on every rank, to the byte."""

from collections.abc import Iterator
from itertools import pairwise

from reftrain.checks.verdict import Verdict
from reftrain.record import Record


def _excess(where: str, found: int, limit: int) -> Iterator[str]:
    if found > limit:
        yield f"{where} peaks at {found:,} bytes, {found - limit:,} above the limit of {limit:,}"


def _peaks_above(limit: Record, run: Record) -> Iterator[str]:
    """Step by step as well as overall, or one heavy step would hide an excess in all the others."""
    if not run.ranks or len(run.ranks) != len(limit.ranks):
        yield f"the runs have {len(run.ranks)} and {len(limit.ranks)} ranks"
    if run.environment["memory"] != limit.environment["memory"]:
        yield f"the runs measure {run.environment['memory']} and {limit.environment['memory']}"
    for ours, theirs in zip(run.ranks, limit.ranks, strict=False):
        limits = {phase.iteration: phase.peak_bytes for phase in theirs.phases if phase.name == "step"}
        steps = [phase for phase in ours.phases if phase.name == "step" and phase.iteration in limits]
        if not steps or min(step.peak_bytes for step in steps) <= 0:
            yield f"rank {ours.rank} has no measured step in common with the other run"
        for step in steps:
            yield from _excess(f"rank {ours.rank}, step {step.iteration},", step.peak_bytes, limits[step.iteration])
        yield from _excess(f"rank {ours.rank}", ours.peak_bytes, theirs.peak_bytes)


def gather_costs_no_memory(baseline: Record, gather: Record) -> Verdict:
    return Verdict("peak memory with gather never exceeds the baseline's", list(_peaks_above(baseline, gather)))


def resume_costs_no_memory(scratch: Record, resumed: Record) -> Verdict:
    claim = "a resumed run's peak memory never exceeds the same run's from scratch"
    return Verdict(claim, list(_peaks_above(scratch, resumed)))


def load_stays_near_rest(resumed: Record) -> Verdict:
    """A load spike can stay below the activations' peak, so it needs a budget of its own."""
    problems = [] if resumed.ranks else ["the run has no ranks"]
    for rank in resumed.ranks:
        loads = [(before, phase) for before, phase in pairwise(rank.phases) if phase.name == "load"]
        if not loads:
            problems.append(f"rank {rank.rank} loaded no checkpoint")
        for before, load in loads:
            # The lower rest, so that a load cannot raise its own limit by keeping what it took.
            rest = min(before.resting_bytes, load.resting_bytes)
            limit = rest + resumed.largest_parameter_bytes
            problems += _excess(f"rank {rank.rank}, loading,", load.peak_bytes, limit)
    return Verdict("loading peaks at most one largest parameter's fp32 bytes above rest", problems)
