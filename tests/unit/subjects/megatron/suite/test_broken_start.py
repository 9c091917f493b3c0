"""What is read from a broken run: its cause, the flags to suspect, and whether another Transformer Engine may help."""

import pytest

from reftrain.config.flags import Flags
from reftrain.errors import RunError, cause_in
from reftrain.report.answer import causes
from reftrain.report.results import Finding, Results
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.logs.tracebacks import with_engine_hint
from reftrain.subjects.megatron.suite.broken_start import suspects
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.helpers import DATA

FLAGS = Flags([], ["--num-layers", "2", "--qk-clip", "--softmax-type", "learnable", "--no-rope-fusion", "--lr", "1"])


def traceback_through(*files):
    return "".join(f'  File "{file}", line 2, in forward\n' for file in files)


def test_suspects_come_from_the_cause_and_from_the_code_on_its_way(tmp_path):
    (tmp_path / "attention.py").write_text("if config.qk_clip:\n    attend()\nif args.lr: pass\n")
    assert suspects(FLAGS, "attention with NVTE_LEARNABLE_SOFTMAX", "") == ["softmax-type"]
    assert suspects(FLAGS, "no kernel", traceback_through(tmp_path / "attention.py")) == ["qk-clip"]


@pytest.mark.parametrize(
    ("files", "is_hinted"),
    [
        (["/a/megatron/mlp.py", "/b/transformer_engine/linear.py", "/c/torch/_ops.py"], True),
        (["/a/megatron/core/extensions/transformer_engine.py"], True),
        (["/b/transformer_engine/distributed.py", "/a/megatron/mlp.py"], False),
        ([], False),
    ],
)
def test_only_a_break_inside_transformer_engine_names_its_option(files, is_hinted):
    first, rest = with_engine_hint("rank 1 failed: KeyError\nits stack", traceback_through(*files), "--it").splitlines()
    assert ("--it chooses another" in first, cause_in(first), rest) == (is_hinted, "KeyError", "its stack")


@pytest.mark.parametrize(
    ("refused", "is_hinted"),
    [
        ("attention with NVTE_LEARNABLE_SOFTMAX", False),
        ("the recipe of NVFP4Quantizer", False),
        ("transformer_engine_torch.a_new_kernel", True),
        ("transformer_engine_torch.rmsnorm_fwd with this release's arguments (too many positional arguments)", True),
        ("fused_attn_fwd with 3 arguments", True),
        ("fused_attn_fwd without the argument window_size", True),
    ],
)
def test_a_feature_that_is_not_emulated_is_not_blamed_on_the_release(refused, is_hinted):
    log = traceback_through("/b/transformer_engine/attention.py")
    assert ("--it" in with_engine_hint(f"rank 0 failed: not emulated: {refused}\nits stack", log, "--it")) == is_hinted


@pytest.mark.parametrize(
    "cause",
    [
        "IndexError: pop from empty list (megatron/core/pipeline_parallel/schedules.py:226)",
        "RuntimeError: The size of tensor a (6) must match the size of tensor b (3)",
    ],
)
def test_a_known_crash_is_not_blamed_on_the_release_in_which_it_ends(cause):
    message = f"rank 0 failed: {cause}\nits stack"
    assert with_engine_hint(message, traceback_through("/b/transformer_engine/distributed.py"), "--it") == message


def test_a_broken_start_is_found_in_a_job_that_cannot_gather(tmp_path, monkeypatch):
    def make(subject, case, record):
        raise RunError("gather is refused" if case.arm.gathers else "no kernel")

    monkeypatch.setattr(Megatron, "make", make)
    settings = Settings(megatron=str(DATA / "stand-in-megatron"), flags="--optimizer-cpu-offload")
    with pytest.raises(RunError, match="every run breaks: no kernel"):
        Megatron(tmp_path, "gpu", settings)["scratch-off"]


def test_runs_that_break_alike_are_one_cause_in_a_report():
    messages = [
        "the run a broke: rank 0 failed: A\nlog a",
        "the run b broke: rank 1 failed: A\nlog b",
        "the run c broke: C",
    ]
    findings = [Finding("job", "Run", text[8], "sound", "no verdict", [text], f"pytest {text[8]}") for text in messages]
    found = [([one.case for one in cause.findings], cause.lead.command) for cause in causes(Results([], findings))]
    assert found == [(["a", "b"], "pytest a"), (["c"], "pytest c")]
