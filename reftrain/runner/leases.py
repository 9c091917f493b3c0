"""GPUs are leased through lock files, so that runs on one machine never share one unless they are told to.

The kernel releases a lock when its process dies, so no lease outlives its holder.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path


@dataclass(frozen=True)
class Gpu:
    visible_as: str  # in CUDA_VISIBLE_DEVICES
    uuid: str  # the same for everyone, whatever their CUDA_VISIBLE_DEVICES
    name: str
    capability: int  # the major version
    memory_bytes: int


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    """Asking for a device's properties makes no CUDA context, so the caller takes no GPU memory."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in listed.split(",")] if listed else list(map(str, range(count)))
    found = map(torch.cuda.get_device_properties, range(count))
    return tuple(
        Gpu(name, str(gpu.uuid), gpu.name, gpu.major, gpu.total_memory) for name, gpu in zip(names, found, strict=False)
    )


def free_bytes(gpu: Gpu) -> int | None:
    """None where NVML does not know the device, as with a MIG slice."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")).free)
    except pynvml.NVMLError:
        return None


def _locked(path: Path, held: ExitStack, *, shared: bool = False, wait: bool = False) -> bool:
    """Reading is enough for a lock, so it does not matter which user made the file."""
    import fcntl  # the pytest plugin imports this module, on Windows too

    file = os.open(path, os.O_RDONLY | os.O_CREAT, 0o444)
    held.callback(os.close, file)
    with suppress(PermissionError):
        os.fchmod(file, 0o444)
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _take(folder: Path, gpu: Gpu, seat: int, seats: int, held: ExitStack) -> bool:
    """Only runs that are all willing to share get the same GPU."""
    with ExitStack() as attempt:
        is_open = _locked(folder / gpu.uuid, attempt, shared=seats > 1)
        if taken := is_open and _locked(folder / f"{gpu.uuid}.{seat}", attempt):
            held.enter_context(attempt.pop_all())
    return taken


@contextmanager
def lease(gpus: Sequence[Gpu], wanted: int, runs_per_gpu: int = 1) -> Iterator[dict[str, str]]:
    """Wait for `wanted` of the GPUs, or for all if there are fewer. Gives the environment that shows only those."""
    if not gpus:
        yield {}
        return
    folder = Path(tempfile.gettempdir(), "reftrain-gpu-leases")
    folder.mkdir(exist_ok=True)
    with suppress(PermissionError):
        folder.chmod(0o777)  # other users' runs count too
    wanted = min(wanted, len(gpus))
    taken: list[Gpu] = []
    with ExitStack() as held:
        # One collector at a time: two that each held half of the GPUs would wait for ever.
        with ExitStack() as turn:
            _locked(folder / "queue", turn, wait=True)
            while len(taken) < wanted:
                for seat, gpu in product(range(runs_per_gpu), gpus):
                    if gpu not in taken and len(taken) < wanted and _take(folder, gpu, seat, runs_per_gpu, held):
                        taken.append(gpu)
                if len(taken) < wanted:
                    time.sleep(0.1)
        yield {"CUDA_VISIBLE_DEVICES": ",".join(gpu.visible_as for gpu in gpus if gpu in taken)}
