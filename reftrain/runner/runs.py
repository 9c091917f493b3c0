"""Runs that several tests need, each made once."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from reftrain.errors import ReftrainError, RunError
from reftrain.record.model import Record
from reftrain.record.stored import read_record


def make_once(folder: Path, make: Callable[[], None]) -> None:
    """The first to ask makes the run, and the others wait. A failure is remembered too."""
    folder.mkdir(parents=True, exist_ok=True)
    ending = folder / "ending"
    with FileLock(folder / "lock"):
        if not ending.exists():
            try:
                make()
                ending.write_bytes(pickle.dumps(None))
            except ReftrainError as error:
                ending.write_bytes(pickle.dumps(error))
    failure = pickle.loads(ending.read_bytes())
    if failure:
        raise RunError(f"the run {folder.name} broke: {failure}") from failure


class Runs:
    """Each run has a folder under `root`, with its record and its ranks' logs. xdist's workers share them."""

    def __init__(self, root: Path, with_expectations: Callable[[Record], Record]) -> None:
        self.root = root
        self._with_expectations = with_expectations
        self._read: dict[str, Record] = {}

    def path(self, name: str) -> Path:
        return self.root / name / "record.json"

    def any_has_ended_well(self) -> bool:
        return any(self.root.glob("*/record.json"))

    def once(self, name: str, make: Callable[[Path], None]) -> Record:
        """`make` writes the record."""
        if name in self._read:
            return self._read[name]
        make_once(self.root / name, lambda: make(self.path(name)))
        self._read[name] = self._with_expectations(replace(read_record(self.path(name)), name=name))
        return self._read[name]
