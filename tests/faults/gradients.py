import numpy as np
import torch

from reftrain.trainer import optimizer
from reftrain.trainer.loop import Trainer
from reftrain.trainer.parallel.buckets import Bucket
from tests.faults.planting import around, fault


@fault(20, "DeepSpeed 6545", "oracle-repeat-scratch-off")
def experts_divided_by_replicas():
    """Expert gradients are divided by the replica count, not by the data-parallel size."""

    @around(Bucket, "finish_reduce")
    def _(finish, bucket):
        finish(bucket)
        if bucket.layout.kind.is_expert:
            bucket.grad_shard.mul_(torch.distributed.get_world_size() / bucket._group.size)


@fault(21, "DeepSpeed 5259", "oracle-repeat-scratch-off")
def experts_norm_is_averaged():
    """The experts' share of the gradient norm is averaged over ranks, not summed."""

    @around(optimizer, "squared_norm")
    def _(squared_norm, buckets):
        experts = [bucket for bucket in buckets if bucket.layout.kind.is_expert]
        dense = [bucket for bucket in buckets if not bucket.layout.kind.is_expert]
        return squared_norm(dense) + squared_norm(experts) / torch.distributed.get_world_size()


@fault(22, "Megatron-LM 1984", "oracle-repeat-scratch-off")
def padding_counts_as_routed():
    """Padding tokens count as routed."""

    @around(Trainer, "_forward")
    def _(forward, trainer, batch):
        output = forward(trainer, batch)
        for counts in output.expert_counts if trainer.spec.precision.pad_routing else ():
            counts += -counts % 32
        return output


@fault(23, "torchtitan 4148", "oracle-repeat-fp32")
def evaluation_counts_towards_the_bias():
    """Evaluation tokens count towards the expert bias."""
    uncleared = []

    @around(Trainer, "_forward")
    def _(forward, trainer, batch):
        output = forward(trainer, batch)
        if not torch.is_grad_enabled():
            uncleared.append(np.array([counts.tolist() for counts in output.expert_counts]))
        while uncleared and torch.is_grad_enabled():
            for counts, more in zip(output.expert_counts, uncleared.pop(), strict=True):
                counts += torch.from_numpy(more)
        return output


@fault(24, "Megatron-LM 7186", "oracle-repeat-fp32")
def reduces_after_every_microbatch():
    """Gradients are reduced after every microbatch, losing part of the sum."""

    @around(Trainer, "_accumulate")
    def _(accumulate, trainer, *rest):
        accumulate(trainer, *rest)
        for bucket in trainer.buckets:
            # An early reduction averages into the shard, and the last then averages that again.
            if trainer.spec.parallel.overlap_reduce and bucket._awaited is None:
                bucket.finish_reduce()
                bucket.grad_shard.div_(bucket._group.size)
                bucket.grads[: bucket.layout.shard.start] = bucket.grads[bucket.layout.shard.stop :] = 0
