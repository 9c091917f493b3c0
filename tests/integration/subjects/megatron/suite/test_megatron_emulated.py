"""The suite on Megatron 0.21.0 under the emulator, as a user runs it."""

import json
import re

import pytest
import torch

from reftrain.cli import main
from reftrain.subjects.choice import read_run
from tests.helpers import DATA

SUITE = ["--pyargs", "reftrain.conformance", "-m", "cpu", "--reftrain-report=out"]
# These could be skipped, or excused, without changing the exit status.
MUST_PASS = [
    "active-precision-quiet",
    "active-precision-scratch-off",
    "clean-buffers-scratch-on-overlap",
    "memory-host-resume-on",
    "oracle-repeat-scratch-off",
    "oracle-update-scratch-on",
    "oracle-update-tp-off",
    "resume-bits-resume-on-schedule",
    "resume-weights-resume-on-no-optim",
]


def test_stock_fails_only_what_is_known_and_every_report_says_emulated(run_pytest, tmp_path, capsys):
    stock = ["--reftrain-megatron=0.21.0", "--reftrain-known-failures=stock"]
    status, output = run_pytest(*SUITE, *stock, "-rA")
    assert status == 0, output
    for name in MUST_PASS:
        assert re.search(rf"^PASSED .*\[{name}\]", output, re.MULTILINE), name
    assert re.search(r"^XFAIL .*\[memory-gather-cost-resume-on\]", output, re.MULTILINE)
    for name in ("report.json", "junit.xml", "summary.md", "report.html"):
        assert "emulated" in (tmp_path / "out" / name).read_text(), name
    report = json.loads((tmp_path / "out/report.json").read_text())
    bugs = "latent-tp recomputed-bias load-copies bucket-save requantized-load padded-scales"
    causes = [cause["bug"]["name"] for cause in report["causes"]]
    assert [name for name in causes if name != "checkpoint-cycle"] == bugs.split()
    assert ("checkpoint-cycle" in causes) == (torch.__version__ < "2.11")
    # With pytest's own header and last line, a default run then prints at most 60 lines besides its progress.
    assert len(re.search(r"(?s)= reftrain =.*Reports and records", output)[0].splitlines()) <= 50
    findings = report["findings"]
    loads = (found for found in findings if found["claim"].startswith("the load peaks"))
    budget = next("\n".join(found["details"]) for found in loads if found["outcome"] != "passed")
    assert re.search(r"(?s)optimizer/distrib_optimizer\.py:\d+.*-m reftrain\.load_fix", budget)

    records = {
        case: read_run(next(tmp_path.glob(f"out/records/*.{case}.record.json"))) for case in ("scratch-on", "saver-on")
    }
    assert all(step.grad_norm > records["scratch-on"].expected.clip > 0 for step in records["scratch-on"].steps)
    if torch.__version__ >= "2.9":
        # However fast the disk is, an asynchronous save lets go of its tensors after the same step.
        rests = {str(phase): phase.resting_bytes for phase in records["saver-on"].ranks[0].phases}
        assert rests["step 4"] > rests["step 5"]
    else:
        assert re.search(r"(?s)needs torch 2\.9 .* saves synchronously\..*Not tested: .*--async-save", output)

    stored = ["--records", str(tmp_path / "out"), "--baselines", str(tmp_path / "baselines")]
    assert main(["baselines", "update", *stored]) == 1, "its failures must be known ones"
    assert main(["baselines", "update", *stored, "--known-failures", "stock"]) == 0
    assert main(["baselines", "diff", *stored]) == 0
    assert "megatron-0.21.resume-on.json: same" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "recipe", "last_words"),
    [
        (f"--reftrain-launch={DATA / 'cases/gpt-delayed.sh'}", "delayed", "2 passed\n"),
        ("--reftrain-flags=--fp8-recipe tensorwise", "tensorwise", "2 passed. Not tested: tensor parallelism, "),
        (
            "--reftrain-flags=--fp8-recipe blockwise --moe-token-dispatcher-type flex",
            "blockwise",
            "2 passed. Not tested: DeepEP or HybridEP; tensor parallelism, ",
        ),
    ],
    ids=["delayed", "tensorwise", "blockwise"],
)
def test_a_job_runs_in_its_own_recipe(run_pytest, tmp_path, option, recipe, last_words):
    chosen = "coherent and scratch and overlap"
    status, output = run_pytest(*SUITE, "--reftrain-megatron=0.21.0", option, "-k", chosen)
    assert (status, f"\nPASSED: {last_words}" in output) == (0, True), output
    (tested,) = json.loads((tmp_path / "out/report.json").read_text())["tested"].values()
    assert ("on emulated H100" in tested[0], tested[1]) == (True, f"The FP8 recipe is {recipe}.")
    for record in map(read_run, tmp_path.glob("out/records/*")):
        assert record.spec["fp8_recipe"] == recipe
        assert any(weight.endswith(", columnwise") for weight in record.ranks[0].weights)


def test_nvfp4_has_no_verdict(run_pytest, tmp_path):
    options = ["--reftrain-megatron=0.21.0", "--reftrain-flags=--fp4-format e2m1", "--reftrain-report=out"]
    status, output = run_pytest(*SUITE, *options)
    assert (status, "no verdict: the job's recipe is nvfp4" in output) == (3, True), output
    assert "recipe is nvfp4" in (tmp_path / "out/summary.md").read_text()


def test_a_known_crash_is_one_cause_for_a_check_and_for_a_baseline(run_pytest, tmp_path):
    script = (DATA / "cases/deferred-wgrad.sh").read_text().replace("--untie-embeddings-and-output-weights", "")
    (tmp_path / "job.sh").write_text(script.replace("--defer-embedding-wgrad-compute", "--mtp-num-layers 1"))
    job = ["--reftrain-megatron=0.21.0", f"--reftrain-launch={tmp_path / 'job.sh'}"]
    status, output = run_pytest(*SUITE, *job, "-k", "saver-on and (test_baseline or coherent-weights)")
    assert status == 3, output
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert len(report["findings"]) == 2
    assert [cause["bug"] and cause["bug"]["name"] for cause in report["causes"]] == ["tied-mtp-save"]
