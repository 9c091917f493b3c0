"""The MXFP8 linear layer. Every product takes operands whose blocks run along its summed axis.

forward          y  = x @ w.T     x rowwise      w rowwise
input gradient   dx = dy @ w      dy rowwise     w columnwise
weight gradient  dw = dy.T @ x    dy columnwise  x columnwise
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.model.layers import Weight
from reftrain.trainer.mxfp8 import E4M3, Blocks, Element


@dataclass(frozen=True)
class MXFP8Linear:
    backend: Backend
    grad_element: Element

    def __call__(self, x: Tensor, weight: Weight, sizes: Sequence[int]) -> Tensor:
        y: Tensor = _Product.apply(x, weight, sizes, self)
        return y

    def mlp(self, x: Tensor, row_weights: Tensor, fc1: Weight, fc2: Weight, sizes: Sequence[int]) -> Tensor:
        y: Tensor = _MLP.apply(x, row_weights.contiguous(), fc1, fc2, sizes, self)
        return y


def _forward(backend: Backend, x: Tensor, weight: Weight, sizes: Sequence[int]) -> tuple[Tensor, Blocks]:
    """Also gives what the backward pass needs of x: its columnwise bytes, about half its size."""
    inputs = backend.operands(x, E4M3, keep_columnwise=True)
    return backend.mxfp8_forward(inputs.rowwise, weight.quantized().rowwise, sizes), inputs.columnwise


def _weight_grad(backend: Backend, dy: Blocks, x: Blocks, weight: Weight, sizes: Sequence[int]) -> None:
    backend.mxfp8_weight_grad(dy, x, sizes, weight.main_grad, add=weight.has_grad)
    weight.grad_done()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, sizes: Sequence[int], layer: MXFP8Linear) -> Tensor:
        ctx.weight, ctx.sizes, ctx.layer = weight, sizes, layer
        y, kept = _forward(layer.backend, x, weight, sizes)
        ctx.save_for_backward(kept.data, kept.scales)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        weight, sizes, backend = ctx.weight, ctx.sizes, ctx.layer.backend
        grads = backend.operands(dy, ctx.layer.grad_element, keep_columnwise=False)
        _weight_grad(backend, grads.columnwise, Blocks(*ctx.saved_tensors), weight, sizes)
        return backend.mxfp8_input_grad(grads.rowwise, weight.quantized().columnwise, sizes), None, None, None


class _MLP(torch.autograd.Function):
    """SwiGLU quantizes as it goes, in both passes. Its output is not kept, but made again from its input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, row_weights: Tensor, fc1: Weight, fc2: Weight, sizes: Sequence[int], layer: MXFP8Linear
    ) -> Tensor:
        ctx.weights, ctx.sizes, ctx.layer, backend = (fc1, fc2), sizes, layer, layer.backend
        halves, kept = _forward(backend, x, fc1, sizes)
        ctx.save_for_backward(halves, row_weights, kept.data, kept.scales)
        hidden = backend.mxfp8_swiglu(halves, row_weights, rowwise=True)
        return backend.mxfp8_forward(hidden, fc2.quantized().rowwise, sizes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None, None, None]:
        """A step peaks in here, so each operand is dropped after its last use."""
        (fc1, fc2), sizes, backend, element = ctx.weights, ctx.sizes, ctx.layer.backend, ctx.layer.grad_element
        halves, row_weights, *x = ctx.saved_tensors
        rows, columns = backend.operands(dy, element, keep_columnwise=False).orientations()
        _weight_grad(backend, columns, backend.mxfp8_swiglu(halves, row_weights, rowwise=False), fc2, sizes)
        del columns
        d_hidden = backend.mxfp8_input_grad(rows, fc2.quantized().columnwise, sizes)
        del rows
        grads, d_weights = backend.mxfp8_swiglu_grad(d_hidden, halves, row_weights, element)
        rows, columns = grads.orientations()
        del d_hidden, grads
        _weight_grad(backend, columns, Blocks(*x), fc1, sizes)
        del columns
        return backend.mxfp8_input_grad(rows, fc1.quantized().columnwise, sizes), d_weights, None, None, None, None
