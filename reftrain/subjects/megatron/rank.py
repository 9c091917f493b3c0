"""One rank of Megatron: its own entry script, unchanged, under the probe."""

import atexit
import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import torch

from reftrain import emulator, load_fix
from reftrain.probe.hooks import after_import
from reftrain.probe.host_bytes import freeze_imports
from reftrain.probe.meter import Meter
from reftrain.probe.recorder import meter_for
from reftrain.runner.fork_server import serve
from reftrain.subjects.megatron import repairs
from reftrain.subjects.megatron.orders import Orders
from reftrain.subjects.megatron.probing import TRAINING, Probing

_WORKSPACE_MODULES = ("transformer_engine.pytorch.module.base", "transformer_engine.pytorch.cpp_extensions.gemm")
_WORKSPACE_BYTES = 1024


def run_natively(cache: str, *arguments: str) -> None:
    repairs.install(Path(cache))
    _run(*arguments, emulated=False)


def import_for_forking(cache: Path) -> None:
    """Importing takes longer than a small run, so it is done once, after the emulator is installed."""
    # Megatron would import it for tokenizers that an emulated run never uses, which takes seconds in every rank.
    sys.modules["transformers"] = None  # type: ignore[assignment]
    repairs.install(cache)
    repairs.fork_checkpoint_workers()
    import_module("transformer_engine.pytorch")
    import_module(TRAINING)
    repairs.read_help_texts_once()
    freeze_imports()


def serve_emulated(cache: str) -> None:
    """Every rank is forked from here."""

    def prepare() -> None:
        emulator.install()
        import_for_forking(Path(cache))
        _shrink_workspaces()

    arguments = serve(prepare)
    status = 0
    try:
        _run(*arguments, emulated=True)
    except BaseException:
        traceback.print_exc()
        status = 1
    # Tearing the interpreter down takes a second, and Triton then buries the log's end under warnings.
    atexit._run_exitfuncs()
    os._exit(status)


def _shrink_workspaces() -> None:
    """cuBLAS's take 160 MiB whatever the model's size, which would bury a tiny model's load under its steps."""
    for name in _WORKSPACE_MODULES:
        module = sys.modules.get(name)
        if hasattr(module, "get_cublas_workspace_size_bytes"):
            vars(module)["get_cublas_workspace_size_bytes"] = lambda: _WORKSPACE_BYTES


def die_with_parent() -> None:
    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


def _execute(file: str, **names: object) -> None:
    """Not with runpy, after which every process that Megatron spawns would import the file again."""
    exec(compile(Path(file).read_bytes(), file, "exec"), {"__name__": "__main__", "__file__": file, **names})


def execute_entry(entry: str, flags: Sequence[str]) -> None:
    sys.argv = [entry, *flags]
    sys.path.insert(0, os.path.dirname(entry))
    _execute(entry)


def _run(orders_text: str, entry: str, *flags: str, emulated: bool) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # a run that is stopped leaves its stacks in its log
    die_with_parent()
    orders = Orders(**json.loads(orders_text))
    if orders.load_fix:
        load_fix.install()
    if orders.observer:
        _execute(orders.observer, FOLDER=Path(orders.folder))
    with ExitStack() as meters:

        def open_meter() -> Meter:
            if emulated:
                return emulator.meter()
            # Megatron 0.14 calls NVML without a device, and crashes if anyone has loaded its Python binding.
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
            return meters.enter_context(meter_for(device_type, history=True, asks_nvml=False))

        probing = Probing(orders, open_meter)
        after_import(TRAINING, probing.attach)
        try:
            execute_entry(entry, flags)
        except SystemExit as stop:  # which is how Megatron ends at --exit-interval
            if stop.code:
                raise
        probing.finish()
