"""`reftrain explain --megatron` on Megatron 0.21.0. Importing it takes seconds, so each test asks several things."""

import json
import re
from dataclasses import replace
from importlib import metadata

import pytest

from reftrain.cli import main
from reftrain.subjects.megatron.fit import runs
from reftrain.subjects.megatron.fit.job import read_job
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.job.launch import launch_from_arguments, read_launch
from reftrain.subjects.megatron.rank import start
from reftrain.subjects.megatron.releases.sources import megatron_source, python_path, transformer_engine_source
from reftrain.subjects.scenarios import GB200
from tests.helpers import DATA

MIB = 2**20
HIDDEN, FFN, TOKENS = 1024, 2048, 2048
MODEL = f"""--num-layers 2 --hidden-size {HIDDEN} --ffn-hidden-size {FFN} --num-attention-heads 8 --seq-length {TOKENS}
    --micro-batch-size 1 --vocab-size 4096 --bf16 --swiglu --disable-bias-linear --normalization RMSNorm
    --position-embedding-type rope --use-distributed-optimizer"""
QUANTIZED = 2 * HIDDEN * (4 * HIDDEN + 3 * FFN)
MOE = "--num-experts 8 --expert-model-parallel-size 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall"


@pytest.fixture(autouse=True)
def fresh_traces(monkeypatch, tmp_path):
    """The wheels stay in the user's cache, but no trace comes from there."""
    monkeypatch.setattr(runs, "traces_folder", lambda: tmp_path / "traces")


def explained(capsys, *arguments):
    assert main(["explain", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_gb200_model_is_traced_as_the_formulas_predict_and_remembered(capsys, tmp_path, monkeypatch):
    question = [GB200, "--megatron", "0.21.0", "--num-layers", "2"]
    traced = explained(capsys, *question, "--report", tmp_path / "report")
    predicted = explained(capsys, GB200, "--trainer", "megatron-0.20", "--num-layers", "2")
    assert traced["figures"]["peak_bytes"] == "traced"
    assert list(traced["arms"]) == list(predicted["arms"])
    for name, arm in predicted["arms"].items():
        for kind in ("resident_terms", "load_terms"):
            for term, size in arm.get(kind, {}).items():
                assert traced["arms"][name][kind].get(term, 0) == pytest.approx(size, abs=MIB / 8), (name, term)
        assert sum(traced["arms"][name]["peak_terms"].values()) == traced["arms"][name]["peak_bytes"]
    assert (traced["fit"], traced["fits"]) == ("fits", True)
    assert all(arm["peak_bytes"] < arm["reserved_bytes"] for arm in traced["arms"].values())
    assert traced["gpu"] == "gb200"
    off, on = traced["arms"]["scratch-off"], traced["arms"]["scratch-on"]
    assert off["peak_bytes"] - on["peak_bytes"] == pytest.approx(808 * MIB, abs=MIB)
    repaired = float(re.search(r"load's peak from [\d,]+ MiB to ([\d,]+) MiB", traced["verdict"])[1].replace(",", ""))
    assert repaired * MIB <= on["resident_bytes"] + 64 * MIB
    page = (tmp_path / "report/report.html").read_text()
    assert "<h1>It fits</h1>" in page
    assert page.count('class="plot"') == 4
    assert json.loads((tmp_path / "report/report.json").read_text()) == traced

    monkeypatch.setattr(start, "ForkServer", None)
    monkeypatch.setenv("A_VARIABLE_THAT_NOBODY_READS", "1")
    assert main(["explain", *map(str, question)]) == 0
    text = capsys.readouterr().out
    assert text.startswith("On GB200 GPUs of 188,733 MiB, the job fits, with ")
    assert re.search(r"optimizer/distrib_optimizer\.py:\d+", text)


def test_in_place_of_torchrun_a_job_that_does_not_fit_is_told_so_with_status_0(capsys):
    sizes = "--hidden-size 12288 --ffn-hidden-size 49152 --num-attention-heads 96 --num-layers 6 --seq-length 65536"
    flags = f"{MODEL} {sizes} --pipeline-model-parallel-size 2 --global-batch-size 4096 --tp-comm-overlap --finetune"
    launcher = "--megatron 0.21.0 --gpu H100 --load-fix --nnodes 128 --nproc_per_node 8 pretrain_gpt.py"
    answer = explained(capsys, *launcher.split(), *flags.split(), "--load", "/nowhere")
    assert (answer["fit"], answer["fits"]) == ("does not fit", False)
    assert answer["ranks"] == 1024
    assert list(answer["arms"]) == ["scratch-off", "resume-off"]
    first, last = answer["arms"]["scratch-off"]["stages"]
    assert (first["rank"], last["rank"]) == (0, 512)
    assert answer["arms"]["scratch-off"]["peak_bytes"] == first["peak_bytes"] > last["peak_bytes"]
    assert re.match(r"On H100 .* does not fit, by .* on pipeline stage 0 \(rank 0\), in step 2", answer["verdict"])
    assert "resume" not in answer["verdict"]
    assert "moments" not in answer["arms"]["resume-off"]["load_terms"]
    assert any("--tp-comm-overlap" in note for note in answer["notes"])


def test_tensors_that_nearly_fill_the_gpu_do_not_fit(capsys):
    flags = "--micro-batch-size 8 --vocab-size 136448 --megatron 0.21.0 --quick"
    answer = explained(capsys, DATA / "cases/dense.sh", *flags.split())
    assert answer["fit"] == "does not fit"
    assert answer["arms"]["scratch-off"]["peak_bytes"] == pytest.approx(answer["capacity_bytes"], rel=0.02)


def test_an_entry_script_that_lacks_an_import_leaves_the_verdict_unknown(capsys, tmp_path):
    (tmp_path / "train.py").write_text("import a_labs_own_models")
    answer = explained(capsys, "--megatron", "0.21.0", "--quick", tmp_path / "train.py", "--ranks", 1, *MODEL.split())
    assert (answer["fit"], answer["fits"]) == ("unknown", False)
    assert re.search("unknown whether the job fits: train.py does not start .*a_labs_own_models", answer["verdict"])


def test_a_torch_that_is_too_old_for_megatrons_asynchronous_save_is_named(capsys, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"torch": "2.8.0+cpu"}.get)
    assert main(["explain", "--megatron", "0.21.0", "--ranks", "1", *MODEL.split(), "--async-save"]) == 3
    assert "needs torch 2.9 or later. Upgrade torch, or give --without async-save" in capsys.readouterr().err


def test_one_error_names_what_megatron_does_not_know_and_what_it_would_refuse_next(refusal):
    flags = f"{MODEL} --ranks 4 --xielu --optimizer ademamix --pipeline-model-parallel-size 4"
    message = refusal("explain", "--megatron", "0.21.0", *flags.split())
    assert "does not know --xielu, --optimizer ademamix" in message
    assert "\n  --without xielu --without optimizer\n" in message
    assert re.search(r"Without them, it refuses the job: .*divisible.*\(megatron/.*py:\d+\)", message)


@pytest.mark.parametrize(("groups", "is_kept"), [(8, False), (2, True)])
def test_grouping_that_groups_nothing_does_not_stop_latent_attention(groups, is_kept):
    flags = f"{MODEL} --ranks 1 --multi-latent-attention --group-query-attention --num-query-groups {groups}"
    job = read_job(*launch_from_arguments(flags.split(), {}), megatron_source("0.21.0", print))
    assert ("--group-query-attention" in job.words) == is_kept
    assert any("--group-query-attention is left out" in note for note in job.notes) != is_kept


def test_a_script_that_lacks_its_arguments_is_told_where_they_go(tmp_path):
    (tmp_path / "job.sh").write_text(f"torchrun pretrain_gpt.py {' '.join(MODEL.split())} --seq-length $1")
    job = read_job(read_launch(tmp_path / "job.sh", {}), [], megatron_source("0.21.0", print))
    assert re.search(r"(?s)--seq-length: \$1 on line 1.*\nThe script's own arguments", job.what_to_give())


def footprints(gpu, jobs, fixed_loads=()):
    """Each job is flags beside the model's, or those and a change to its trace. Its first stage is traced.

    The jobs in `fixed_loads` also load their checkpoint with the fix, under the name "NAME, fixed load".
    """
    megatron = megatron_source("0.21.0", print)
    traces = []
    for name, given in jobs.items():
        flags, change = (given, lambda trace: trace) if isinstance(given, str) else given
        job = read_job(*launch_from_arguments(f"--ranks 8 {MODEL} {flags}".split(), {}), megatron)
        traces.append(change(job.trace(name, 0, gathers=job.gathers)))
        if name in fixed_loads:
            load = job.trace(f"{name}, fixed load", 0, gathers=job.gathers, saver=traces[-1], until="load")
            traces.append(replace(load, load_fix=True))
    folders = python_path(megatron, transformer_engine_source(None, megatron, print), print)
    with Tracing(folders, gpu, job.environment) as tracing:
        outcomes = {
            trace.title: outcome
            for trace, outcome in zip(traces, tracing.run(traces, lambda done, running: None), strict=True)
        }
    assert {
        name: outcome.failure for name, outcome in outcomes.items() if not outcome.footprint or outcome.failure
    } == {}
    return {name: outcome.footprint for name, outcome in outcomes.items()}


def activations(footprint):
    return footprint.at_peak["activations and temporaries"]


def test_each_recipe_on_blackwell_keeps_the_bytes_of_its_format():
    recipes = {
        "tensorwise": ("--fp8-format e4m3 --fp8-recipe tensorwise --fp8-param-gather", "FP8", 1),
        "mxfp8": ("--fp8-format e4m3 --fp8-recipe mxfp8", "FP8", 2 * (1 + 1 / 32)),
        "nvfp4": ("--fp4-format e2m1 --fp4-recipe nvfp4", "FP4", 2 * (1 / 2 + 1 / 16)),
    }
    traced = footprints("gb200", {name: flags for name, (flags, _, _) in recipes.items()})
    for name, (_, kind, bytes_each) in recipes.items():
        assert traced[name].resident[f"{kind} weights"] == bytes_each * QUANTIZED, name


def test_on_hopper_routing_microbatches_and_recomputation_move_the_bytes_that_they_should():
    virtual = "--num-layers 8 --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|ttt|ttt|tL"

    def all_microbatches(trace):
        return replace(trace, flags=[*trace.flags, "--global-batch-size", "40"])

    traced = footprints(
        "h100",
        {
            "delayed": "--fp8-format hybrid --fp8-param-gather",
            "blockwise": "--ranks 1 --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather",
            "balanced": MOE,
            "imbalanced": (MOE, lambda trace: replace(trace, settings=replace(trace.settings, imbalance=2.0))),
            "recomputed": f"{MOE} --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
            "enough": f"{virtual} --global-batch-size 40",
            "all": (f"{virtual} --global-batch-size 40", all_microbatches),
            "latent": f"{MOE} --multi-latent-attention --mtp-num-layers 1 --tensor-model-parallel-size 2 "
            "--sequence-parallel --fp8-format e4m3 --fp8-recipe blockwise --moe-router-padding-for-fp8",
        },
        fixed_loads=["blockwise"],
    )
    (load,) = (phase for phase in traced["blockwise, fixed load"].phases if phase.name == "load")
    assert load.peak_bytes - load.resting_bytes < 4 * 2 * FFN * HIDDEN, "one fc1 in fp32"
    assert traced["delayed"].resident["FP8 weights"] == 2 * QUANTIZED, "Hopper keeps a transpose"
    # Each of the two layers keeps fc1's input and output and fc2's input, in bf16, for each row that it is sent.
    kept = 2 * (2 * TOKENS) * 2 * (HIDDEN + 3 * FFN)
    assert kept <= activations(traced["imbalanced"]) - activations(traced["balanced"]) < 2 * kept
    assert activations(traced["recomputed"]) < activations(traced["balanced"]) - kept / 2
    assert traced["enough"].peak_bytes == pytest.approx(traced["all"].peak_bytes, abs=1024)
    assert traced["latent"].resident["FP8 weights"] > 0


def test_a_hybrid_of_mamba_and_a_gated_delta_net_is_traced(capsys):
    flags = "--megatron 0.21.0 --hybrid-layer-pattern MGE --vocab-size 1024 --without squared-relu --swiglu"
    assert main(["explain", str(DATA / "cases/hybrid-small.sh"), *flags.split()]) == 0
    text = capsys.readouterr().out
    # Mamba's scan keeps its output before and after the gate, each of 4,096 x 4,096 in bf16.
    assert re.search(r"ssm/mamba_mixer\.py:\d+ from ssm/mamba_mixer\.py:\d+ +2 +64\b", text)
    assert re.search(r"gated_delta_net/gdn\.py:\d+", text)
