"""All-to-all expert parallelism: tokens to the ranks that hold their experts, and back.

A row passes through three orders. It is *sent* by expert, then token; *received* by source rank, then
expert; and *grouped* by expert, then source rank, with zero rows that pad each expert to a whole block.
Going out and coming back are each other's transposes, so each is the other's backward pass, and no sum
needs atomics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reftrain.backend.base import Backend
from reftrain.backend.sizes import Sizes
from reftrain.parallel.group import Group


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # The graph outlives the pass while anyone holds the loss; the route's indices need not.
        back, ctx.back = ctx.back, None
        return back(grad), None, None


class AllToAllRoute:
    """`experts` is [tokens, topk]. Rows added by `pad_sent` carry real tokens, with weight zero."""

    def __init__(
        self, experts: Tensor, *, backend: Backend, group: Group, count: int, pad_sent: int, pad_grouped: int
    ) -> None:
        self._backend, self._group = backend, group
        counts, self._sent_of_choice = experts.new_empty(count), experts.new_empty(experts.shape)
        tokens, choices = (experts.new_empty(experts.numel() + count * (pad_sent - 1)) for _ in range(2))
        backend.sort_choices(experts.contiguous(), pad_sent, counts, tokens, choices, self._sent_of_choice)

        received, sent_counts, received_counts = group.exchange_counts(counts.view(group.size, -1))
        self._sending = [sum(counts) for counts in sent_counts]
        self._receiving = [sum(counts) for counts in received_counts]
        self.sizes = Sizes(rows + -rows % pad_grouped for rows in map(sum, zip(*received_counts, strict=True)))
        self._token_of_sent, self._choice_of_sent = tokens[: sum(self._sending)], choices[: sum(self._sending)]
        self._regroups = group.size > 1 or sum(self.sizes) > self._receiving[0]
        if self._regroups:
            self._plan_regrouping(received, pad_grouped)

    def _plan_regrouping(self, received: Tensor, multiple: int) -> None:
        """Each run of rows from one source for one expert moves as a whole."""
        sizes = received.sum(0) + -received.sum(0) % multiple
        grouped_starts = (sizes.cumsum(0) - sizes + received.cumsum(0) - received).view(-1)
        runs, rows = received.view(-1), torch.arange(sum(self._receiving), device=received.device)
        shifts = (grouped_starts - (runs.cumsum(0) - runs)).repeat_interleave(runs, output_size=len(rows))
        self._grouped_of_received = shifts + rows
        self._received_of_grouped = rows.new_full([sum(self.sizes)], -1).index_copy_(0, self._grouped_of_received, rows)

    def dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return (
            _Move.apply(tokens, self._spread_tokens, self._sum_rows),
            _Move.apply(weights, self._spread_weights, self._pick_weights),
        )

    def combine(self, rows: Tensor) -> Tensor:
        tokens: Tensor = _Move.apply(rows, self._sum_rows, self._spread_tokens)
        return tokens

    def _take(self, source: Tensor, index: Tensor) -> Tensor:
        self._backend.take_rows(source.contiguous(), index, taken := source.new_empty(len(index), source.shape[1]))
        return taken

    def _to_experts(self, sent: Tensor) -> Tensor:
        received = self._group.all_to_all(sent, self._sending, self._receiving)
        del sent
        return self._take(received, self._received_of_grouped) if self._regroups else received

    def _from_experts(self, grouped: Tensor) -> Tensor:
        received = self._take(grouped, self._grouped_of_received) if self._regroups else grouped.contiguous()
        return self._group.all_to_all(received, self._receiving, self._sending)

    def _spread_tokens(self, tokens: Tensor) -> Tensor:
        return self._to_experts(self._take(tokens, self._token_of_sent))

    def _sum_rows(self, grouped: Tensor) -> Tensor:
        """Padding rows are left out: with weight zero, they hold zeros in both passes."""
        sent = self._from_experts(grouped)
        total = sent.new_empty(len(self._sent_of_choice), sent.shape[1])
        self._backend.sum_rows(sent, self._sent_of_choice, total)
        return total

    def _spread_weights(self, weights: Tensor) -> Tensor:
        return self._to_experts(self._take(weights.reshape(-1, 1), self._choice_of_sent))

    def _pick_weights(self, grouped: Tensor) -> Tensor:
        return self._take(self._from_experts(grouped), self._sent_of_choice.view(-1)).view_as(self._sent_of_choice)
