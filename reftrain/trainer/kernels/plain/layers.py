"""The steps between a model's products, forward and backward. They compute in fp32 and round once."""

import torch
from torch import Tensor

from reftrain.trainer.kernels.plain.operator import kernel, row_sections

# fp32 temporaries are made for this many elements at a time, never for a whole batch.
ELEMENTS_AT_ONCE = 1 << 24


@kernel(writes=("y", "inverse_rms"))
def rms_norm(x: Tensor, gain: Tensor, eps: float, y: Tensor, inverse_rms: Tensor) -> None:
    torch.rsqrt(x.float().square().mean(1, keepdim=True).add_(eps), out=inverse_rms)
    y.copy_((x * inverse_rms).mul_(gain))


@kernel(writes=("dx", "d_gain"))
def rms_norm_grad(
    dy: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, dx: Tensor, d_gain: Tensor, add: bool
) -> None:
    normed = x * inverse_rms
    (d_gain.add_ if add else d_gain.copy_)((normed * dy).sum(0))
    d_normed = dy * gain.float()
    along = (d_normed * normed).mean(1, keepdim=True)
    dx.copy_(d_normed.sub_(normed.mul_(along)).mul_(inverse_rms))


@kernel(writes=("y",))
def rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float, y: Tensor) -> None:
    """x is [batch, length, heads, head_dim]. A direction of -1 turns back, which is the gradient."""
    half, sin = cos.shape[-1], sin * direction
    first, second, unturned = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    y.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, unturned], dim=-1))


@kernel(writes=("losses", "log_sums"))
def cross_entropy(logits: Tensor, labels: Tensor, losses: Tensor, log_sums: Tensor) -> None:
    for rows in row_sections(logits, ELEMENTS_AT_ONCE):
        log_sums[rows] = logits[rows].float().logsumexp(1)
    torch.sub(log_sums, logits.gather(1, labels[:, None])[:, 0], out=losses)


@kernel(writes=("logits",))
def cross_entropy_grad(d_losses: Tensor, labels: Tensor, log_sums: Tensor, logits: Tensor) -> None:
    """Overwrites the logits with their gradient."""
    for rows in row_sections(logits, ELEMENTS_AT_ONCE):
        odds = (logits[rows] - log_sums[rows, None]).exp_()
        odds[torch.arange(len(odds), device=odds.device), labels[rows]] -= 1
        logits[rows] = odds.mul_(d_losses[rows, None])
