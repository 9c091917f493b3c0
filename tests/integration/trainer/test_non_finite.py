"""A non-finite loss or gradient on one rank stops every rank before the update, whatever the flags say."""

import math
import os
from functools import partial

import pytest
import torch

from reftrain.config.arms import GATHER, OVERLAP
from reftrain.errors import RunError
from reftrain.runner.ranks import run_ranks
from reftrain.subjects.reference.cases import MXFP8
from reftrain.subjects.reference.start import prepare
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.checkpoint.folders import TRACKER
from reftrain.trainer.events import Listener
from reftrain.trainer.model.layers import Head
from tests.helpers import job_of

FLAGS = [SCENARIO, "--mock-data", "--device", "cpu", "--ranks", 2, "--expert-model-parallel-size", 2]
FLAGS += ["--save-interval", 1, "--no-check-for-nan-in-loss-and-grad", "--clip-grad", 0]


class Poisons(Listener):
    """Rank 1's second step. Either fault leaves the other figure finite."""

    def __init__(self, what):
        self.what = what

    def stepped(self, trainer, step):
        self.trainer, self.state = trainer, [piece.values.clone() for piece in trainer.owned_state()]
        if self.what == "loss" and trainer.world.rank == 1:
            loss_and_grad = Head.loss_and_grad

            def poisoned(*arguments):
                loss, grad = loss_and_grad(*arguments)
                return loss + math.nan, grad

            Head.loss_and_grad = poisoned

    def gradients_ready(self, trainer):
        if self.what == "gradient" and trainer.world.rank == 1 and trainer.progress.iteration == 1:
            next(bucket for bucket in trainer.buckets if bucket.layout.kind.is_expert).grad_shard[0, 0] = math.inf


def stops_untouched(job, what, message, rendezvous):
    poison = Poisons(what)
    with pytest.raises(RunError, match=f"^iteration 2: {message}; stopped before the update"):
        prepare(job, [lambda: poison])(rendezvous)
    assert poison.trainer.progress.iteration == 1
    assert all(map(torch.equal, poison.state, (piece.values for piece in poison.trainer.owned_state())))
    poison.trainer.world.host.barrier()


@pytest.mark.parametrize(
    ("what", "flags", "message"),
    [
        ("loss", [], r"the loss is nan and the gradient norm [\d.]+"),
        ("gradient", [*MXFP8, *GATHER["reuse"], *OVERLAP], r"the loss is [\d.]+ and the gradient norm inf"),
    ],
    ids=["loss", "gradient"],
)
def test_every_rank_stops_with_its_state_untouched(tmp_path, what, flags, message):
    run_ranks(partial(stops_untouched, job_of([*FLAGS, *flags, "--save", tmp_path]), what, message), 2, timeout=120)
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", TRACKER]
