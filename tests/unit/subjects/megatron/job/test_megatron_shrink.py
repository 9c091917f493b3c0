"""Shrinking a job for a CPU. The rules that a result must obey are Megatron's and MXFP8's, restated here."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reftrain.config import catalog
from reftrain.config.flags import Flags, group
from reftrain.errors import InputError
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.job.shrink import Shrunk, count_stages, shortened_pattern, shrink
from reftrain.subjects.scenarios import GB200

LARGE = """--num-layers 64 --hidden-size 7168 --num-attention-heads 128 --seq-length 4096 --micro-batch-size 1
    --global-batch-size 8192 --train-iters 1000 --lr 1e-4 --tokenizer-type HuggingFaceTokenizer --data-path corpus"""
TINY = """--num-layers 3 --hidden-size 192 --num-attention-heads 6 --seq-length 96 --micro-batch-size 3 --lr 5e-4
    --train-iters 10 --tokenizer-type NullTokenizer --vocab-size 1000 --data-path corpus"""
DEEPSEEK = """--pipeline-model-parallel-size 16 --pipeline-model-parallel-layout Et*3|(tt|)*29,m|L
    --expert-model-parallel-size 64 --num-experts 256 --moe-router-topk 8 --moe-router-num-groups 8
    --moe-router-group-topk 4 --moe-layer-freq ([0]*3+[1]*58) --moe-shared-expert-intermediate-size 2048
    --multi-latent-attention --q-lora-rank 1536 --mtp-num-layers 1 --recompute-granularity selective
    --recompute-modules mla_up_proj mlp"""


def shrunk_job(words, ranks):
    """The value of each flag of the shrunk job, and what `shrink` gave."""
    words = words.split() if isinstance(words, str) else words
    shrunk = shrink(words, ranks)
    flags = group(Flags(words, shrunk.flags).words(), catalog.KINDS)
    return {flag.name: " ".join(flag.values) for flag in flags}, shrunk


def test_a_tiny_job_is_left_alone():
    assert shrink(TINY.split(), 3) == Shrunk([], 3, [])


def test_a_tiny_job_that_would_not_learn_gets_only_a_new_schedule():
    job, shrunk = shrunk_job(f"{TINY} --lr 1e-6 --lr-warmup-fraction 0.5", 2)
    assert (job["hidden-size"], job["lr"], job["lr-warmup-iters"]) == ("192", "0.001", "2")
    assert "lr-warmup-fraction" not in job
    assert [change.partition(":")[0] for change in shrunk.changes] == [
        "The learning rate is raised, so that six steps change the weights",
        "The warm-up is shorter, so that six steps change the weights",
    ]


def test_the_command_line_counts():
    assert "--hidden-size" in shrink(TINY.split(), 2, ["--hidden-size", "8192"]).flags


def test_the_gb200_job_keeps_its_features_and_every_change_is_reported():
    words = read_launch(GB200, {}).flags
    job, shrunk = shrunk_job(words, 4)
    assert shrunk.ranks == 2
    assert {flag.name for flag in group(words, catalog.KINDS)} - set(job) <= {"data-path", "tokenizer-model"}
    router = [
        job[name] for name in ("num-experts", "moe-router-topk", "moe-router-num-groups", "moe-router-group-topk")
    ]
    assert router == ["8", "2", "4", "2"]
    assert (job["num-attention-heads"], job["num-query-groups"]) == ("4", "2")
    assert int(job["lr-warmup-samples"]) == 2 * int(job["global-batch-size"])
    report = " ".join(shrunk.changes)
    assert "The router picks 2 of 8 experts, not 8 of 64:" in report
    assert "--hidden-size 128 (was 2048)" in report
    for flag in group(shrunk.flags, catalog.KINDS):
        assert (
            f"no --{flag.values[0]}" if flag.name == "without" else " ".join([flag.spelled, *flag.values])
        ) in report


def test_a_shrunk_job_is_tiny():
    words = f"{LARGE} {DEEPSEEK}".split()
    shrunk = shrink(words, 1024)
    assert shrink(words, shrunk.ranks, shrunk.flags) == Shrunk([], shrunk.ranks, [])


def test_deepseek_keeps_its_layout_its_dense_layer_and_its_attention():
    job, shrunk = shrunk_job(f"{LARGE} {DEEPSEEK}", 2048)
    assert shrunk.ranks == 4
    assert job["pipeline-model-parallel-layout"] == "Et|t|t|tmL"
    assert job["moe-layer-freq"] == "[0,1,1,1]"
    assert job["recompute-modules"] == "mla_up_proj mlp"
    assert (job["q-lora-rank"], job["kv-lora-rank"], job["v-head-dim"]) == ("64", "64", "32")
    assert "The experts' weights are no longer sharded between replicas" in " ".join(shrunk.changes)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"num-layers": "2"}),
        (
            "--num-layers-per-virtual-pipeline-stage 4",
            {"num-layers": "4", "num-layers-per-virtual-pipeline-stage": "1"},
        ),
        ("--num-layers-per-virtual-pipeline-stage 16", {"num-layers": "2"}),
        ("--num-virtual-stages-per-pipeline-rank 8", {"num-layers": "4", "num-virtual-stages-per-pipeline-rank": "2"}),
        ("--fine-grained-activation-offloading", {"num-layers": "4", "min-offloaded-tensor-size": "1"}),
        ("--account-for-loss-in-pipeline-split", {"num-layers": "3"}),
        ("--decoder-last-pipeline-num-layers 7", {"num-layers": "3", "decoder-last-pipeline-num-layers": "1"}),
        (
            "--decoder-first-pipeline-num-layers 9 --decoder-last-pipeline-num-layers 7",
            {"num-layers": "3", "decoder-first-pipeline-num-layers": "1", "decoder-last-pipeline-num-layers": "2"},
        ),
        (
            "--first-last-layers-bf16 --num-layers-at-end-in-bf16 4",
            {"num-layers": "4", "num-layers-at-end-in-bf16": "1"},
        ),
    ],
)
def test_layers_fill_the_pipeline(flags, expected):
    job, _ = shrunk_job(f"{LARGE} --pipeline-model-parallel-size 4 {flags}", 8)
    assert {name: job[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("*-*-*E*E", {"hybrid-layer-pattern": "*-E", "num-layers": "3"}),
        ("*E*E/*E*E/*E*E/*E*E", {"hybrid-layer-pattern": "*E/*E/*E", "num-layers": "2"}),
        ("*-*E --first-last-layers-bf16", {"hybrid-layer-pattern": "*-E*-E"}),
        ("*-*-*E*E --pipeline-model-parallel-size 4", {"hybrid-layer-pattern": "*-E*-E"}),
        ("*-|*-|*E|*E --pipeline-model-parallel-size 4", {"hybrid-layer-pattern": "*-|*E", "num-layers": "4"}),
        ("*-|*-|*E|*E|*E|*E|*E|EE/*E --pipeline-model-parallel-size 4", {"hybrid-layer-pattern": "*-|*E|*E|*E/*E"}),
        (
            "*E*E*E*E --pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 3",
            {"hybrid-layer-pattern": "*E*E*E", "decoder-last-pipeline-num-layers": "2"},
        ),
    ],
)
def test_a_hybrid_keeps_its_kinds_of_layer_and_its_stages(flags, expected):
    job, _ = shrunk_job(f"{LARGE.replace('--num-layers 64', '')} --hybrid-layer-pattern {flags}", 8)
    assert {name: job[name] for name in expected} == expected


def test_a_tiny_hybrid_needs_no_number_of_layers():
    assert shrink(TINY.replace("--num-layers 3", "--hybrid-layer-pattern *-*E").split(), 2) == Shrunk([], 2, [])


@pytest.mark.parametrize(
    ("flags", "ranks", "kept_ranks", "padded_by_flag"),
    [
        ("", 64, 2, False),
        ("", 48, 3, False),
        ("", 1024, 3, False),
        ("--tensor-model-parallel-size 3", 48, 4, False),
        ("--num-distributed-optimizer-instances 3", 48, 4, False),
        ("--tensor-model-parallel-size 4", 40, 6, False),
        ("--num-experts 8 --expert-model-parallel-size 8", 24, 6, False),
        ("--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2", 48, 8, True),
    ],
)
def test_buckets_are_padded_if_the_jobs_replicas_pad_them(flags, ranks, kept_ranks, padded_by_flag):
    job, shrunk = shrunk_job(f"{LARGE} {flags}", ranks)
    assert (shrunk.ranks, "ddp-pad-buckets-for-high-nccl-busbw" in job) == (kept_ranks, padded_by_flag)
    assert ("pads the buckets" in " ".join(shrunk.changes)) == (padded_by_flag or kept_ranks % 3 == 0)


@pytest.mark.parametrize(
    ("flags", "name", "kept"),
    [
        ("--kv-channels 56", "kv-channels", "32"),
        ("--kv-channels 128", "kv-channels", "64"),
        ("--num-query-groups 8 --tensor-model-parallel-size 8", "num-query-groups", "2"),
        ("--num-query-groups 4 --tensor-model-parallel-size 8", "num-query-groups", "1"),
        ("--global-batch-size 16", "global-batch-size", "2"),
        ("--global-batch-size 32", "global-batch-size", "4"),
    ],
    ids=["square", "wider attention", "whole groups", "shared groups", "one microbatch", "two microbatches"],
)
def test_proportions_that_choose_other_code_are_kept(flags, name, kept):
    assert shrunk_job(f"{LARGE} {flags}", 16)[0][name] == kept


@pytest.mark.parametrize(("expert", "expert_tensor", "kept"), [(1, 4, ("1", "4")), (4, 1, ("2", "2"))])
def test_a_pipeline_that_is_not_mapped_last_keeps_as_many_replicas_of_the_experts(expert, expert_tensor, kept):
    flags = f"""--use-tp-pp-dp-mapping --tensor-model-parallel-size 2 --context-parallel-size 2 --num-experts 8
        --pipeline-model-parallel-size 2 --expert-model-parallel-size {expert}
        --expert-tensor-parallel-size {expert_tensor}"""
    job, _ = shrunk_job(f"{LARGE} {flags}", 16)
    assert (job["expert-model-parallel-size"], job["expert-tensor-parallel-size"]) == kept


@pytest.mark.parametrize("sizes", list(product((1, 2, 4), (1, 2), (1, 2, 8), (1, 2))))
def test_that_mapping_is_refused_after_shrinking_if_and_only_if_it_was_before(sizes):
    names = [f"{kind}-parallel-size" for kind in ("tensor-model", "context", "expert-model", "expert-tensor")]
    flags = " ".join(f"--{name} {size}" for name, size in zip(names, sizes, strict=True))
    job, _ = shrunk_job(f"{LARGE} --use-tp-pp-dp-mapping --pipeline-model-parallel-size 2 --num-experts 8 {flags}", 32)
    tensor, context, expert, expert_tensor = (int(job[name]) for name in names)
    assert (tensor * context == expert * expert_tensor) == (sizes[0] * sizes[1] == sizes[2] * sizes[3])


SIZES = st.sampled_from([1, 2, 3, 8])


@settings(deadline=None)
@given(tensor=SIZES, context=SIZES, pipeline=SIZES, expert=SIZES, expert_tensor=SIZES, data=SIZES, instances=SIZES)
def test_every_kind_of_parallelism_is_kept_and_divides_the_job(
    tensor, context, pipeline, expert, expert_tensor, data, instances
):
    sizes = {
        "tensor-model-parallel-size": tensor,
        "context-parallel-size": context,
        "pipeline-model-parallel-size": pipeline,
        "expert-model-parallel-size": expert,
        "expert-tensor-parallel-size": expert_tensor,
    }
    flags = " ".join(f"--{name} {size}" for name, size in sizes.items())
    flags += f" --num-distributed-optimizer-instances {instances} --num-experts 48 --moe-ffn-hidden-size 768"
    job, shrunk = shrunk_job(
        f"{LARGE} {flags}", tensor * context * pipeline * expert * expert_tensor * data * instances
    )

    assert [int(job[name]) for name in sizes] == [min(size, 2) for size in sizes.values()]
    tensor, context, pipeline, expert, expert_tensor = (int(job[name]) for name in sizes)
    instances = int(job["num-distributed-optimizer-instances"])
    assert shrunk.ranks <= 8
    assert shrunk.ranks % (tensor * pipeline * max(context, instances)) == 0
    assert shrunk.ranks % (expert_tensor * expert * pipeline * instances) == 0
    if max(2 * tensor * context, expert * expert_tensor) * pipeline * instances <= 4 and shrunk.ranks % 3:
        assert shrunk.ranks <= 4
    replicas = shrunk.ranks // (tensor * context * pipeline)
    assert int(job["global-batch-size"]) / (replicas * int(job["micro-batch-size"])) in (1, 2)
    assert int(job["seq-length"]) % (32 * tensor * context) == 0
    assert int(job["hidden-size"]) % (32 * tensor) == 0
    assert int(job["moe-ffn-hidden-size"]) % (32 * expert_tensor) == 0


def test_flags_that_need_another_library_are_replaced_even_in_a_tiny_job():
    flags = """--moe-token-dispatcher-type flex --moe-enable-deepep --tp-comm-overlap --cuda-graph-scope attn moe_router
        --attention-backend flash"""
    job, shrunk = shrunk_job(f"{TINY} {flags}", 2)
    assert job == shrunk_job(f"{TINY} --moe-token-dispatcher-type alltoall --attention-backend auto", 2)[0]
    for library, change in zip(("DeepEP", "user buffers", "CUDA graphs", "flash-attn"), shrunk.changes, strict=True):
        assert library in change


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("1", "1"), ("4", "2"), ("[1]*61", "[1,1,1]"), ("([1,1,0]*4)", "[1,0,0]"), ("0*[1]+2*[0]+[1]", "[0,1,1]")],
)
def test_a_pattern_keeps_its_kinds_of_layer(pattern, expected):
    assert shortened_pattern("moe-layer-freq", pattern, 3) == expected


@pytest.mark.parametrize("pattern", ["[0", "[]", "print(1)", "[x]", ""])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(InputError, match=r"--moe-layer-freq .* is not a pattern: it must be a period, or a list"):
        shortened_pattern("moe-layer-freq", pattern, 2)


@pytest.mark.parametrize(("layout", "stages"), [("Et*3|(tt|)*29,m|L", 32), ("Ett|ttL", 2), ("E|*3L", 4)])
def test_stages_are_counted(layout, stages):
    assert count_stages(layout) == stages
