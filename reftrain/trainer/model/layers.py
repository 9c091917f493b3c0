"""The unquantized layers. Each keeps little more than its input for the backward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.mxfp8 import Quantized


class Weight(Protocol):
    """Rows of one parameter. Local experts are stacked, and a vector is a single column.

    Weights are not `nn.Parameter`s, because with gather on there is no bf16 tensor to be one. Each use is an
    autograd function that reads the weight and writes its gradient straight into an fp32 buffer. Nobody clears
    that buffer: a step's first backward pass overwrites it, and the others add to it.
    """

    @property
    def main_grad(self) -> Tensor: ...

    @property
    def has_grad(self) -> bool:
        """Whether a backward pass must add to `main_grad`. If not, what that holds is stale."""

    def values(self) -> Tensor:
        """The current weight, waiting for its gather if need be."""

    def quantized(self) -> Quantized:
        """The same, for a weight that reaches the GEMM as MXFP8."""

    def grad_done(self) -> None:
        """Announce that this backward pass has written its share to `main_grad`."""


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


# Each further piece reads and writes the whole of the weight's gradient once more, so pieces are large.
_LOGITS_AT_ONCE = 1 << 28


@dataclass(frozen=True)
class Head:
    """The output layer and its loss, a few tokens at a time: all their logits would outweigh any layer's activations.

    Its input is the final norm's output, [tokens, hidden].
    """

    backend: Backend
    weight: Weight

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        """The tokens' mean."""
        w = self.weight.values()
        return torch.cat([self._forward(*piece, w)[0] for piece in _pieces(x, labels, len(w))]).mean()

    def loss_and_grad(self, x: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The same, and the gradient of `scale` times it for x. The weight's own gradient is written at once."""
        backend, w = self.backend, self.weight.values()
        losses: list[Tensor] = []
        grads: list[Tensor] = []
        for rows, wanted in _pieces(x, labels, len(w)):
            loss, log_sums, logits = self._forward(rows, wanted, w)
            backend.cross_entropy_grad(torch.full_like(loss, scale / len(x)), wanted, log_sums, logits)
            add = self.weight.has_grad or bool(losses)
            backend.weight_grad(logits, rows, [len(rows)], self.weight.main_grad, add=add)
            losses.append(loss)
            grads.append(backend.input_grad(logits, w, [len(rows)]))
            del logits  # before the next piece's are made
        self.weight.grad_done()
        return torch.cat(losses).mean(), torch.cat(grads)

    def _forward(self, x: Tensor, labels: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.backend.forward(x, w, [len(x)], x.dtype)
        losses, log_sums = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        self.backend.cross_entropy(logits, labels, losses, log_sums)
        return losses, log_sums, logits


def _pieces(x: Tensor, labels: Tensor, vocabulary: int) -> list[tuple[Tensor, Tensor]]:
    count = math.ceil(len(x) * vocabulary / _LOGITS_AT_ONCE)
    return list(zip(x.detach().chunk(count), labels.contiguous().chunk(count), strict=True))
