"""The oracle's maths: one process, float64, torch's own autograd, and no code shared with the trainer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from reftrain.config.spec import ModelSpec, MoESpec, OptimizerSpec, ScheduleSpec
from reftrain.record.model import relative

# Scores closer than this may come out in either order in fp32.
_TIE = 1e-6


@dataclass
class PlainPass:
    """One microbatch. Rounding can tip a choice between experts, and would then move whole gradients.

    So the pass follows the subject's choices, and notes apart how much score each gave up against its own.
    The balance loss makes a choice that cannot be seen from outside; `other_ties` takes its near ties the other way.
    """

    model: ModelSpec
    weights: Mapping[str, Tensor]
    routes: Sequence[Tensor]  # for each layer, [tokens, topk]
    other_ties: bool = False
    tied: bool = False
    regrets: list[float] = field(default_factory=list)
    balance_losses: list[Tensor] = field(default_factory=list)

    def loss(self, batch: Tensor) -> Tensor:
        x = self.weights["embedding"][batch[:, :-1]]
        for layer in range(self.model.layers):
            x = x + self._attention(self._norm(x, f"layers.{layer}.attention.norm"), f"layers.{layer}.attention")
            x = x + self._mlp(self._norm(x, f"layers.{layer}.mlp.norm"), layer)
        logits = self._norm(x, "final_norm") @ self.weights["head"].T
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + self.model.norm_eps).sqrt() * self.weights[name]

    def _turned(self, x: Tensor) -> Tensor:
        half = self.model.rope_dim // 2
        speeds = self.model.rope_base ** (-torch.arange(half, dtype=x.dtype) / half)
        turns = torch.exp(1j * torch.arange(x.shape[1])[:, None, None, None] * speeds)
        pairs = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns
        return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], -1)

    def _attention(self, x: Tensor, name: str) -> Tensor:
        # Axes: sequence, position, KV group, head in the group, feature.
        qkv = (x @ self.weights[f"{name}.qkv"].T).unflatten(2, (self.model.kv_groups, -1, self.model.head_dim))
        q, k, v = qkv[:, :, :, :-2], qkv[:, :, :, -2:-1], qkv[:, :, :, -1]
        if self.model.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        scores = torch.einsum("bqghd,bkgd->bghqk", self._turned(q), self._turned(k)[:, :, :, 0])
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        odds = (scores / math.sqrt(self.model.head_dim)).masked_fill(future, -math.inf).softmax(-1)
        return torch.einsum("bghqk,bkgd->bqghd", odds, v).flatten(2) @ self.weights[f"{name}.projection"].T

    def _mlp(self, x: Tensor, layer: int) -> Tensor:
        """Every expert sees every token; those that were not chosen get weight zero."""
        fc1, fc2 = (self.weights[f"layers.{layer}.mlp.{name}"] for name in ("fc1", "fc2"))
        if (moe := self.model.moe) is None:
            fc1, fc2, gates = fc1[None], fc2[None], torch.ones_like(x[..., :1])
        else:
            gates = self._gates(x @ self.weights[f"layers.{layer}.mlp.router"].T, layer, moe)
        gate, up = torch.einsum("bth,efh->btef", x, fc1).chunk(2, -1)
        return torch.einsum("btef,ehf->bth", functional.silu(gate) * up * gates[..., None], fc2)

    def _gates(self, logits: Tensor, layer: int, moe: MoESpec) -> Tensor:
        chosen = _mask(self.routes[layer].view(*logits.shape[:2], -1), moe.experts)
        scores = logits.sigmoid() if moe.score == "sigmoid" else logits.softmax(-1)
        bias = 0.0 if moe.bias_rate is None else self.weights["expert_bias"][layer]
        ranked = (scores if moe.score == "sigmoid" or moe.pre_softmax else logits).detach() + bias
        own = _mask(_choose(ranked + _TIE * chosen, moe), moe.experts)
        self.regrets.append(float((ranked * (own - chosen)).sum(-1).abs().mean() / ranked.std()))
        if moe.balance != "none":
            self._balance(scores / scores.sum(-1, keepdim=True), moe)
        gates = scores * chosen
        normalised = moe.topk > 1 if moe.score == "sigmoid" else not moe.pre_softmax
        return moe.scaling * (gates / gates.sum(-1, keepdim=True) if normalised else gates)

    def _balance(self, shares: Tensor, moe: MoESpec) -> None:
        if moe.balance == "aux_loss":
            shares = shares.flatten(0, 1)[None]
        best = _mask(shares.detach().topk(moe.topk).indices, moe.experts)
        rival = _mask((shares.detach() * (1 - _TIE * best)).topk(moe.topk).indices, moe.experts)
        self.tied |= not torch.equal(best, rival)
        load = (rival if self.other_ties else best).mean(1) * moe.experts / moe.topk
        self.balance_losses.append((load * shares.mean(1)).sum(1).mean())


def _mask(indices: Tensor, size: int) -> Tensor:
    return functional.one_hot(indices, size).sum(-2).double()


def _choose(scores: Tensor, moe: MoESpec) -> Tensor:
    if moe.groups > 1:
        merit = scores.unflatten(-1, (moe.groups, -1)).topk(moe.topk // moe.group_topk).values.sum(-1)
        kept = _mask(merit.topk(moe.group_topk).indices, moe.groups).repeat_interleave(moe.experts // moe.groups, -1)
        scores = scores.masked_fill(kept == 0, -math.inf)
    return scores.topk(moe.topk).indices


# The share of the way from the least rate to the highest that is left, by the share of the decay that is done.
_LEFT: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: math.cos(done * math.pi / 2) ** 2,
    "exponential": lambda done: 2 ** (1 - done) - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def rate_after(samples: int, schedule: ScheduleSpec, last_decay: tuple[float, str] | None = None) -> float:
    """With a `last_decay`, of so many samples in that style, the rate is stable until that begins."""
    warm, end = schedule.warmup_samples, schedule.decay_samples
    if warm and samples <= warm:
        return schedule.warmup_init * (1 - samples / warm) + schedule.lr * samples / warm
    if schedule.style == "inverse-square-root":
        rate = schedule.lr * (max(warm, 1) / max(samples, 1)) ** 0.5
        return max(schedule.min_lr, rate if samples <= end else 0.0)
    length, style = last_decay or (end - warm, schedule.style)
    left = _LEFT[style](1.0 if samples > end else relative(max(samples - (end - length), 0), length))
    return schedule.lr * left + schedule.min_lr * (1 - left)


def adamw(
    master: Tensor, mean: Tensor, square: Tensor, grad: Tensor, settings: OptimizerSpec, rate: float, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    mean = settings.beta1 * mean + (1 - settings.beta1) * grad
    square = settings.beta2 * square + (1 - settings.beta2) * grad**2
    direction = mean / (1 - settings.beta1**step) / ((square / (1 - settings.beta2**step)).sqrt() + settings.eps)
    return master - rate * (direction + settings.weight_decay * master), mean, square
