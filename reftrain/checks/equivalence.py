"""The rules of Equivalent: from the same weights and batch, two runs must give the same numbers, but for rounding."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from reftrain.checks.variants import Precision
from reftrain.checks.verdict import Verdict, failed_if, off_by, rule
from reftrain.record.model import Record, State, relative, relative_error

# Relative errors. docs/measurements.md has the noise that was measured under each.
TOLERANCES: dict[Precision, float] = {"fp32": 3e-5, "recipe": 3e-5, "bf16": 0.15, "fp8": 0.3}
BF16_ROUNDING = 2**-6  # of one value, times four for the estimate
# The loss and the norm are sums, in which rounding cancels. With clipping, only the norm shows a common factor.
_SHARE_OF_SUMS = 0.1
_TIMES_THE_CONTROL = 2.5  # two runs each round, and both errors are estimates
_NO_ROUNDING = 0.9  # a gradient of zero is off by 1
# Some gradients, such as that of a bias on the keys, are zero but for rounding.
_FLOOR = 1e-3  # of the largest tensor of the kind
# These runs have no momentum, so Adam's first moment is the clipped gradient.
_KINDS = {"exp_avg.": "the gradient of ", "master.": "the updated weight "}
_LOSS, _NORM, _COPIES = "loss", "gradient norm", "copies"
_SQUARES = "exp_avg_sq."  # which say nothing new


class Difference(NamedTuple):
    of: str  # a tensor's name, or one of the three above
    error: float
    text: str

    def is_beyond(self, tolerance: float) -> bool:
        """Copies are made from the same bytes, so no precision gives them more room."""
        sharp = min(tolerance, TOLERANCES["fp32"])
        for_sums = max(sharp, _SHARE_OF_SUMS * tolerance)
        return self.error > {_LOSS: for_sums, _NORM: for_sums, _COPIES: sharp}.get(self.of, tolerance)


def _title(name: str) -> str:
    return next((title + name.removeprefix(kind) for kind, title in _KINDS.items() if name.startswith(kind)), name)


def _tensor_errors(expected: State, found: State) -> dict[str, float]:
    """Of the tensors that both have."""
    sizes = {name: math.hypot(*sketch) for name, sketch in expected.sketches.items()}
    floors = {
        kind: _FLOOR * max((sizes[name] for name in sizes if name.startswith(kind)), default=0) for kind in _KINDS
    }
    errors = {}
    for name in sorted(expected.sketches.keys() & found.sketches.keys()):
        if not name.startswith(_SQUARES):
            floor = next((floor for kind, floor in floors.items() if name.startswith(kind)), 0)
            errors[name] = relative(math.dist(found.sketches[name], expected.sketches[name]), max(sizes[name], floor))
    return errors


def _tensor_differences(expected: State, found: State) -> Iterator[Difference]:
    for name in sorted(expected.sketches.keys() ^ found.sketches.keys()):
        yield Difference(name, math.inf, f"only one of the runs has {_title(name)}")
    for name, error in _tensor_errors(expected, found).items():
        yield Difference(name, error, f"{_title(name)} differs {off_by(error)}")


def differences(plain: Record, run: Record) -> list[Difference]:
    """From the plainest form in the last step, and then between copies."""
    expected, found = plain.steps[-1], run.steps[-1]
    sized: list[Difference] = []
    for title, ours, theirs in (
        (_LOSS, found.lm_loss, expected.lm_loss),
        (_NORM, found.grad_norm, expected.grad_norm),
    ):
        error = relative_error(ours, theirs)
        sized.append(Difference(title, error, f"the {title} is {ours:.7g}, not {theirs:.7g} (off by {error:.1e})"))
    sized += _tensor_differences(plain.states[-1], run.states[-1])
    copies = [
        Difference(
            _COPIES, error, f"the copies of {_title(name)} differ by {error:.1e} of its norm, at step {state.iteration}"
        )
        for state in run.states
        for name, error in state.unequal_copies.items()
        if not name.startswith(_SQUARES)
    ]
    return _largest_first(sized) + _largest_first(copies)


def differing_gradients(plain: Record, run: Record, tolerance: float) -> set[str]:
    errors = _tensor_errors(plain.states[-1], run.states[-1])
    return {name for name, error in errors.items() if name.startswith("exp_avg.") and not error <= tolerance}


def _largest_first(found: list[Difference]) -> list[Difference]:
    """A NaN is the largest of all."""
    sized = (one._replace(error=math.inf) if math.isnan(one.error) else one for one in found)
    return sorted(sized, key=lambda one: -one.error)


def is_rounding(fine: Record, plain: Record, run: Record, tolerance: float) -> bool:
    """Rounding grows with a model's depth. `fine`, the plainest form in a finer precision, shows it for each tensor."""
    noise = {one.of: one.error for one in differences(fine, plain) if one.of != _COPIES}
    too_large = (one for one in differences(plain, run) if one.is_beyond(tolerance))
    return all(one.error <= min(_TIMES_THE_CONTROL * noise.get(one.of, 0), _NO_ROUNDING) for one in too_large)


@rule(
    "the loss, the gradients and the update are those of the plainest form, and copies are equal",
    needs=["steps", "states"],
)
def is_equivalent(plain: Record, run: Record, tolerance: float) -> Verdict:
    """The size of a failure is the largest relative error."""
    if not (run.steps and plain.steps and run.steps[-1].iteration == plain.steps[-1].iteration):
        return failed_if(["the runs did not end at the same step"])
    if not any(name.startswith("exp_avg.") and any(sketch) for name, sketch in plain.states[-1].sketches.items()):
        return Verdict("no verdict", ["no gradient reached Adam in the plainest form"])
    found = differences(plain, run)
    largest = max(one.error for one in found)
    problems: dict[str, float | None] = {one.text: one.error for one in found if one.is_beyond(tolerance)}
    if not problems:
        return Verdict("passed", [f"the largest error is {largest:.1e}, and {tolerance:g} is allowed"], size=largest)
    norm_error = next(one.error for one in found if one.of == _NORM)
    return Verdict("failed", list(problems), size=largest, norm_error=norm_error, sizes=problems)


def tensor_by_tensor(ours: Verdict, theirs: Verdict, tolerance: float, about: str) -> Iterator[tuple[Verdict, Verdict]]:
    """Two failures, narrowed to each thing that differs in ours. One tensor's error must not excuse another's."""

    def topic(problem: str) -> str:
        return re.split(" (?:is|differs?) ", problem)[0]

    known: dict[str, float] = {}
    for problem, error in theirs.sizes.items():
        known[topic(problem)] = max(error or 0, known.get(topic(problem), 0))
    for problem, error in ours.sizes.items() if known else ():
        narrowed = replace(ours, details=[f"{about}: {problem}"], size=error, sizes={problem: error})
        yield narrowed, replace(theirs, size=known.get(topic(problem), tolerance))


@rule("a resume restores every random state, and so repeats the dropout", needs=["steps", "states"])
def resumes_its_randomness(saver: Record, resumed: Record, tolerance: float) -> Verdict:
    saved, loaded = saver.state("save"), resumed.state("load")
    if saved is None or loaded is None:
        return failed_if(["it takes one run that saves, and one that loads"])
    lost = [
        f"{name} is not the one that was saved"
        for name in saved.random
        if loaded.random.get(name) != saved.random[name]
    ]
    return failed_if(lost) if lost else is_equivalent.function(saver, resumed, tolerance)


same_numbers = replace(
    is_equivalent, claim="from the same weights, the loss, the gradients and the update are those of the other Megatron"
)
