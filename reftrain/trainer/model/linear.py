"""The linear layer that the model is handed, and its unquantized form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.model.ops import swiglu
from reftrain.trainer.model.weight import Weight


class Linear(Protocol):
    def __call__(self, x: Tensor, weight: Weight, sizes: Sequence[int]) -> Tensor:
        """x @ weight.T, where the i-th stacked matrix takes the next sizes[i] rows of x."""

    def mlp(self, x: Tensor, row_weights: Tensor, fc1: Weight, fc2: Weight, sizes: Sequence[int]) -> Tensor:
        """Two such products, with SwiGLU between them. Routing weights enter there, before fc2."""


@dataclass(frozen=True)
class PlainLinear:
    backend: Backend
    dtype: torch.dtype | None = None  # of the result, if not that of x

    def __call__(self, x: Tensor, weight: Weight, sizes: Sequence[int]) -> Tensor:
        y: Tensor = _Product.apply(x.contiguous(), weight, sizes, self)
        return y

    def mlp(self, x: Tensor, row_weights: Tensor, fc1: Weight, fc2: Weight, sizes: Sequence[int]) -> Tensor:
        return self(swiglu(self.backend, self(x, fc1, sizes), row_weights), fc2, sizes)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, sizes: Sequence[int], layer: PlainLinear) -> Tensor:
        ctx.weight, ctx.sizes, ctx.backend = weight, sizes, layer.backend
        ctx.save_for_backward(x)
        return layer.backend.forward(x, weight.values(), sizes, layer.dtype or x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), weight, dy = ctx.saved_tensors, ctx.weight, dy.contiguous()
        ctx.backend.weight_grad(dy, x, ctx.sizes, weight.main_grad, add=weight.has_grad)
        weight.grad_done()
        return ctx.backend.input_grad(dy, weight.values(), ctx.sizes), None, None, None
