"""A pre-norm GPT with grouped-query attention, whose MLPs are dense or mixtures of experts.

Activations are [tokens, features], with a microbatch's sequences one after another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from reftrain.config.spec import ModelSpec, MoESpec
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.model import layers, router
from reftrain.trainer.model.layers import Head, Linear, PlainLinear, Weight

# Given grouped heads, torch 2.8's CPU attention keeps a length x length matrix. 2.13's is known not to.
_CPU_ATTENTION_NEEDS_ALL_HEADS = torch.__version__ < "2.13"


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [sequences, heads, length, features]. `k` and `v` have one head for each KV group."""
    if not (q.is_cpu and _CPU_ATTENTION_NEEDS_ALL_HEADS):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    # With each group as a sequence of its own, views give every head its key and value, so each is kept once.
    groups = k.shape[1]
    q_by_group = q.unflatten(1, (groups, -1)).flatten(0, 1)
    k, v = (part.flatten(0, 1).unsqueeze(1).expand_as(q_by_group) for part in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(q_by_group, k, v, is_causal=True).reshape(q.shape)


class Route(Protocol):
    """One microbatch's way to its experts and back."""

    @property
    def sizes(self) -> Sequence[int]:
        """How many rows each local expert receives."""

    def dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]: ...

    def combine(self, rows: Tensor) -> Tensor: ...


# From each token's experts, [tokens, topk].
Dispatcher = Callable[[Tensor], Route]


@dataclass(frozen=True)
class Output:
    hidden: Tensor  # for the head
    balance_losses: Tensor | None = None  # [layers], if the model has that loss
    expert_counts: Tensor | None = None  # [layers, experts], in an MoE: the tokens routed to each


@dataclass(frozen=True)
class GPT:
    spec: ModelSpec
    weights: Mapping[str, Weight]
    expert_bias: Tensor | None  # [layers, experts]
    backend: Backend
    linear: Linear  # for what may be quantized
    dispatcher: Dispatcher

    @property
    def head(self) -> Head:
        return Head(self.backend, self.weights["head"])

    def __call__(self, tokens: Tensor) -> Output:
        """`tokens` is [sequences, length]."""
        spec, (sequences, length) = self.spec, tokens.shape
        angles = layers.rope_angles(length, spec.rope_dim, spec.rope_base, tokens.device)
        moe, router_logits, choices = spec.moe, [], []
        x = layers.embed(self.weights["embedding"], tokens.flatten())
        for layer in range(spec.layers):
            x = x + self._attention(x, f"layers.{layer}.attention", sequences, angles)
            name = f"layers.{layer}.mlp"
            normed = self._norm(x, f"{name}.norm")
            if moe is None:
                x = x + self._mlp(normed, normed.new_ones(len(x), 1), name, [len(x)])
                continue
            logits = self._router_logits(normed, name, moe)
            bias = None if self.expert_bias is None else self.expert_bias[layer]
            experts, weights = router.route(logits, bias, moe)
            router_logits.append(logits)
            choices.append(experts)
            route = self.dispatcher(experts)
            x = x + route.combine(self._mlp(*route.dispatch(normed, weights), name, route.sizes))
        hidden = self._norm(x, "final_norm")
        if moe is None:
            return Output(hidden)
        # For all layers at once: these are many small kernels, and the host's time to launch them counts.
        balance = None if moe.balance == "none" else router.balance_losses(torch.stack(router_logits), sequences, moe)
        return Output(hidden, balance, router.routing_map(torch.stack(choices), moe.experts).sum(1))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return layers.rms_norm(self.backend, x, self.weights[name], self.spec.norm_eps)

    def _router_logits(self, x: Tensor, name: str, moe: MoESpec) -> Tensor:
        dtype = torch.float32 if moe.fp32_router else x.dtype
        return PlainLinear(self.backend, dtype)(x, self.weights[f"{name}.router"], [len(x)])

    def _mlp(self, x: Tensor, row_weights: Tensor, name: str, sizes: Sequence[int]) -> Tensor:
        return self.linear.mlp(x, row_weights, self.weights[f"{name}.fc1"], self.weights[f"{name}.fc2"], sizes)

    def _attention(self, x: Tensor, name: str, sequences: int, angles: tuple[Tensor, Tensor]) -> Tensor:
        spec = self.spec
        qkv = self.linear(self._norm(x, f"{name}.norm"), self.weights[f"{name}.qkv"], [len(x)])
        # Megatron's order: for each KV group, its query heads, then one key head and one value head.
        by_group = qkv.view(sequences, len(x) // sequences, spec.kv_groups, -1, spec.head_dim)
        q, k, v = (part.flatten(2, 3) for part in by_group.split([spec.heads // spec.kv_groups, 1, 1], dim=3))
        if spec.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = layers.rope(self.backend, q, *angles), layers.rope(self.backend, k, *angles)
        v = v.contiguous()  # as a view, it would keep all of qkv for the backward pass
        # On a CPU, as with the GEMMs: compute in fp32 and round.
        q, k, v = (part.transpose(1, 2).to(torch.float32 if x.is_cpu else x.dtype) for part in (q, k, v))
        mixed = causal_attention(q, k, v).transpose(1, 2).reshape(len(x), -1).to(x.dtype)
        return self.linear(mixed, self.weights[f"{name}.projection"], [len(x)])
