"""The MXFP8 linear layer. Every product takes operands whose blocks run along its summed axis.

    forward          y  = x @ w.T     x rowwise      w rowwise
    input gradient   dx = dy @ w      dy rowwise     w columnwise
    weight gradient  dw = dy.T @ x    dy columnwise  x columnwise

The products are emulated: operands are dequantized to bf16, which is exact, and accumulated in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reftrain import matmul
from reftrain.model.weight import Weight
from reftrain.mxfp8.backend import Backend
from reftrain.mxfp8.format import E4M3, Blocks, Element


@dataclass(frozen=True)
class MXFP8Linear:
    backend: Backend
    grad_element: Element

    def __call__(self, x: Tensor, weight: Weight, sizes: Sequence[int]) -> Tensor:
        y: Tensor = _Product.apply(x, weight, sizes, self)
        return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, sizes: Sequence[int], layer: MXFP8Linear) -> Tensor:
        ctx.weight, ctx.sizes, ctx.layer = weight, sizes, layer
        w, inputs = weight.quantized().rowwise, layer.backend.quantize(x, E4M3)
        # Only the columnwise bytes outlive this call: about half the size of x.
        ctx.save_for_backward(inputs.columnwise.data, inputs.columnwise.scales)
        y = x.new_empty(len(x), len(w.data) // len(sizes))
        matmul.forward(layer.backend.dequantize(inputs.rowwise), layer.backend.dequantize(w), sizes, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        weight, sizes, dequantize = ctx.weight, ctx.sizes, ctx.layer.backend.dequantize
        x, w = Blocks(*ctx.saved_tensors), weight.quantized().columnwise
        grads = ctx.layer.backend.quantize(dy, ctx.layer.grad_element)
        matmul.add_weight_grad(dequantize(grads.columnwise), dequantize(x), sizes, weight.main_grad)
        weight.grad_done()
        dx = dy.new_empty(x.data.shape)
        matmul.input_grad(dequantize(grads.rowwise), dequantize(w), sizes, dx)
        return dx, None, None, None
