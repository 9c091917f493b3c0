"""Faults beyond the 29, each of a kind that once went unseen."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from reftrain.runner.settings import Settings
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer import optimizer
from reftrain.trainer.checkpoint.tensors import Saver
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.loop import Trainer
from reftrain.trainer.model.gpt import GPT
from reftrain.trainer.model.layers import Head
from tests.faults.planting import around, gathers_fp8, planted, quantizable


def clipping_also_scales_up():
    @around(optimizer, "adamw")
    def _(adamw, bucket, settings, rate, step, norm):
        bucket.grad_shard.mul_(settings.clip / (norm + 1e-6))
        adamw(bucket, replace(settings, clip=0), rate, step, norm)


def evaluation_dequantizes():
    @around(Trainer, "_mean_loss")
    def _(evaluate, trainer, *rest):
        buckets = quantizable(trainer) if gathers_fp8(trainer) else []
        _copies = [trainer.backend.dequantize(bucket.gather.quantized().rowwise) for bucket in buckets]
        return evaluate(trainer, *rest)


def evaluation_keeps_its_graphs():
    Trainer._mean_loss = Trainer._mean_loss.__wrapped__

    # The head's own loss has no graph, so the total would let go of each microbatch's.
    @around(Head, "loss")
    def _(loss, head, hidden, labels):
        return loss(head, hidden.detach(), labels) + 0 * hidden.sum()


def spike_just_before_a_save():
    @around(Trainer, "_save")
    def _(save, trainer):
        torch.empty(2**20)
        save(trainer)


def router_ignores_its_dtype():
    @around(GPT, "_router_logits")
    def _(logits, model, x, name, moe):
        return logits(model, x, name, replace(moe, fp32_router=False))


def first_backward_adds():
    @around(Backend, "weight_grad")
    def _(weight_grad, *arguments, add):
        weight_grad(*arguments, add=True)


def last_expert_is_not_overwritten():
    @around(Backend, "weight_grad")
    def _(weight_grad, backend, dy, x, sizes, dw, *, add):
        last = dw.chunk(len(sizes))[-1]
        stale = last.clone()
        weight_grad(backend, dy, x, sizes, dw, add=add)
        if len(sizes) > 1:
            last.copy_(stale)


def _copies_of(trainer):
    return [bucket.master.numpy().copy() for bucket in trainer.buckets]


def load_leaves_a_cycle():
    @around(Trainer, "_load")
    def _(load, trainer, resume):
        load(trainer, resume)
        cycle = {"copies": _copies_of(trainer)}
        cycle["itself"] = cycle


def last_ranks_load_keeps_copies():
    @around(Trainer, "_load")
    def _(load, trainer, resume):
        load(trainer, resume)
        if trainer.world.rank == trainer.world.everyone.size - 1:
            trainer.copies = _copies_of(trainer)


def saver_keeps_its_staging():
    @around(Saver, "start")
    def _(start, saver, root, pieces, *rest):
        saver.staged = {piece.name: piece.values.numpy().tobytes() for piece in pieces}
        start(saver, root, pieces, *rest)


def _resuming_with(**changes):
    @around(Trainer, "_load")
    def _(load, trainer, resume):
        load(trainer, replace(resume, **{name: change(trainer, resume) for name, change in changes.items()}))


def no_load_optim_loads_the_moments():
    _resuming_with(moments=lambda *_: True)


def finetune_skips_samples():
    _resuming_with(progress=lambda trainer, resume: replace(resume.progress, consumed_samples=8))


def schedule_comes_from_the_flags():
    _resuming_with(schedule=lambda trainer, resume: trainer.spec.schedule)


def expert_bias_is_bf16():
    @around(Trainer, "_build")
    def _(build, trainer):
        build(trainer)
        trainer.expert_bias.data = trainer.expert_bias.bfloat16()


def verdict_with(plant, witness, folder, settings):
    faulty = Reference(folder, "cpu", settings, [partial(planted, plant)])
    (check,) = (one for one in faulty.checks if str(one) == witness)
    return faulty.judge(check)


@pytest.mark.parametrize(
    ("plant", "witness", "message"),
    [
        (clipping_also_scales_up, "oracle-repeat-fp32", "step 1 (after build): the update of exp_avg_sq"),
        (evaluation_dequantizes, "memory-gather-saving-scratch-on", "evaluation at step 3 (after step 3): the peak"),
        (evaluation_keeps_its_graphs, "memory-microbatches-scratch-on", "evaluation at step 3 (after step 3): its"),
        (spike_just_before_a_save, "memory-save-budget-scratch-on", "save at step 2 (after step 2): the peak"),
        (router_ignores_its_dtype, "active-features-scratch-on", "the router's logits were bfloat16, not float32"),
        (first_backward_adds, "clean-buffers-quiet", "step 1 (after build): the gradient of"),
        (last_expert_is_not_overwritten, "clean-buffers-quiet", "step 1 (after build): the gradient of layers."),
        (load_leaves_a_cycle, "memory-host-resume-on", "load at step 2 (after build): it kept"),
        (saver_keeps_its_staging, "memory-host-resume-on", "save at step 4 (after step 4): it kept"),
        (saver_keeps_its_staging, "memory-host-resume-reuse-overlap", "save at step 5 (after step 5): it kept"),
        (no_load_optim_loads_the_moments, "resume-weights-resume-no-optim", "load at step 2 (after build): exp_avg"),
        (finetune_skips_samples, "resume-weights-resume-finetune", "its samples are not those of step 1"),
        (schedule_comes_from_the_flags, "resume-bits-resume-schedule", "step 3 (after load at step 2): learning_rate"),
        (expert_bias_is_bf16, "active-precision-quiet", "step 1 (after build): expert_bias is kept in 16 bits"),
    ],
)
def test_it_is_caught_even_on_one_rank(tmp_path, plant, witness, message):
    verdict = verdict_with(plant, witness, tmp_path, Settings(ranks=1))
    assert verdict.outcome == "failed"
    assert message in verdict.details[0]


def test_the_hosts_memory_is_watched_on_the_last_rank_too(tmp_path):
    verdict = verdict_with(last_ranks_load_keeps_copies, "memory-host-resume-on", tmp_path, Settings())
    assert verdict.outcome == "failed"
    assert "rank 3, load at step 2 (after build): it kept" in verdict.details[0]
