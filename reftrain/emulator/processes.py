"""A process that a rank starts with `multiprocessing`, such as a checkpoint writer, shares the rank's GPU."""

from collections.abc import Callable
from multiprocessing import spawn
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from reftrain.emulator.device import MEMORY, storage_on_gpu
from reftrain.emulator.tensors import monkeypatch


class _CallWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


def _rebuild_on_gpu(rebuild: Callable[..., UntypedStorage], args: tuple[Any, ...]) -> UntypedStorage:
    # In torch 2.8, a tensor gives another Python object for its storage than `rebuild` does, and the mark is on that.
    storage = torch.empty(0, dtype=torch.uint8).set_(rebuild(*args)).untyped_storage()
    MEMORY.place(storage, holds_bytes=False)
    return storage


def _reduce_storage(storage: UntypedStorage) -> Any:
    """Were it to arrive as host memory, the child's `.cpu()` would take no copy, and would see later steps."""
    reduced = reduce_storage(storage)
    return (_rebuild_on_gpu, reduced) if storage_on_gpu(storage) else reduced


def install(install_in_child: Callable[[], None]) -> None:
    prepare = spawn.get_preparation_data

    def prepare_with_emulator(name: str) -> dict[str, Any]:
        data = prepare(name)
        if not name.startswith("SyncManager"):  # it only holds queues, and importing takes seconds
            data["emulator"] = _CallWhenUnpickled(install_in_child)
        return data

    monkeypatch(spawn, get_preparation_data=prepare_with_emulator)
    ForkingPickler.register(UntypedStorage, _reduce_storage)
