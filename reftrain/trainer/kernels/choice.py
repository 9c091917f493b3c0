"""Which backend a run gets. Triton is imported only if it is chosen, and Transformer Engine only in the ranks."""

import importlib.util
import os

import torch

from reftrain.config.spec import PrecisionSpec
from reftrain.errors import InputError
from reftrain.trainer.hardware import BLACKWELL, missing_library
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.te import checked_library


def choose_backend(name: str, device_type: str) -> Backend:
    """Takes no GPU memory, so a launcher can ask before any rank starts."""
    name = _resolved(name, device_type)
    if name == "torch":
        return Backend()
    if name == "te":
        if missing := _missing_blackwell(device_type) or _missing_software():
            raise InputError(f"--mxfp8-backend te needs {missing}. Use auto, which then emulates MXFP8")

        from reftrain.trainer.kernels.fused import TransformerEngineBackend

        return TransformerEngineBackend()
    if not _has_triton():
        raise InputError("--mxfp8-backend triton needs Triton, which is not installed")
    if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("--mxfp8-backend triton needs a CUDA device; on a CPU use torch")

    from reftrain.trainer.kernels.fused import TritonBackend

    return TritonBackend()


def check_backend(precision: PrecisionSpec, device: torch.device) -> None:
    """In a rank: run the self-check now, rather than inside the first product."""
    if precision.fp8 and choose_backend(precision.backend, device.type).mxfp8 == "native":
        checked_library(device.type)


def fallback_note(precision: PrecisionSpec, device_type: str) -> str | None:
    """Why `auto` emulates MXFP8 on hardware that has it."""
    wanted = precision.fp8 and precision.backend == "auto" and not _missing_blackwell(device_type)
    if wanted and (missing := _missing_software()):
        return f"MXFP8 is emulated on this Blackwell GPU: native products need {missing}"
    return None


def _resolved(name: str, device_type: str) -> str:
    if name != "auto":
        return name
    if device_type != "cuda" or not _has_triton():
        return "torch"
    return "triton" if _missing_blackwell(device_type) or _missing_software() else "te"


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _missing_software() -> str | None:
    return missing_library() if _has_triton() else "Triton, which is not installed"


def _missing_blackwell(device_type: str) -> str | None:
    """Every GPU in sight counts, so that the ranks of a machine agree."""
    if device_type != "cuda":
        return "a Blackwell GPU, and this run is on a CPU"
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        if gpu.major not in BLACKWELL:
            found = f"a Blackwell GPU of compute capability 10.x or 11.x, and {gpu.name} is {gpu.major}.{gpu.minor}"
            danger = ": there Transformer Engine has no MXFP8 GEMM, and its quantizer silently returns garbage"
            return found + (danger if gpu.major == 9 else "")
    return None
