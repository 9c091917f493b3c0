from unittest.mock import patch

import torch

from reftrain.trainer.loop import Trainer
from reftrain.trainer.parallel.buckets import Bucket, BucketWeight
from reftrain.trainer.parallel.gather import Gather, PlainGather, StagedGather
from tests.faults.planting import around, fault, gathers_fp8, quantizable, staged


def clears_and_adds(clears_staging=True):
    """Megatron's way, which is sound: gradients are cleared after their use, and every backward pass adds to them."""
    BucketWeight.has_grad = True

    @around(Bucket, "update")
    def _(update, bucket, *rest):
        update(bucket, *rest)
        if isinstance(bucket.gather, StagedGather):
            rows = bucket.grads.view(torch.bfloat16).view(-1, bucket.grads.shape[1])
            rows[: bucket.layout.shard.start].zero_()
            rows[bucket.layout.shard.stop :].zero_()
        else:
            bucket.grads.zero_()

    @around(StagedGather, "_received")
    def _(received, gather):
        received(gather)
        if clears_staging:
            gather._staging.zero_()


@fault(7, "Megatron-LM c2c36f77cf", "clean-buffers-scratch-reuse-overlap")
def clearing_wipes_a_neighbour():
    """Clearing one bucket's staging wipes another's before it is gathered."""
    clears_and_adds()

    @around(Trainer, "_build")
    def _(build, trainer):
        build(trainer)
        for bucket, neighbour in zip(staged(trainer), staged(trainer)[1:], strict=False):
            bucket.gather.neighbour = neighbour.gather

    @around(StagedGather, "_received")
    def _(received, gather):
        received(gather)
        if hasattr(gather, "neighbour"):
            gather.neighbour._staging[:1].zero_()


@fault(8, "Megatron-LM 2802", "clean-buffers-scratch-reuse")
def staging_is_not_cleared():
    """Staged weights are still in the gradient buffer at the first backward."""
    clears_and_adds(clears_staging=False)


def gather_again(bucket, shard=None):
    gather = bucket.gather
    gather.finish()
    if shard is not None:
        gather.send_buffer.copy_(shard)
    gather.start()
    gather.finish()


@fault(9, "Megatron-LM 4800", "coherent-weights-scratch-reuse")
def second_gather_reads_zeros():
    """A second gather reads the cleared buffer and zeroes the dense weights."""
    clears_and_adds()

    @around(Trainer, "_mean_loss")
    def _(evaluate, trainer, *rest):
        for bucket in staged(trainer):
            if not bucket.layout.kind.is_expert:
                gather_again(bucket)
        return evaluate(trainer, *rest)


@fault(10, "Megatron-LM 3007", "coherent-weights-scratch-reuse")
def copy_back_ignores_padding():
    """Copy-back ignores alignment padding and scrambles odd-sized parameters."""

    @around(Trainer, "_build")
    def _(build, trainer):
        build(trainer)
        for bucket in trainer.buckets:
            bucket.gather.copies_back = trainer.spec.precision.gather == "reuse"

    @around(PlainGather, "_received")
    def _(received, gather):
        parameters = [gather._values[slot.rows].view(-1) for slot in gather._layout.slots]
        if gather.copies_back and any(len(one) % 64 for one in parameters):
            aligned = torch.cat([torch.nn.functional.pad(one, (0, -len(one) % 64)) for one in parameters])
            gather._values.view(-1).copy_(aligned[: gather._values.numel()])


@fault(11, "Megatron-LM 5236", "neutral-later-scratch-reuse-overlap")
def save_gathers_stale_staging():
    """The gather forced by a save reads stale staging and corrupts live weights."""

    @around(Trainer, "_step")
    def _(step, trainer):
        trainer.staged_before = [bucket.master.numpy().copy() for bucket in staged(trainer)]
        return step(trainer)

    @around(Trainer, "_save")
    def _(save, trainer):
        if trainer.spec.checkpoint.save and trainer.spec.parallel.overlap_gather:
            for bucket, before in zip(staged(trainer), trainer.staged_before, strict=True):
                gather_again(bucket, torch.from_numpy(before))
        save(trainer)


@fault(12, "Megatron-LM 4562", "coherent-weights-scratch-reuse-overlap")
def evaluation_sees_old_weights():
    """Evaluation sees weights that are one step old."""

    @around(Trainer, "_mean_loss")
    def _(evaluate, trainer, *rest):
        with patch.object(StagedGather, "finish", lambda gather: None):
            return evaluate(trainer, *rest)


@fault(13, "Megatron-LM 5487", "clean-buffers-scratch-reuse-overlap")
def step_after_evaluation_skips_its_gather():
    """After an evaluation the next step skips its gather and clean-up."""
    clears_and_adds()
    believed_gathered = []

    @around(Trainer, "_mean_loss")
    def _(evaluate, trainer, *rest):
        if trainer.spec.parallel.overlap_gather:
            believed_gathered[:] = [bucket.gather for bucket in staged(trainer)]
        return evaluate(trainer, *rest)

    @around(Gather, "start")
    def _(start, gather):
        if gather in believed_gathered:
            believed_gathered.remove(gather)
        else:
            start(gather)


def freeze_after_first_gather(buckets):
    for bucket in buckets:

        def once(bucket=bucket, gather=bucket.gather):
            gather.start = bucket.fill_send_buffer = lambda: None
            gather.send_buffer = None
            Gather.start(gather)

        bucket.gather.start = once


@fault(14, "Megatron-LM 5707", "pair-bits-scratch-on")
def one_group_is_never_updated():
    """One parameter group's updates never reach the FP8 weights."""

    @around(Trainer, "_build")
    def _(build, trainer):
        build(trainer)
        if gathers_fp8(trainer):
            freeze_after_first_gather(bucket for bucket in quantizable(trainer) if not bucket.layout.kind.is_expert)
