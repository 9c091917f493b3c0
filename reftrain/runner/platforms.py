"""What a run needs of the machine. Without it, reftrain says so in one line, before an import or a download fails."""

import os
import platform
import sys
from importlib.util import find_spec

from reftrain.errors import InputError
from reftrain.runner.leases import visible_gpus

_FIRST_PYTHON_WITHOUT_WHEELS = (3, 14)
_REMEDY = "run it in WSL or a Linux container"


def refuse_windows() -> None:
    """Ranks are forked, and folders are locked with fcntl."""
    if platform.system() == "Windows":
        raise InputError(f"reftrain does not run on Windows: {_REMEDY}")


def refuse_where_megatron_cannot_run(*sources: str | None) -> None:
    """Each source is a folder or a release number, if it is given."""
    for source in filter(None, sources):
        if platform.system() != "Linux":
            raise InputError(f"Megatron runs only on Linux: {_REMEDY}")
        if sys.version_info >= _FIRST_PYTHON_WITHOUT_WHEELS and not os.path.isdir(os.path.expanduser(source)):
            raise InputError(f"Megatron {source} is no folder, and releases have wheels only for Python 3.11 to 3.13")


def missing_hardware(tier: str, *, rehearsal: bool) -> str | None:
    from reftrain.trainer.hardware import BLACKWELL  # at the top, it would slow the start of every command

    if tier == "cpu" or (tier == "gb200" and rehearsal):
        return None
    gpus = visible_gpus()
    if tier == "gpu":
        return None if gpus else "needs a CUDA device, and torch finds none"
    if len(gpus) < 4 or any(gpu.capability not in BLACKWELL for gpu in gpus):
        found = ", ".join(gpu.name for gpu in gpus) or "none"
        return f"needs four Blackwell GPUs, and torch finds {found}; --reftrain-rehearsal runs a smaller model here"
    return None if find_spec("transformer_engine") else "needs Transformer Engine, which is not installed"


def device_of(tier: str) -> str:
    return "cuda" if tier == "gpu" or (tier == "gb200" and visible_gpus()) else "cpu"
