"""Resuming from checkpoints that Megatron wrote, judged by the steps that Megatron took next."""

import json
import shutil

import pytest

from reftrain.checks import memory
from reftrain.subjects.reference.subject import ReferenceRuns
from tests.checkpoints import NO_OUTPUT, STORED, flags_of, plan
from tests.helpers import shared

# Relative: the first step's loss, its gradient norm, and every step's loss.
TOLERANCES = {"fp32": (1e-5, 1e-4, 3e-3), "bf16": (1e-3, 1e-2, 5e-3)}
MXFP8 = "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather"


def assert_follows(record, folder, steps, tolerances):
    scalars = json.loads((folder / "scalars.json").read_text())
    first_loss, first_norm, every_loss = tolerances
    assert [step.iteration for step in record.steps] == list(steps)
    assert record.steps[0].lm_loss == pytest.approx(scalars["lm loss"][str(steps[0])], rel=first_loss)
    assert record.steps[0].grad_norm == pytest.approx(scalars["grad-norm"][str(steps[0])], rel=first_norm)
    for step in record.steps:
        assert step.lm_loss == pytest.approx(scalars["lm loss"][str(step.iteration)], rel=every_loss)
        assert step.learning_rate == pytest.approx(scalars["learning-rate"][str(step.iteration)], rel=1e-6)
    assert memory.load_stays_near_rest(record).passed
    return scalars


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return ReferenceRuns(tmp_path_factory.mktemp("from-megatron"))


@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        ("fp32", ""),
        ("fp32", "--ranks 2"),
        ("fp32", "--ranks 1 --expert-model-parallel-size 1"),
        ("bf16", ""),
    ],
)
def test_follows_a_recorded_gpu_run(tmp_path, precision, layout):
    folder = shared(f"recordings/trajectory/{precision}")
    flags = [folder / "launch.sh", "--load", folder / "checkpoint", "--data-path", folder.parent / "data/text"]
    record = ReferenceRuns(tmp_path).get("run", [*flags, *NO_OUTPUT, *layout.split()])
    assert_follows(record, folder, range(11, 31), TOLERANCES[precision])


@pytest.mark.parametrize(
    ("name", "more", "tolerances"),
    [
        ("0.14", "", (1e-5, 1e-4, 1e-5)),
        ("0.20-fully-reshardable", "--ranks 2 --expert-model-parallel-size 2", (1e-5, 1e-4, 1e-5)),
        ("0.20-dp-reshardable", "--no-load-optim", TOLERANCES["bf16"]),
    ],
)
def test_follows_each_stored_run(runs, name, more, tolerances):
    record = runs.get(name, flags_of(name, more))
    scalars = assert_follows(record, STORED / name, range(6, 11), tolerances)
    assert record.evaluations[0].lm_loss == pytest.approx(scalars["lm loss validation"]["8"], rel=tolerances[2])


def test_another_layout_with_gather_loads_the_same_state(runs):
    layout = "--ranks 2 --expert-model-parallel-size 2 --exit-interval 6"
    record = runs.get("gather", flags_of("0.14", f"{MXFP8} {layout}"))
    assert record.state("load").digest == runs.get("0.14", flags_of("0.14")).state("load").digest
    assert memory.load_stays_near_rest(record).passed


def test_a_flipped_bit_in_a_tensor_is_named(refusal, tmp_path):
    copy = shutil.copytree(STORED / "0.14/checkpoint", tmp_path / "checkpoint")
    resume = plan("0.14", load=copy)
    chunk = resume.chunks["exp_avg.head"][0]
    data = bytearray(chunk.extent.path.read_bytes())
    data[data.index(next(chunk.read())[1].tobytes(), chunk.extent.offset)] ^= 1
    chunk.extent.path.write_bytes(data)
    message = refusal("train", *flags_of("0.14", load=copy))
    assert f"optimizer.state.exp_avg.output_layer.weight from {chunk.extent.path}: its checksum" in message
