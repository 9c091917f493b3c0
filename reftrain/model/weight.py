"""What the model knows of a weight.

Weights are not `nn.Parameter`s, because with gather on there is no bf16 tensor to be one. Each use is an
autograd function that reads the weight and adds its gradient straight into an fp32 buffer.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.mxfp8.format import Quantized


class Weight(Protocol):
    """Rows of one parameter. Local experts are stacked, and a vector is a single column."""

    @property
    def main_grad(self) -> Tensor: ...

    def values(self) -> Tensor:
        """The current weight, waiting for its gather if need be."""

    def quantized(self) -> Quantized:
        """The same, for a weight that reaches the GEMM as MXFP8."""

    def grad_done(self) -> None:
        """Announce that this backward pass has added its share to `main_grad`."""


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Weight, rows: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(rows)
        return weight.values().detach() if rows is None else weight.values()[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        (rows,) = ctx.saved_tensors
        if rows is None:
            ctx.weight.main_grad.add_(grad)
        else:
            ctx.weight.main_grad.index_add_(0, rows, grad.float())
        ctx.weight.grad_done()
        return None, None, None


# Autograd records a function only if one of its inputs wants a gradient.
_ANCHOR = torch.empty(0, requires_grad=True)


def embed(weight: Weight, tokens: Tensor) -> Tensor:
    rows: Tensor = _Rows.apply(_ANCHOR, weight, tokens)
    return rows


def rms_norm(x: Tensor, weight: Weight, eps: float) -> Tensor:
    gain = _Rows.apply(_ANCHOR, weight, None).view(-1)
    return torch.nn.functional.rms_norm(x, gain.shape, gain, eps)
