"""Bit-for-bit equality of runs. Whatever is missing or NaN counts as different."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from reftrain.checks.verdict import Verdict
from reftrain.record import Record, State


def _differences(where: str, expected: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    for name in {**expected, **found}:
        ours, theirs = found.get(name, "missing"), expected.get(name, "missing")
        if ours != theirs or ours != ours:
            yield f"{where}: {name} is {ours}, not {theirs}"


def _state_differences(where: str, expected: State | None, found: State | None) -> Iterator[str]:
    if expected is None or found is None:
        yield f"{where}: one of the runs has no such state"
    else:
        yield from _differences(where, expected.progress | expected.tensors, found.progress | found.tensors)


def _run_differences(reference: Record, run: Record, after: int) -> Iterator[str]:
    expected = {step.iteration: step for step in reference.steps if step.iteration > after}
    if not expected or [step.iteration for step in run.steps] != list(expected):
        yield f"it ran steps {[step.iteration for step in run.steps]}, not {list(expected)}"
    for step in run.steps:
        if step.iteration in expected:
            yield from _differences(f"step {step.iteration}", asdict(expected[step.iteration]), asdict(step))

    def evaluations(record: Record) -> dict[str, float]:
        return {
            f"the {'closing ' if one.final else ''}{one.part} loss at step {one.iteration}": one.lm_loss
            for one in record.evaluations
            if one.iteration > after
        }

    yield from _differences("evaluation", evaluations(reference), evaluations(run))
    for state in run.states:
        if state.event == "save" and (saved := reference.state("save", state.iteration)):
            yield from _state_differences(f"saved at step {state.iteration}", saved, state)
    yield from _state_differences("final state", reference.state("end"), run.state("end"))
    if len(run.ranks) != len(reference.ranks):
        yield f"it has {len(run.ranks)} ranks, not {len(reference.ranks)}"
    for ours, theirs in zip(run.ranks, reference.ranks, strict=False):
        yield from _differences(f"final weights on rank {ours.rank}", theirs.weights, ours.weights)


def same_bits(reference: Record, run: Record) -> Verdict:
    claim = "losses, gradient norms, state and weights equal the baseline's bit for bit"
    return Verdict(claim, list(_run_differences(reference, run, after=0)))


def loads_what_was_saved(saver: Record, resumed: Record) -> Verdict:
    claim = "the loaded state equals the saved state bit for bit"
    if (loaded := resumed.state("load")) is None:
        return Verdict(claim, ["the run loaded no checkpoint"])
    saved = saver.state("save", loaded.iteration)
    return Verdict(claim, list(_state_differences(f"loaded at step {loaded.iteration}", saved, loaded)))


def resumes_exactly(uninterrupted: Record, resumed: Record) -> Verdict:
    problems = loads_what_was_saved(uninterrupted, resumed).problems
    if loaded := resumed.state("load"):
        problems += _run_differences(uninterrupted, resumed, after=loaded.iteration)
    return Verdict("a resumed run equals an uninterrupted one bit for bit", problems)
