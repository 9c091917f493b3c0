"""pytest as a user runs it, from a folder of their own."""

import json
import re
import shlex
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from reftrain.cli import main
from reftrain.conformance.findings import Progress
from reftrain.subjects.reference.cases import cases_of

SUITE = ["--pyargs", "reftrain.conformance"]
SCRIPT = """\
OUT=$1
torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 1 --hidden-size 32 --ffn-hidden-size 32 \\
    --num-attention-heads 1 --seq-length 32 --micro-batch-size 1 --vocab-size 64 --mock-data \\
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --normalization RMSNorm \\
    --position-embedding-type rope --attention-dropout 0 --hidden-dropout 0 \\
    --train-samples 500000000 --lr 1e-4 --lr-warmup-samples 100000 --exit-interval 1 --finetune \\
    --bf16 --fp8-format hybrid --fp8-recipe blockwise --fp8-param-gather --async-save --record-memory-history \\
    --save $OUT/saved --load $OUT/saved --tensorboard-dir $OUT/$(date) --memory-snapshot-path $OUT/snapshot
"""


def test_another_projects_tests_are_left_alone_and_load_no_torch(run_pytest, tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import pytest, sys\n"
        "assert 'reftrain.plugin' in sys.modules and not {'torch', 'numpy'} & set(sys.modules)\n"
        "@pytest.mark.gpu\n"
        "def test_theirs(): pytest.skip()\n"
    )
    status, output = run_pytest("-m", "gpu")
    assert (status, "reftrain" in output) == (0, False), output


def test_a_fault_of_ours_is_no_failed_check(run_pytest, tmp_path):
    (tmp_path / "fault.py").write_text(
        "from reftrain.subjects.reference.subject import Reference\n"
        "Reference.why_impossible = lambda subject, check: {}['no such rank']\n"
    )
    status, output = run_pytest(
        "--pyargs", "reftrain.conformance.test_matrix", "-p", "fault", "-m", "cpu", "-k", "flags-fp32"
    )
    assert (status, "fault.py:2: KeyError" in output) == (3, True), output


def test_what_a_rank_prints_is_captured(run_pytest, tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "from reftrain.runner.ranks import run_ranks\ndef test_a_rank_prints_its_address(): run_ranks(print, 1)\n"
    )
    status, output = run_pytest(*SUITE, "test_theirs.py", "-k", "prints_its_address", "-rP")
    assert status == 0, output
    assert output.index("Captured stdout") < output.index("file://")


@pytest.mark.parametrize(
    ("selection", "idle"),
    [(["-m", "gb200"], "gb200"), (["-m", "cpu or gpu", "-k", "round_trip"], "gpu"), (["-k", "round_trip"], None)],
)
def test_a_tier_that_was_asked_for_and_did_not_run_is_never_green(run_pytest, selection, idle):
    status, output = run_pytest(*SUITE, *selection)
    assert status == (3 if idle else 0), output
    assert re.findall(r"the (\w+) tier was selected, and none of it ran", output) == ([idle] if idle else [])
    assert ("needs four Blackwell GPUs" if idle == "gb200" else "needs a CUDA device") in output
    assert re.search(r"\b1 skipped, \d+ deselected", output), "a whole tier is skipped as one test"


def test_a_test_that_takes_long_is_named_with_what_is_left():
    progress = Progress()
    progress.pytest_sessionstart(SimpleNamespace(testscollected=10))
    progress.pytest_runtest_logfinish("test_matrix.py::test_check[first]")
    progress.pytest_runtest_logstart("elsewhere/test_theirs.py::test_theirs")
    progress.pytest_runtest_logstart("reftrain/conformance/test_matrix.py::test_check[second]")
    assert progress.line(time.monotonic()) is None
    assert (
        progress.line(time.monotonic() + 40) == "reftrain: running test_check[second] for 40 s; 9 of 10 tests are left"
    )
    progress.pytest_unconfigure()


def test_the_gb200_tier_rehearses_under_xdist(run_pytest, tmp_path, refusal):
    status, output = run_pytest(*SUITE, "-m", "gb200", "--reftrain-rehearsal", "-n", "2", "--reftrain-report=out")
    assert status == 0, output
    assert "rehearsal of the gb200 tier" in output
    report, cases = json.loads((tmp_path / "out/report.json").read_text()), [one.name for one in cases_of("gb200")]
    passed = {finding["check"] for finding in report["findings"] if finding["outcome"] == "passed"}
    assert passed == {"Pair", "Coherent", "Clean", "Neutral", "Resume", "Codec", "Active", "Memory"}
    assert sorted(run["case"] for run in report["runs"]) == sorted(cases)
    assert all("rehearsal" in entry["group"] for entry in report["runs"] + report["findings"])
    assert len([*(tmp_path / "runs").glob("*/*/record.json")]) == len(cases), "the workers share their runs"
    assert "a rehearsal's do not count" in refusal("baselines", "update", "--records", tmp_path / "out")


def test_a_users_script_from_first_run_to_a_failure_and_its_rerun(run_pytest, tmp_path, monkeypatch):
    (tmp_path / "my job.sh").write_text(SCRIPT)
    options = [*SUITE, "-m", "cpu", "--reftrain-launch=my job.sh", "--reftrain-flags=precious --seed 3"]
    status, output = run_pytest(*options, "-k", "test_matrix or full_size", "--reftrain-report=out")
    assert status == 0, output
    assert not (tmp_path / "precious").exists()
    record = json.loads(next((tmp_path / "out/records").glob("*.resume-on.record.json")).read_text())
    assert (record["spec"]["precision"]["fp8"], record["spec"]["seed"]) == ("hybrid", 3)
    assert record["spec"]["schedule"]["decay_samples"] == 500_000_000

    monkeypatch.chdir(tmp_path)
    (command,) = re.findall(r"UNCHECKED[^$]+\$ reftrain (.*)", output)
    assert main([*shlex.split(command), "fp32"]) == 0
    (path,) = Path("baselines/cpu").iterdir()
    baseline = json.loads(path.read_text())
    baseline["losses"]["step 4"] *= 1.01
    path.write_text(json.dumps(baseline))
    status, output = run_pytest(*options, "-k", "baseline and fp32", "--reftrain-report=out")
    assert (status, "step 4: the loss is" in output) == (1, True), output
    assert len(ElementTree.parse("out/junit.xml").findall(".//failure")) == 1
    assert len([*Path("out/records").iterdir()]) == 1

    status, output = run_pytest(*shlex.split(re.search(r"\$ pytest (.*)", output)[1]))
    assert (status, output.splitlines()[-1].startswith("1 failed in")) == (1, True), output


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--reftrain-launch=absent.sh", "cannot read"),
        ("--reftrain-flags=--hidden-size 40", "MXFP8 block"),
        ("--reftrain-flags='open", "cannot split"),
        ("--reftrain-ranks=0", "not a whole number above 0"),
        ("--reftrain-baselines=absent", "not a folder"),
    ],
)
def test_a_bad_option_is_refused_before_any_test(run_pytest, option, message):
    status, output = run_pytest(option)
    assert (status, message in output, "Traceback" in output) == (pytest.ExitCode.USAGE_ERROR, True, False), output


def test_a_run_that_breaks_is_no_verdict(run_pytest, tmp_path):
    (tmp_path / "job.sh").write_text(SCRIPT)
    options = ["--reftrain-launch=job.sh", "--reftrain-flags=--init-method-std 1e18", "-k", "phases-fp32"]
    for more, has_stacks in (([], False), (["-vv"], True)):  # the first v undoes the fixture's -q
        status, output = run_pytest(*SUITE, "-m", "cpu", *options, *more)
        assert (status, "the run fp32 broke: iteration 1" in output) == (3, True), output
        assert ("stack of rank 0" in output) == has_stacks, output
