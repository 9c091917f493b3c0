"""The fused router: each token's choice of experts, and the loss that balances them.

What a forward pass leaves for its backward pass is only ever handed back, so here that is the logits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from reftrain.emulator import enums
from reftrain.emulator.kernels.base import kernel, require_for_values

# The logarithm of each score before it is normalized, and that logarithm's slope.
_SCORES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "softmax": (lambda x: x, torch.ones_like),
    "sigmoid": (logsigmoid, lambda x: (-x).sigmoid()),
    "sqrtsoftplus": (lambda x: softplus(x).log() / 2, lambda x: x.sigmoid() / softplus(x) / 2),
}


class _Weighting(NamedTuple):
    function: str
    normalized_over: str | None  # "all" experts, or the "chosen"
    factor: float = 1.0

    def weights(self, logits: Tensor, chosen: Tensor) -> Tensor:
        logarithms = _SCORES[self.function][0](logits.double())
        if self.normalized_over == "chosen":
            logarithms = logarithms.masked_fill(~chosen, -torch.inf)
        return logarithms.softmax(-1) if self.normalized_over else logarithms.exp()


def _of_routing(topk: int, use_pre_softmax: bool, factor: float | None, function: str) -> _Weighting:
    require_for_values(function in _SCORES, f"the fused router with {function}")
    if function == "softmax":
        return _Weighting(function, "all" if use_pre_softmax else "chosen", factor or 1.0)
    return _Weighting(function, "chosen" if topk > 1 else None, factor or 1.0)


def _of_balancing(topk: int, function: str) -> _Weighting:
    require_for_values(function in _SCORES, f"the fused router with {function}")
    # Early releases leave those scores unnormalized, and nothing in the arguments tells which release this is.
    require_for_values(topk > 1 or function == "softmax", f"the fused balancing loss with {function} and one expert")
    return _Weighting(function, "all")


def _largest(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count).indices, True)


@kernel
def _choose(logits: Tensor, function: str, bias: Any, topk: int, groups: Any, group_topk: Any, chosen: Tensor) -> None:
    scores = _Weighting(function, "all" if function == "softmax" else None).weights(logits, chosen)
    if bias is not None:
        scores = scores + bias
    if group_topk:
        by_group = scores.unflatten(-1, (groups, -1))
        best = _largest(by_group.topk(topk // group_topk).values.sum(-1), group_topk)
        scores = by_group.masked_fill(~best[..., None], -torch.inf).flatten(-2)
    chosen.copy_(_largest(scores, topk))


@kernel
def _weigh(weighting: _Weighting, logits: Tensor, chosen: Any, out: Tensor, saved: Tensor) -> None:
    saved.copy_(logits)
    out.copy_(weighting.weights(logits, chosen) * chosen * weighting.factor)


@kernel
def _weigh_backward(weighting: _Weighting, logits: Tensor, chosen: Any, gradient: Tensor, out: Tensor) -> None:
    weights = weighting.weights(logits, chosen)
    result = weights * gradient * chosen * weighting.factor
    if weighting.normalized_over:
        result -= weights * result.sum(-1, keepdim=True)
    out.copy_(result * _SCORES[weighting.function][1](logits.double()))


def _outputs(logits: Tensor, dtype: torch.dtype, map_format: int) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the routing map, and what the backward pass needs."""
    require_for_values(map_format == 0, "a routing map in bits")
    routing_map = logits.bool()  # not `new_empty`, which in a trace would seem to have values
    return logits.new_empty(logits.shape, dtype=dtype), routing_map, logits.new_empty(logits.shape, dtype=torch.float32)


def fused_topk_with_score_function_fwd(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: int = 0,
    topk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    require_for_values(topk_indices is None, "a fused router that gives indices")
    weighting = _of_routing(topk, use_pre_softmax, scaling_factor, score_function)
    weights, chosen, saved = _outputs(logits, logits.dtype, routing_map_format)
    _choose(logits, score_function, expert_bias, topk, num_groups, group_topk, chosen)
    _weigh(weighting, logits, chosen, weights, saved)
    return weights, chosen, saved


def fused_topk_with_score_function_bwd(*values: Any) -> Tensor:
    """Up to 2.16 the arguments begin with two sizes, and up to 2.12 they lack the result."""
    chosen, logits, gradient, *rest = values[2:] if isinstance(values[0], int) else values
    out: Tensor = rest.pop(0) if isinstance(rest[0], Tensor) else torch.empty_like(gradient)
    require_for_values(not any(rest[4:]), "fused_topk_with_score_function_bwd with further arguments")
    _weigh_backward(_of_routing(*rest[:4]), logits, chosen, gradient, out)
    return out


def fused_score_for_moe_aux_loss_fwd(
    logits: Tensor, topk: int, score_function: str, routing_map_format: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores are in fp32, as they are from 2.14 on."""
    scores, chosen, saved = _outputs(logits, torch.float32, routing_map_format)
    _weigh(_of_balancing(topk, score_function), logits, True, scores, saved)
    _choose(logits, score_function, None, topk, None, None, chosen)
    return scores, chosen, saved


def fused_score_for_moe_aux_loss_bwd(
    intermediate_output: Tensor,
    grad_scores: Tensor,
    grad_logits: Tensor | None = None,
    topk: int = 0,
    score_function: str = "",
    num_tokens: int = 0,
    num_experts: int = 0,
) -> Tensor:
    out = torch.empty_like(grad_scores) if grad_logits is None else grad_logits
    _weigh_backward(_of_balancing(topk, score_function), intermediate_output, True, grad_scores, out)
    return out


@kernel
def _balance(probs: Tensor, counts: Tensor, tokens: int | Tensor, factor: float, loss: Tensor, saved: Tensor) -> None:
    saved.fill_(factor / int(tokens) ** 2)
    loss.copy_((probs.double() * counts).sum() * saved)


@kernel
def _balance_backward(factor: Tensor, counts: Tensor, gradient: Tensor, out: Tensor) -> None:
    out.copy_(counts.double() * factor * gradient)


def fused_moe_aux_loss_fwd(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    num_rows: int,
    num_cols: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    loss, saved = probs.new_empty(()), probs.new_empty((), dtype=torch.float32)
    _balance(probs, tokens_per_expert, total_num_tokens, num_experts * coeff / topk, loss, saved)
    return loss, saved


def fused_moe_aux_loss_bwd(
    Const_buf: Tensor,
    tokens_per_expert: Tensor,
    num_rows: int,
    num_cols: int,
    grad_aux_loss: Tensor,
) -> Tensor:
    out = grad_aux_loss.new_empty((num_rows, num_cols))
    _balance_backward(Const_buf, tokens_per_expert, grad_aux_loss, out)
    return out


def get_moe_aux_loss_workspace_config() -> tuple[tuple[int], Any]:
    return (1,), enums.named("DType").kFloat32
