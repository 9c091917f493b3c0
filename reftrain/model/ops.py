"""Elementwise steps. They compute in fp32, round once, and keep only their inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from reftrain.backend.plain.operator import row_sections

# fp32 temporaries are made for this many elements at a time, never for a whole batch.
_ELEMENTS_AT_ONCE = 1 << 24


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, row_weights)
        out = x.new_empty(len(x), x.shape[1] // 2)
        for rows in row_sections(x, _ELEMENTS_AT_ONCE):
            gate, up = x[rows].float().chunk(2, dim=1)
            out[rows] = torch.nn.functional.silu(gate).mul_(up).mul_(row_weights[rows])
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, row_weights = ctx.saved_tensors
        dx, d_weights = torch.empty_like(x), torch.empty_like(row_weights)
        d_gate, d_up = dx.chunk(2, dim=1)
        for rows in row_sections(x, _ELEMENTS_AT_ONCE):
            gate, up = x[rows].float().chunk(2, dim=1)
            through_silu = torch.nn.functional.silu(gate).mul_(dy[rows])
            d_weights[rows] = (through_silu * up).sum(1, keepdim=True)
            d_up[rows] = through_silu.mul_(row_weights[rows])
            d_gate[rows] = torch.ops.aten.silu_backward((up * dy[rows]).mul_(row_weights[rows]), gate)
        return dx, d_weights


def swiglu(x: Tensor, row_weights: Tensor) -> Tensor:
    """SiLU(first half) x second half x one weight a row. Routing weights enter here, before fc2."""
    y: Tensor = _SwiGLU.apply(x, row_weights)
    return y


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        parts = [
            torch.nn.functional.cross_entropy(logits[rows].float(), labels[rows], reduction="none")
            for rows in row_sections(logits, _ELEMENTS_AT_ONCE)
        ]
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        for rows in row_sections(logits, _ELEMENTS_AT_ONCE):
            odds = logits[rows].softmax(1, dtype=torch.float32)
            odds[torch.arange(len(odds), device=odds.device), labels[rows]] -= 1
            logits[rows] = odds.mul_(d_losses[rows, None])
        return logits, None


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """One loss a token. The backward pass overwrites `logits` with their gradient."""
    losses: Tensor = _CrossEntropy.apply(logits, labels)
    return losses


def rope_angles(length: int, dim: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [length, 1, dim / 2]."""
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim)
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn element i with element i + dim / 2 of each head of [batch, length, heads, head_dim]."""
    half = cos.shape[-1]
    first, second, unturned = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unturned], dim=-1).to(x.dtype)
