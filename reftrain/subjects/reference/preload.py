"""Imported by the process that forks the reference trainer's ranks, and by no other.

Nothing here may ask CUDA anything, not even whether there is a GPU: a forked rank could then no longer use it.
"""

import os
from importlib import import_module
from importlib.util import find_spec

from reftrain.probe.meter import freeze_imports

_NVIDIA_DRIVER = "/dev/nvidiactl"


def _prepare_for_gpus() -> None:
    """Each rank would spend over a second on this."""
    import_module("torch._inductor")  # a memory snapshot imports it
    if find_spec("triton"):
        # Triton hashes its whole installation, once in a process. That function moved in Triton 3.5.
        for module in map(import_module, ("triton.runtime.cache", "triton.compiler.compiler")):
            if hasattr(module, "triton_key"):
                module.triton_key()


for name in ("reftrain.subjects.reference.rank", "reftrain.subjects.reference.start", "numpy.random"):
    import_module(name)
if os.path.exists(_NVIDIA_DRIVER):
    _prepare_for_gpus()
freeze_imports()
