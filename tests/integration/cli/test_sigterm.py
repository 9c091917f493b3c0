"""SIGTERM saves and stops, whoever is sent it. With nothing to save, it ends the run at once."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import torch

from reftrain.record.stored import read_record
from reftrain.runner import ranks
from reftrain.subjects.reference.sigterm import TerminatedError
from reftrain.subjects.reference.start import train
from reftrain.subjects.reference.subject import ReferenceRuns
from reftrain.trainer.checkpoint.folders import TRACKER
from reftrain.trainer.events import Listener
from tests.helpers import job_of
from tests.integration.kills import FLAGS as TWO_SMALL_RANKS

# It saves only when it stops. Its log would fill a pipe long before its end, so it cannot outrun a reader.
FLAGS = [*TWO_SMALL_RANKS.split(), "--without", "save-interval", "--train-iters", 5000, "--log-interval", 1]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.fixture(autouse=True)
def restored_handler():
    """A command that has had the signal ignores it from then on."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def assert_resumes_with_the_same_bits(folder):
    runs, flags = ReferenceRuns(folder), [*FLAGS, "--exit-interval", int((folder / "saved" / TRACKER).read_text()) + 1]
    resumed, whole = runs.get("resumed", [*flags, "--load", folder / "saved"]), runs.get("whole", flags)
    assert read_record(folder / "record.json").steps + resumed.steps == whole.steps
    assert resumed.state_digest == whole.state_digest


@contextmanager
def signalled_once_training(folder, *launcher):
    flags = [*FLAGS, "--save", folder / "saved", "--async-save", "--record", folder / "record.json"]
    command = [sys.executable, *launcher, "-m", "reftrain", "train", *map(str, flags)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        assert any("lm loss" in line for line in process.stdout), process.stderr.read()
        os.killpg(process.pid, signal.SIGTERM)
        yield process


def test_a_signal_to_the_whole_group_which_also_kills_the_logs_reader(tmp_path):
    with signalled_once_training(tmp_path) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert_resumes_with_the_same_bits(tmp_path)


def test_a_signal_to_torchrun(tmp_path):
    with signalled_once_training(tmp_path, *TORCHRUN.split()) as process:  # it is alone in its group
        log = process.stdout.read()
    said = re.findall(r"received SIGTERM, so saving iteration (\d+) and stopping", log)
    assert said == [(tmp_path / "saved" / TRACKER).read_text()]
    assert_resumes_with_the_same_bits(tmp_path)


def send(target):
    """The ranks' own parent is their fork server."""
    os.kill(os.getpid() if target == "rank" else psutil.Process().parent().ppid(), signal.SIGTERM)


class KeepsSignalling(Listener):
    """From rank 1, in every phase after the first step."""

    def __init__(self, target):
        self.target = target

    def phase_started(self, trainer, name):
        if trainer.world.rank == 1 and trainer.progress.iteration:
            send(self.target)


@pytest.mark.parametrize("target", ["rank", "parent"])
def test_signals_repeated_during_the_save_do_not_cut_it_short(tmp_path, target):
    job = job_of([*FLAGS, "--save", tmp_path / "saved", "--record", tmp_path / "record.json"])
    train(job, [partial(KeepsSignalling, target)])
    steps = len(read_record(tmp_path / "record.json").steps)
    assert (steps == 2) if target == "rank" else (steps < 5000)
    assert int((tmp_path / "saved" / TRACKER).read_text()) == steps


class SignalsInAnEvaluation(Listener):
    def __init__(self, iteration):
        self.iteration = iteration

    def forward_started(self, trainer, batch):
        if trainer.world.rank == 1 and trainer.progress.iteration == self.iteration and not torch.is_grad_enabled():
            send("rank")


def test_an_evaluation_is_cut_short_and_the_resumed_run_loses_nothing_else(tmp_path):
    flags = [*FLAGS, "--train-iters", 4, "--eval-interval", 2, "--eval-iters", 3]
    job = job_of([*flags, "--save", tmp_path / "saved", "--record", tmp_path / "record.json"])
    train(job, [partial(SignalsInAnEvaluation, 2)])
    stopped, runs = read_record(tmp_path / "record.json"), ReferenceRuns(tmp_path)
    assert (len(stopped.steps), stopped.evaluations) == (2, [])
    resumed, whole = runs.get("resumed", [*flags, "--load", tmp_path / "saved"]), runs.get("whole", flags)
    assert (resumed.evaluations, resumed.state_digest) == (whole.evaluations[1:], whole.state_digest)


def test_the_closing_evaluations_are_cut_short(tmp_path):
    flags = [*FLAGS, "--train-iters", 3, "--eval-interval", 100, "--eval-iters", 10**6, "--save", tmp_path]
    train(job_of([*flags, "--record", tmp_path / "record.json"]), [partial(SignalsInAnEvaluation, 3)])
    assert ((tmp_path / TRACKER).read_text(), read_record(tmp_path / "record.json").evaluations) == ("3", [])


class SignalsAndHangs(Listener):
    def __init__(self, target, phase):
        self.target, self.phase = target, phase

    def phase_started(self, trainer, name):
        if trainer.world.rank == 1 and name == self.phase:
            send(self.target)
            threading.Event().wait(300)
            raise AssertionError("the signal did not end this rank")


@pytest.mark.parametrize(
    ("target", "phase", "why"),
    [("parent", "build", "before the first step"), ("rank", "step", "there is no --save folder")],
)
def test_with_nothing_to_save_it_ends_at_once(tmp_path, target, phase, why):
    job = job_of([*FLAGS, *(["--save", tmp_path] if phase == "build" else [])])
    with pytest.raises(TerminatedError, match=f"{why}, so nothing was saved") as caught:
        train(job, [partial(SignalsAndHangs, target, phase)])
    assert (
        caught.value.exit_status,
        psutil.Process(ranks.start_server()._process.pid).children(),
        [*tmp_path.glob("[!.]*")],
    ) == (143, [], [])


def test_a_signal_before_any_rank_has_started(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "start_server", partial(signal.raise_signal, signal.SIGTERM))
    with pytest.raises(TerminatedError, match="before the first step"):
        train(job_of([*FLAGS, "--save", tmp_path, "--exit-interval", 1]))
