"""Kills a rank in the middle of a save, and sees that the job resumes with the same bits."""

import os
import shutil
import signal
import statistics
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reftrain.errors import RunError
from reftrain.subjects.reference.subject import ReferenceRuns
from reftrain.trainer.checkpoint.folders import TRACKER
from reftrain.trainer.checkpoint.tensors import Saver
from reftrain.trainer.events import Listener

FLAGS = """--device cpu --ranks 2 --expert-model-parallel-size 2 --num-layers 1 --hidden-size 16 --num-experts 2
    --moe-ffn-hidden-size 8 --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-topk 1
    --seq-length 8 --train-iters 3 --eval-iters 0 --save-interval 1"""
FILE_OPERATIONS = {"os.rename", "os.remove", "os.rmdir"}


@dataclass(frozen=True)
class Kill:
    asynchronous: bool
    replacing: bool
    rank: int = 0
    share_of_save: float = 0.0  # of a save's usual time
    operation: int | None = None  # or else, how many of the rank's file operations go through


class _Timer(Listener):
    def __init__(self, times: Path) -> None:
        self._times, self._started = times, 0.0

    def phase_started(self, trainer: Any, name: str) -> None:
        self._started = time.monotonic()

    def saved(self, trainer: Any, iteration: int) -> None:
        with self._times.open("a") as file:
            print(time.monotonic() - self._started, file=file)


class _Killer(Listener):
    def __init__(self, kill: Kill, save_seconds: float) -> None:
        self._left, write = kill.operation, Saver._write
        self._writer: int | None = None

        def doomed(*arguments: Any) -> int:
            if kill.operation is None:
                threading.Timer(kill.share_of_save * save_seconds, self._die).start()
            else:
                self._writer = threading.get_ident()
            return write(*arguments)

        if int(os.environ["RANK"]) == kill.rank:
            Saver._write = doomed
            sys.addaudithook(self._count)

    def _count(self, event: str, arguments: Any) -> None:
        if event in FILE_OPERATIONS and threading.get_ident() == self._writer and self._left is not None:
            if self._left == 0:
                self._die()
            self._left -= 1

    def _die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def finished(self, trainer: Any) -> None:
        if self._writer is not None:
            self._die()  # its saves had fewer operations
        signal.pause()


class Trials:
    """Each starts from the first checkpoint of one undisturbed run, and is killed on its way to the second."""

    def __init__(self, folder: Path) -> None:
        self._runs, self._whole, times = ReferenceRuns(folder), folder / "whole", folder / "times.txt"
        self._reference = self._runs.get("reference", [*FLAGS.split(), "--save", self._whole], partial(_Timer, times))
        self._save_seconds = statistics.median(map(float, times.read_text().split()))

    def run(self, name: str, kill: Kill) -> str:
        """Says what the kill left. Raises if anything was lost."""
        root, latest = self._runs.root / name / "checkpoints", 2 if kill.replacing else 1
        for folder in sorted(self._whole.glob("iter_*"))[:latest]:
            shutil.copytree(folder, root / folder.name)
        (root / TRACKER).write_text(str(latest))
        flags = [*FLAGS.split(), "--save", root, "--load", root, *["--async-save"] * kill.asynchronous]
        try:
            self._runs.get(f"{name}/killed", [*flags, "--ckpt-step", 1], partial(_Killer, kill, self._save_seconds))
        except RunError as error:
            if f"rank {kill.rank} was killed" not in str(error):
                raise
        tracked = int((root / TRACKER).read_text())
        left = " ".join(path.name.removeprefix("iter_000000") for path in sorted(root.glob("iter_*")))

        resumed = self._runs.get(f"{name}/resumed", flags)
        loaded, saved = resumed.state("load"), self._reference.state("save", tracked)
        assert loaded, f"{kill}: the job started from scratch"
        assert tracked >= latest, f"{kill}: the tracker went back to {tracked}"
        assert saved
        assert loaded.digest == saved.digest, f"{kill}: another state was loaded than was saved"
        assert resumed.state_digest == self._reference.state_digest, f"{kill}: the run ended in another state"
        assert tracked == 3 or not list(root.glob("iter_*.*")), f"{kill}: the next save did not tidy up"
        return f"folders {left}; resumed from {tracked}"
