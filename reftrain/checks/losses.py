"""Two runs' losses side by side. Logged losses can be within a tolerance, but can never show that runs are equal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from reftrain.checks.verdict import MOST_LISTED, Verdict, rule
from reftrain.record.logged import Losses, side_by_side
from reftrain.record.model import Record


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
