"""Reading checkpoints that Megatron wrote, and refusing those that cannot be continued."""

import argparse
import shutil
import subprocess
import sys

import pytest
import torch

from reftrain.trainer.checkpoint.archive import Extent, open_archive
from reftrain.trainer.checkpoint.index import Box, read_regions
from tests.checkpoints import STORED, flags_of, plan


def whole(resume, name, shape):
    tensor = torch.full(shape, torch.nan)
    for _, where, values in read_regions(resume.chunks[name], [Box((0,) * len(shape), shape)]):
        tensor[where] = torch.from_numpy(values)
    return tensor


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED / "0.14/checkpoint", tmp_path / "checkpoint")


def edit_common(root, change):
    """Rewrites common.pt with plain values in the place of Megatron's classes."""
    path = root / "iter_0000005/common.pt"
    with open_archive(Extent(path, 0, path.stat().st_size), "all") as archive:
        common = archive.value
    plain = {key: value for key, value in common["args"].state.items() if isinstance(value, int | float | str | None)}
    common["args"] = argparse.Namespace(**plain)
    common["optimizer"] = {"param_groups": [{"step": 5}], "param_state_sharding_type": "fully_sharded_model_space"}
    change(common)
    torch.save(common, path)


def test_planning_needs_neither_megatron_nor_torch():
    program = (
        "import sys; from reftrain.subjects.reference.job import read_job; "
        "from reftrain.subjects.reference.start import find_resume; "
        "print(find_resume(read_job(sys.argv[1:]).spec).progress.iteration, {'torch', 'megatron'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, *map(str, flags_of("0.14"))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "5 set()\n"


@pytest.mark.parametrize(
    ("more", "counters"),
    [("", (5, 5, 40, 40, 8)), ("--no-load-optim", (5, 0, 0, 40, 8)), ("--finetune", (0, 0, 0, 0, 0))],
)
def test_counters(more, counters):
    resume = plan("0.14", more)
    assert tuple(vars(resume.progress).values()) == counters
    assert resume.moments == (not more)
    assert {chunk.key.startswith("optimizer.") for chunk in resume.chunks["master.head"]} == {not more}


def test_a_release_starts_the_iterations_and_the_optimizer_again(copy):
    (copy / "iter_0000005").rename(copy / "release")
    (copy / "latest_checkpointed_iteration.txt").write_text("release\n")
    resume = plan("0.14", load=copy)
    assert (tuple(vars(resume.progress).values()), resume.moments) == ((0, 0, 0, 40, 8), False)


def test_ckpt_step_overrides_the_tracker(copy):
    (copy / "latest_checkpointed_iteration.txt").write_text("10")
    assert plan("0.14", "--ckpt-step 5", copy).progress.iteration == 5


def test_the_schedule_comes_from_where_the_flags_say():
    assert plan("0.14", "--lr 0.5 --use-checkpoint-opt-param-scheduler").schedule.lr == 1e-2
    assert plan("0.14", "--lr 0.5 --override-opt-param-scheduler").schedule.lr == 0.5


@pytest.mark.parametrize(("multiple", "rows"), [(4, 60), (96, 96)])
def test_another_vocabulary_padding(multiple, rows):
    same, other = plan("0.14"), plan("0.14", f"--make-vocab-size-divisible-by {multiple}")
    assert f"padded to 64 there and to {rows} here" in " ".join(other.notes)
    for name in ("master.embedding", "exp_avg_sq.head"):
        expected = torch.cat([whole(same, name, (64, 32)), torch.zeros(32, 32)])[:rows]
        assert torch.equal(whole(other, name, (rows, 32)), expected)


def test_only_changed_settings_are_noted():
    corpus = "the sample order may differ from the checkpoint's: --data-path is corpus there and None here"
    for name in ("0.14", "0.20-fully-reshardable"):
        assert plan(name).notes == [corpus]
        notes = " ".join(plan(name, "--rotary-base 500000 --norm-epsilon 1e-6 --seed 8").notes)
        assert all(f"--{flag} is" in notes for flag in ("rotary-base", "norm-epsilon", "seed"))


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("0.20-dp-reshardable", "", "as dp_reshardable, a dump of that run's own buffers. Only --no-load-optim works"),
        ("0.14", "--num-layers 1", "--num-layers is 2 there and 1 here"),
        ("0.14", "--num-attention-heads 2 --num-query-groups 1", "--num-attention-heads is 4 there and 2 here"),
        ("0.14", "--moe-ffn-hidden-size 16", "linear_fc1.weight is [2, 2, 64, 32] there and [2, 2, 32, 32] here"),
        ("0.14", "--without qk-layernorm", "it has decoder.layers.self_attention.k_layernorm.weight"),
        ("0.20-fully-reshardable", "--without moe-router-enable-expert-bias", "decoder.layers.0.mlp.router.expert_b"),
        ("0.20-dp-reshardable", "--finetune --qk-layernorm", "layer 0 has no self_attention.q_layernorm.weight"),
        ("0.20-dp-reshardable", "--finetune --num-experts 2", "its layer 0 has no mlp.router.weight"),
        ("0.14", "--vocab-size 200", "has 64 rows there, which is no padding of the 201 tokens here"),
        ("0.20-fully-reshardable", "--vocab-size 20", "no padding of the 21 tokens"),
        ("0.20-fully-reshardable", "--vocab-size 64", "add one to --vocab-size: give 63"),
        ("0.14", "--lr-decay-iters 9", "decay_samples is 80 there and 72 here"),
        ("0.14", "--ckpt-step 4", "iter_0000004 does not exist"),
        ("0.14", f"--load {STORED}/0.14/checkpoint/iter_0000005", "Name the folder above it"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(refusal, name, more, message):
    assert message in refusal("train", *flags_of(name, more))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda common: setattr(common["args"], "rotary_interleaved", True), "--rotary-interleaved is True there"),
        (lambda common: setattr(common["args"], "moe_grouped_gemm", True), "GroupedMLP's transposed optimizer"),
        (lambda common: common["opt_param_scheduler"].update(lr_decay_style="WSD"), "--lr-decay-style WSD"),
        (lambda common: common["opt_param_scheduler"].update(num_steps="40"), "num_steps is '40', not a count"),
        (lambda common: common.pop("optimizer"), "holds no optimizer state. Only --no-load-optim works"),
        (lambda common: common.pop("args"), "only --finetune works"),
    ],
)
def test_what_cannot_be_continued_is_refused(refusal, copy, change, message):
    edit_common(copy, change)
    assert message in refusal("train", *flags_of("0.14", load=copy))


def test_the_step_of_torchs_own_adam_is_a_tensor(copy):
    edit_common(copy, lambda common: common.update(optimizer={"state": {"common_step": torch.tensor(4.0)}}))
    assert plan("0.14", load=copy).progress.optimizer_steps == 4


def test_other_checkpoint_formats_are_named(refusal, copy):
    (copy / "iter_0000005/metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "--ckpt-format zarr" in refusal("train", *flags_of("0.14", load=copy))
    (copy / "iter_0000005/mp_rank_00").mkdir()
    assert "--ckpt-format torch," in refusal("train", *flags_of("0.14", load=copy))


@pytest.mark.parametrize("name", ["__2_1.distcp", ".metadata", "common.pt", "metadata.json"])
def test_a_truncated_or_missing_file_is_named(refusal, copy, name):
    path = copy / "iter_0000005" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert name in refusal("train", *flags_of("0.14", load=copy))
    path.unlink()
    assert name in refusal("train", *flags_of("0.14", load=copy))
