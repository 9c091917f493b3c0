"""Which kernels quantize and dequantize."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from reftrain.errors import InputError
from reftrain.mxfp8 import torch_kernels
from reftrain.mxfp8.format import Blocks, Element, Quantized


@dataclass(frozen=True)
class Backend:
    name: str
    quantize_kernel: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    dequantize_kernel: Callable[[Tensor, Tensor, Tensor], None]

    def quantize_into(self, x: Tensor, out: Quantized) -> None:
        """fp32 input is rounded to bf16 first, so a master and its bf16 weight give the same bytes."""
        if x.numel():
            self.quantize_kernel(x, *out.tensors())

    def quantize(self, x: Tensor, element: Element) -> Quantized:
        out = Quantized.empty(x.shape[0], x.shape[1], element, x.device)
        self.quantize_into(x, out)
        return out

    def dequantize(self, blocks: Blocks) -> Tensor:
        """To bf16, which holds every MXFP8 value exactly, away from the ends of its exponent's range."""
        out = torch.empty_like(blocks.data, dtype=torch.bfloat16)
        if out.numel():
            self.dequantize_kernel(blocks.data, blocks.scales, out)
        return out


def choose_backend(name: str, device_type: str) -> Backend:
    has_triton = importlib.util.find_spec("triton") is not None
    if name == "auto":
        name = "triton" if device_type == "cuda" and has_triton else "torch"
    if name == "torch":
        return Backend(name, torch_kernels.quantize, torch_kernels.dequantize)
    if name == "te":
        raise InputError(
            "--mxfp8-backend te is not available: Transformer Engine's MXFP8 kernels need a Blackwell GPU, "
            "and this release only emulates MXFP8. Use triton or torch"
        )
    if not has_triton:
        raise InputError("--mxfp8-backend triton needs Triton, which is not installed")
    if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("--mxfp8-backend triton needs a CUDA device; on a CPU use torch")

    from reftrain.mxfp8 import triton_kernels

    return Backend(name, triton_kernels.quantize, triton_kernels.dequantize)
