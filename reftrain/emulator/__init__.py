"""A GPU, NCCL, and the compiled kernels of Transformer Engine and Apex, in plain torch on a CPU.

Importing this package does not import torch. docs/megatron.md says what it cannot show.
"""

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from reftrain.emulator.gpus import GPUS
from reftrain.emulator.refusal import NotEmulatedError, stop_process_on_refusal

if TYPE_CHECKING:
    from reftrain.probe.meter import Meter

__all__ = ["NotEmulatedError", "install", "meter"]


@cache
def install(gpu: str = "gb200", *, values: bool = True) -> None:
    """Make torch look like one GPU, for the rest of this process and in its children.

    Call it on the thread that will train, before importing anything that looks for CUDA.
    It starts no thread and does not ask which rank this is.
    Without `values` it traces: large tensors take no memory, and this rank needs no peers.
    """
    from reftrain.emulator import cuda, device, libraries, nccl, processes, tensors, tracing

    stop_process_on_refusal()
    tensors.install()
    cuda.install(replace(GPUS[gpu], name=f"emulated {GPUS[gpu].name}"))
    nccl.install()
    if not values:
        tracing.install()
    libraries.install()
    processes.install(partial(install, gpu, values=values))
    device.MEMORY.install()


def meter() -> "Meter":
    """The bytes on the emulated GPU. It shares its peak with `torch.cuda.max_memory_allocated`."""
    from reftrain.emulator import device

    return device.MEMORY
