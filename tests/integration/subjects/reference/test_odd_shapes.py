"""Odd shapes work, or are refused by name."""

from dataclasses import replace

import pytest

from reftrain.checks import equality, memory, oracle, weights
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.conformance.planned import assert_passed
from reftrain.subjects.reference.cases import MXFP8
from reftrain.subjects.reference.subject import ReferenceRuns
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.events import Listener
from tests.helpers import job_of

FLAGS = [SCENARIO, "--mock-data", "--device", "cpu", *MXFP8, "--num-layers", 1, "--exit-interval", 2]


class StarvesTheLastRank(Listener):
    """No token goes to the last three of eight experts: both of rank 3's, and one of rank 2's."""

    def phase_ended(self, trainer, name):
        if name == "build":
            trainer.expert_bias[:, 5:] = -100

    def gradients_ready(self, trainer):
        fed = [bool(bucket.grad_shard.any()) for bucket in trainer.buckets if bucket.layout.kind.is_expert]
        assert set(fed) == {trainer.world.rank != 3}


class SeesThatRankZeroOwnsNothing(Listener):
    def finished(self, trainer):
        assert bool(trainer.owned_state()) == (trainer.world.rank != 0)


# No parameter has four bands, and each is a bucket.
NARROW = """--ranks 4 --expert-model-parallel-size 1 --without num-experts --hidden-size 32
    --ffn-hidden-size 32 --num-attention-heads 1 --num-query-groups 1 --kv-channels 32 --vocab-size 63
    --make-vocab-size-divisible-by 32 --ddp-bucket-size 1"""
SHAPES = {
    "three-ranks": ("--ranks 3 --expert-model-parallel-size 3 --num-experts 6",),
    "no-tokens": ("--ranks 4 --expert-model-parallel-size 4 --moe-router-group-topk 2", StarvesTheLastRank),
    "no-band": (NARROW, SeesThatRankZeroOwnsNothing),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_odd_shape_matches_the_oracle_and_resumes_with_gather(tmp_path, shape):
    flags, *observers = SHAPES[shape]

    def run(name, *more, **options):
        job = job_of([*FLAGS, *flags.split(), *more])
        runs = ReferenceRuns(tmp_path)
        return runs.once(name, lambda record: runs.train(replace(job, audited=True, **options), observers, record))

    baseline = run("off", "--save", tmp_path / "saved", "--save-interval", 1, with_oracle=True)
    assert_passed(oracle.matches_oracle(baseline))
    for mode in ("on", "reuse"):
        resumed = run(mode, *GATHER[mode], *OVERLAP, "--load", tmp_path / "saved", "--ckpt-step", 1)
        assert_passed(equality.resumes_exactly(baseline, resumed))
        for rule in (memory.rest_equals_ledger, weights.weights_are_current, weights.buffers_are_clean):
            assert_passed(rule(resumed))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--expert-model-parallel-size 2", "--ranks (3) must be a multiple of --expert-model-parallel-size (2)"),
        ("--expert-model-parallel-size 3", "--num-experts (8) must be a multiple of --expert-model-parallel-size (3)"),
        ("--global-batch-size 16", "--global-batch-size (16) must be a multiple of --micro-batch-size x --ranks (6)"),
    ],
)
def test_what_three_ranks_cannot_divide_is_refused(refusal, flags, message):
    assert message in refusal("train", SCENARIO, "--mock-data", "--ranks", 3, *flags.split())
