"""Runs the suite's jobs: emulated, on this machine's GPUs, or through the user's launcher."""

import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from filelock import FileLock

import reftrain
from reftrain.errors import CheckError, InputError, RunError, cause_in
from reftrain.runner.leases import lease, visible_gpus
from reftrain.runner.ranks import local_ranks
from reftrain.runner.settings import Settings, split_words
from reftrain.runner.supervisor import LAUNCHER, Start, Supervisor, start_command
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.logs.tracebacks import log_with, with_engine_hint
from reftrain.subjects.megatron.rank.hooks import Listener
from reftrain.subjects.megatron.rank.main import Command, InRank
from reftrain.subjects.megatron.rank.start import BOOT, Emulation, environment_with, native_command
from reftrain.subjects.megatron.releases.sources import OUR_ENTRY_SCRIPT, cache_folder
from reftrain.trainer.data.corpus import builtin_corpus, write_corpus

_PACKAGE = Path(reftrain.__file__).parent


def write_suite_corpus(prefix: Path) -> None:
    corpus = builtin_corpus(vocabulary=255, mean_length=64, seed=1)
    write_corpus(str(prefix), map(corpus.document, range(len(corpus.lengths))), 255)


class Ranks:
    """Every run's folder is under `root`. `folders` go on the ranks' path, and `hints` into every error."""

    def __init__(
        self,
        root: Path,
        folders: Sequence[Path],
        exported: Mapping[str, str],
        settings: Settings,
        hints: Sequence[str],
        *,
        emulated_gpu: str | None,
    ) -> None:
        emulated = emulated_gpu is not None
        self._root, self._folders, self._settings, self._emulated = root, folders, settings, emulated
        self._exported = {**exported, "CUDA_DEVICE_MAX_CONNECTIONS": "1"} if emulated else exported
        preparation = InRank("reftrain.subjects.megatron.rank.probing:prepare_emulation", (emulated_gpu,))
        self._emulation = Emulation(root, folders, self._exported, [preparation]) if emulated else None
        self._hints, self._launcher = hints, split_words(settings.launcher or "", "launcher")
        # A launcher without {ranks} starts the same number every time.
        self.can_vary = not settings.launcher or "{ranks}" in settings.launcher
        if emulated and self._launcher:
            raise InputError("a launcher starts ranks on real GPUs, and the cpu tier is emulated here")
        if settings.launcher and not shutil.which("".join(self._launcher[:1])):
            raise InputError(f"cannot find the launcher {''.join(self._launcher[:1])!r}")

    @cached_property
    def _shared(self) -> Path:
        """What every rank needs of ours, in a folder that other machines can see."""
        folder = self._root / "shared"
        self._root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._root / "shared.lock"):
            if not (folder / BOOT.name).exists():
                shutil.copytree(_PACKAGE, folder / "reftrain", dirs_exist_ok=True)
                write_suite_corpus(folder / "corpus")
                shutil.copy(OUR_ENTRY_SCRIPT, folder / "entry.py")
                shutil.copy(BOOT, folder)
        return folder

    @property
    def corpus(self) -> Path:
        return self._shared / "corpus"

    def _starter(self, command: Command, ranks: int, folder: Path, logs: Path) -> tuple[Start, dict[str, str]]:
        """How to start a process, and what to add to its environment."""
        if self._emulation:
            return self._emulation.starter(command, folder, logs), self._emulation.environment
        launcher = [word.replace("{ranks}", str(ranks)) for word in self._launcher]
        # A launcher's ranks may be on machines that do not see the user's cache.
        cache = self._shared / "cache" if launcher else cache_folder()
        words = native_command(command, folder, logs, cache, launcher, self._shared / BOOT.name)
        return partial(start_command, words), environment_with(self._folders, self._exported, cache)

    def run(
        self,
        job: Job,
        listeners: Sequence[Callable[[Path], Listener]],
        folder: Path,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        logs = folder / "logs"
        logs.mkdir(exist_ok=True)
        entry = self._shared / "entry.py" if job.entry == OUR_ENTRY_SCRIPT else job.entry
        (folder / "command").write_text(shlex.join([str(entry), *job.words]) + "\n")
        command = Command(str(entry), job.words, listeners, self._settings.load_fix)
        start, environment = self._starter(command, job.ranks, folder, logs)
        gpus = () if self._emulated else visible_gpus()
        try:
            with (
                lease(gpus, job.ranks, self._settings.runs_per_gpu or 1) as leased,
                local_ranks(job.ranks, len(gpus)) as local,
                Supervisor(logs, self._settings.timeout or (120 if self._emulated else 900)) as supervisor,
            ):
                processes = {LAUNCHER: dict(os.environ)} if self._launcher else local
                added = {**environment, **leased, **(variables or {})}
                supervisor.start(start, {name: own | added for name, own in processes.items()})
                supervisor.wait()
        except (RunError, CheckError) as error:
            raise type(error)(self._explained(str(error), logs)) from None

    def _explained(self, message: str, logs: Path) -> str:
        if self._emulated:
            log = log_with(cause_in(message), logs) or message  # which has the traceback of an import
            message = with_engine_hint(message, log, "--reftrain-transformer-engine")
        # If no rank has told why, a launcher's own last words seldom give the cause.
        is_untold = self._launcher and not any(logs.glob("rank*.ending"))
        endings = (read_log(log).logged for log in sorted(logs.glob("*.log")) if is_untold)
        causes = dict.fromkeys(ending.crash for ending in endings if ending and ending.crash)
        return "\n".join([*causes, message, *self._hints])
