"""Memory rules for one run. Each holds on every rank, and the size of a failure is in bytes.

Reserved bytes and NVML's figure are never judged.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from reftrain.checks.verdict import Problem, Problems, Verdict, failed_if, on_each_audit, on_each_rank, rule
from reftrain.config.terms import PhaseName
from reftrain.record.model import Audit, Phase, Rank, Record, first_forward, in_mib


def with_alive_at_peak(what: str, phase: Phase) -> str:
    lines = [f"{alive.bytes:>17,} bytes in {alive.count:>4} from {alive.line}" for alive in phase.largest_at_peak]
    return "\n".join([what, "  alive at its peak:", *lines]) if lines else what


def with_load_advice(verdict: Verdict, run: Record) -> Verdict:
    if verdict.outcome != "failed" or not run.expected.load_advice:
        return verdict
    first, *others = verdict.details
    return replace(verdict, details=["\n  ".join([first, *run.expected.load_advice]), *others])


def problem_in(rank: Rank, phase: Phase, what: str, size: int) -> Problem:
    return Problem(rank.phases.index(phase), with_alive_at_peak(what, phase), size)


def peak_within(rank: Rank, phase: Phase, limit: int) -> Problems:
    excess = phase.peak_bytes - limit
    if excess > 0:
        yield problem_in(rank, phase, f"the peak of {phase.peak_bytes:,} bytes is {excess:,} above the limit", excess)


def on_each_measured_rank(run: Record, problems_of: Callable[[Rank], Problems], claim: str = "") -> Verdict:
    if not (run.ranks and all(rank.phases and rank.peak_bytes > 0 for rank in run.ranks)):
        return failed_if(["the run has no memory figures"], claim)
    return on_each_rank(run, problems_of, claim)


def steps_of(rank: Rank) -> dict[int, Phase]:
    return {phase.iteration: phase for phase in rank.phases if phase.name == "step"}


@rule("bytes at rest equal what the formulas predict, apart from cuBLAS's workspaces", needs=["memory", "ledger"])
def rest_equals_ledger(run: Record) -> Verdict:
    def problems(rank: Rank) -> Problems:
        ledgers = run.expected.ledgers[rank.rank]
        first = first_forward(rank.phases)
        for index, phase in enumerate(rank.phases):
            ledger = ledgers.after_forward if index >= first else ledgers.before_forward
            for owner, expected in ledger.items():
                held = phase.owners[owner]
                if held != expected:
                    what = f"{owner} hold {held:,} bytes, {held - expected:+,} against the formulas"
                    yield problem_in(rank, phase, what, abs(held - expected))
            stray = phase.resting_bytes - sum(phase.owners[owner] for owner in ledger) - phase.owners["workspaces"]
            if stray:
                yield problem_in(rank, phase, f"{stray:,} bytes at rest are unexplained", abs(stray))

    return on_each_measured_rank(run, problems)


def _stays_near_rest(run: Record, name: PhaseName) -> Verdict:
    """The spike of a build, a load or a save can stay below the activations' peak, so it needs a budget."""

    def problems(rank: Rank) -> Problems:
        if not any(phase.name == name for phase in rank.phases):
            yield Problem(0, f"no {name} followed")
        for index, phase in enumerate(rank.phases):
            if phase.name != name:
                continue
            # The lower rest, so that a phase cannot raise its own limit by keeping what it took.
            rest, before = phase.resting_bytes, rank.phases[max(index - 1, 0)]
            if run.expected.builds_its_moments:
                rest = min(rest, before.resting_bytes)
            elif name == "load":
                # The load makes the moments. What the build left is not the load's, even if the next phase frees it.
                for after in rank.phases[index + 1 :][:1]:
                    moments = after.owners["moments"] - before.owners["moments"]
                    rest = min(rest, max(after.resting_bytes, before.resting_bytes + moments))
            yield from peak_within(rank, phase, rest + run.largest_parameter_bytes)

    return on_each_measured_rank(run, problems)


def _budget(name: PhaseName) -> str:
    return f"the {name} peaks above the bytes at rest by at most one fp32 copy of the largest parameter"


@rule(_budget("build"), needs=["memory", "states"])
def build_stays_near_rest(run: Record) -> Verdict:
    return _stays_near_rest(run, "build")


@rule(_budget("load"), needs=["memory", "states", "load"])
def load_stays_near_rest(run: Record) -> Verdict:
    return with_load_advice(_stays_near_rest(run, "load"), run)


@rule(_budget("save"), needs=["memory", "states", "save"])
def save_stays_near_rest(run: Record) -> Verdict:
    return _stays_near_rest(run, "save")


@rule(
    "a load or a save keeps at most one largest parameter's fp32 bytes of host memory, in reference cycles too",
    needs=["features", "states", "load", "save"],
)
def host_keeps_nothing(run: Record) -> Verdict:
    def problems(rank: Rank, audit: Audit) -> Problems:
        watched = {index: seen.host_bytes for index, seen in enumerate(audit.phases) if seen.host_bytes}
        saves = [index for index in watched if rank.phases[index].name == "save"]
        kept = {index: sizes[1] - sizes[0] for index, sizes in watched.items()}
        if saves and run.expected.asynchronous_save:
            # Each rightly holds its copy until it is written, so they are judged together at the run's end.
            kept = {index: size for index, size in kept.items() if index not in saves}
            kept[saves[-1]] = watched[saves[-1]][-1] - watched[saves[0]][0]
        for index, size in kept.items():
            if size > run.largest_parameter_bytes:
                yield Problem(index, f"it kept {size:,} bytes on the host", size)

    if not any(seen.host_bytes for rank in run.ranks if rank.audit for seen in rank.audit.phases):
        return Verdict("skipped", ["the record has no figures of the host's memory"])
    return on_each_audit(run, problems)


@rule("bytes at rest do not grow from step to step", needs=["memory"])
def nothing_accumulates(run: Record) -> Verdict:
    exact = run.expected.accounts_for_every_byte

    def kept_by_any_phase(rank: Rank, steps: list[Phase]) -> Problems:
        for before, phase in pairwise(rank.phases[rank.phases.index(steps[0]) :]):
            kept = phase.resting_bytes - before.resting_bytes
            if kept > 0:
                yield problem_in(rank, phase, f"it kept {kept:,} bytes", kept)

    def kept_by_every_step(rank: Rank, steps: list[Phase]) -> Problems:
        """Libraries fill caches now and then. Only a leak grows at every step."""
        first, last = steps[1], steps[-1]
        kept = last.resting_bytes - first.resting_bytes
        if kept and all(step.resting_bytes < later.resting_bytes for step, later in pairwise(steps[1:])):
            yield problem_in(rank, last, f"bytes at rest grew at every step, by {in_mib(kept)} since {first}", kept)

    def problems(rank: Rank) -> Problems:
        steps = list(steps_of(rank).values())
        if len(steps) < 2:
            yield Problem(0, "fewer than two steps followed")
        else:
            yield from (kept_by_any_phase if exact else kept_by_every_step)(rank, steps)

    exact_claim = "after the first step, every step, save and evaluation gives back all it took"
    return on_each_measured_rank(run, problems, exact_claim if exact else "")


@rule("every microbatch gives back all it took before the next begins", needs=["microbatches"])
def microbatches_leave_nothing(run: Record) -> Verdict:
    def problems(rank: Rank, audit: Audit) -> Problems:
        for index, seen in enumerate(audit.phases):
            held = seen.bytes_before_microbatches
            if index == first_forward(rank.phases):
                held = held[1:]  # a run's very first microbatch fills the caches
            kept = max(held) - held[0] if held else 0
            if kept > 0:
                yield problem_in(rank, rank.phases[index], f"its microbatches kept {kept:,} bytes until it ended", kept)

    return on_each_audit(run, problems)
