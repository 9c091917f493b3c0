"""A traced router has no scores to go by, so it is given its choices."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from reftrain.emulator.device import MEMORY
from reftrain.emulator.refusal import refuse_unless


def tokens_per_expert(tokens: int, experts: int, top_k: int, local: int, imbalance: float) -> list[int]:
    """The first `local` experts get `imbalance` times their share, if there is that much. The others split the rest."""
    routes = tokens * top_k
    favoured = min(round(routes * local / experts * imbalance), routes, local * tokens)
    return _split(favoured, local) + _split(routes - favoured, experts - local)


def _split(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@functools.cache
def _routing_map(tokens: int, counts: tuple[int, ...]) -> Tensor:
    """Each expert takes the next few tokens, round and round, so no token has an expert twice."""
    experts = torch.repeat_interleave(torch.tensor(counts))
    routed = torch.zeros(tokens, len(counts), dtype=torch.bool)
    routed[torch.arange(len(experts)) % tokens, experts] = True
    return routed


def route_evenly(router: Any, imbalance: float) -> None:
    """The traced rank is the first of its expert-parallel group, so it owns the first experts."""
    routing = router.TopKRouter.routing

    @functools.wraps(routing)
    def given_choices(self: Any, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        probabilities, routing_map = routing(self, *arguments, **options)
        config = self.config
        refuse_unless(routing_map.dtype == torch.bool, "a trace of a router that gives indices")
        tokens, experts = routing_map.shape
        local = experts // config.expert_model_parallel_size
        counts = tokens_per_expert(tokens, experts, config.moe_router_topk, local, imbalance)
        if config.moe_expert_capacity_factor is not None:
            capacity = math.ceil(tokens * config.moe_router_topk / experts * config.moe_expert_capacity_factor)
            counts = [min(count, capacity) for count in counts]
        return probabilities, MEMORY.aside(lambda: _routing_map(tokens, tuple(counts))).cuda()

    router.TopKRouter.routing = given_choices


def insist_on_tokens(chunks: list[Any]) -> None:
    """An unknown router or dispatcher could lose the choices, and the experts would seem to cost nothing."""

    def check(experts: Any, inputs: tuple[Tensor, ...]) -> None:
        refuse_unless(
            not inputs or inputs[0].numel(), "a trace of this router and dispatcher: no token reached the experts"
        )

    for chunk in chunks:
        for name, module in chunk.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(check)
