"""The learning rate, clipping and AdamW on one rank's shards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.config.spec import OptimizerSpec, ScheduleSpec
from reftrain.trainer.kernels.plain import Update
from reftrain.trainer.parallel.buckets import Bucket


def learning_rate(schedule: ScheduleSpec, samples: int) -> float:
    """Megatron's schedule, as a function of the samples consumed so far."""
    warmup = schedule.warmup_samples
    if warmup and samples <= warmup:
        return schedule.warmup_init + (schedule.lr - schedule.warmup_init) * samples / warmup
    if schedule.style == "constant":
        return schedule.lr
    if samples > schedule.decay_samples:
        return schedule.min_lr
    if schedule.style == "inverse-square-root":
        return max(schedule.min_lr, schedule.lr * math.sqrt(max(warmup, 1) / max(samples, 1)))
    done = (samples - warmup) / (schedule.decay_samples - warmup)
    left = 1 - done if schedule.style == "linear" else 0.5 * (math.cos(math.pi * done) + 1)
    return schedule.min_lr + left * (schedule.lr - schedule.min_lr)


def squared_norm(buckets: Sequence[Bucket]) -> Tensor:
    """This rank's share. Every element has exactly one owner, so the shares of all ranks simply add up."""
    # Row by row, then in float64: one long fp32 sum would lose digits.
    row_norms = torch.cat([torch.linalg.vector_norm(bucket.grad_shard, dim=1) for bucket in buckets])
    return row_norms.double().square_().sum()


def adamw(bucket: Bucket, settings: OptimizerSpec, lr: float, step: int, grad_norm: float) -> None:
    """`step` counts from 1."""
    update = Update(
        shrink=min(1.0, settings.clip / (grad_norm + 1e-6)) if settings.clip else 1.0,
        mean_rate=1 - settings.beta1,
        square_rate=1 - settings.beta2,
        spread_correction=math.sqrt(1 - settings.beta2**step),
        eps=settings.eps,
        keep=1.0 if bucket.layout.kind.is_vector else 1 - lr * settings.weight_decay,
        step_size=lr / (1 - settings.beta1**step),
    )
    bucket.update(update)
