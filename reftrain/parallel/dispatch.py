"""All-to-all expert parallelism: tokens to the ranks that hold their experts, and back.

A row passes through three orders. It is *sent* by expert, then token; *received* by source rank, then
expert; and *grouped* by expert, then source rank, with zero rows that pad each expert to a whole block.
Going out and coming back are each other's transposes, so each is the other's backward pass, and no sum
needs atomics.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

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

    def __init__(self, experts: Tensor, *, group: Group, count: int, pad_sent: int, pad_grouped: int) -> None:
        self._group = group
        routed = pad_routing(routing_map(experts, count).T.contiguous(), pad_sent)
        received, sent_counts, received_counts = group.exchange_counts(routed.sum(1).view(group.size, -1))
        self._sending = [sum(counts) for counts in sent_counts]
        self._receiving = [sum(counts) for counts in received_counts]
        self.sizes = [rows + -rows % pad_grouped for rows in map(sum, zip(*received_counts, strict=True))]

        tokens = len(experts)
        in_order = routed.view(-1).to(torch.uint8).argsort(descending=True, stable=True)
        self._token_of_sent = in_order[: sum(self._sending)] % tokens
        self._sent_of_choice = (routed.view(-1).cumsum(0) - 1).view(count, tokens).T.gather(1, experts)

        # Each run of rows from one source for one expert moves as a whole.
        expert_starts = torch.tensor([0, *accumulate(self.sizes[:-1])], device=experts.device)
        grouped_starts = (expert_starts + received.cumsum(0) - received).view(-1)
        runs, total = received.view(-1), sum(self._receiving)
        shifts = (grouped_starts - (runs.cumsum(0) - runs)).repeat_interleave(runs, output_size=total)
        self._grouped_of_received = shifts + torch.arange(total, device=experts.device)

    def dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return (
            _Move.apply(tokens, self._spread_tokens, self._sum_rows),
            _Move.apply(weights, self._spread_weights, self._pick_weights),
        )

    def combine(self, rows: Tensor) -> Tensor:
        tokens: Tensor = _Move.apply(rows, self._sum_rows, self._spread_tokens)
        return tokens

    def _to_experts(self, sent: Tensor) -> Tensor:
        received = self._group.all_to_all(sent, self._sending, self._receiving)
        del sent
        grouped = received.new_zeros(sum(self.sizes), received.shape[1])
        return grouped.index_copy_(0, self._grouped_of_received, received)

    def _from_experts(self, grouped: Tensor) -> Tensor:
        received = grouped.index_select(0, self._grouped_of_received)
        return self._group.all_to_all(received, self._receiving, self._sending)

    def _spread_tokens(self, tokens: Tensor) -> Tensor:
        return self._to_experts(tokens.index_select(0, self._token_of_sent))

    def _sum_rows(self, grouped: Tensor) -> Tensor:
        """Padding rows are left out: with weight zero, they hold zeros in both passes."""
        sent = self._from_experts(grouped)
        total = sent.new_zeros(len(self._sent_of_choice), sent.shape[1], dtype=torch.float32)
        for choice in self._sent_of_choice.T:
            total += sent.index_select(0, choice)
        return total.to(sent.dtype)

    def _spread_weights(self, weights: Tensor) -> Tensor:
        sent = weights.new_zeros(sum(self._sending), 1)
        return self._to_experts(sent.index_copy_(0, self._sent_of_choice.reshape(-1), weights.reshape(-1, 1)))

    def _pick_weights(self, grouped: Tensor) -> Tensor:
        return self._from_experts(grouped).view(-1)[self._sent_of_choice]
