"""Megatron as the subject: on recordings of 0.14, and on a stand-in with its function names."""

import json
import re
import shutil
import socket
import sys

import pytest

from reftrain.errors import RunError
from reftrain.runner.ranks import local_ranks
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.helpers import DATA

CHECKOUT = DATA / "stand-in-megatron"


def stand_in(tmp_path, faults="", checkout=CHECKOUT, ranks=1, **settings):
    script = f"export STAND_IN_FAULTS='{faults}'\ntorchrun --nproc_per_node {ranks} pretrain_gpt.py --num-layers 1"
    (tmp_path / "job.sh").write_text(script)
    subject = Megatron(
        tmp_path / "runs", "gpu", Settings(launch=tmp_path / "job.sh", megatron=str(checkout), **settings)
    )
    checks = {str(check): check for check in subject.checks}
    return lambda name: subject.judge(checks[f"{name}-overlap" if "repeat" not in name else name])


def test_compare_judges_the_suites_records_as_the_suite_does(tmp_path, compare):
    verdict = stand_in(tmp_path)("pair-bits-scratch-on")
    off, on = (next((tmp_path / "runs").rglob(f"scratch-{arm}-overlap/record.json")) for arm in ("off", "on"))
    assert verdict.claim in compare(scratch_off=off, scratch_on=on).of("Pair", "passed")


def test_the_probe_sees_faults_on_each_rank_of_a_cpu_and_leaves_the_checkout_untouched(tmp_path):
    before, ask = set(CHECKOUT.rglob("*")), stand_in(tmp_path, "dequantizes forgets leaks scrambles", ranks=2)
    budget = ask("memory-load-budget-resume-on").details
    for rank in range(2):
        assert budget[rank].startswith(f"rank {rank}, load at step 3 (after build): the peak of")
        assert "1,048,576 bytes in    1 from training/training.py:" in budget[rank]
    assert "exp_avg.weight differs" in ask("resume-load-resume-on").details[0]
    assert "grew at every step, by 16 bytes since step 2" in ask("memory-growth-scratch-on").details[0]
    # Gather moves the cut between the ranks, which must not show at the build. Two values that swap places must.
    assert ask("pair-bits-scratch-on").details[0].startswith("step 1 (after build): master.weight differs")
    assert ask("coherent-weights-scratch-on").passed
    assert ask("clean-buffers-scratch-on").passed
    assert set(CHECKOUT.rglob("*")) == before


def test_a_missing_hook_loses_only_its_own_checks(tmp_path):
    source = shutil.copytree(CHECKOUT, tmp_path / "fork") / "megatron/training/training.py"
    source.write_text(source.read_text().replace("save_checkpoint", "store"))
    ask = stand_in(tmp_path, checkout=tmp_path / "fork")
    assert ask("resume-load-resume-on").details == ["megatron.training.training has no save_checkpoint"]
    assert ask("memory-load-budget-resume-on").passed


def test_a_fork_that_blinds_a_check_is_not_green_against_its_base(run_pytest, tmp_path):
    source = shutil.copytree(CHECKOUT, tmp_path / "fork") / "megatron/training/training.py"
    source.write_text(source.read_text().replace("train_step", "take_a_step"))
    (tmp_path / "job.sh").write_text("torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 1")
    options = ["--pyargs", "reftrain.conformance", "-m", "gpu", "-k", "growth-quiet or (baseline and quiet)"]
    options += ["--reftrain-megatron=fork", "--reftrain-launch=job.sh", f"--reftrain-launcher={sys.executable}"]
    status, output = run_pytest(*options, f"--reftrain-against={CHECKOUT}")
    assert (status, "2 failed" in output) == (3, True), output
    assert re.search(r"it is measured on Megatron .*, but not here\s+.* has no train_step", output), output


def test_the_port_at_which_ranks_meet_is_held_from_the_start():
    with local_ranks(2, gpus=0) as ranks, socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(("127.0.0.1", int(ranks["rank 1"]["MASTER_PORT"])))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("raise KeyError('the cause')", "(?s)every run breaks: rank . failed: KeyError: 'the cause'\n.*log of rank 1"),
        ("import time; time.sleep(600)", r'(?s)no rank made progress for 15 s.*pretrain_gpt.py", line 1'),
    ],
)
def test_a_broken_run_gives_its_cause(tmp_path, program, message):
    (shutil.copytree(CHECKOUT, tmp_path / "fork") / "pretrain_gpt.py").write_text(program)
    with pytest.raises(RunError, match=message):
        stand_in(tmp_path, checkout=tmp_path / "fork", ranks=2, timeout=15 if "sleep" in program else 60)(
            "run-sound-repeat"
        )


def fork_that_breaks(tmp_path, condition):
    source = shutil.copytree(CHECKOUT, tmp_path / "fork") / "megatron/training/training.py"
    crash = f"def train_step(model):\n    if {condition}:\n        raise KeyError('the cause')\n"
    source.write_text(source.read_text().replace("def train_step(model):\n", crash))
    return tmp_path / "fork"


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_a_broken_start_is_told_once_with_its_flag(run_pytest, tmp_path, workers):
    fork_that_breaks(tmp_path, "'--novel-fusion' in sys.argv")
    (tmp_path / "job.sh").write_text("torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 1 --novel-fusion")
    options = ["--pyargs", "reftrain.conformance", "-m", "gpu", "-k", "not equivalent", "--basetemp=runs", *workers]
    options += ["--reftrain-megatron=fork", "--reftrain-launch=job.sh", f"--reftrain-launcher={sys.executable}"]
    status, output = run_pytest(*options)
    assert (status, len(output.splitlines()) < 80) == (3, True), output
    assert "every run breaks, because of --novel-fusion: rank 0 failed: KeyError: 'the cause'" in output
    assert re.search(r"\b1 failed, .*\d{3} no verdict", output), output
    assert len(list(tmp_path.glob("runs/reftrain-megatron/*/logs"))) <= 1 + bool(workers)


@pytest.mark.parametrize(
    ("condition", "spared"),
    [("not args.fp8_param_gather", "scratch-on"), ("'--no-gradient-accumulation-fusion' not in sys.argv", "saver-on")],
)
def test_what_breaks_only_some_runs_stops_no_other(tmp_path, monkeypatch, condition, spared):
    monkeypatch.setattr("reftrain.subjects.megatron.suite.subject.find_spec", lambda name: True)  # as with Apex
    (tmp_path / "job.sh").write_text("torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 1")
    settings = Settings(launch=tmp_path / "job.sh", megatron=str(fork_that_breaks(tmp_path, condition)))
    subject = Megatron(tmp_path / "runs", "gpu", settings)
    with pytest.raises(RunError, match=r"^the run scratch-off broke: rank 0 failed: KeyError"):
        subject["scratch-off"]
    assert len(subject[spared].steps) == 6


def test_the_suite_rediscovers_the_reported_bug_from_logs_alone(run_pytest, tmp_path):
    (tmp_path / "job.sh").write_text("torchrun --nproc_per_node 4 replay.py --num-layers 2")
    options = ["--pyargs", "reftrain.conformance", "-m", "gpu", "-k", "overlap or repeat", "--reftrain-report=out"]
    options += [f"--reftrain-megatron={CHECKOUT}", "--reftrain-launch=job.sh", f"--reftrain-launcher={sys.executable}"]
    status, output = run_pytest(*options)
    findings = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    failed = [(one["case"], one["details"][0].partition(";")[0]) for one in findings if one["outcome"] == "failed"]
    assert status == 1, output
    assert failed == [
        ("resume-on-overlap", "rank 0: +202 MiB"),
        ("resume-off-overlap", "rank 3: +873 MiB"),
        ("resume-on-overlap", "rank 3: +1,276 MiB"),
    ]
    assert "the probe left nothing" in output
    assert {one["outcome"] for one in findings} == {"failed", "passed", "skipped"}

    known = (
        DATA / "format-1/known-failures.toml"
    ).read_text() + '[[failure]]\ntests = "pair-losses-scratch-*"\nversions = "<1"\nreason = "long fixed"'
    (tmp_path / "known.toml").write_text(known)
    status, output = run_pytest(*options, "--reftrain-known-failures=known.toml")
    assert re.search(r"\b1 failed, .* 3 xfailed", output), output
    assert (status, "it passed, so strike out its entry: long fixed" in output) == (1, True), output
