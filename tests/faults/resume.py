from dataclasses import replace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from reftrain.trainer import optimizer
from reftrain.trainer.checkpoint import tensors as checkpoint
from reftrain.trainer.data.samples import Samples, split_corpus
from reftrain.trainer.loop import Trainer
from reftrain.trainer.optimizer import learning_rate
from tests.faults.planting import around, fault


@fault(25, "torchtitan 1226", "resume-load-resume-on", in_the_saver=True)
def bias_is_saved_as_zero():
    """The expert bias is saved as zero."""

    def zeroed(piece):
        with _disable_current_modes():  # on a GPU, this would be made on the host
            return replace(piece, values=torch.zeros_like(piece.values)) if piece.name == "expert_bias" else piece

    @around(checkpoint.Saver, "start")
    def _(start, saver, root, pieces, *rest):
        start(saver, root, [*map(zeroed, pieces)], *rest)


@fault(26, "Megatron-LM 761", "resume-bits-resume-on")
def schedule_loses_the_optimizer():
    """After a load, the schedule updates objects that the optimizer no longer uses."""

    @around(Trainer, "_load")
    def _(load, trainer, resume):
        load(trainer, resume)
        stuck = learning_rate(trainer.schedule, trainer.progress.scheduled_samples)

        @around(optimizer, "adamw")
        def _(adamw, bucket, settings, rate, *rest):
            adamw(bucket, settings, stuck, *rest)


@fault(27, "Megatron-Bridge 4565", "resume-bits-resume-on")
def offset_is_applied_in_each_epoch():
    """The resume offset is applied again in each epoch."""

    @around(Trainer, "_load")
    def _(load, trainer, resume):
        load(trainer, resume)
        epoch = split_corpus(trainer.spec)["train"].tokens // trainer.spec.data.seq_length
        offset, training = trainer.progress.consumed_samples % epoch, trainer._samples["train"]
        training._sample = lambda index: Samples._sample(training, index + index // epoch * offset)


@fault(28, "pytorch 144657", "resume-load-resume-on-overlap", in_the_saver=True)
def save_shares_tensors_with_training():
    """An asynchronous save shares tensors with training and mixes two steps."""

    @around(checkpoint.Saver, "__init__")
    def _(make, saver, spec, *rest):
        make(saver, replace(spec, checkpoint=replace(spec.checkpoint, asynchronous=False)), *rest)


@fault(29, "verl 2086", "resume-load-resume-on", in_the_saver=True)
def one_ranks_experts_are_saved():
    """Only one rank's experts reach the checkpoint."""

    @around(Trainer, "_build")
    def _(build, trainer):
        build(trainer)
        world = trainer.world

        @around(trainer._saver, "start")
        def _(start, root, pieces, *rest):
            with _disable_current_modes():  # on a GPU, these would be on the host
                by_rank = world.host.gather_objects([one.values.numpy() for one in pieces if len(one.shape) == 3])
                firsts = map(torch.from_numpy, by_rank[world.rank - world.expert_peers.rank])
                pieces = [replace(one, values=next(firsts)) if len(one.shape) == 3 else one for one in pieces]
            start(root, pieces, *rest)
