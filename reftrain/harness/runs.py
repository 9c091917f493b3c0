"""Runs that several tests need, each made once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from reftrain.config.launch import read_job
from reftrain.errors import ReftrainError, RunError
from reftrain.harness.ranks import run_ranks
from reftrain.harness.start import prepare
from reftrain.record import Record, read_record

if TYPE_CHECKING:
    from reftrain.train.events import Listener

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Runs:
    """Each run has a folder under `root`, with its record and its ranks' logs. xdist's workers share them."""

    root: Path

    def get(self, name: str, arguments: Sequence[object], *observers: Callable[[], "Listener"]) -> Record:
        """`arguments` are those of `reftrain train`. They are used only the first time that `name` is asked for."""
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        record, failure = folder / "record.json", folder / "failure.txt"
        with FileLock(folder / "lock"):
            if not (record.exists() or failure.exists()):
                try:
                    job = read_job([*map(str, arguments), "--record", str(record)], environment={})
                    ranks = job.spec.parallel.ranks
                    run_ranks(prepare(job, observers), ranks, logs=folder, timeout=_TIMEOUT_SECONDS)
                except ReftrainError as error:
                    failure.write_text(str(error))
        if failure.exists():
            raise RunError(f"the run {name} broke (logs in {folder}): {failure.read_text()}")
        return read_record(record)
