"""How two runs differ, in the order of events. Whatever is missing or NaN counts as different.

Records are compared bit for bit. Logged losses can be within a tolerance, but can never show that runs are equal.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any

from reftrain.checks.verdict import MOST_LISTED, Verdict, off_by, rule
from reftrain.record.logged import Losses, side_by_side
from reftrain.record.model import Record, State, phase_title, relative_error, sketch_error

# A sum over other shards is taken in another order. This is a hundred times fp32's rounding.
ROUNDING_OF_A_SUM = 1e-5


def _field_differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    for name in {**expected, **found}:
        ours, theirs = found.get(name, "missing"), expected.get(name, "missing")
        if ours != theirs or ours != ours:
            numbers = isinstance(ours, float) and isinstance(theirs, float)
            size = f" (off by {relative_error(ours, theirs):.1e})" if numbers else ""
            yield f"{name} is {ours}, not {theirs}{size}"


def state_differences(expected: State | None, found: State | None) -> Iterator[str]:
    """Of the tensors that differ, the one that differs most."""
    if expected is None or found is None or not expected.tensors:
        yield "one of the runs has no such state"
        return
    yield from _field_differences(expected.progress, found.progress)
    names = [name for name in expected.tensors | found.tensors if expected.tensors.get(name) != found.tensors.get(name)]
    if not names:
        return
    sketched = (name for name in names if name in expected.sketches and name in found.sketches)
    errors = {name: sketch_error(found.sketches[name], expected.sketches[name]) for name in sketched}
    # The bias starts at zero and moves by signs, so it would nearly always be the worst, and say the least.
    worst = max(names, key=lambda name: ("expert_bias" not in name, errors.get(name, 0.0)))
    theirs, ours = expected.shares.get(worst, []), found.shares.get(worst, [])
    ranks = [str(rank) for rank, share in enumerate(ours) if len(ours) == len(theirs) and share != theirs[rank]]
    yield (
        f"{worst} differs{f' {off_by(errors[worst])}' if worst in errors else ''}"
        + (f", on rank {', '.join(ranks)}" if ranks else "")
        + (f"; so do {len(names) - 1} more tensors" if len(names) > 1 else "")
    )


def at(where: str, problems: Iterator[str]) -> Iterator[str]:
    return (f"{where}: {problem}" for problem in problems)


def moment(run: Record, name: str, iteration: int) -> str:
    for rank in run.ranks[:1]:
        for index, phase in enumerate(rank.phases):
            if (phase.name, phase.iteration) == (name, iteration):
                return rank.moment(index)
    return phase_title(name, iteration)


def samples_of(run: Record, iteration: int) -> dict[str, str]:
    return {
        f"the digest of rank {rank.rank}'s samples": seen.samples
        for rank in run.ranks
        for phase, seen in zip(rank.phases, rank.audit.phases if rank.audit else [], strict=False)
        if (phase.name, phase.iteration) == ("step", iteration)
    }


def _evaluations(run: Record, iteration: int) -> dict[str, float]:
    return {
        f"the {'closing ' if evaluation.final else ''}{evaluation.part} loss": evaluation.lm_loss
        for evaluation in run.evaluations
        if evaluation.iteration == iteration
    }


def has_other_shards(reference: Record, run: Record) -> bool:
    return not run.expected.gather_keeps_the_shards and reference.expected.gather != run.expected.gather


def run_differences(reference: Record, run: Record, after: int = 0) -> Iterator[str]:
    """From the step after `after` on. What only an audit records is compared where both runs have it."""
    expected = {step.iteration: step for step in reference.steps if step.iteration > after}
    if not expected or [step.iteration for step in run.steps] != list(expected):
        yield f"it ran steps {[step.iteration for step in run.steps]}, not {list(expected)}"
    other_shards = has_other_shards(reference, run)

    def states(event: str, iteration: int) -> Iterator[str]:
        theirs, ours = reference.state(event, iteration), run.state(event, iteration)
        if theirs and ours:
            yield from at(moment(run, event, iteration), state_differences(theirs, ours))

    if not after:
        yield from states("build", 0)
    for step in run.steps:
        iteration = step.iteration
        if iteration not in expected:
            continue
        where = moment(run, "step", iteration)
        their_samples, our_samples = samples_of(reference, iteration), samples_of(run, iteration)
        if their_samples and our_samples:
            yield from at(where, _field_differences(their_samples, our_samples))
        their_norm = expected[iteration].grad_norm
        if other_shards and abs(step.grad_norm - their_norm) <= ROUNDING_OF_A_SUM * their_norm:
            step = replace(step, grad_norm=their_norm)
        yield from at(where, _field_differences(asdict(expected[iteration]), asdict(step)))
        yield from states("step", iteration)
        evaluations = _field_differences(_evaluations(reference, iteration), _evaluations(run, iteration))
        yield from at(moment(run, "evaluation", iteration), evaluations)
        yield from states("save", iteration)
    yield from at("final state", state_differences(reference.state("end"), run.state("end")))
    if len(run.ranks) != len(reference.ranks):
        yield f"it has {len(run.ranks)} ranks, not {len(reference.ranks)}"
    for ours, theirs in zip(run.ranks, reference.ranks, strict=False):
        yield from at(f"final weights on rank {ours.rank}", _field_differences(theirs.weights, ours.weights))


@dataclass(frozen=True)
class Tolerance:
    relative: float = 1e-3
    origin: str = "the default"


@dataclass
class Agreement:
    sources: str
    steps: int = 0
    last_step: int = 0
    largest: float = 0.0  # relative difference
    largest_at: int = 0
    beyond: int = 0
    first_beyond: list[str] = field(default_factory=list)


def _comparable(reference: Record, theirs: Losses, run: Record, ours: Losses) -> Iterator[tuple[int, float, float]]:
    """A printed loss is a mean, and only means over the same steps can be compared."""
    their_start, our_start = reference.start, run.start
    for step, expected, found in side_by_side(theirs.values, ours.values):
        if theirs.covers_from(step, their_start) == ours.covers_from(step, our_start):
            yield step, expected, found


def agreements(reference: Record, run: Record, tolerance: float) -> list[Agreement]:
    """One for each two files that share a step, the longest first."""
    found = []
    for theirs, ours in product(reference.losses, run.losses):
        agreement = Agreement(" and ".join(dict.fromkeys([theirs.source, ours.source])))
        rounding = theirs.rounding + ours.rounding
        for step, expected, loss in _comparable(reference, theirs, run, ours):
            agreement.steps += 1
            agreement.last_step = step
            difference = abs(loss - expected)
            share = difference / (abs(expected) or math.ulp(0))
            # Two kinds of file keep other digits, and so show even the same loss differently.
            only_in_writing = theirs.source != ours.source and difference <= rounding
            if share > agreement.largest and not only_in_writing:
                agreement.largest, agreement.largest_at = share, step
            if not (share <= tolerance or difference <= rounding):
                agreement.beyond += 1
                if agreement.beyond <= MOST_LISTED:
                    problem = f"step {step}: the loss is {loss:.7g}, not {expected:.7g} ({share:.1e})"
                    agreement.first_beyond.append(problem)
        if agreement.steps:
            found.append(agreement)
    return sorted(found, key=lambda agreement: -agreement.steps)


def largest_difference(reference: Record, run: Record) -> float:
    if any(losses.values.first_not_finite is not None for losses in reference.losses + run.losses):
        return math.inf
    return max((agreement.largest for agreement in agreements(reference, run, 0)), default=math.inf)


def _too_little(reference: Record, run: Record, found: list[Agreement]) -> Iterator[str]:
    if not found:
        yield "the runs logged no loss for the same steps"
        return
    if max(agreement.last_step for agreement in found) < run.start + 2:
        yield "the runs share only a first step, which comes before any update"
    shorter, longer = sorted((reference, run), key=lambda record: record.last_step)
    if not shorter.finished and shorter.last_step < longer.last_step:
        why = "because it broke" if shorter.logged and shorter.logged.crash else "and nothing says why"
        yield f"{shorter.name} ends at step {shorter.last_step}, before {longer.name}, {why}"


@rule("losses are within tolerance", needs=["losses"])
def within_tolerance(reference: Record, run: Record, tolerance: Tolerance) -> Verdict:
    """The size of a failure is the largest relative difference."""
    claim = f"losses are within tolerance: {tolerance.relative:.1e} relative, {tolerance.origin}"
    found = agreements(reference, run, tolerance.relative)
    for agreement in found:
        if agreement.beyond:
            count = f"{agreement.beyond:,} of {agreement.steps:,} steps in {agreement.sources} are beyond the tolerance"
            return Verdict("failed", [*agreement.first_beyond, count], claim, largest_difference(reference, run))
    reasons = list(_too_little(reference, run, found))
    if reasons:
        return Verdict("no verdict", reasons, claim)
    best = found[0]
    seen = "no difference shows in the digits that were kept"
    if best.largest:
        seen = f"the largest difference is {best.largest:.1e}, at step {best.largest_at}"
    return Verdict("passed", [f"over {best.steps:,} steps in {best.sources}, {seen}"], claim)
