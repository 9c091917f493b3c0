"""Repeats each step and evaluation of a run from scratch, on rank 0, and notes how far the run was from it.

Each repeat starts from the run's own state, and each update from the run's own gradients. So errors never pile
up, and what does not depend on the forward pass's precision is held to fp32's rounding in every recipe.
A subject only collects what its run did, under the plain model's names, as whole float64 tensors on the host.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reftrain.config.spec import OptimizerSpec, Spec
from reftrain.config.terms import Step
from reftrain.probe.plain_model import PlainPass, adamw, rate_after
from reftrain.record.model import relative, relative_error
from reftrain.trainer.data.samples import Samples, split_corpus

Tensors = dict[str, Tensor]
Errors = dict[str, dict[str, float]]  # by quantity and tensor
STATE = ("master", "exp_avg", "exp_avg_sq")


@dataclass
class Microbatch:
    tokens: NDArray[np.int64]  # [sequences, length + 1]: inputs and labels overlap
    routes: list[NDArray[np.int64]] = field(default_factory=list)  # for each layer, [tokens, topk]


@dataclass(frozen=True)
class SeenStep:
    """A state has "master.NAME", "exp_avg.NAME" and "exp_avg_sq.NAME" for each parameter, and "expert_bias"."""

    results: Step
    microbatches: Sequence[Microbatch]
    before: Tensors
    after: Tensors
    gradients: Tensors  # by parameter: reduced, and not yet clipped
    counts: list[list[int]]  # the tokens that the run counted for each layer's experts, to move their bias


def in_sample_order(by_rank: Sequence[Sequence[Microbatch]]) -> list[Microbatch]:
    """Ranks take consecutive microbatches in turn."""
    return [microbatch for turn in zip(*by_rank, strict=True) for microbatch in turn]


def sample_errors(spec: Spec, part: str, first: int, count: int, read: Sequence[Microbatch]) -> Errors:
    """The share of tokens that are not those of `count` samples of the corpus, from the `first` on."""
    expected = Samples(split_corpus(spec)[part], spec.seed, spec.data.tokens).batch(first, count)
    found = np.concatenate([microbatch.tokens for microbatch in read])
    return {"samples": {"": float((found != expected).mean()) if found.shape == expected.shape else 1.0}}


def step_errors(spec: Spec, seen: SeenStep) -> Errors:
    step, found = seen.results, seen.gradients
    expected = _Repeat(spec, seen.before, seen.microbatches)
    rival = _Repeat(spec, seen.before, seen.microbatches, other_ties=True) if expected.tied else expected
    norm = math.sqrt(sum(float(grad.square().sum()) for grad in found.values()))
    slack = {name: float((rival.gradients[name] - grad).norm()) for name, grad in expected.gradients.items()}
    balance_slack = abs(rival.balance_loss - expected.balance_loss)
    balance_error = max(abs((step.balance_loss or 0.0) - expected.balance_loss) - balance_slack, 0.0)
    return {
        "routing": expected.regrets,
        "loss": apart(step.lm_loss, expected.loss),
        "balance loss": {"": relative(balance_error, expected.balance_loss)},
        "gradient": {name: _distance(found[name], grad, slack[name]) for name, grad in expected.gradients.items()},
        "gradient's scale": {
            name: _distance(_along(found[name], grad), grad, slack[name])
            for name, grad in expected.gradients.items()
            if grad.dim() > 1
        },
        "gradient norm": apart(step.grad_norm, norm),
        "learning rate": apart(step.learning_rate, rate_after(step.iteration * spec.data.global_batch, spec.schedule)),
        "update": _update_errors(spec, step.iteration, seen.before, found, norm, seen.after)
        | _bias_errors(spec, seen.before, seen.microbatches, seen.counts, seen.after),
    }


def evaluation_errors(spec: Spec, loss: float, state: Tensors, microbatches: Sequence[Microbatch]) -> Errors:
    with torch.no_grad():
        expected = _Repeat(spec, state, microbatches)
    return {"routing": expected.regrets, "loss": apart(loss, expected.loss)}


def _distance(found: Tensor, expected: Tensor, slack: float) -> float:
    return relative(float(((found - expected).norm() - slack).clamp(min=0)), float(expected.norm()))


def _along(found: Tensor, expected: Tensor) -> Tensor:
    return expected * relative(float((found * expected).sum()), float(expected.square().sum()))


def apart(found: float, expected: float) -> dict[str, float]:
    return {"": relative_error(found, expected)}


class _Repeat:
    """The plain model on a whole global batch, with gradients unless they are turned off."""

    def __init__(
        self, spec: Spec, state: Tensors, microbatches: Sequence[Microbatch], other_ties: bool = False
    ) -> None:
        masters = {name.removeprefix("master."): value for name, value in state.items() if name.startswith("master.")}
        leaves = {name: value.clone().requires_grad_() for name, value in masters.items()}
        weights, moe, share = state | leaves, spec.model.moe, 1 / len(microbatches)
        self.loss = self.balance_loss = 0.0
        self.tied = False
        self.regrets: dict[str, float] = {}
        for microbatch in microbatches:
            plain = PlainPass(spec.model, weights, [*map(torch.from_numpy, microbatch.routes)], other_ties)
            loss = plain.loss(torch.from_numpy(microbatch.tokens))
            balance = sum(plain.balance_losses, torch.zeros(()))
            if loss.requires_grad:
                ((loss + (moe.balance_coeff if moe else 0.0) * balance) * share).backward()
            self.loss += loss.item() * share
            self.balance_loss += balance.item() * share / spec.model.layers
            self.tied |= plain.tied
            for layer, regret in enumerate(plain.regrets):
                name = f"layers.{layer}.mlp.router"
                self.regrets[name] = self.regrets.get(name, 0.0) + regret * share
        self.gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def _update_errors(
    spec: Spec, step: int, before: Tensors, gradients: Mapping[str, Tensor], norm: float, after: Tensors
) -> dict[str, float]:
    rate = rate_after((step - 1) * spec.data.global_batch, spec.schedule)
    errors: dict[str, float] = {}
    for name, grad in gradients.items():
        settings = spec.optimizer if grad.dim() > 1 else replace(spec.optimizer, weight_decay=0.0)
        errors |= adamw_errors(name, before, after, clipped(grad, norm, settings.clip), settings, rate, step)
    return errors


def clipped(gradient: Tensor, norm: float, clip: float) -> Tensor:
    return gradient.double() * (min(1.0, clip / (norm + 1e-6)) if clip else 1.0)


def adamw_errors(
    parameter: str, before: Tensors, after: Tensors, gradient: Tensor, settings: OptimizerSpec, rate: float, step: int
) -> dict[str, float]:
    """The tensors may be any of the parameter's elements, so long as they are the same ones."""
    names = [f"{kind}.{parameter}" for kind in STATE]
    master, mean, square = (before[name].double() for name in names)
    expected = adamw(master, mean, square, gradient, settings, rate, step)
    return {name: _change_error(before[name], after[name], new) for name, new in zip(names, expected, strict=True)}


def with_fp32_betas(settings: OptimizerSpec) -> OptimizerSpec:
    """Fused Adam is handed them in fp32, which for 0.999 changes 1 - beta by 1.3e-5 of itself."""
    return replace(settings, beta1=float(np.float32(settings.beta1)), beta2=float(np.float32(settings.beta2)))


def _bias_errors(
    spec: Spec, before: Tensors, read: Sequence[Microbatch], counted: list[list[int]], after: Tensors
) -> dict[str, float]:
    """The bias follows only a sign, so wrong counts can leave it right for many steps. Both are compared."""
    moe = spec.model.moe
    if moe is None or moe.bias_rate is None:
        return {}
    by_layer = np.concatenate([microbatch.routes for microbatch in read], axis=1)
    counts = torch.tensor(
        np.array([np.bincount(routes.ravel(), minlength=moe.experts) for routes in by_layer])
    ).double()
    expected = before["expert_bias"] + moe.bias_rate * (counts.mean(1, keepdim=True) - counts).sign()
    errors = {"expert_bias": _change_error(before["expert_bias"], after["expert_bias"], expected)}
    if moe.bias_rate:
        errors["the counts for expert_bias"] = _distance(torch.tensor(counted), counts, slack=0.0)
    return errors


def _change_error(before: Tensor, after: Tensor, expected: Tensor) -> float:
    """Against the size of the change, forgiving the few roundings that fp32 needs to make it, or bf16 to keep it."""
    unit = 2**-7 if after.dtype == torch.bfloat16 else 2**-22
    rounding = unit * torch.maximum(before.double().abs(), expected.abs())
    return relative(float(((after - expected).abs() - rounding).clamp(min=0).norm()), float((expected - before).norm()))
