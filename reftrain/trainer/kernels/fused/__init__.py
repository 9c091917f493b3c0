"""The Triton backend, and the one that adds Transformer Engine's products to it.

Each kernel in this folder has a twin of the same name in `plain`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.trainer.kernels import te
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.fused import adamw, layers, matmul, quantizer, rows, swiglu
from reftrain.trainer.kernels.plain import Shard, Update
from reftrain.trainer.mxfp8 import Blocks, Quantized


class TritonBackend(Backend):
    name = "triton"

    quantize_kernel = staticmethod(quantizer.quantize)
    dequantize_kernel = staticmethod(quantizer.dequantize)
    rms_norm = staticmethod(layers.rms_norm)
    rms_norm_grad = staticmethod(layers.rms_norm_grad)
    rope = staticmethod(layers.rope)
    mxfp8_swiglu_kernel = staticmethod(swiglu.mxfp8_swiglu)
    mxfp8_swiglu_grad_kernel = staticmethod(swiglu.mxfp8_swiglu_grad)
    swiglu_grad = staticmethod(swiglu.swiglu_grad)
    swiglu = staticmethod(swiglu.swiglu)
    cross_entropy = staticmethod(layers.cross_entropy)
    cross_entropy_grad = staticmethod(layers.cross_entropy_grad)
    take_rows = staticmethod(rows.take_rows)
    sum_rows = staticmethod(rows.sum_rows)
    sort_choices = staticmethod(rows.sort_choices)

    def adamw(self, shard: Shard, update: Update, weights: Tensor | Quantized | None) -> None:
        if shard.master.numel():
            adamw.adamw(shard, update, weights)

    def forward(self, x: Tensor, w: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype == x.dtype and matmul.suits_grouping(x, w, sizes):
            return matmul.grouped_product(x, w.unflatten(0, (len(sizes), -1)).mT, sizes)
        return super().forward(x, w, sizes, dtype)

    def input_grad(self, dy: Tensor, w: Tensor, sizes: Sequence[int]) -> Tensor:
        if matmul.suits_grouping(dy, w, sizes):
            return matmul.grouped_product(dy, w.unflatten(0, (len(sizes), -1)), sizes)
        return super().input_grad(dy, w, sizes)

    def weight_grad(self, dy: Tensor, x: Tensor, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        if matmul.suits_grouping(dy, dw, sizes):
            matmul.weight_grad(dy, x, sizes, dw, add)
        else:
            super().weight_grad(dy, x, sizes, dw, add=add)


class TransformerEngineBackend(TritonBackend):
    """Only the GEMMs are the library's: the quantizer and the bytes stay ours.

    Making one loads nothing and touches no GPU, and no product runs on a library that has not been checked.
    """

    name = "te"
    mxfp8 = "native"

    def mxfp8_forward(self, x: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        return te.forward(te.checked_library(w.data.device.type), x, w, sizes)

    def mxfp8_input_grad(self, dy: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        return te.input_grad(te.checked_library(w.data.device.type), dy, w, sizes)

    def mxfp8_weight_grad(self, dy: Blocks, x: Blocks, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        te.weight_grad(te.checked_library(dw.device.type), dy, x, sizes, dw, add=add)
