"""The update that flags ask for, and the norm of gradients that ranks share."""

import math

import pytest
import torch

from reftrain.config.spec import OptimizerSpec
from reftrain.errors import InputError
from reftrain.probe.digest import Shard, share_of
from reftrain.probe.oracle import STATE, adamw_errors
from reftrain.probe.plain_model import adamw, rate_after
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.job.update import update_of
from reftrain.subjects.megatron.rank.update import whole_norm
from reftrain.subjects.megatron.releases.sources import Source

BY_ITERATIONS = "--train-iters 110 --lr-warmup-iters 10"
WSD = f"{BY_ITERATIONS} --lr-decay-style WSD --lr-wsd-decay-iters 20"


@pytest.fixture
def update(tmp_path):
    def update(flags, version="0.21.0"):
        script = tmp_path / "job.sh"
        script.write_text(f"torchrun --nproc_per_node 2 pretrain_gpt.py --micro-batch-size 2 --lr 5 --min-lr 1 {flags}")
        return update_of(Job(Source("Megatron", tmp_path, version), read_launch(script, {}, [])))

    return update


@pytest.mark.parametrize(
    ("flags", "steps", "rate"),
    [
        (f"{BY_ITERATIONS} --lr-warmup-init 3", 5, 4),
        (BY_ITERATIONS, 35, 4),
        (f"{BY_ITERATIONS} --lr-decay-iters 20", 21, 1),
        (f"{BY_ITERATIONS} --lr-decay-style constant", 200, 5),
        (f"{BY_ITERATIONS} --lr-decay-style cosine", 35, 3 + math.sqrt(2)),
        (f"{BY_ITERATIONS} --lr-decay-style inverse-square-root", 40, 2.5),
        ("--train-samples 1000 --lr-warmup-fraction 0.2 --global-batch-size 10", 10, 2.5),
        ("--train-samples 1000 --lr-warmup-samples 40 --lr-decay-samples 440", 35, 4),
        (WSD, 90, 5),
        (WSD, 100, 4 * math.sqrt(2) - 3),
        (f"{WSD} --lr-wsd-decay-style linear", 95, 4),
        (f"{WSD} --lr-wsd-decay-style minus_sqrt", 95, 3),
    ],
)
def test_the_rate_follows_the_flags(update, flags, steps, rate):
    asked = update(flags)
    assert rate_after(steps * asked.global_batch, asked.rate, asked.last_decay) == pytest.approx(rate)


def test_only_the_table_and_the_output_layer_take_the_decoupled_rate(update):
    asked = update(f"{BY_ITERATIONS} --decoupled-lr 9")
    names = ("embedding.word_embeddings.weight", "output_layer.weight", "embedding.position_embeddings.weight")
    assert [(asked.schedule_of(name).lr, asked.schedule_of(name).min_lr) for name in names] == [(9, 1), (9, 1), (5, 1)]


@pytest.mark.parametrize(
    ("flags", "version", "name", "dimensions", "decays"),
    [
        ("", "0.21.0", "self_attention.q_layernorm.weight", 1, False),
        ("--apply-wd-to-qk-layernorm", "0.21.0", "self_attention.q_layernorm.weight", 1, True),
        ("--apply-wd-to-qk-layernorm", "0.21.0", "final_layernorm.weight", 1, False),
        ("", "0.14.0", "embedding.word_embeddings.weight", 2, True),
        ("--embedding-init-method-std 1", "0.15.3", "embedding.word_embeddings.weight", 2, False),
        ("--embedding-init-method-std 1", "0.16.1", "embedding.word_embeddings.weight", 2, True),
    ],
)
def test_weight_decay_follows_the_flags_and_the_release(update, flags, version, name, dimensions, decays):
    assert update(f"{BY_ITERATIONS} {flags}", version).decays(name, dimensions) == decays


@pytest.mark.parametrize(
    "flag", ["--optimizer muon", "--lr-decay-style ours", "--exp-avg-dtype fp16", "--use-mup", "--our-lr-trick"]
)
def test_what_cannot_be_followed_is_named(update, flag):
    with pytest.raises(InputError, match=flag):
        update(f"{BY_ITERATIONS} {flag}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moments_may_round_as_their_type_does_and_the_master_may_not(dtype):
    torch.manual_seed(0)
    master, gradient, mean, square = torch.randn(1000), torch.randn(1000), torch.randn(1000), torch.rand(1000)
    settings, before = OptimizerSpec(0.9, 0.95, 1e-8, 0.1, 0.0), (master, mean.to(dtype), square.to(dtype))
    new = adamw(*(tensor.float() for tensor in before), gradient, settings, 0.01, 3)
    after = [tensor.to(old.dtype) for tensor, old in zip(new, before, strict=True)]
    states = [{f"{kind}.w": tensor for kind, tensor in zip(STATE, state, strict=True)} for state in (before, after)]
    assert max(adamw_errors("w", *states, gradient.double(), settings, 0.01, 3).values()) < 1e-5
    assert adamw_errors("w", *states, gradient.double(), settings, 0.0101, 3)["master.w"] > 1e-3


def test_the_norm_counts_each_copy_once_and_each_part():
    torch.manual_seed(0)
    table, norm, left, right = torch.randn(4, 64)

    def rank(*pieces):
        shards = [Shard(name, (8, 8), start, whole[start:stop]) for name, whole, start, stop in pieces]
        squares = {(shard.name, shard.start): float(shard.values.square().sum()) for shard in shards}
        return squares, share_of([rows for shard in shards for rows in shard.as_rows()])

    first = rank(("embedding.word_embeddings.weight", table, 0, 64), ("n (part 0)", norm, 0, 64))
    by_rank = [
        first,
        first,  # another instance of the optimizer
        rank(("output_layer.weight", table, 0, 20), ("n (part 1)", norm, 0, 64), ("w (part 0)", left, 0, 64)),
        rank(("output_layer.weight", table, 20, 64), ("w (part 1)", right, 0, 64)),
    ]
    assert whole_norm(by_rank) == pytest.approx(float(torch.cat([table, norm, left, right]).norm()))
