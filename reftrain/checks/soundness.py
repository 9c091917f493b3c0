"""Whether a run is the arm that it was given as, whether two make a pair, and how far it differs from a repeat."""

import heapq
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

from reftrain.checks.differences import Tolerance, agreements, run_differences
from reftrain.checks.drift import LOSS, WITHOUT_CONTROL, Drift, parting, sums_in_another_order
from reftrain.checks.peaks import readings
from reftrain.checks.verdict import Verdict, rule
from reftrain.config.arms import Arm
from reftrain.record.model import Record, in_mib

_MOST_UNSHARED = 20  # more settings than this that only one run has mean another release
_STOPPED_ON_NAN = re.compile(r"found (NaN|Inf)|Unexpected result -?(nan|inf)")

MULTIPLE = 4
_WIDEST_TOLERANCE = 0.05  # wider than this, and real faults pass


def mislabelled(run: Record, arm: Arm) -> list[str]:
    reasons = []
    gather = run.expected.gather
    if gather is not None and (gather != "off") != arm.gathers:
        reasons.append(f"it is given as {run.name}, but ran with gather {'off' if arm.gathers else 'on'}")
    # Runs that begin from a checkpoint's weights can be compared as fresh runs, and also for their loads.
    if run.resumed is not None and run.resumed != arm.resumed and run.loaded_step != 0:
        start = "loaded a checkpoint" if run.resumed else "began from scratch"
        reasons.append(f"it is given as {run.name}, but {start}")
    return reasons


def _unfinished(run: Record) -> Iterator[str]:
    reached = f"after step {run.last_step}" if run.last_step else "before its first step"
    if run.logged and run.logged.crash:
        yield f"it broke {reached}: {run.logged.crash}"
    elif run.finished is False:
        timeline = run.expected.timeline
        planned = f" of {timeline.end_after(run.start)}" if timeline and run.last_step else ""
        yield f"its files end {reached}{planned}: it was killed, is still running, or they are cut short"


def _gaps(run: Record) -> Iterator[str]:
    known_start = [run.start] if run.resumed is False or run.loaded_step is not None else []
    for losses in run.losses:
        if losses.values.out_of_order is not None:
            yield f"{losses.source} goes back to step {losses.values.out_of_order}, so it mixes several runs"
        apart = losses.steps_apart()
        steps = heapq.merge((step for step, _ in losses.values), losses.skipped)
        for before, step in pairwise(chain(known_start, steps)):
            if step - before > apart:
                yield f"{losses.source} has no loss between steps {before} and {step}"
                break
    for peaks in run.peaks:
        if peaks.values.out_of_order is not None:
            yield f"{peaks.source} gives memory twice for step {peaks.values.out_of_order}, so it mixes several runs"
        if peaks.values.first_not_finite is not None or peaks.values.last_value <= 0:
            yield f"{peaks.source} has a peak that is not a positive number"


def _bad_numbers(run: Record) -> Iterator[str]:
    for losses in run.losses:
        step = losses.values.first_not_finite
        if step is not None:
            yield f"step {step}: {losses.source} has a loss or gradient that is not finite, or skipped"
        elif not any(loss for _, loss in losses.values):
            yield f"every loss in {losses.source} is 0"
    for result in run.steps:
        if not math.isfinite(result.grad_norm + (result.balance_loss or 0)):
            yield f"step {result.iteration}: the balance loss or the gradient norm is not finite"
            break
    if run.logged and run.logged.not_finite:
        yield run.logged.not_finite
    if run.logged and _STOPPED_ON_NAN.search(run.logged.crash or ""):
        yield "Megatron stopped on a loss or gradient that is not finite"


def as_far_as_seen(run: Record, arm: Arm) -> Verdict:
    """Passes files that have no losses, such as a first rank's log, whose memory figures are good all the same."""
    failures = list(_bad_numbers(run))
    if arm.resumed and run.resumed is False and run.expected.load_folder:
        failures.append(f"it was told to load {run.expected.load_folder}, and quietly began from scratch")
    doubts = [*mislabelled(run, arm), *_unfinished(run), *_gaps(run)]
    notes = list(run.logged.notes) if run.logged else []
    skipped = max((len(losses.skipped) for losses in run.losses), default=0)
    if skipped and not failures:
        notes.append(f"{skipped:,} step(s) were skipped while the loss scale fell")
    return Verdict("failed" if failures else "no verdict" if doubts else "passed", failures + doubts + notes)


@rule("the run is what it is given as, and went to its end with a finite loss at every step")
def is_sound(run: Record, arm: Arm) -> Verdict:
    verdict = as_far_as_seen(run, arm)
    if verdict.passed and not run.losses:
        return replace(verdict, outcome="no verdict", details=["no loss could be read; the last rank prints them"])
    return verdict


def setting_differences(reference: Record, run: Record, under_test: str) -> list[str]:
    theirs, ours = reference.expected.settings, run.expected.settings
    differences = []
    for name in sorted(theirs.keys() & ours.keys()):
        values = theirs[name], ours[name]
        if None not in values and values[0] != values[1] and run.expected.under_test.get(name) != under_test:
            differences.append(f"{name} is {values[0]:.200} in one and {values[1]:.200} in the other")
    unshared = sorted(theirs.keys() ^ ours.keys())
    if len(unshared) > _MOST_UNSHARED:
        differences.append(f"{len(unshared)} arguments, such as {unshared[0]}, are in only one: is it another release?")
    return differences


@rule("the two runs differ only in the flags under test")
def are_a_pair(reference: Record, run: Record, arms: tuple[Arm, Arm]) -> Verdict:
    labelled = zip((reference, run), arms, strict=True)
    reasons = [f"{record.name}: {reason}" for record, arm in labelled for reason in mislabelled(record, arm)]
    named_alike = reference.expected.under_test == run.expected.under_test
    known = named_alike and reference.expected.settings and run.expected.settings
    if known:
        reasons += setting_differences(reference, run, "gather" if arms[0].gathers != arms[1].gathers else "resume")
    steps = reference.loaded_step, run.loaded_step
    if arms[1].resumed and not arms[0].resumed and run.loaded_step == 0:
        reasons.append(f"{run.name} loaded a checkpoint, but began again at step 0")
    if arms[0].resumed and None not in steps and steps[0] != steps[1]:
        reasons.append(f"one resumed at step {steps[0]} and the other at step {steps[1]}")
    if reasons:
        return Verdict("no verdict", [f"{reference.name} and {run.name} are not a pair", *reasons])
    if not known:
        return Verdict("skipped", ["the files do not give both runs' settings, so this is on trust"])
    return Verdict("passed")


@dataclass(frozen=True)
class Spread:
    """What is allowed. Without a usable repeat, the defaults."""

    losses: Tolerance = field(default_factory=Tolerance)
    peak_bytes: float = 0.0
    repeats_its_bits: bool | None = None
    drift: Callable[[], Drift] = WITHOUT_CONTROL.copy  # once the order of a sum has parted two runs

    def expects_equal_bits(self, run: Record) -> bool:
        """A repeat knows better than the settings."""
        return run.expected.deterministic if self.repeats_its_bits is None else self.repeats_its_bits

    def tolerance_for(self, reference: Record, run: Record) -> Tolerance:
        probed = reference.has("steps") and run.has("steps")
        exact = probed and self.expects_equal_bits(run)
        tolerance = Tolerance(0, "for runs that repeat their bits") if exact else self.losses
        # Logs do not show whether two runs have parted, and a repeat that is exact says nothing of that.
        if parting(reference, run) if probed else not tolerance.relative and sums_in_another_order(reference, run):
            drifted = Tolerance(self.drift()[LOSS], "for runs that take a sum in another order")
            return max(tolerance, drifted, key=lambda allowed: allowed.relative)
        return tolerance


NO_REPEAT = Spread()


def measure_spread(twin: Record, repeat: Record, arm: Arm) -> tuple[Spread, Verdict]:
    def unusable(*reasons: str) -> tuple[Spread, Verdict]:
        return NO_REPEAT, Verdict("no verdict", list(reasons))

    for verdict in (is_sound(repeat, arm=arm), are_a_pair(twin, repeat, arms=(arm, arm))):
        if verdict.outcome in ("failed", "no verdict"):
            return unusable(f"it is not a sound repeat of {twin.name}", *verdict.details)
    found = agreements(twin, repeat, tolerance=0)
    if not found or max(agreement.last_step for agreement in found) < repeat.start + 2:
        return unusable(f"it shares no loss with {twin.name} beyond the first step")
    in_loss = max(agreement.largest for agreement in found)
    if not MULTIPLE * in_loss <= _WIDEST_TOLERANCE:
        return unusable(f"its losses differ from {twin.name}'s by {in_loss:.1e}, too much to judge anything by")
    in_peak = max((abs(theirs.bytes - ours.bytes) for theirs, ours in readings(twin, repeat)), default=0.0)
    same = None
    if twin.has("steps", "states") and repeat.has("steps", "states") and twin.last_step == repeat.last_step:
        same = not any(run_differences(twin, repeat))

    spread = Spread(Tolerance(MULTIPLE * in_loss, f"{MULTIPLE} times the repeat's spread"), MULTIPLE * in_peak, same)
    seen = f"over {found[0].steps:,} steps, it differs from {twin.name} by up to {in_loss:.1e} in the loss"
    return spread, Verdict("passed", [seen + (f" and {in_mib(in_peak)} in the peak" if in_peak else "")])


@rule("the repeat shows how far a run differs from itself")
def shows_the_spread(twin: Record, repeat: Record, arm: Arm) -> Verdict:
    return measure_spread(twin, repeat, arm)[1]
