"""Memory rules for two runs. The size of a failure is in bytes.

Runs that account for every byte are compared phase by phase, and any others by each rank's whole-run peak.
"""

from collections.abc import Callable
from itertools import islice

from reftrain.checks import peaks
from reftrain.checks.baselines import PEAK_TOLERANCE
from reftrain.checks.differences import largest_difference
from reftrain.checks.drift import parting
from reftrain.checks.equality import resumes_exactly, same_bits
from reftrain.checks.memory import (
    on_each_measured_rank,
    peak_within,
    problem_in,
    steps_of,
    with_alive_at_peak,
    with_load_advice,
)
from reftrain.checks.soundness import NO_REPEAT, Spread
from reftrain.checks.verdict import MOST_LISTED, Problem, Problems, Verdict, failed_if, rule
from reftrain.record.logged import last_in_common
from reftrain.record.model import Phase, Rank, Record, in_mib

PEAK_SHARE_OF_SAVING = 0.95
# A prediction for Megatron knows none of its libraries' caches, so only a gross shortfall is a failure.
_LEAST_SHARE_OF_SAVING = 0.5
_OTHER_BYTES = Verdict("no verdict", ["a record and a log do not measure the same bytes"])


def _comparable_to_the_byte(reference: Record, run: Record, spread: Spread) -> bool:
    """Runs whose bits differ send their tokens to other experts, and their peaks follow."""
    exact = reference.expected.accounts_for_every_byte and run.expected.accounts_for_every_byte
    if not exact or reference.last_step != run.last_step:
        return False
    equality = same_bits if reference.continues == run.continues else resumes_exactly
    return spread.expects_equal_bits(run) or equality(reference, run, spread=spread).passed


def _on_each_pair(reference: Record, run: Record, problems: Callable[[Rank, Rank], Problems], claim: str) -> Verdict:
    others = {rank.rank: rank for rank in reference.ranks}
    same_meter = run.environment["memory"] == reference.environment["memory"]
    if list(others) != [rank.rank for rank in run.ranks] or not same_meter:
        return failed_if(["the runs did not measure the same thing on the same ranks"], claim)
    if not all(steps_of(rank).keys() & steps_of(others[rank.rank]).keys() for rank in run.ranks):
        return failed_if(["the runs have no step in common"], claim)
    return on_each_measured_rank(run, lambda rank: problems(others[rank.rank], rank), claim)


def _phases_below(other: Rank, rank: Rank, margin: int = 0) -> Problems:
    """Like for like where the model runs, or one heavy step would hide an excess in all the other phases."""
    for phase in rank.phases:
        limit = other.peak_bytes
        if phase.name in ("step", "evaluation"):
            limit = max((alike.peak_bytes for alike in other.phases if str(alike) == str(phase)), default=limit)
        yield from peak_within(rank, phase, limit - margin)


def _phase_of(run: Record, reading: peaks.Reading) -> Phase | None:
    """The phase that set a peak, if the probe saw it."""
    phases = (phase for rank in run.ranks if rank.rank == reading.peaks.rank for phase in rank.phases)
    return next((phase for phase in phases if phase.peak_bytes == reading.bytes), None)


def _peaks_below(reference: Record, run: Record, allowance: float, claim: str) -> Verdict:
    pairs = peaks.readings(reference, run)
    if not pairs:
        return Verdict("no verdict", peaks.why_no_readings(reference, run), claim)
    # The repeat's peaks vary with the timing of its steps' collectives, which is no excuse for a load's.
    setters = [phase for theirs, ours in pairs for phase in (_phase_of(reference, theirs), _phase_of(run, ours))]
    if all(phase and phase.name == "load" for phase in setters):
        allowance = 0
    if allowance:
        claim += f", give or take {in_mib(allowance)} for the repeat's spread"

    rerouted = run.expected.routes_tokens and parting(reference, run) and largest_difference(reference, run) > 0
    if rerouted:
        claim += f", or by {PEAK_TOLERANCE:.0%} where the runs routed other tokens"

    def margin(theirs: peaks.Reading, ours: peaks.Reading) -> float:
        phase = _phase_of(run, ours)
        is_routed = rerouted and phase and phase.name in ("step", "evaluation")
        return max(allowance, peaks.rounding(run, theirs, ours), PEAK_TOLERANCE * theirs.bytes if is_routed else 0)

    pairs.sort(key=lambda pair: pair[0].bytes - pair[1].bytes)
    problems = []
    for theirs, ours in pairs:
        if ours.bytes - theirs.bytes > margin(theirs, ours):
            what, phase = peaks.described(reference, theirs, run, ours), _phase_of(run, ours)
            problems.append(with_alive_at_peak(f"{what}; the peak is in the {phase}", phase) if phase else what)
    if problems:
        failure = Verdict("failed", problems[:MOST_LISTED], claim, pairs[0][1].bytes - pairs[0][0].bytes)
        setter = _phase_of(run, pairs[0][1])
        return failure if setter and setter.name != "load" else with_load_advice(failure, run)
    seen = [peaks.described(reference, theirs, run, ours) for theirs, ours in pairs[:MOST_LISTED]]
    return Verdict("passed", [*islice(peaks.reserve_warnings(reference, run), 1), *seen], claim)


def _out_of_memory(reference: Record, run: Record, claim: str) -> Verdict | None:
    theirs, ours = (bool(record.logged and record.logged.ran_out_of_memory) for record in (reference, run))
    comparable = reference.last_step >= peaks.first_telling_step(reference) and run.expected.settings
    if ours and not theirs and comparable:
        return with_load_advice(failed_if([f"{run.name} ran out of memory, and {reference.name} did not"], claim), run)
    if theirs or ours:
        return Verdict("no verdict", [f"{(reference if theirs else run).name} ran out of memory"], claim)
    return None


def _costs_no_memory(reference: Record, run: Record, spread: Spread, claim: str) -> Verdict:
    if reference.has("memory") != run.has("memory"):
        return _OTHER_BYTES
    out_of_memory = _out_of_memory(reference, run, claim)
    if out_of_memory:
        return out_of_memory
    if _comparable_to_the_byte(reference, run, spread):
        return _on_each_pair(reference, run, _phases_below, claim)
    return _peaks_below(reference, run, spread.peak_bytes, claim)


@rule("peak memory with gather never exceeds that without it", needs=["peaks"])
def gather_costs_no_memory(off: Record, on: Record, spread: Spread = NO_REPEAT) -> Verdict:
    return _costs_no_memory(off, on, spread, gather_costs_no_memory.claim)


@rule("a resumed run's peak memory never exceeds the same run's from scratch", needs=["peaks"])
def resume_costs_no_memory(scratch: Record, resumed: Record, spread: Spread = NO_REPEAT) -> Verdict:
    verdict = _costs_no_memory(scratch, resumed, spread, resume_costs_no_memory.claim)
    if verdict.outcome == "failed" and _differs_only_in_activations(scratch, resumed, spread):
        reason = "the load and the bytes at rest are no larger, and the steps, whose losses differ, routed other tokens"
        return Verdict("skipped", [reason])
    return verdict


def _differs_only_in_activations(scratch: Record, resumed: Record, spread: Spread) -> bool:
    """Then the resume has failed its bits, and its memory would be blamed for that a second time."""
    if resumed.expected.accounts_for_every_byte:
        return False
    probed = scratch.has("memory", "steps") and resumed.has("memory", "steps")
    if not (probed and spread.expects_equal_bits(resumed) and largest_difference(scratch, resumed) > 0):
        return False
    for other, rank in zip(scratch.ranks, resumed.ranks, strict=False):
        rest = max(phase.resting_bytes for phase in other.phases) + resumed.largest_parameter_bytes
        for phase in rank.phases:
            if phase.resting_bytes > rest or (phase.name != "step" and phase.peak_bytes > other.peak_bytes):
                return False
    return True


def _saves_in_full(off: Record, on: Record) -> Verdict:
    def problems(other: Rank, rank: Rank) -> Problems:
        expected = on.expected.gather_saving_bytes[rank.rank]
        if not expected:
            yield Problem(0, "nothing is quantized")
        their_steps = steps_of(other)
        for iteration, step in steps_of(rank).items():
            if iteration not in their_steps:
                continue
            saved = their_steps[iteration].resting_bytes - step.resting_bytes
            if saved != expected:
                what = f"gather saves {saved:,} bytes at rest, not {expected:,}"
                yield problem_in(rank, step, what, abs(expected - saved))
        yield from _phases_below(other, rank, margin=int(PEAK_SHARE_OF_SAVING * expected))

    at_rest = "gather saves 2 bytes for each quantized element at rest"
    return _on_each_pair(off, on, problems, f"{at_rest}, and {PEAK_SHARE_OF_SAVING:.0%} of that at the peak")


def _saves_enough(off: Record, on: Record) -> Verdict:
    claim = f"at rest, gather saves at least {_LEAST_SHARE_OF_SAVING:.0%} of the predicted bytes"
    shortfalls: dict[str, float] = {}
    for theirs, ours in peaks.same_ranks(off, on):
        expected = on.expected.gather_saving_bytes[ours.rank]
        latest = last_in_common(theirs.resting, ours.resting)
        if expected > 0 and latest:
            step, their_bytes, our_bytes = latest
            saved = their_bytes - our_bytes
            seen = f"{in_mib(saved)} saved {ours.moment(step)} in {ours.source}; {in_mib(expected)} predicted"
            shortfalls[f"{ours.rank_name}: {seen}"] = _LEAST_SHARE_OF_SAVING * expected - saved
    if not shortfalls:
        reason = "no saving is predicted, or no rank reported its bytes at rest after the same step in both runs"
        return Verdict("skipped", [reason], claim)
    problems = [seen for seen, shortfall in shortfalls.items() if not shortfall <= 0]
    if problems:
        return Verdict("failed", problems[:MOST_LISTED], claim, max(shortfalls.values()))
    return Verdict("passed", list(shortfalls)[:MOST_LISTED], claim)


@rule("gather saves the predicted bytes", needs=["saving"])
def gather_saves_memory(off: Record, on: Record, spread: Spread = NO_REPEAT) -> Verdict:
    """A flag that does nothing costs no memory either."""
    if off.has("memory") != on.has("memory"):
        return _OTHER_BYTES
    return _saves_in_full(off, on) if _comparable_to_the_byte(off, on, spread) else _saves_enough(off, on)
