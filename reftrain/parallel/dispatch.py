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
from reftrain.model.router import routing_map
from reftrain.parallel.group import Group


def pad_routing(routed: Tensor, multiple: int) -> Tensor:
    """Round each row of an [experts, tokens] mask up to a multiple, with its earliest unrouted tokens."""
    missing = -routed.sum(1, keepdim=True) % multiple
    return routed | ((~routed).cumsum(1) <= missing)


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
        routed = pad_routing(routing_map(experts, count).T.contiguous(), pad_sent)
        in_order = routed.view(-1).to(torch.uint8).argsort(descending=True, stable=True)
        self._sent_of_choice = (routed.view(-1).cumsum(0) - 1).view(count, len(experts)).T.gather(1, experts)

        # The device idles from here until the experts get their rows, so whatever could come first has.
        received, sent_counts, received_counts = group.exchange_counts(routed.sum(1).view(group.size, -1))
        self._sending = [sum(counts) for counts in sent_counts]
        self._receiving = [sum(counts) for counts in received_counts]
        self.sizes = [rows + -rows % pad_grouped for rows in map(sum, zip(*received_counts, strict=True))]
        self._token_of_sent = in_order[: sum(self._sending)] % len(experts)
        self._regroups = group.size > 1 or self.sizes != received_counts[0]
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
        sent = weights.new_zeros(sum(self._sending), 1)
        return self._to_experts(sent.index_copy_(0, self._sent_of_choice.view(-1), weights.reshape(-1, 1)))

    def _pick_weights(self, grouped: Tensor) -> Tensor:
        return self._from_experts(grouped).view(-1)[self._sent_of_choice]
