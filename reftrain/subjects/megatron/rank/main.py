"""One rank of Megatron, for the suite or for a trace: its own entry script, unchanged, with listeners.

Commands are made outside the ranks, so importing this imports no torch.
"""

import getpass
import os
import pkgutil
import runpy
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from reftrain import load_fix
from reftrain.config.spec import Spec
from reftrain.probe.hooks import after_import
from reftrain.runner import guard
from reftrain.subjects.megatron.job.update_spec import Update
from reftrain.subjects.megatron.rank import hooks, repairs

PROBED = "probed.json"  # the probe's part of the record, in the run's folder
# The variables that move the libraries' caches, and where those are otherwise.
LIBRARY_CACHES = {
    "TRITON_CACHE_DIR": "~/.triton",
    "TORCHINDUCTOR_CACHE_DIR": "~/.cache",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
    "HF_HOME": "~/.cache/huggingface",
    "XDG_CACHE_HOME": "~/.cache",
}


@dataclass(frozen=True)
class InRank:
    """Stands for a function or a class whose module imports torch. `name` is "module:function"."""

    name: str
    arguments: tuple[Any, ...] = ()

    def __call__(self, *first: object) -> Any:
        return pkgutil.resolve_name(self.name)(*first, *self.arguments)


@dataclass(frozen=True)
class Command:
    entry: str
    flags: Sequence[str]
    listeners: Sequence[Callable[[Path], hooks.Listener]]  # each is called with the run's folder
    load_fix: bool = False


@dataclass(frozen=True)
class ProbeSettings:
    first_step: int
    recipe: str | None
    emulated: bool
    watches_host: bool
    oracle_spec: Spec | None = None  # if the oracle is to repeat this run
    update: Update | None = None  # if it is to repeat the updates


def observer_in(file: Path, folder: Path) -> hooks.Listener:
    listener: hooks.Listener = runpy.run_path(str(file))["Observer"](folder)
    return listener


def _own_caches(cache: Path) -> list[Path]:
    return [cache / name for name in ("bytecode", "dataset-helpers", "libraries")]


def prepare_server(root: Path, cache: Path, preparations: Sequence[Callable[[], object]]) -> None:
    """In the fork server, whose ranks' folders are under `root`. A fork may write even as it is imported."""
    guard.install(root / f"imports-{os.getpid()}", [root, *_own_caches(cache)])
    guard.restrict()
    repairs.install(cache)
    for prepare in preparations:
        prepare()


def import_megatron() -> None:
    """Importing takes longer than a small run, so the server does it once, after it has installed the emulator."""
    from reftrain.probe.meter import freeze_imports

    # Megatron would import it for tokenizers that an emulated run never uses, which takes seconds in every rank.
    sys.modules["transformers"] = None  # type: ignore[assignment]
    repairs.fork_checkpoint_workers()
    import_module("transformer_engine.pytorch")
    import_module(hooks.TRAINING)
    # Offloading would pin the rank to the cores that are nearest to its GPU.
    vars(import_module("megatron.core.pipeline_parallel.utils"))["set_ideal_affinity_for_current_gpu"] = lambda: None
    repairs.read_help_texts_once()
    freeze_imports()


def run_emulated(command: Command, folder: Path, cache: Path) -> None:
    guard.install(folder, _own_caches(cache))
    _run(command, folder)


def run_natively(command: Command, folder: Path, cache: Path) -> None:
    """The kernel is not asked to restrict it, which would also keep ranks from mapping each other's memory."""
    with suppress(KeyError, OSError):  # a container need not have a name for its user
        # This is torch's default, which would move with the guard's TMPDIR.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    places = [os.environ.get(name) or default for name, default in LIBRARY_CACHES.items()]
    guard.install(folder, [*_own_caches(cache), *(Path(place).expanduser() for place in places)])
    repairs.install(cache)
    _run(command, folder)


def _run(command: Command, folder: Path) -> None:
    if command.load_fix:
        load_fix.install()
    listeners = [make(folder) for make in command.listeners]
    after_import(hooks.TRAINING, partial(hooks.attach, listeners))
    try:
        _execute_entry(command.entry, command.flags)
    except BaseException as error:
        if not any(listener.handles(error) for listener in listeners):
            raise
    else:
        for listener in listeners:
            listener.finished()


def _execute_entry(entry: str, flags: Sequence[str]) -> None:
    """Not with runpy, after which every process that Megatron spawns would import the file again."""
    sys.argv = [entry, *flags]
    sys.path.insert(0, os.path.dirname(entry))
    try:
        exec(compile(Path(entry).read_bytes(), entry, "exec"), {"__name__": "__main__", "__file__": entry})
    except SystemExit as stop:  # which is how Megatron ends at --exit-interval
        if stop.code:
            raise
