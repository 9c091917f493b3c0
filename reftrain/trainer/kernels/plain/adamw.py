"""Clipping and AdamW, with no temporary the size of a shard."""

from typing import NamedTuple

import torch
from torch import Tensor


class Shard(NamedTuple):
    """fp32 matrices of one shape."""

    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Update(NamedTuple):
    """One step's factors, worked out on the host."""

    shrink: float  # of the gradient, by clipping
    mean_rate: float  # 1 - beta1
    square_rate: float  # 1 - beta2
    spread_correction: float
    eps: float
    keep: float  # of the master, after weight decay
    step_size: float


def adamw(shard: Shard, update: Update) -> None:
    master, grad, exp_avg, exp_avg_sq = shard
    grad.mul_(update.shrink)
    exp_avg.lerp_(grad, update.mean_rate)
    exp_avg_sq.mul_(1 - update.square_rate).addcmul_(grad, grad, value=update.square_rate)
    spread = torch.sqrt(exp_avg_sq, out=grad).div_(update.spread_correction).add_(update.eps)
    master.mul_(update.keep).addcdiv_(exp_avg, spread, value=-update.step_size)
