"""One Megatron against another: only what got worse is a failure."""

from reftrain.checks.drift import PEAK_TOLERANCE
from reftrain.checks.known_failures import KnownFailure
from reftrain.checks.memory import on_each_measured_rank, problem_in
from reftrain.checks.verdict import Problems, Rule, Verdict, rule
from reftrain.record.model import Rank, Record, in_mib

# Two Megatrons may round differently. That moves an error's size a good deal, and bytes only as routing does.
_ERROR_MAY_GROW = 2.0


def no_worse_than(theirs: Verdict, judged_by: Rule, other: str) -> KnownFailure | None:
    """The other's failure, as a known one."""
    if theirs.outcome != "failed":
        return None
    in_bytes = bool(judged_by.needs & {"memory", "peaks", "saving"})
    factor = 1 + PEAK_TOLERANCE if in_bytes else _ERROR_MAY_GROW
    return KnownFailure(f"{other} fails this too", None if theirs.size is None else factor * theirs.size)


@rule(f"no phase needs over {PEAK_TOLERANCE:.0%} more memory than in the other Megatron", needs=["memory"])
def needs_no_more_memory(other: Record, run: Record) -> Verdict:
    their_phases = {(rank.rank, str(phase)): phase for rank in other.ranks for phase in rank.phases}

    def problems(rank: Rank) -> Problems:
        for phase in rank.phases:
            theirs = their_phases.get((rank.rank, str(phase)))
            if theirs is None:
                continue
            sizes = {"peak": (phase.peak_bytes, theirs.peak_bytes), "rest": (phase.resting_bytes, theirs.resting_bytes)}
            for what, (ours, limit) in sizes.items():
                if ours > (1 + PEAK_TOLERANCE) * limit:
                    seen = f"the {what} is {in_mib(ours)}, and {in_mib(limit)} in {other.name}"
                    yield problem_in(rank, phase, seen, ours - limit)

    return on_each_measured_rank(run, problems)
