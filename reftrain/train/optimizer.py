"""Clipping and AdamW on one rank's shards, with no temporary the size of a shard."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.config.spec import OptimizerSpec
from reftrain.parallel.buckets import Bucket


def squared_norm(buckets: Sequence[Bucket]) -> Tensor:
    """This rank's share. Every element has exactly one owner, so the shares of all ranks simply add up."""
    # Row by row, then in float64: one long fp32 sum would lose digits.
    row_norms = (torch.linalg.vector_norm(bucket.grad_shard, dim=1) for bucket in buckets)
    return torch.stack([norms.double().square().sum() for norms in row_norms]).sum()


def adamw(bucket: Bucket, settings: OptimizerSpec, lr: float, step: int, grad_norm: float) -> None:
    """`step` counts from 1. The gradients are used as scratch space, and left as garbage."""
    grad = bucket.grad_shard
    if settings.clip and (shrink := settings.clip / (grad_norm + 1e-6)) < 1:
        grad.mul_(shrink)
    bucket.exp_avg.lerp_(grad, 1 - settings.beta1)
    bucket.exp_avg_sq.mul_(settings.beta2).addcmul_(grad, grad, value=1 - settings.beta2)
    spread = torch.sqrt(bucket.exp_avg_sq, out=grad).div_(math.sqrt(1 - settings.beta2**step)).add_(settings.eps)
    if not bucket.layout.kind.is_vector:
        bucket.master.mul_(1 - lr * settings.weight_decay)
    bucket.master.addcdiv_(bucket.exp_avg, spread, value=-lr / (1 - settings.beta1**step))
