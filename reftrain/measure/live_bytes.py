"""How many bytes of tensors a rank holds, now and at most."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Meter(Protocol):
    description: str

    def current(self) -> int: ...

    def peak(self) -> int: ...

    def reset_peak(self) -> None: ...

    def reserved(self) -> int | None:
        """What the allocator holds, if it keeps a cache."""


class CudaMeter:
    """Requested bytes, not allocated ones: the allocator's rounding depends on its history."""

    description = "CUDA requested bytes"

    def _statistic(self, name: str, which: str) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict()[name]["all"][which])

    def current(self) -> int:
        return self._statistic("requested_bytes", "current")

    def peak(self) -> int:
        return self._statistic("requested_bytes", "peak")

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def reserved(self) -> int:
        return self._statistic("reserved_bytes", "peak")


class LiveBytesMeter(TorchDispatchMode):
    """Counts each storage from the operator that first returns it until it is freed.

    It sees what an allocator would see of fused kernels: not the temporaries inside a single operator.
    """

    description = "live tensor bytes"

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._current = self._peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard against it would slow every operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, torch.Tensor):
                self._count(output.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        watcher, counted = self._live.get(key) or (weakref.ref(storage, lambda _: self._freed(key)), None)
        if size != counted:
            self._live[key] = watcher, size
            self._current += size - (counted or 0)
            self._peak = max(self._peak, self._current)

    def _freed(self, key: int) -> None:
        size = self._live.pop(key)[1]
        self._current -= size

    def current(self) -> int:
        return self._current

    def peak(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self._current

    def reserved(self) -> None:
        return None


@contextmanager
def metering(device: torch.device) -> Iterator[Meter]:
    if device.type == "cuda":
        yield CudaMeter()
    else:
        with LiveBytesMeter() as meter:
            yield meter


def nvml_bytes(device: torch.device) -> int | None:
    """What nvidia-smi shows for this process. None where NVML cannot tell, as in many containers."""
    if device.type != "cuda":
        return None
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
            if process.pid == os.getpid() and process.usedGpuMemory is not None:
                return int(process.usedGpuMemory)
    return None
