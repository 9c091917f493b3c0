"""What the model knows of a weight.

Weights are not `nn.Parameter`s, because with gather on there is no bf16 tensor to be one. Each use is an
autograd function that reads the weight and adds its gradient straight into an fp32 buffer.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.mxfp8 import Quantized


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


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Weight, tokens: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return weight.values()[tokens]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        ctx.weight.main_grad.index_add_(0, *ctx.saved_tensors, dy.float())
        ctx.weight.grad_done()
        return None, None, None


def embed(weight: Weight, tokens: Tensor) -> Tensor:
    # Autograd records a function only if one of its inputs wants a gradient.
    rows: Tensor = _Embed.apply(torch.empty(0, requires_grad=True), weight, tokens)
    return rows


class _RMSNorm(torch.autograd.Function):
    """Unlike torch's own, this keeps only x for the backward pass, on every device and in every release."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, eps: float) -> Tensor:
        inverse_rms = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.weight = weight
        ctx.save_for_backward(x, inverse_rms)
        return (x * inverse_rms).mul_(weight.values().view(-1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (x, inverse_rms), weight = ctx.saved_tensors, ctx.weight
        normed = x * inverse_rms
        weight.main_grad.view(-1).add_((normed * dy).flatten(0, -2).sum(0))
        weight.grad_done()
        d_normed = dy * weight.values().view(-1).float()
        along = (d_normed * normed).mean(-1, keepdim=True)
        return d_normed.sub_(normed.mul_(along)).mul_(inverse_rms).to(x.dtype), None, None


def rms_norm(x: Tensor, weight: Weight, eps: float) -> Tensor:
    y: Tensor = _RMSNorm.apply(x, weight, eps)
    return y
