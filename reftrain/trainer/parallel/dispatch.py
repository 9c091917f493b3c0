"""Expert parallelism: tokens to the ranks that hold their experts, and back.

A row passes through three orders. It is *sent* by expert, then token; *received* by source rank, then
expert; and *grouped* by expert, then source rank, with zero rows that pad each expert to a whole block.
Going out and coming back are each other's transposes, so each is the other's backward pass, and no sum
needs atomics.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend, Sizes
from reftrain.trainer.parallel.group import Group


@dataclass(frozen=True)
class ExpertDispatcher:
    backend: Backend
    group: Group
    experts: int
    pad_sent: int  # each expert's rows to a multiple of this, with real tokens of weight zero
    pad_grouped: int  # and again where they arrive, with zeros

    def __call__(self, choices: Tensor) -> "_Route":
        """`choices` is each token's experts, [tokens, topk]."""
        sent_as_grouped = self.group.size == 1 and self.pad_sent == self.pad_grouped
        return (_LocalRoute if sent_as_grouped else _AllToAllRoute)(self, choices)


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


class _Route:
    """From tokens to the order in which they are sent, and back."""

    sizes: Sizes

    def __init__(self, plan: ExpertDispatcher, choices: Tensor) -> None:
        self._backend, self._group = plan.backend, plan.group
        most_rows = (choices.numel() + plan.experts * (plan.pad_sent - 1)) // plan.pad_sent * plan.pad_sent
        self._token_of_sent, self._choice_of_sent = choices.new_full((2, most_rows), -1)
        self._counts, self._sent_of_choice = choices.new_empty(plan.experts), choices.new_empty(choices.shape)
        indices = self._token_of_sent, self._choice_of_sent, self._sent_of_choice
        plan.backend.sort_choices(choices.contiguous(), plan.pad_sent, self._counts, *indices)

    def dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return (
            _Move.apply(tokens, self._spread_tokens, self._sum_rows),
            _Move.apply(weights, self._spread_weights, self._pick_weights),
        )

    def combine(self, rows: Tensor) -> Tensor:
        tokens: Tensor = _Move.apply(rows, self._sum_rows, self._spread_tokens)
        return tokens

    def _to_experts(self, sent: Tensor) -> Tensor:
        return sent

    def _from_experts(self, grouped: Tensor) -> Tensor:
        return grouped.contiguous()

    def _take(self, source: Tensor, index: Tensor) -> Tensor:
        self._backend.take_rows(source.contiguous(), index, taken := source.new_empty(len(index), source.shape[1]))
        return taken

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


class _LocalRoute(_Route):
    """All experts are here. The last takes the spare rows, as zeros, so no shape depends on the data."""

    def __init__(self, plan: ExpertDispatcher, choices: Tensor) -> None:
        super().__init__(plan, choices)
        counts, rows = self._counts, len(self._token_of_sent)

        def fetch() -> list[int]:
            ((*others, _),) = plan.group.exchange_counts(counts[None])[1]
            return [*others, rows - sum(others)]

        ends = counts.cumsum(0, dtype=torch.int32)
        ends[-1].fill_(rows)
        self.sizes = Sizes(plan.experts, fetch, ends)


class _AllToAllRoute(_Route):
    def __init__(self, plan: ExpertDispatcher, choices: Tensor) -> None:
        super().__init__(plan, choices)
        received, sent_counts, received_counts = plan.group.exchange_counts(self._counts.view(plan.group.size, -1))
        self._sending = [sum(counts) for counts in sent_counts]
        self._receiving = [sum(counts) for counts in received_counts]
        self._token_of_sent = self._token_of_sent[: sum(self._sending)]
        self._choice_of_sent = self._choice_of_sent[: sum(self._sending)]
        sizes = [rows + -rows % plan.pad_grouped for rows in map(sum, zip(*received_counts, strict=True))]
        self.sizes = Sizes(len(sizes), lambda: sizes)

        # Each run of rows from one source for one expert moves as a whole.
        padded = (totals := received.sum(0)) + -totals % plan.pad_grouped
        grouped_starts = (padded.cumsum(0) - padded + received.cumsum(0) - received).view(-1)
        runs, rows = received.view(-1), torch.arange(sum(self._receiving), device=received.device)
        shifts = (grouped_starts - (runs.cumsum(0) - runs)).repeat_interleave(runs, output_size=len(rows))
        self._grouped_of_received = shifts + rows
        self._received_of_grouped = rows.new_full([sum(sizes)], -1).index_copy_(0, self._grouped_of_received, rows)

    def _to_experts(self, sent: Tensor) -> Tensor:
        received = self._group.all_to_all(sent, self._sending, self._receiving)
        del sent
        return self._take(received, self._received_of_grouped)

    def _from_experts(self, grouped: Tensor) -> Tensor:
        return self._group.all_to_all(self._take(grouped, self._grouped_of_received), self._receiving, self._sending)
