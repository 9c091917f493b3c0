"""The linear layer that the model is handed, and its unquantized form."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.backend.plain import matmul
from reftrain.model.weight import Weight


class Linear(Protocol):
    def __call__(self, x: Tensor, weight: Weight, sizes: Sequence[int]) -> Tensor:
        """x @ weight.T, where the i-th stacked matrix takes the next sizes[i] rows of x."""


class _PlainLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        ctx.weight, ctx.sizes = weight, sizes
        ctx.save_for_backward(x)
        w = weight.values()
        y = x.new_empty(len(x), len(w) // len(sizes), dtype=dtype)
        matmul.forward(x, w, sizes, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        matmul.add_weight_grad(dy, x, ctx.sizes, ctx.weight.main_grad)
        ctx.weight.grad_done()
        dx = x.new_empty(x.shape)
        matmul.input_grad(dy, ctx.weight.values(), ctx.sizes, dx)
        return dx, None, None, None


def plain_linear(x: Tensor, weight: Weight, sizes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    y: Tensor = _PlainLinear.apply(x, weight, sizes, dtype or x.dtype)
    return y
