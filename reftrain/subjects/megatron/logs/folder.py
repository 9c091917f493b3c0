"""From a file, or a folder of one run's files, to that run's record.

Each rank may have a log of its own, and TensorBoard knows what logs do not.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

from reftrain.errors import InputError
from reftrain.files import open_text, read_json_object, without_colours
from reftrain.record.logged import Logged, Losses
from reftrain.record.model import Record
from reftrain.record.stored import read_record
from reftrain.subjects.megatron.logs.arguments import UNDER_TEST, Arguments
from reftrain.subjects.megatron.logs.events import is_event_file, is_golden, read_events, read_golden
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.releases.known import release_of_dump

_KINDS = "a record, a Megatron log, a TensorBoard file or golden values"
_IN_A_FOLDER = re.compile(r"tfevents|\.(json|log|out|err|txt)$|^(std(out|err)|log$)", re.IGNORECASE)
_NAMED_AS_A_RUN = re.compile(r"record|golden")
_JSON_OBJECT = re.compile(r'\s*\{\s*("|\})(?![^\n]*\}\s*\n\s*\S)')  # and not the first of many lines
_MOST_FILES = 20_000


def read_files(path: Path) -> Record:
    """It is named by its path. A record that the probe left outranks everything else."""
    try:
        paths = [file for file in _files(path) if not _is_other_json(file)] if path.is_dir() else [path]
        files = [replace(_read_file(file), name=str(file)) for file in paths]
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    probed = [file for file in files if file.environment or not file.logged]
    if len(probed) > 1:
        raise _several_runs(path, *probed[:2])
    if probed:
        return probed[0]
    telling = [file for file in files if file.losses or file.peaks or file.spec or (file.logged and file.logged.crash)]
    if not telling:
        raise InputError(f"{path} has no losses, memory figures or arguments; a run is {_KINDS}, or a folder of them")
    return _merged(path, telling)


def _files(folder: Path) -> Iterator[Path]:
    seen = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "iter_")))
        if (seen := seen + len(names) + 1) > _MOST_FILES:
            raise InputError(f"{folder} has more than {_MOST_FILES:,} files; give one run's own folder")
        files = (Path(parent, name) for name in sorted(names) if _IN_A_FOLDER.search(name) and name[0] != ".")
        yield from (file for file in files if file.is_file() and file.stat().st_size)


def _is_other_json(path: Path) -> bool:
    """A run's folder may also hold a tokenizer, a profile or a report."""
    if path.suffix.lower() != ".json" or _NAMED_AS_A_RUN.search(path.name):
        return False
    with open_text(path, errors="replace") as file:
        return not re.search(r'"(state_digest|start_step)"\s*:', without_colours(file.read(2**16)))


def _read_file(path: Path) -> Record:
    if not path.is_file() and path.exists():  # a pipe can be read only once
        return read_log(path)
    with path.open("rb") as raw:
        if is_event_file(raw.read(12)) or "tfevents" in path.name:
            return read_events(path)
    with open_text(path, errors="replace") as file:
        if path.suffix.lower() != ".json" and not _JSON_OBJECT.match(without_colours(file.read(2**16))):
            return read_log(path)
    if is_golden(fields := read_json_object(path)):
        return read_golden(path, fields)
    if fields.keys() & {"state_digest", "ranks"}:
        return read_record(path)
    raise InputError(f"{path} is neither a record nor golden values with a loss or a peak for each step")


def _several_runs(folder: Path, first: Record, second: Record) -> InputError:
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


def _merged(folder: Path, files: Sequence[Record]) -> Record:
    """Each of the `files` is named by its path."""
    for first, second in combinations([file for file in files if file.losses or file.spec], 2):
        if _are_other_runs(first, second):
            raise _several_runs(folder, first, second)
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
        whole.out_of_memory = whole.out_of_memory or part.out_of_memory
        whole.not_finite = whole.not_finite or part.not_finite
        whole.load_fix |= part.load_fix
        whole.versions |= part.versions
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
            losses.first_counted_twice |= release_of_dump(arguments).counts_first_loss_twice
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
