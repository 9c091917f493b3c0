"""The output layer and its loss, a few tokens at a time: all their logits would outweigh any layer's activations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.model.weight import Weight

# Each further piece reads and writes the whole of the weight's gradient once more, so pieces are large.
_LOGITS_AT_ONCE = 1 << 28


@dataclass(frozen=True)
class Head:
    """Its input is the final norm's output, [tokens, hidden]."""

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
