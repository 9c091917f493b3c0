"""Ways in which a run once passed, or lost data, without a word."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from reftrain.checks.baselines import shipped_baseline
from reftrain.subjects.scenarios import SHIPPED_BASELINES
from reftrain.trainer.checkpoint import folders
from tests.helpers import reftrain

SUITE = ["--pyargs", "reftrain.conformance.test_quantizer", "-m", "cpu", "--reftrain-report=out"]
INTERRUPTS = """
def pytest_runtest_logfinish():
    raise KeyboardInterrupt
"""


def outcome_in(folder):
    return json.loads((folder / "report.json").read_text())["outcome"]


def test_ctrl_c_is_no_verdict_and_a_refused_run_leaves_no_report(run_pytest, tmp_path):
    (tmp_path / "interrupts.py").write_text(INTERRUPTS)
    status, output = run_pytest(*SUITE, "-p", "interrupts")
    assert (status, "1 passed" in output) == (pytest.ExitCode.INTERRUPTED, True), output
    assert outcome_in(tmp_path / "out") == "no verdict"
    assert "PASSED" not in (tmp_path / "out/summary.md").read_text().splitlines()[0].upper()

    assert run_pytest(*SUITE, "--reftrain-baselines=absent")[0] == pytest.ExitCode.USAGE_ERROR
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_file()]


def test_reports_lead_with_what_was_tested(matrix, tmp_path):
    matrix["scratch-off"]
    done = reftrain("compare", "--scratch-off", matrix.runs.path("scratch-off"), "--report", tmp_path)
    assert re.match(r"Tested: .* the reference trainer of reftrain ", done.stdout.splitlines()[1])
    for name in ("report.json", "junit.xml", "summary.md", "report.html"):
        assert f"CPU, with torch {torch.__version__}" in (tmp_path / name).read_text().replace("\\", ""), name


def test_shipped_baselines_apply_only_where_the_environment_matches(matrix):
    record = matrix["scratch-off"]
    stored = json.loads((SHIPPED_BASELINES / "cpu/default.scratch-off.json").read_text())["environment"]
    alike = replace(record, environment=stored | {"python": "3.99"})
    assert shipped_baseline(alike, SHIPPED_BASELINES).losses
    assert shipped_baseline(replace(record, environment=stored | {"torch": "3.0"}), SHIPPED_BASELINES) is None


def test_a_second_run_may_not_save_to_the_same_folder_until_the_first_is_killed(tmp_path, monkeypatch, refusal):
    monkeypatch.setattr(folders, "_PATIENCE_SECONDS", 0.3)
    program = f"""import pathlib, time; from reftrain.trainer.checkpoint.folders import saving_alone
with saving_alone(pathlib.Path({str(tmp_path)!r})): print(flush=True); time.sleep(60)"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        message = refusal("train", "--device", "cpu", "--save", tmp_path)
        first.kill()
    assert "another run is saving there" in message
    with folders.saving_alone(tmp_path) as notes:
        assert notes == []
