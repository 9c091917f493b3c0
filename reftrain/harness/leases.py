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

from filelock import FileLock, Timeout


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
        with FileLock(folder / "queue", mode=0o666):
            while len(taken) < wanted:
                for seat, gpu in product(range(runs_per_gpu), gpus):
                    if gpu not in taken and len(taken) < wanted:
                        with suppress(Timeout):
                            held.enter_context(FileLock(folder / f"{gpu.uuid}.{seat}", timeout=0, mode=0o666))
                            taken.append(gpu)
                if len(taken) < wanted:
                    time.sleep(0.1)
        yield {"CUDA_VISIBLE_DEVICES": ",".join(gpu.visible_as for gpu in gpus if gpu in taken)}
