"""Runs traces, as many at once as there are cores, and remembers what they found."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from reftrain.errors import InputError, RunError
from reftrain.files import make_folder
from reftrain.report.terminal import ShowProgress
from reftrain.runner.supervisor import POLL_SECONDS, Supervisor
from reftrain.subjects.megatron.fit import inputs
from reftrain.subjects.megatron.fit.traces import CHECKPOINTS, OUTCOME, Failure, Outcome, Trace, read_outcome
from reftrain.subjects.megatron.rank.main import Command, InRank
from reftrain.subjects.megatron.rank.start import Emulation
from reftrain.subjects.megatron.releases.sources import cache_folder

_MOST_AT_ONCE = 8  # each takes some hundreds of megabytes
_KEPT_SECONDS = 30 * 24 * 3600  # after a trace's last use
_STAMP = "stamp"


def traces_folder() -> Path:
    return cache_folder() / "traces"


class Tracing:
    """`folders` go on the ranks' path. Megatron is imported only if some trace is not in the cache.

    Each trace is made, or copied, in a scratch folder, so several commands can share the cache.
    """

    def __init__(self, folders: Sequence[Path], gpu: str, exported: Mapping[str, str]) -> None:
        self._root, self._gpu, self._exported = traces_folder(), gpu, exported
        make_folder(self._root, "the cache (REFTRAIN_CACHE moves it)")
        self._lock = FileLock(f"{self._root}.lock")
        self._folders: dict[Trace, Path] = {}
        self._outcomes: dict[Trace, Outcome] = {}
        self._peers: dict[tuple[Trace, int], Trace] = {}
        self._heaviest: dict[Trace, Trace] = {}
        self._stamps: dict[Trace, str | None] = {}
        with ExitStack() as held, self._lock:
            self._remove_leftovers()
            self._scratch = Path(tempfile.mkdtemp(prefix="partial-", dir=self._root))
            held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            held.enter_context(FileLock(self._scratch / "lock"))
            preparations: list[Callable[[], object]] = [
                inputs.install,
                InRank(f"{__package__}.stand_ins:prepare", (gpu,)),
            ]
            self._emulation = Emulation(self._scratch, folders, exported, preparations)
            held.callback(self._emulation.close)
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _remove_leftovers(self) -> None:
        """A scratch folder whose lock is free belongs to a command that was killed."""
        for folder in self._root.iterdir():
            with suppress(OSError, Timeout):
                if folder.name.startswith("partial-"):
                    with FileLock(folder / "lock", timeout=0):
                        shutil.rmtree(folder)
                elif time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                    shutil.rmtree(folder)

    def _environment(self, trace: Trace) -> dict[str, str]:
        place = {"RANK": str(trace.settings.rank), "WORLD_SIZE": str(trace.settings.ranks), "LOCAL_RANK": "0"}
        return {**os.environ, **trace.environment, **self._emulation.environment, **place}

    def _entry(self, trace: Trace) -> Path:
        """Its folder in the cache. What it reads is not known beforehand, so its stamp covers that."""
        # The interpreter reads these before anybody can watch it.
        pythons = {name: value for name, value in self._environment(trace).items() if name.startswith("PYTHON")}
        key: list[object] = [
            sys.executable,
            os.getcwd(),
            __file__,
            pythons,
            self._gpu,
            self._exported,
            trace.saver and self._stamps[trace.saver],
        ]
        key += [trace.entry, trace.flags, trace.environment, asdict(trace.settings), trace.load_fix]
        return self._root / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]

    def log(self, trace: Trace) -> Path:
        trace = self._heaviest.get(trace, trace)
        return self._entry(trace) / f"rank{trace.settings.rank}.log"

    def run(self, traces: Sequence[Trace], progress: ShowProgress) -> list[Outcome]:
        """A trace comes after its saver, in this call or an earlier one. Its outcome is its stage's heaviest rank's.

        `progress` hears how many are done, and which are running.
        """
        self._finish(traces, progress)
        peers = {trace: [self._on(rank, trace) for rank in self._outcomes[trace].other_ranks] for trace in traces}
        self._finish([*chain(*peers.values())], lambda done, running: progress(len(traces), running))
        for trace in traces:
            self._heaviest[trace] = max([trace, *peers[trace]], key=self._weight)
        return [self._outcomes[self._heaviest[trace]] for trace in traces]

    def _on(self, rank: int, trace: Trace) -> Trace:
        saver = trace.saver and self._on(rank, trace.saver)
        moved = replace(trace, title=f"{trace.title}, rank {rank}", settings=replace(trace.settings, rank=rank))
        return self._peers.setdefault((trace, rank), replace(moved, saver=saver))

    def _weight(self, trace: Trace) -> tuple[bool, int]:
        """A failure outweighs any peak."""
        outcome = self._outcomes[trace]
        return bool(outcome.failure), (outcome.footprint.peak_bytes or 0) if outcome.footprint else sys.maxsize

    def _finish(self, traces: Sequence[Trace], progress: ShowProgress) -> None:
        outcomes = self._outcomes
        running: dict[Trace, Supervisor] = {}

        def report() -> None:
            progress(sum(trace in outcomes for trace in traces), [trace.title for trace in running])

        with ExitStack() as supervisors:
            while any(trace not in outcomes for trace in traces):
                for trace in traces:
                    saved = outcomes.get(trace.saver) if trace.saver else Outcome()
                    if not saved or trace in outcomes or trace in running:
                        continue
                    if saved.failure or saved.unrecognized:
                        outcomes[trace] = replace(saved, footprint=None)
                    elif trace not in self._folders and self._recall(trace):
                        outcomes[trace] = read_outcome(self._folders[trace])
                    elif len(running) < min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE):
                        running[trace] = supervisors.enter_context(Supervisor(self._folders[trace]))
                        report()
                        self._start(trace, running[trace])
                for trace, supervisor in list(running.items()):
                    if outcome := self._outcome(trace, supervisor):
                        outcomes[trace] = outcome
                        del running[trace]
                        self._remember(trace, outcome)
                report()
                time.sleep(POLL_SECONDS if running else 0)

    def _recall(self, trace: Trace) -> bool:
        """Gives the trace its scratch folder, and fills that if the cache has an answer that still holds."""
        folder = self._folders[trace] = Path(tempfile.mkdtemp(dir=self._scratch))
        entry = self._entry(trace)
        with self._lock, suppress(FileNotFoundError):
            if (entry / _STAMP).read_text() == (stamp := inputs.stamp(entry, self._environment(trace))):
                shutil.copytree(entry, folder, dirs_exist_ok=True)
                os.utime(entry)
                self._stamps[trace] = stamp
        return trace in self._stamps

    def _start(self, trace: Trace, supervisor: Supervisor) -> None:
        folder = self._folders[trace]
        if trace.saver:
            shutil.copytree(self._folders[trace.saver] / CHECKPOINTS, folder / CHECKPOINTS)
            shutil.copy(self._folders[trace.saver] / OUTCOME, folder / CHECKPOINTS)
        flags = [str(folder / word) if word == CHECKPOINTS else word for word in trace.flags]
        command = Command(
            trace.entry, flags, [InRank(f"{__package__}.tracer:Tracer", (trace.settings,))], trace.load_fix
        )
        environments = {f"rank {trace.settings.rank}": self._environment(trace)}
        supervisor.start(self._emulation.starter(command, folder, folder), environments)

    def _outcome(self, trace: Trace, supervisor: Supervisor) -> Outcome | None:
        """None while the rank runs."""
        try:
            if not supervisor.has_ended():
                return None
            supervisor.stop()  # and whatever it has started
            return read_outcome(self._folders[trace])
        except (InputError, RunError) as error:
            return Outcome(failure=Failure("emulator", str(error).partition("\n")[0]))

    def _remember(self, trace: Trace, outcome: Outcome) -> None:
        """One that failed is kept only for its log. The stamp comes last, so that a copy cut short has none."""
        folder, entry = self._folders[trace], self._entry(trace)
        # What a resume finds in a checkpoint without a stamp is not known either.
        is_repeatable = not outcome.failure and (not trace.saver or self._stamps[trace.saver])
        stamp = inputs.stamp(folder, self._environment(trace)) if is_repeatable else None
        self._stamps[trace] = stamp
        may_be_loaded = stamp and not trace.saver
        needless = shutil.ignore_patterns("tmp", "mirrors", *([] if may_be_loaded else [CHECKPOINTS]))
        with self._lock:
            shutil.rmtree(entry, ignore_errors=True)
            shutil.copytree(folder, entry, ignore=needless)
            if stamp:
                (entry / _STAMP).write_text(stamp)
