"""What each tier needs of the machine."""

from importlib.util import find_spec

from reftrain.runner.leases import visible_gpus
from reftrain.trainer.hardware import BLACKWELL


def missing_hardware(tier: str, *, rehearsal: bool) -> str | None:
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
