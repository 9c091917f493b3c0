"""Starts Megatron's ranks, for the suite and for traces alike: forked and emulated, or by a command on real GPUs."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Lock

from reftrain.errors import InputError
from reftrain.runner.fork_server import ForkServer
from reftrain.runner.supervisor import Start, supervised
from reftrain.subjects.megatron.rank.main import LIBRARY_CACHES, Command, prepare_server, run_emulated, run_natively
from reftrain.subjects.megatron.releases.sources import cache_folder

BOOT = Path(__file__).with_name("boot.py")


def environment_with(folders: Sequence[Path], exported: Mapping[str, str], cache: Path) -> dict[str, str]:
    """What a rank needs beside the user's own environment, to find these packages first.

    Nothing is written into Megatron's folder, so its bytecode is kept in `cache`.
    """
    for folder in folders:
        if os.pathsep in str(folder):
            raise InputError(f"{folder} cannot go on Python's path, because it has a colon. Give a link to it instead")
    paths = [*map(str, folders), exported.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    return {
        **exported,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(cache / "bytecode"),
    }


class Emulation:
    """Ranks whose folders are under `root`. Their server makes its `preparations` when the first is wanted."""

    def __init__(
        self,
        root: Path,
        folders: Sequence[Path],
        exported: Mapping[str, str],
        preparations: Sequence[Callable[[], object]],
    ) -> None:
        self._cache = cache_folder()
        self._server: ForkServer | None = None
        self._starting = Lock()  # two threads may want their first ranks at once
        self._prepare = partial(prepare_server, root, self._cache, preparations)
        self.environment = {
            **environment_with(folders, exported, self._cache),
            **{name: str(self._cache / "libraries" / name.lower()) for name in LIBRARY_CACHES if name != "HF_HOME"},
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }

    def starter(self, command: Command, folder: Path, logs: Path) -> Start:
        with self._starting:
            self._server = self._server or ForkServer(self._prepare, os.environ | self.environment)
        return partial(
            self._server.start, partial(supervised, partial(run_emulated, command, folder, self._cache), logs)
        )

    def close(self) -> None:
        if self._server:
            self._server.close()


def native_command(
    command: Command, folder: Path, logs: Path, cache: Path, launcher: Sequence[str] = (), boot: Path = BOOT
) -> list[str]:
    """`boot` is that file beside a copy of the package, if the ranks may not have it installed."""
    rank = folder / "rank.pickle"
    rank.write_bytes(pickle.dumps(partial(supervised, partial(run_natively, command, folder, cache), logs)))
    return [*(launcher or [sys.executable]), str(boot), str(rank)]
