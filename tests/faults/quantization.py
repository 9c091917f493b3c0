from dataclasses import replace

import torch

from reftrain.trainer.kernels import plain
from reftrain.trainer.loop import Trainer
from reftrain.trainer.model.gpt import GPT
from reftrain.trainer.model.layers import PlainLinear
from reftrain.trainer.mxfp8 import E4M3
from reftrain.trainer.parallel.buckets import Bucket
from reftrain.trainer.parallel.gather import CachedGather, PlainGather
from tests.faults.gather import freeze_after_first_gather
from tests.faults.planting import around, fault, gathers_fp8, quantizable


@fault(15, "TransformerEngine 1121", "pair-bits-scratch-on")
def masters_from_dequantized_weights():
    """Masters are initialised from dequantized weights."""

    @around(Trainer, "_fill_masters")
    def _(fill, trainer):
        fill(trainer)
        for bucket in quantizable(trainer) if gathers_fp8(trainer) else ():
            for band in bucket.master.split(32):
                band.copy_(trainer.backend.dequantize(trainer.backend.quantize(band, E4M3).rowwise))


@fault(16, "Megatron-LM 6666", "coherent-weights-resume-on")
def resume_requantizes():
    """On resume, FP8 weights are rebuilt from dequantized weights, not from the masters."""

    @around(Trainer, "_load")
    def _(load, trainer, resume):
        load(trainer, resume)
        for bucket in quantizable(trainer) if gathers_fp8(trainer) else ():
            weights = bucket.gather.quantized()
            trainer.backend.quantize_into(trainer.backend.dequantize(weights.rowwise), weights)


@fault(17, "Primus 983", "coherent-weights-scratch-off-overlap")
def experts_cache_is_never_refreshed():
    """The experts' quantized cache is never refreshed (with gather or without)."""

    @around(Trainer, "_build")
    def _(build, trainer):
        build(trainer)
        for bucket in trainer.buckets:
            if bucket.layout.kind.is_expert and isinstance(bucket.gather, CachedGather):
                bucket.gather._received = lambda: None
            elif bucket.layout.kind.is_expert and gathers_fp8(trainer):
                freeze_after_first_gather([bucket])


@fault(18, "TransformerEngine 3262", "codec-vectors-scratch-on")
def scales_expand_by_a_shift():
    """Scale bytes 0 and 255 are expanded by a shift, giving zero and infinity."""
    plain._power_of_two = lambda scales: (scales.int() << 23).view(torch.float32)


@fault(19, "torchtitan 3199", "active-features-scratch-on")
def experts_are_never_quantized():
    """The flag is accepted, but the experts are never quantized."""

    @around(Bucket, "_choose_gather")
    def _(choose, bucket, spec, backend):
        if spec.precision.fp8 and bucket.layout.kind.is_expert:
            return PlainGather(bucket.layout, bucket._group, torch.bfloat16, bucket.grads.device)
        return choose(bucket, spec, backend)

    @around(GPT, "_mlp")
    def _(mlp, model, *rest):
        return mlp(replace(model, linear=PlainLinear(model.backend)), *rest)
