"""One record from all of a run's files. Each rank may have a log of its own, and TensorBoard knows what logs do not."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

from reftrain.errors import InputError
from reftrain.record.logged import Logged, Losses
from reftrain.record.model import Record
from reftrain.subjects.megatron.logs.arguments import UNDER_TEST, Arguments
from reftrain.subjects.megatron.releases.known import counts_first_loss_twice


def several_runs(folder: Path, first: Record, second: Record) -> InputError:
    return InputError(
        f"{folder} holds more than one run: {first.name} and {second.name}. Give one run's file or folder"
    )


def _are_rivals(ours: Losses, theirs: Losses) -> bool:
    pairs = zip(ours.values, theirs.values, strict=False)
    same = len(ours.values) == len(theirs.values) and all(repr(our) == repr(their) for our, their in pairs)
    return ours.source == theirs.source and not same


def _are_other_runs(first: Record, second: Record) -> bool:
    ours, theirs = Arguments(first.spec).deciding(), Arguments(second.spec).deciding()
    # Megatron itself changes some of the arguments under test as it starts, but never this one.
    compared = ours.keys() & theirs.keys() - (UNDER_TEST.keys() - {"fp8_param_gather"})
    if any(None not in (ours[name], theirs[name]) and ours[name] != theirs[name] for name in compared):
        return True
    return any(_are_rivals(*pair) for pair in product(first.losses, second.losses))


def merged(folder: Path, files: Sequence[Record]) -> Record:
    """Each of the `files` is named by its path."""
    for first, second in combinations([file for file in files if file.losses or file.spec], 2):
        if _are_other_runs(first, second):
            raise several_runs(folder, first, second)
    arguments, whole = Arguments(), Logged()
    for file in files:
        part = file.logged or Logged()
        known = {name: value for name, value in arguments.items() if value != "None"}
        arguments.update(file.spec | known)
        whole.losses += part.losses
        whole.peaks += part.peaks
        whole.notes += part.notes
        # One rank's own cause says more than what its peers then report.
        whole.crash = part.crash if part.ran_out_of_memory else whole.crash or part.crash
        whole.not_finite = whole.not_finite or part.not_finite
        whole.load_fix |= part.load_fix
        if part.resumed is not None and whole.loaded_step is None:
            whole.resumed, whole.loaded_step = part.resumed, part.loaded_step
        if part.finished is not None:
            whole.finished = whole.finished or part.finished
    record = replace(Record.of_logs(arguments, whole), name=str(folder))
    _complete(whole, arguments, record.last_step)
    return record


def _complete(logged: Logged, arguments: Arguments, last_step: int) -> None:
    """Add what follows from all the files together."""
    for losses in logged.losses:
        if losses.averaged:
            losses.interval = arguments.count("log_interval")
            losses.first_counted_twice |= counts_first_loss_twice(arguments)
    first_step = min((losses.first_step for losses in logged.losses), default=None)
    if logged.resumed is None and (first_step == 1 or arguments.get("load") == "None"):
        logged.resumed = False
    timeline = arguments.timeline()
    if timeline and not logged.finished:
        end = timeline.end_after(logged.loaded_step or 0)
        logged_all = any(losses.values.last_step + losses.steps_apart() > end for losses in logged.losses)
        if last_step >= end or (logged_all and logged.finished is None):
            logged.finished = True
        elif not (arguments.count("exit_duration_in_mins") or arguments.switch("exit_signal_handler")):
            logged.finished = False
