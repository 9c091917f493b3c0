"""Which phases, ranks and events a trace of Megatron 0.21.0 has. One import serves all the tests."""

from dataclasses import replace

import pytest

from reftrain.record.allocations import ALLOCATE, EMPTY_CACHE, unpack
from reftrain.subjects.megatron.fit import runs
from reftrain.subjects.megatron.fit.allocator import not_replayed, replay
from reftrain.subjects.megatron.fit.asking import Asker, Plan
from reftrain.subjects.megatron.fit.job import read_job
from reftrain.subjects.megatron.job.launch import launch_from_arguments, read_launch
from reftrain.subjects.megatron.releases import sources

TOKENS, VOCABULARY = 2048, 9216
MODEL = f"""--num-layers 2 --hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 8 --seq-length {TOKENS}
    --micro-batch-size 1 --vocab-size {VOCABULARY} --bf16 --swiglu --disable-bias-linear --normalization RMSNorm
    --position-embedding-type rope --use-distributed-optimizer --untie-embeddings-and-output-weights"""


def job_of(flags):
    arguments = f"--ranks 8 {MODEL} {flags}".split()
    return read_job(*launch_from_arguments(arguments, {}), sources.megatron_source("0.21.0", print))


def script_of(folder, first_line, flags):
    (folder / "job.sh").write_text(f"{first_line}\ntorchrun pretrain_gpt.py {' '.join(MODEL.split())} {flags}")
    return read_job(read_launch(folder / "job.sh", {}), ["--ranks", "8"], sources.megatron_source("0.21.0", print))


@pytest.fixture(scope="module")
def tracing(tmp_path_factory):
    megatron = sources.megatron_source("0.21.0", print)
    folders = sources.python_path(megatron, sources.transformer_engine_source(None, megatron, print), print)
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "traces_folder", lambda: cache / "traces")
        with runs.Tracing(folders + sources.optimizers_path("muon", print), "h100", {}) as tracing:
            yield tracing


def footprints(tracing, *traces):
    outcomes = tracing.run(traces, lambda done, running: None)
    assert [outcome.failure for outcome in outcomes] == [None] * len(traces)
    return [outcome.footprint for outcome in outcomes]


def first_stage(flags):
    return job_of(flags).trace(flags, 0, gathers=False)


def test_an_evaluations_own_microbatch_sets_the_peak_in_a_world_of_any_size(tracing):
    evaluation = "--eval-micro-batch-size 64 --eval-global-batch-size 1048576"
    (traced,) = footprints(tracing, first_stage(f"--ranks 16384 {evaluation}"))
    assert [phase.name for phase in traced.phases] == ["build", "step", "step", "evaluation", "save"]
    assert traced.peak_phase.name == "evaluation"
    assert traced.peak_bytes > 64 * TOKENS * VOCABULARY * (2 + 4)  # the logits, and their copy in fp32
    assert replay(traced.history, traced.peak_bytes - 1).fails_in == "evaluation"
    replicas = next(used for used in traced.communicators if used.group == "DATA_PARALLEL_GROUP_WITH_CP")
    assert (replicas.size, replicas.nearby, replicas.uses) == (16384, list(range(72)), ["collectives"])


@pytest.mark.parametrize("flags", ["--eval-iters 0", "--split 100,0,0"])
def test_a_job_that_never_evaluates_is_traced_without(flags):
    assert first_stage(flags).settings.evaluation_batch == 0
    assert first_stage("").settings.evaluation_batch == 8


def test_a_job_whose_split_is_not_known_is_taken_to_evaluate(tmp_path):
    job = script_of(tmp_path, "", "--split $SPLIT --data-path $DATA")
    assert job.trace("", 0, gathers=False).settings.evaluation_batch == 8


def test_a_pipelines_events_give_its_peaks_and_a_steady_microbatch(tracing):
    trace = first_stage("--pipeline-model-parallel-size 2 --global-batch-size 40 --eval-iters 0")
    (traced,) = footprints(tracing, replace(trace, environment={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}))
    assert not_replayed(traced.history) == ("backend:cudaMallocAsync",)
    total = 0
    for phase, events in zip(traced.phases, traced.history.phases, strict=True):
        totals = [total]
        for size, _, action in unpack(events.packed):
            totals.append(total := total + (size if action == ALLOCATE else -size))
        assert (max(totals), total) == (phase.peak_bytes, phase.resting_bytes)
    build, _, step, _ = traced.history.phases
    assert (0, 0, EMPTY_CACHE) in unpack(build.packed)
    steady = unpack(step.packed)[slice(*step.steady)]
    assert step.repeats == 10 - 3
    embeddings_gradient = (VOCABULARY * 1024 * 2, 0, ALLOCATE)
    assert 3 * steady.count(embeddings_gradient) == unpack(step.packed).count(embeddings_gradient) > 0
    (pipeline,) = (used for used in traced.communicators if "point-to-point" in used.uses)
    assert (pipeline.nearby, pipeline.peers) == ([0, 4], [1])


def test_a_stage_is_like_an_earlier_one_only_if_it_allocates_the_same_in_every_virtual_stage(tracing):
    layout = "--pipeline-model-parallel-size 6 --pipeline-model-parallel-layout Et|(t|)*8tt|t|tL"
    job = job_of(f"--ranks 6 --num-layers 13 {layout} --global-batch-size 60 --overlap-grad-reduce")
    assert Asker(tracing, machine=None).leading_stages(Plan(job, 1.0, load_fix=False)) == [0, 1, 3, 5]


def test_under_muon_the_rank_with_the_most_is_traced(tracing):
    """The compact layout deals out the matrices from the smallest on, so the first rank gets a small one."""
    trace = first_stage("--optimizer muon --layer-wise-param-layout compact --eval-iters 0")
    (traced,) = footprints(tracing, trace)
    assert traced.rank > 0
    assert traced.resident["masters"] >= 4 * (2 * 4096 * 1024 + 2 * VOCABULARY * 1024 // 8)


def test_allocator_settings_that_the_script_works_out_are_not_taken_for_none(tmp_path):
    job = script_of(tmp_path, "export PYTORCH_CUDA_ALLOC_CONF=$(cat settings)", "")
    assert job.environment["PYTORCH_CUDA_ALLOC_CONF"] == "PYTORCH_CUDA_ALLOC_CONF:unknown"
