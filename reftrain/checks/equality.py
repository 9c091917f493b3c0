"""The rules that ask for equal bits: between arms, across a resume, and around evaluations and saves."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

from reftrain.checks.cases import Case
from reftrain.checks.differences import at, largest_difference, moment, run_differences, samples_of, state_differences
from reftrain.checks.drift import NORM, beyond_rounding, parting, state_drift, step_drifts, without_numbers
from reftrain.checks.soundness import NO_REPEAT, Spread
from reftrain.checks.verdict import Verdict, failed_if, failed_with, off_by, rule
from reftrain.record.model import Record, State, phase_title, sketch_error

# An evaluation moves this counter, and may move nothing else.
_VALIDATED = "consumed_validation_samples"

# A load without the masters reads bf16 weights, which are within 2^-8 of the masters.
# The factor of four is for the estimate. Masters that were built from FP8 weights are off by about 2^-5.
_BF16_ROUNDING = 2**-6


def _largest(errors: Collection[float]) -> float:
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=math.inf)


def _judged(reference: Record, run: Record, spread: Spread, differences: list[str]) -> Verdict:
    """The size of a failure is the largest relative difference in the loss. Adam hides a gradient's scale from that."""
    if reference.last_step != run.last_step:
        return Verdict("no verdict", [f"one run ends at step {reference.last_step}, the other at {run.last_step}"])
    equal_anyway = not differences and spread.repeats_its_bits is None
    if not (equal_anyway or spread.expects_equal_bits(run)):
        return Verdict("skipped", ["this trainer does not repeat its own bits; --deterministic-mode may help"])
    verdict = failed_if(differences, size=largest_difference(reference, run))
    norm_errors = [drift[NORM] for drift in step_drifts(reference, run).values()]
    return replace(verdict, norm_error=_largest(norm_errors)) if differences else verdict


def _equal_but_for_rounding(reference: Record, run: Record, spread: Spread, after: int = 0) -> Verdict:
    """Equal bits are asked for until a sum that is taken in another order parts the runs."""
    parted = parting(reference, run) if spread.repeats_its_bits is not False else None
    theirs, ours = reference, run
    if parted:
        theirs, ours = (without_numbers(record, parted.iteration) for record in (reference, run))
    differences: list[str] = []
    # If another run wrote the checkpoint, this one may have no digests of that step.
    at_start = theirs.state("save", after) or theirs.state("step", after)
    if at_start and run.has("load"):
        differences += at(moment(run, "load", after), state_differences(at_start, ours.state("load")))
    differences += run_differences(theirs, ours, after)
    if parted is None:
        return _judged(reference, run, spread, differences)
    differences += beyond_rounding(reference, run, parted, spread.drift)
    verdict = _judged(reference, run, spread, differences)
    where = phase_title(parted.event, parted.iteration)
    return replace(verdict, claim=f"the runs have equal bits until a sum's order parts them ({where}), then stay close")


@rule("losses, gradient norms, state and weights equal the gather-off run's bit for bit", needs=["steps", "states"])
def same_bits(reference: Record, run: Record, spread: Spread = NO_REPEAT) -> Verdict:
    return _equal_but_for_rounding(reference, run, spread)


@rule("a resumed run equals an uninterrupted one bit for bit", needs=["steps", "states"])
def resumes_exactly(uninterrupted: Record, resumed: Record, spread: Spread = NO_REPEAT) -> Verdict:
    if not resumed.resumed:
        return failed_if(["the run loaded no checkpoint"])
    return _equal_but_for_rounding(uninterrupted, resumed, spread, after=resumed.start)


@rule("the loaded state equals the saved state bit for bit", needs=["states", "save", "load"])
def loads_what_was_saved(saver: Record, resumed: Record) -> Verdict:
    """If only values differ, the size of a failure is the relative error of all the masters, or of all of a moment."""
    loaded = resumed.state("load")
    if loaded is None:
        return failed_if(["the run loaded no checkpoint"])
    saved, size = saver.state("save", loaded.iteration), None
    if saved and saved.progress == loaded.progress and saved.tensors.keys() == loaded.tensors.keys():
        size = _largest(state_drift(saved, loaded).values()) or None  # it is 0 if only the expert bias differs
    return failed_if(at(moment(resumed, "load", loaded.iteration), state_differences(saved, loaded)), size=size)


@rule("the first masters are the same in every precision", needs=["states"])
def same_start(reference: Record, run: Record) -> Verdict:
    return failed_if(at("build", state_differences(reference.state("build"), run.state("build"))))


def _without_validated(state: State) -> State:
    return replace(state, progress={name: count for name, count in state.progress.items() if name != _VALIDATED})


def _without_evaluations(run: Record) -> Record:
    return replace(run, evaluations=[], states=[_without_validated(state) for state in run.states])


@rule("evaluations and saves change nothing that follows", needs=["steps", "states", "evaluation", "save"])
def unmoved_by_interludes(quiet: Record, run: Record, spread: Spread = NO_REPEAT) -> Verdict:
    """`quiet` is `run` without its evaluations and saves."""
    if quiet.phases("evaluation") or quiet.phases("save") or not (run.phases("evaluation") or run.phases("save")):
        return failed_if(["it takes one run that evaluates or saves, and one that does neither"])
    differences = run_differences(_without_evaluations(quiet), _without_evaluations(run))
    return _judged(quiet, run, spread, list(differences))


@rule("an evaluation or a save leaves the state as it found it", needs=["states", "evaluation", "save"])
def interludes_keep_the_state(run: Record) -> Verdict:
    problems = [] if run.state("step") else ["the run has no state after a step"]
    for before, state in pairwise(map(_without_validated, run.states)):
        if state.event in ("evaluation", "save"):
            problems += at(moment(run, state.event, state.iteration), state_differences(before, state))
    return failed_if(problems)


def _state_problems(saved: State, loaded: State, *, exactly: bool) -> Iterator[tuple[str, float | None]]:
    for name, digest in saved.tensors.items():
        if name.startswith("exp_avg"):
            if any(loaded.sketches.get(name, ())):
                yield f"{name} is not zero", None
        elif name not in loaded.tensors:
            yield f"{name} is missing", None
        elif loaded.tensors[name] != digest:
            error = sketch_error(loaded.sketches[name], saved.sketches[name])
            if exactly or not error <= _BF16_ROUNDING:
                yield f"{name} differs from the saved one {off_by(error)}", error


@rule(
    "a load without the optimizer takes the saved weights, and starts the optimizer and the schedule afresh",
    needs=["steps", "states", "save", "load", "features"],
)
def loads_only_the_weights(saver: Record, run: Record, case: Case) -> Verdict:
    """The size of a failure is the largest relative error of a tensor."""
    assert case.loads
    saved, loaded = saver.state("save", case.loads[1]), run.state("load")
    if saved is None or loaded is None or not run.steps:
        return failed_if(["it takes one run that saves, and one that loads and then steps"])

    def load_problems() -> Iterator[str]:
        for counter, expected in {"iteration": case.start, "optimizer_steps": 0, "scheduled_samples": 0}.items():
            if loaded.progress.get(counter) != expected:
                yield f"{counter} is {loaded.progress.get(counter)}, not {expected}"

    def first_step_problems() -> Iterator[str]:
        rate, first_rate = run.steps[0].learning_rate, saver.steps[0].learning_rate
        if rate != first_rate:
            yield f"the learning rate is {rate}, and {first_rate} after a run's first step"
        if samples_of(run, run.steps[0].iteration) != samples_of(saver, case.start + 1):
            yield f"its samples are not those of step {case.start + 1}"

    load = moment(run, "load", loaded.iteration)
    of_tensors = _state_problems(saved, loaded, exactly=run.expected.loads_weights_from_masters)
    problems: dict[str, float | None] = dict.fromkeys(at(load, load_problems()))
    problems |= {f"{load}: {problem}": error for problem, error in of_tensors}
    problems |= dict.fromkeys(at(moment(run, "step", run.steps[0].iteration), first_step_problems()))
    return failed_with(problems)
