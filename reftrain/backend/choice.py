"""Which backend a run gets. Triton is imported only if it is chosen."""

import importlib.util
import os

from reftrain.backend.base import Backend
from reftrain.errors import InputError


def choose_backend(name: str, device_type: str) -> Backend:
    has_triton = importlib.util.find_spec("triton") is not None
    if name == "auto":
        name = "triton" if device_type == "cuda" and has_triton else "torch"
    if name == "torch":
        return Backend()
    if name == "te":
        raise InputError(
            "--mxfp8-backend te is not available: Transformer Engine's MXFP8 kernels need a Blackwell GPU, "
            "and this release only emulates MXFP8. Use triton or torch"
        )
    if not has_triton:
        raise InputError("--mxfp8-backend triton needs Triton, which is not installed")
    if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("--mxfp8-backend triton needs a CUDA device; on a CPU use torch")

    from reftrain.backend.fused.backend import TritonBackend

    return TritonBackend()
