import shutil
import threading

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from reftrain.errors import RunError
from reftrain.subjects.reference.cases import BASELINE
from reftrain.subjects.reference.start import prepare
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.checkpoint import tensors as checkpoint
from reftrain.trainer.events import Listener
from tests.first_step import FirstStep, read_first_step
from tests.helpers import job_of


@pytest.fixture
def saved(matrix, tmp_path):
    matrix[BASELINE]
    return shutil.copytree(matrix.checkpoints(BASELINE), tmp_path / "saved")


@pytest.fixture
def resume(refusal, saved):
    flags = [SCENARIO, "--mock-data", "--device", "cpu", "--ranks", 1, "--global-batch-size", 16, "--load", saved]
    return lambda *more: refusal("train", *flags, *more)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-experts 16", "layers.0.mlp.router is [8, 64] there and [16, 64] here"),
        ("--num-layers 1", "[2, 8] there and [1, 8] here"),
        ("--without moe-router-enable-expert-bias", "expert_bias"),
        ("--lr 0.1", "--override-opt-param-scheduler"),
        ("--ckpt-step 3", "iter_0000003 does not exist"),
        ("--load /nowhere", "no checkpoint there"),
    ],
)
def test_checkpoint_that_does_not_fit(resume, flags, message):
    assert message in resume(*flags.split())


@pytest.mark.parametrize("name", ["__2_0.distcp", ".metadata", "reftrain.json"])
def test_truncated_file_is_named(resume, saved, name):
    path = saved / "iter_0000005" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert name in resume()


def test_later_format_is_refused(resume, saved):
    (saved / "iter_0000005/reftrain.json").write_text('{"format": 2}')
    assert "checkpoint format 2" in resume()


@pytest.mark.parametrize("name", ["iter_0000005", "release"])
def test_another_trainers_checkpoints_are_never_overwritten(resume, tmp_path, name):
    (tmp_path / "megatron" / name).mkdir(parents=True)
    assert "reftrain did not write" in resume("--save", tmp_path / "megatron")


def test_another_runs_checkpoints_are_not_overwritten_silently(resume, saved):
    assert "another model's checkpoints" in resume("--without", "load", "--save", saved, "--num-layers", 3)
    flags = [SCENARIO, "--mock-data", "--global-batch-size", 16, "--save", saved]
    assert "will replace" in prepare(job_of(flags)).notes[-1]
    notes = " ".join(prepare(job_of([*flags, "--load", saved, "--split", "1,1"])).notes)
    assert "will replace" not in notes
    assert "sample order may differ from the checkpoint's: --split is 0.75,0.25,0 there" in notes


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_alone_reads_whole_tensors(matrix, tmp_path):
    matrix.run("one-step", "--exit-interval", 1, "--save", tmp_path, observer=FirstStep)
    dcp_to_torch_save(tmp_path / "iter_0000001", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    for name, master in read_first_step(matrix.root / "one-step")["after"].items():
        assert torch.equal(whole[f"master.{name}"], master)
    assert whole["exp_avg_sq.layers.1.mlp.fc1"].shape == (8, 64, 64)
    assert whole["expert_bias"].abs().max() == pytest.approx(1e-3)


@pytest.mark.parametrize(("flag", "first_step"), [("--finetune", 1), ("--no-load-optim", 3)])
def test_loading_without_the_optimizer(matrix, flag, first_step):
    record = matrix.run(flag.strip("-"), *matrix.resume_flags(BASELINE), flag, "--exit-interval", first_step)
    loaded, saved = record.state("load"), matrix[BASELINE].state("save", 2)
    assert [step.iteration for step in record.steps] == [first_step]
    assert loaded.progress["optimizer_steps"] == 0
    assert record.steps[0].learning_rate == matrix[BASELINE].steps[0].learning_rate
    for name, digest in loaded.tensors.items():
        assert (digest == saved.tensors[name]) != name.startswith("exp_avg")


class BreaksWhileWriting(Listener):
    """Holds the first save back until the next step has broken."""

    def __init__(self, folder):
        self.moved_on, write = threading.Event(), checkpoint.Saver._write

        def late(*arguments):
            assert self.moved_on.wait(60), "training waited for the save"
            return write(*arguments)

        checkpoint.Saver._write = late

    def gradients_ready(self, trainer):
        if trainer.progress.iteration == 2:
            threading.Timer(0.5, self.moved_on.set).start()
            trainer.buckets[0].grad_shard.fill_(torch.nan)


def test_a_run_that_breaks_still_finishes_its_asynchronous_save(matrix, tmp_path):
    with pytest.raises(RunError, match="iteration 3"):
        matrix.run("breaks", "--save", tmp_path, "--async-save", observer=BreaksWhileWriting)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"


class DiskFills(Listener):
    def __init__(self, folder):
        pass

    def stepped(self, trainer, step):
        def full(*_):
            raise OSError(28, "No space left on device")

        if step.iteration == 3 and trainer.world.rank == 1:
            torch.save = full


def test_failed_save_is_reported_and_leaves_the_last_checkpoint_current(matrix, tmp_path):
    with pytest.raises(RunError, match=r"cannot save .* No space left"):
        matrix.run("disk-fills", "--save", tmp_path, "--async-save", observer=DiskFills)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert not (tmp_path / "iter_0000004").exists()


class LeavesOutAPiece(Listener):
    def __init__(self, folder):
        start = checkpoint.Saver.start
        checkpoint.Saver.start = lambda saver, root, pieces, *rest: start(saver, root, pieces[1:], *rest)


def test_a_checkpoint_with_a_hole_is_never_written(matrix, tmp_path):
    with pytest.raises(RunError, match="cannot save"):
        matrix.run("hole", "--save", tmp_path, "--exit-interval", 1, observer=LeavesOutAPiece)
    assert not (tmp_path / "latest_checkpointed_iteration.txt").exists()
