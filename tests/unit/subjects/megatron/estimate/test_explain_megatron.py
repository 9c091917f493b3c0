"""The ledger of Megatron's memory, against figures that real runs printed."""

import json
import subprocess
import sys

import pytest

from reftrain.cli import main
from reftrain.subjects.scenarios import GB200
from tests.helpers import DATA, shared

MIB = 2**20
# The job of the H100 recordings, as changes to the GB200 model.
RECORDED = """--num-layers 2 --hidden-size 1024 --num-attention-heads 8 --num-query-groups 2 --moe-ffn-hidden-size 1024
    --tokenizer-type NullTokenizer --vocab-size 6463 --fp8-recipe blockwise
    --without reuse-grad-buf-for-mxfp8-param-ag"""


@pytest.fixture
def explain(capsys):
    def run(script, flags="", version="0.14"):
        assert main(["explain", str(script), "--trainer", f"megatron-{version}", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def mib(explanation, figure, start="resume"):
    return [explanation["arms"][f"{start}-{gather}"][figure] / MIB for gather in ("off", "on")]


@pytest.mark.parametrize("source", ["ours", "reporters"])
def test_the_reported_peaks(explain, source):
    found = explain(GB200 if source == "ours" else shared("launch/gb200-report.sh"), "--vocab-size 129280")
    assert mib(found, "load_peak_bytes") == pytest.approx([60_718, 65_063], abs=1)
    assert "does not pay" in found["verdict"]
    assert "4,345 MiB" in found["verdict"]


@pytest.mark.parametrize("source", ["ours", "resume-on", "scratch-off"])
def test_the_recorded_peaks(explain, source):
    found = explain(GB200, RECORDED) if source == "ours" else explain(DATA / f"megatron-0.14/{source}/stdout.log")
    assert mib(found, "load_peak_bytes") == pytest.approx([3587.315, 3789.382], abs=0.1)
    # Workspaces are in both recorded figures, and not in ours.
    off, on = mib(found, "resident_bytes", "scratch")
    assert off - on == pytest.approx(2336.761 - 2033.728, abs=0.1)
    # The head, QKV, fc1, and one shape that fc2 and the projection share.
    assert found["arms"]["scratch-on"]["library_bytes"] == 2 * 1024 * (6464 + 1536 + 2048 + 1024)


def test_a_load_that_stays_below_rest_does_not_count_against_gather(explain):
    for flag in ("--finetune", "--no-save-optim"):
        start = "a fine-tune" if flag == "--finetune" else "resume"
    assert f"on {start} it still pays" in explain(GB200, flag)["verdict"]


def test_without_expert_parallelism_the_old_version_shards_experts_like_the_rest(explain):
    flags = "--expert-model-parallel-size 1 --tensor-model-parallel-size 2 --expert-tensor-parallel-size 1"
    old, new = (explain(GB200, flags, version)["arms"]["scratch-off"]["resident_bytes"] for version in ("0.14", "0.20"))
    assert old - new == pytest.approx(12 * 6144 * MIB * (1 / 2 - 1 / 4), abs=MIB)


def test_later_version_holds_weights_once_and_concatenates_only_them(explain):
    old, new = (mib(explain(GB200, version=version), "load_peak_bytes") for version in ("0.14", "0.20"))
    assert [old[0] - new[0], old[1] - new[1]] == pytest.approx([12 * 1024, 12 * 1024 + 2 * 506.035], abs=0.01)


def test_expert_replicas_share_the_optimizer(explain):
    terms = explain(GB200, "--ranks 8")["arms"]["resume-off"]["load_terms"]
    assert terms["masters"] / MIB == pytest.approx(4 * (1536 / 2 + (80 + 506.035) / 8), abs=0.1)
    assert 2 * 1024 + 12 * 512 <= terms["load: fc1's halves concatenated"] / MIB < 14 * 1024


def test_without_the_optimizer_only_weights_are_loaded(explain):
    assert mib(explain(GB200, "--no-load-optim"), "load_peak_bytes")[0] == pytest.approx(
        4244 + 8488 + 6730 + 2048, abs=1
    )


@pytest.fixture
def gpt2(tmp_path):
    """Megatron's defaults: GELU, LayerNorm, biases, learned positions and a tied head."""
    flags = "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --max-position-embeddings 1024 --bf16"
    vocabulary = "--vocab-size 50257 --make-vocab-size-divisible-by 1"
    (tmp_path / "gpt2.sh").write_text(f"torchrun --nnodes 2 --nproc_per_node 4 pretrain_gpt.py {flags} {vocabulary}")
    return tmp_path / "gpt2.sh"


def test_dense_model_has_gpt2s_well_known_size(explain, gpt2):
    found = explain(gpt2)
    assert (found["ranks"], found["arms"]["scratch-on"]["resident_bytes"]) == (8, 18 * 124_439_808)
    assert "nothing to save" in found["verdict"]
    sharded = explain(gpt2, "--use-distributed-optimizer")["arms"]["scratch-off"]["resident_bytes"]
    assert sharded == pytest.approx((6 + 12 / 8) * 124_439_808, abs=2000)


def test_tensor_and_pipeline_parallelism(explain, gpt2):
    found = explain(gpt2, "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --vocab-size 50258")
    # The first stage: half the embedding, all positions, and six layers whose norms and output biases are not split.
    layer = (12 * 768**2 + 7 * 768) // 2 + 6 * 768
    assert found["arms"]["resume-off"]["resident_bytes"] == 18 * (25129 * 768 + 1024 * 768 + 6 * layer)
    assert found["arms"]["resume-off"]["load_peak_bytes"] is None
    even, interleaved = (
        explain(gpt2, f"--pipeline-model-parallel-size 2 {more}")
        for more in ("", "--num-layers-per-virtual-pipeline-stage 3")
    )
    assert interleaved["arms"] == even["arms"]


@pytest.mark.parametrize(
    ("pattern", "layers"), [("2", 4), ("4*[0,1]", 4), ("([0]*3+[1]*5)", 5), ("[1,0]*2+([0]+[1])*2", 4)]
)
def test_some_layers_dense(explain, pattern, layers):
    def gradients(flags):
        return explain(GB200, f"--ffn-hidden-size 2048 {flags}")["arms"]["scratch-off"]["resident_terms"]["gradients"]

    assert gradients("") - gradients(f"--moe-layer-freq {pattern}") == 4 * (8 - layers) * (15 * 3 * 2048 + 64) * 2048


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--use-precision-aware-optimizer", "not modelled, and could change Megatron's memory: --use-precision-aware"),
        ("--multi-latent-attention --optimizer-cpu-offload", "--multi-latent-attention, --optimizer-cpu-offload"),
        ("--exp-avg-dtype bf16", "--exp-avg-dtype"),
        ("--mtp-num-layers 1", "--mtp-num-layers"),
        ("--ckpt-format torch", "--ckpt-format"),
        ("--fp8-recipe delayed", "--fp8-recipe"),
        ("--without bf16", "--bf16"),
        ("--moe-layer-freq [1]*3", "not a pattern of 8 layers"),
        ("--ranks 6", "--ranks (6)"),
        ("--ranks 12 --pipeline-model-parallel-size 3", "does not divide"),
        ("--transformer-impl local", "cannot do FP8"),
        ("--hidden-size 8", "too small"),
        ("--num-attention-heads 7", "--num-attention-heads (7)"),
        ("--without disable-bias-linear", "--moe-grouped-gemm needs"),
        ("--ranks 100000000", "that explain handles"),
        ("--replay", "only the reference trainer"),
    ],
)
def test_refuses_rather_than_guesses(refusal, flags, named):
    assert named in refusal("explain", GB200, "--trainer", "megatron-0.14", *flags.split())


def test_text_has_a_table_a_picture_and_a_sentence_and_needs_no_torch():
    program = "import sys\nfrom reftrain.cli import main\nmain()\nassert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "explain", GB200, "--trainer", "megatron-0.14"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["Load", "peak", "-", "-", "60,718", "65,063"] in [line.split() for line in lines]
    bars = {line.split()[0]: line.split()[1] for line in lines if line.startswith("resume-")}
    assert (len(bars["resume-on"]), len(bars["resume-off"])) == (72, round(72 * 60_718 / 65_063))
    assert set(bars["resume-on"]) - set(bars["resume-off"]) == {"w", "8", "d"}
