"""What Equivalent plans to run on Megatron."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from reftrain.checks.variants import variant_of
from reftrain.checks.verdict import Verdict
from reftrain.errors import CheckError, InputError
from reftrain.record.model import Record, State, sketch_error
from reftrain.record.stored import write_record
from reftrain.subjects.megatron.rank.comparing import Comparing, _joined, _Part, _sketch
from reftrain.subjects.megatron.releases.sources import Source
from reftrain.subjects.megatron.suite.comparisons import MegatronComparisons
from reftrain.subjects.megatron.suite.scenario import Hardware, Scenario
from reftrain.subjects.megatron.suite.settings import possible_checks

MEGATRON = Source("Megatron", Path("/nowhere"), "0.21.0")
LARGE = """torchrun --nproc_per_node 8 --nnodes 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096
    --num-attention-heads 32 --seq-length 4096 --micro-batch-size 1 --global-batch-size 512 --bf16 --fp8-format e4m3
    --fp8-recipe blockwise --train-iters 1000 --tensor-model-parallel-size 4 --sequence-parallel
    --pipeline-model-parallel-size 1 --use-distributed-optimizer --overlap-grad-reduce --recompute-granularity selective
    --no-rope-fusion --a-forks-flag 3"""


def comparisons_of(script=None, emulated=True, root=Path()):
    scenario = Scenario(MEGATRON, script, (), Hardware(emulated=emulated, capability=9))
    return MegatronComparisons(root, scenario, None, thorough=False, against=False)


def test_the_default_run_tries_each_setting_on_four_ranks_at_most():
    comparisons = comparisons_of()
    assert list(comparisons.models) == ["moe", "deepseek", "gpt"]
    for model, settings in comparisons.models.items():
        variants = comparisons.variants(model)
        assert sorted(one.name for variant in variants for one in variant.settings) == sorted(
            one.name for one in settings
        )
        assert all(comparisons.fits(variant, thorough=False) for variant in variants)
        assert {comparisons.job_of(variant.plain).ranks for variant in variants if not variant.premise} == {1}
    assert set(map(str, comparisons.checks)) <= set(possible_checks())


def test_a_schedule_in_samples_gives_way_to_two_steps(tmp_path):
    in_samples = LARGE.replace("--train-iters 1000", "--train-samples 512000 --lr-warmup-samples 5120")
    (tmp_path / "job.sh").write_text(in_samples.replace("\n", " "))
    comparisons = comparisons_of(tmp_path / "job.sh")
    words = comparisons.job_of(comparisons.variants("script")[0]).words
    assert ("--train-iters" in words, [word for word in words if word.endswith("-samples")]) == (True, [])


def test_a_pipeline_that_defers_keeps_the_fusion_without_which_megatron_refuses_it(tmp_path):
    deferring = LARGE.replace("parallel-size 1", "parallel-size 2 --defer-embedding-wgrad-compute")
    (tmp_path / "job.sh").write_text(deferring.replace("\n", " "))
    comparisons = comparisons_of(tmp_path / "job.sh")
    (pipeline,) = (setting for setting in comparisons.models["script"] if setting.name == "pp")
    alone = variant_of("script", [pipeline])
    flags = comparisons.job_of(alone).flags
    assert flags.has("defer-embedding-wgrad-compute")
    assert (flags.has("no-gradient-accumulation-fusion"), alone.precision) == (False, "fp32")


def test_a_script_is_tried_whole_against_its_own_plainest_form_and_small_on_real_gpus_too(tmp_path):
    (tmp_path / "job.sh").write_text(LARGE.replace("\n", " "))
    comparisons = comparisons_of(tmp_path / "job.sh", emulated=False)
    whole, in_its_recipe, loosely = comparisons.variants("script")
    assert (loosely.settings, comparisons.precision_of(loosely)) == (whole.settings, "blockwise")
    assert (str(whole), whole.precision) == ("dp+tp+overlap+recompute+fusions", "fp32")
    assert (str(in_its_recipe), comparisons.precision_of(in_its_recipe)) == (
        "dp+overlap+recompute",
        "blockwise with gather",
    )
    plain, job = comparisons.job_of(whole.plain), comparisons.job_of(whole)
    assert (plain.ranks, job.ranks, job.flags.get("hidden-size")) == (1, 4, 128)
    differing = set(plain.flags.names()) ^ set(job.flags.names())
    assert {"sequence-parallel", "overlap-grad-reduce", "recompute-granularity", "no-bias-dropout-fusion"} <= differing
    assert plain.flags.words_of("a-forks-flag") == ["--a-forks-flag", "3"]
    assert job.flags.has("no-rope-fusion")
    assert not job.flags.has("bf16")
    assert comparisons.job_of(in_its_recipe).gathers
    assert set(map(str, comparisons.checks)) <= set(possible_checks())


def test_experts_that_a_script_keeps_whole_stay_whole(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(" ".join([*LARGE.split(), "--num-experts 8 --expert-tensor-parallel-size 1"]))
    comparisons = comparisons_of(script)
    job = comparisons.job_of(comparisons.variants("script")[0])
    assert (job.size("tensor-model"), job.size("expert-tensor")) == (2, 1)


def test_what_needs_bf16_is_tried_with_the_scripts_layout(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(" ".join([*LARGE.split(), "--cross-entropy-loss-fusion"]))
    whole = comparisons_of(script).variants("script")[-2]
    assert (str(whole), whole.precision) == ("dp+tp+overlap+recompute+fusions+fused-loss", "bf16")


def jobs_of(tmp_path, flags):
    """The plainest form, the whole job, and the job in its recipe."""
    (script := tmp_path / "job.sh").write_text(" ".join([*LARGE.split(), flags]))
    comparisons = comparisons_of(script)
    whole, in_its_recipe, *_ = comparisons.variants("script")
    return map(comparisons.job_of, (whole.plain, whole, in_its_recipe))


def test_the_plainest_hybrid_has_one_stage(tmp_path):
    plain, whole, _ = jobs_of(tmp_path, "--pipeline-model-parallel-size 2 --hybrid-layer-pattern '*-*-|*E*E/*E'")
    assert [job.flags.get("hybrid-layer-pattern") for job in (plain, whole)] == ["*-*E/*E", "*-|*E/*E"]


def test_local_layers_in_fp16_are_compared_in_fp32_and_replaced_only_for_fp8(tmp_path):
    plain, whole, in_its_recipe = jobs_of(tmp_path, "--transformer-impl local --fp16")
    assert not any(job.flags.has("fp16") for job in (plain, whole, in_its_recipe))
    assert [job.flags.get("transformer-impl") for job in (whole, in_its_recipe)] == ["local", "transformer_engine"]


def test_what_replaces_sinkhorn_can_route_to_one_expert(tmp_path):
    jobs = jobs_of(tmp_path, "--num-experts 8 --moe-router-topk 1 --moe-router-load-balancing-type sinkhorn")
    assert all(job.flags.has("moe-router-pre-softmax") for job in jobs)


def test_an_offloaded_optimizer_is_compared_without_gather(tmp_path):
    *_, in_its_recipe = jobs_of(tmp_path, "--optimizer-cpu-offload --use-precision-aware-optimizer")
    assert in_its_recipe.flags.has("optimizer-cpu-offload")
    assert (in_its_recipe.recipe, in_its_recipe.gathers) == ("blockwise", False)


@pytest.mark.parametrize(
    ("function", "statement", "kind"),
    [
        ("build", "assert (\n        False\n    ), 'sizes differ'", InputError),
        ("validate_args", "assert False", InputError),
        ("build", "assert False", CheckError),
        ("build", "int('x')", CheckError),
        ("build", "import a_missing_package", None),
        ("build", "assert False, 'hadamard is not installed.'", None),
    ],
)
def test_a_refusal_a_crash_and_a_missing_package_are_told_apart(tmp_path, function, statement, kind):
    (file := tmp_path / "fork.py").write_text(f"def {function}():\n    {statement}\n{function}()")
    with pytest.raises((AssertionError, ValueError, ImportError)) as caught:
        runpy.run_path(str(file))
    with pytest.raises(kind) if kind else nullcontext():
        assert not Comparing(tmp_path, 2).handles(caught.value)


def test_what_neither_side_runs_is_named(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(" ".join([*LARGE.split(), "--grad-reduce-in-bf16 --optimizer adam"]))
    assert comparisons_of(script).left_out == ["--grad-reduce-in-bf16", "dropout"]


@pytest.mark.parametrize(("emulated", "lost"), [(True, set()), (False, {"DeepEP or HybridEP", "user buffers"})])
def test_a_library_that_only_equivalent_replaces_is_named(tmp_path, emulated, lost):
    script = tmp_path / "job.sh"
    script.write_text(" ".join([*LARGE.split(), "--num-experts 8 --moe-token-dispatcher-type flex --tp-comm-overlap"]))
    assert set(comparisons_of(script, emulated).left_out) == {"dropout", *lost}


def test_the_plainest_form_has_no_grouped_experts_where_those_are_the_default():
    comparisons = comparisons_of()
    variant = next(one for one in comparisons.variants("moe") if "grouped-gemm" in str(one))
    jobs = [comparisons.job_of(one) for one in (variant.plain, variant)]
    assert [job.flags.has("no-moe-grouped-gemm") for job in jobs] == [True, False]


def test_a_copy_that_is_nan_differs():
    parts = [_Part("w", (2,), np.arange(2), np.float32(values)) for values in ([1, 2], [1, np.nan])]
    assert _joined(parts)[1]["w"] > 1


def test_a_pass_in_fp32_does_not_hide_that_fp8_proved_nothing(tmp_path, monkeypatch):
    (script := tmp_path / "job.sh").write_text(" ".join(LARGE.split()))
    comparisons = comparisons_of(script)

    def compare(variant):
        is_noisy = variant.precision == "fp8" and "tp" in str(variant).split("+")
        return Verdict("skipped" if is_noisy else "passed", ["why"])

    monkeypatch.setattr(comparisons, "compare", compare)
    untested = {check.cases[0]: comparisons.untested(check) for check in comparisons.checks[:-2]}
    assert {name: found for name, found in untested.items() if found} == {
        "script-tp": ["the gradients with tp in blockwise"]
    }


def test_recomputing_the_experts_activation_is_tried_with_gather(tmp_path):
    (script := tmp_path / "job.sh").write_text(
        " ".join([*LARGE.split(), "--num-experts 8 --moe-grouped-gemm --recompute-modules moe_act"])
    )
    comparisons = comparisons_of(script)
    whole, in_its_recipe, *_ = comparisons.variants("script")
    jobs = map(comparisons.job_of, (whole.plain, whole, in_its_recipe.plain, in_its_recipe))
    assert [job.flags.has("moe-grouped-gemm") for job in jobs] == [False, True, True, True]


def test_the_error_of_a_gradient_of_low_rank_is_estimated_closely():
    random = np.random.default_rng(5)
    errors = []
    for _ in range(300):
        gradient = np.outer(*random.standard_normal((2, 64)))
        noise = random.standard_normal(gradient.shape)
        found = gradient + 0.1 * noise * np.linalg.norm(gradient) / np.linalg.norm(noise)
        errors.append(sketch_error(_sketch(found), _sketch(gradient)))
    assert 0.06 < min(errors) < max(errors) < 0.16


def test_blockwise_sequence_parallelism_gets_whole_blocks_also_where_the_hardware_chose_the_recipe(tmp_path):
    without_fp8 = " ".join(LARGE.split()).replace("--fp8-format e4m3 --fp8-recipe blockwise", "")
    (script := tmp_path / "job.sh").write_text(f"{without_fp8} --multi-latent-attention --q-lora-rank 1536")
    comparisons = comparisons_of(script, emulated=False)
    flags = comparisons.job_of(comparisons.variants("script")[-1]).flags
    assert [flags.get(name) for name in ("seq-length", "q-lora-rank", "kv-lora-rank")] == [256, 128, 128]


def test_an_assertion_in_a_load_is_no_refusal(tmp_path):
    (file := tmp_path / "fork.py").write_text("assert False, 'shapes differ'")
    with pytest.raises(AssertionError) as caught:
        runpy.run_path(str(file))
    (listener := Comparing(tmp_path, 2)).phase_started("load")
    with pytest.raises(CheckError):
        listener.handles(caught.value)


@pytest.mark.parametrize(
    ("in_fp32", "in_bf16", "outcome"),
    [
        (InputError, None, "passed"),
        (CheckError, None, "passed"),
        (InputError, InputError, "skipped"),
        (InputError, CheckError, "failed"),
        (CheckError, InputError, "failed"),
    ],
)
def test_checkpoints_are_tried_in_bf16_where_fp32_cannot_run(tmp_path, monkeypatch, in_fp32, in_bf16, outcome):
    (script := tmp_path / "job.sh").write_text(" ".join(LARGE.split()))
    comparisons = comparisons_of(script, root=tmp_path)

    def run(job, record, last_step):
        if error := in_bf16 if job.flags.has("bf16") else in_fp32:
            raise error("not in this precision")
        states = [State(event, {"iteration": 2}, {"w": "a"}, "") for event in ("save", "load")]
        write_record(Record({}, {}, 0, "", [], [], states, []), record)

    monkeypatch.setattr(comparisons, "_run", run)
    assert comparisons.judge(comparisons.checks[-1]).outcome == outcome
    assert comparisons.untested(comparisons.checks[-1]) == ["a load in another layout"] * (outcome == "skipped")
