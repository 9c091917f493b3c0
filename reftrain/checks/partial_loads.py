"""Loads that leave the optimizer out: --finetune and --no-load-optim."""

from collections.abc import Iterator

from reftrain.checks.cases import Case
from reftrain.checks.differences import at, moment, samples_of
from reftrain.checks.verdict import Verdict, failed_if, off_by, rule
from reftrain.record.model import Record, State, sketch_error

# A load without the masters reads bf16 weights, which are within 2^-8 of the masters.
# The factor of four is for the estimate. Masters that were built from FP8 weights are off by about 2^-5.
_BF16_ROUNDING = 2**-6


def _state_problems(saved: State, loaded: State, *, exactly: bool) -> Iterator[str]:
    for name, digest in saved.tensors.items():
        if name.startswith("exp_avg"):
            if any(loaded.sketches.get(name, ())):
                yield f"{name} is not zero"
        elif name not in loaded.tensors:
            yield f"{name} is missing"
        elif loaded.tensors[name] != digest:
            error = sketch_error(loaded.sketches[name], saved.sketches[name])
            if exactly or not error <= _BF16_ROUNDING:
                yield f"{name} differs from the saved one {off_by(error)}"


@rule(
    "a load without the optimizer takes the saved weights, and starts the optimizer and the schedule afresh",
    needs=["steps", "states", "save", "load", "features"],
)
def loads_only_the_weights(saver: Record, run: Record, case: Case) -> Verdict:
    assert case.loads
    saved, loaded = saver.state("save", case.loads[1]), run.state("load")
    if saved is None or loaded is None or not run.steps:
        return failed_if(["it takes one run that saves, and one that loads and then steps"])

    def load_problems() -> Iterator[str]:
        for counter, expected in {"iteration": case.start, "optimizer_steps": 0, "scheduled_samples": 0}.items():
            if loaded.progress.get(counter) != expected:
                yield f"{counter} is {loaded.progress.get(counter)}, not {expected}"
        yield from _state_problems(saved, loaded, exactly=run.expected.loads_weights_from_masters)

    def first_step_problems() -> Iterator[str]:
        rate, first_rate = run.steps[0].learning_rate, saver.steps[0].learning_rate
        if rate != first_rate:
            yield f"the learning rate is {rate}, and {first_rate} after a run's first step"
        if samples_of(run, run.steps[0].iteration) != samples_of(saver, case.start + 1):
            yield f"its samples are not those of step {case.start + 1}"

    problems = [*at(moment(run, "load", loaded.iteration), load_problems())]
    problems += at(moment(run, "step", run.steps[0].iteration), first_step_problems())
    return failed_if(problems)
