"""The steps between the products. Each keeps little more than its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.model.weight import Weight


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Weight, tokens: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return weight.values()[tokens]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        grad = ctx.weight.main_grad
        if not ctx.weight.has_grad:
            grad.zero_()  # only the tokens' own rows are written
        grad.index_add_(0, *ctx.saved_tensors, dy.float())
        ctx.weight.grad_done()
        return None, None, None


def embed(weight: Weight, tokens: Tensor) -> Tensor:
    # Autograd records a function only if one of its inputs wants a gradient.
    rows: Tensor = _Embed.apply(torch.empty(0, requires_grad=True), weight, tokens)
    return rows


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Weight, eps: float) -> Tensor:
        y, inverse_rms = torch.empty_like(x), x.new_empty(len(x), 1, dtype=torch.float32)
        backend.rms_norm(x, weight.values().view(-1), eps, y, inverse_rms)
        ctx.backend, ctx.weight = backend, weight
        ctx.save_for_backward(x, inverse_rms)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, None, None]:
        (x, inverse_rms), weight = ctx.saved_tensors, ctx.weight
        dx, gain = torch.empty_like(x), weight.values().view(-1)
        ctx.backend.rms_norm_grad(dy.contiguous(), x, gain, inverse_rms, dx, weight.main_grad.view(-1), weight.has_grad)
        weight.grad_done()
        return None, dx, None, None


def rms_norm(backend: Backend, x: Tensor, weight: Weight, eps: float) -> Tensor:
    """Over the last axis."""
    y: Tensor = _RMSNorm.apply(backend, x.contiguous().flatten(0, -2), weight, eps)
    return y.view(x.shape)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, row_weights: Tensor) -> Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        backend.swiglu(x, row_weights, y)
        ctx.backend = backend
        ctx.save_for_backward(x, row_weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, Tensor]:
        x, row_weights = ctx.saved_tensors
        dx, d_weights = torch.empty_like(x), torch.empty_like(row_weights)
        ctx.backend.swiglu_grad(dy.contiguous(), x, row_weights, dx, d_weights)
        return None, dx, d_weights


def swiglu(backend: Backend, x: Tensor, row_weights: Tensor) -> Tensor:
    """SiLU(first half) x second half x one weight a row."""
    y: Tensor = _SwiGLU.apply(backend, x.contiguous(), row_weights.contiguous())
    return y


def rope_angles(length: int, dim: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [length, 1, dim / 2]."""
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim)
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        backend.rope(x, cos, sin, 1.0, y := torch.empty_like(x))
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, None, None]:
        ctx.backend.rope(dy.contiguous(), *ctx.saved_tensors, -1.0, dx := dy.new_empty(dy.shape))
        return None, dx, None, None


def rope(backend: Backend, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn element i with element i + dim / 2 of each head of [batch, length, heads, head_dim]."""
    y: Tensor = _Rope.apply(backend, x.contiguous(), cos, sin)
    return y
