"""The Triton backend."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from reftrain.backend.base import Backend
from reftrain.backend.fused import adamw, layers, quantizer, rows
from reftrain.backend.plain.adamw import Shard, Update
from reftrain.mxfp8 import Quantized

_MOST_GROUPS = 1023  # of torch's grouped GEMM


@cache
def _has_grouped_gemm(device: torch.device) -> bool:
    """Elsewhere torch either refuses, or loops over the groups after waiting for the device."""
    majors = (9, 10) if torch.__version__ >= "2.9" else (9,)
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in majors


def _suits_grouped_gemm(x: Tensor, w: Tensor, sizes: Sequence[int]) -> bool:
    aligned = w.shape[1] % 8 == 0 and len(w) // len(sizes) % 8 == 0
    grouped = 1 < len(sizes) <= _MOST_GROUPS and len(x) > 0
    return grouped and aligned and x.dtype == w.dtype == torch.bfloat16 and _has_grouped_gemm(x.device)


def _grouped_gemm(x: Tensor, matrices: Tensor, sizes: Sequence[int]) -> Tensor:
    ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, pin_memory=True)
    return torch._grouped_mm(x, matrices, ends.to(x.device, non_blocking=True))


class TritonBackend(Backend):
    """Weight gradients stay one cuBLAS call an expert, since the grouped GEMM cannot add into fp32."""

    name = "triton"

    quantize_kernel = staticmethod(quantizer.quantize)
    dequantize_kernel = staticmethod(quantizer.dequantize)
    rms_norm = staticmethod(layers.rms_norm)
    rms_norm_grad = staticmethod(layers.rms_norm_grad)
    rope = staticmethod(layers.rope)
    swiglu = staticmethod(layers.swiglu)
    swiglu_grad = staticmethod(layers.swiglu_grad)
    cross_entropy = staticmethod(layers.cross_entropy)
    cross_entropy_grad = staticmethod(layers.cross_entropy_grad)
    take_rows = staticmethod(rows.take_rows)
    sum_rows = staticmethod(rows.sum_rows)

    def adamw(self, shard: Shard, update: Update, weights: Tensor | Quantized | None) -> None:
        if shard.master.numel():
            adamw.adamw(shard, update, weights)

    def forward(self, x: Tensor, w: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype == x.dtype and _suits_grouped_gemm(x, w, sizes):
            return _grouped_gemm(x, w.unflatten(0, (len(sizes), -1)).mT, sizes)
        return super().forward(x, w, sizes, dtype)

    def input_grad(self, dy: Tensor, w: Tensor, sizes: Sequence[int]) -> Tensor:
        if _suits_grouped_gemm(dy, w, sizes):
            return _grouped_gemm(dy, w.unflatten(0, (len(sizes), -1)), sizes)
        return super().input_grad(dy, w, sizes)
