"""`reftrain compare`, on Megatron's recorded runs and doctored copies of them, and on records."""

import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from typing import get_args

import pytest

from reftrain.cli import main
from reftrain.config.terms import Owner, Step
from reftrain.record.model import Phase, Rank, State
from reftrain.record.stored import read_record
from reftrain.subjects.reference.ledger import resting_bytes
from tests.helpers import DATA, scenario_spec

RUNS = DATA / "megatron-0.14"
ARMS = ["scratch-off", "scratch-on", "resume-off", "resume-on"]
MIB = 2**20


def log(name, *changes, **arguments):
    text = (RUNS / name / "stdout.log").read_text()
    for old, new in [*changes, *((rf"(\n  {key} \.+ ).*", rf"\g<1>{value}") for key, value in arguments.items())]:
        text, count = re.subn(old, new, text)
        assert count, old
    return text


def settled(name, *changes, **arguments):
    """A fresh run's log, with memory printed after the second step, as later releases do."""
    return log(name, ("after 1 iterations", "after 2 iterations"), *changes, **arguments)


def test_long_logs_are_read_side_by_side_to_the_same_result(compare, refusal, monkeypatch):
    runs = {arm: RUNS / arm for arm in ARMS}
    one_by_one = compare(**runs).report
    monkeypatch.setattr("reftrain.cli.compare._LONG_LOGS", 0)
    assert compare(**runs).report == one_by_one
    assert "missing" in refusal("compare", "--scratch-off", RUNS / "scratch-off", "--scratch-on", RUNS / "missing")


def test_the_reported_bug_is_found_and_explained(compare):
    found = compare(**{arm: RUNS / arm for arm in ARMS})
    assert found.status == 1
    assert {(one["check"], one["case"]) for one in found.report["findings"] if one["outcome"] != "passed"} == {
        ("Memory", "resume-on against resume-off"),
        ("Memory", "resume-off against scratch-off"),
        ("Memory", "resume-on against scratch-on"),
    }
    assert "rank 0: +202 MiB" in found.of("Memory", "failed")
    assert re.search(r"rank 3: -201 MiB.* in TensorBoard", found.of("Memory", "passed"))
    (explanation,) = found.report["explanations"].values()
    for run in found.report["runs"][2:]:
        assert explanation["arms"][run["case"]]["load_peak_bytes"] == pytest.approx(run["peak_bytes"], abs=MIB)


def test_the_command_prints_and_writes_reports_without_torch(tmp_path):
    code = "import sys; from reftrain.cli import main; sys.exit(main() + 10 * ('torch' in sys.modules))"
    arguments = ["compare", "--resume-off", RUNS / "resume-off", "--resume-on", RUNS / "resume-on"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments, "--report", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 1
    for text in (done.stdout, *((tmp_path / name).read_text() for name in ("report.html", "summary.md"))):
        assert "+202 MiB" in text
        assert "load: FP8 weights dequantized" in text


@pytest.mark.parametrize(
    ("off", "on", "status", "check", "says"),
    [
        ("", "", 0, "Pair", "within tolerance"),
        ("events.out.tfevents", "events.out.tfevents", 0, "Memory", "-201 MiB"),
        ("stdout.log", "stdout.log", 3, "Memory", "only after the first step"),
    ],
)
def test_a_fresh_pair_needs_more_than_the_first_steps_peak(compare, off, on, status, check, says):
    found = compare(scratch_off=RUNS / "scratch-off" / off, scratch_on=RUNS / "scratch-on" / on)
    assert found.status == status
    assert says in found.of(check, found.report["outcome"])
    assert not re.search(r"\bequal\b", json.dumps(found.report["findings"]))


def test_a_first_steps_peak_cannot_fail_a_resume_either(compare):
    found = compare(scratch_on=log("scratch-on"), resume_on=log("resume-on"))
    assert found.status == 3
    assert "scratch-on reported memory only after the first step" in found.of("Memory", "no verdict")
    assert compare(scratch_on=settled("scratch-on"), resume_on=log("resume-on")).status == 1


def test_different_ranks_are_not_a_pair(compare):
    found = compare(resume_off=log("resume-off"), resume_on=RUNS / "resume-on" / "events.out.tfevents")
    assert found.status == 3
    assert re.search(r"(?s)not a pair.*has rank 0.*has rank 3", found.of("Memory", "no verdict"))


@pytest.mark.parametrize(
    ("on", "check", "says"),
    [
        (settled("scratch-on", seed=7, seq_length=8), "Arms", "seed is 1234 in one and 7 in the other\nseq_length"),
        (settled("scratch-on", (r"\n  (moe_\w+) ", r"\n  X\1 ")), "Arms", "another release"),
        (settled("scratch-off", ("datetime: 20", "datetime: 21")), "Run", "ran with gather off"),
        (log("resume-on"), "Run", "loaded a checkpoint"),
        (settled("scratch-on", (r"(?s)iteration +6/.*", "")), "Run", "end after step 5 of 8"),
        (settled("scratch-on", (r".*iteration +6/.*", "")), "Run", "no loss between steps 5 and 7"),
        (settled("scratch-on", (r"iteration +6/", "iteration 2/")), "Run", "mixes several runs"),
        (settled("scratch-on", (r"\[Rank 0\].*", "")), "Memory", "no memory figures for scratch-on"),
        (
            settled("scratch-on", (r"\[exiting.*", "Traceback (most recent call last):\n  f()\nOSError: disk full")),
            "Run",
            "it broke after step 8: OSError: disk full",
        ),
        ("[rank2]: torch.OutOfMemoryError: CUDA out of memory.", "Run", "before its first step: CUDA out of memory"),
    ],
    ids=lambda value: value[:30],
)
def test_what_gets_no_verdict(compare, on, check, says):
    found = compare(scratch_off=settled("scratch-off"), scratch_on=on)
    assert found.status == 3
    assert says in found.of(check, "no verdict")
    assert ("Memory", "passed") not in {(one["check"], one["outcome"]) for one in found.report["findings"]}


@pytest.mark.parametrize(
    ("change", "check", "says"),
    [
        (("8.980440E", "8.990440E"), "Pair", "step 6: the loss is 8.99044, not 8.97651 (1.6e-03)"),
        ((r"lm loss: 8.980440E\+00 \| ", ""), "Run", "step 6: the log has a loss or gradient that is not finite"),
        (("grad norm: 2.747", "grad norm: nan"), "Run", "step 7"),
        (("max allocated: 2321.8125", "max allocated: 2357"), "Memory", "rank 0: +20 MiB"),
        ((r"\| allocated: 2033", "| allocated: 2320"), "Memory", "16 MiB saved"),
    ],
)
def test_what_fails(compare, change, check, says):
    assert compare(scratch_off=settled("scratch-off"), scratch_on=settled("scratch-on")).status == 0
    found = compare(scratch_off=settled("scratch-off"), scratch_on=settled("scratch-on", change))
    assert found.status == 1
    assert says in found.of(check, "failed")


def test_a_failure_outranks_a_crash(compare):
    found = compare(resume_off=log("resume-off"), resume_on=log("resume-on", (r"(?s)iteration +7/.*", "srun: error:")))
    assert (found.status, found.report["counts"]["no verdict"] > 0) == (1, True)


def test_a_resume_that_began_from_scratch_fails(compare):
    found = compare(resume_off=log("resume-off"), resume_on=settled("scratch-on", load="gone"))
    assert "told to load gone, and quietly began from scratch" in found.of("Run", "failed")


def test_a_lone_run_is_never_a_pass(compare):
    assert "give --scratch-on or --resume-off" in compare(scratch_off=RUNS / "scratch-off").of("Arms", "no verdict")


def test_a_repeat_sets_the_tolerance(compare):
    pair = {"scratch_off": settled("scratch-off"), "scratch_on": settled("scratch-on", ("8.980440E", "8.984440E"))}
    assert compare(**pair).status == 0
    assert "6.0e-04 relative, 4 times the repeat's spread" in compare(**pair, repeat=log("saver")).of("Pair", "failed")
    for repeat, says in [
        (log("saver", seed=1), "seed is 1234"),
        (log("saver", ("8.975540E", "7.975540E")), "too much to judge"),
        (log("resume-on"), "none of the other runs"),
    ]:
        assert says in compare(**pair, repeat=repeat).of("Repeat", "no verdict")


def test_means_over_different_steps_are_not_compared(compare):
    """From 0.16 on, a run's second line is the mean of its first two steps."""
    later = r"(\d\d:\d\d)\] iteration", r"\1.123456] iteration"
    found = compare(scratch_on=log("scratch-on", later), resume_on=log("resume-on", later, ("8.977047E", "9.5E")))
    assert "over 3 steps" in found.of("Resume", "passed")
    every_fourth = log("scratch-on", (r".*iteration +[123567]/.*\n", ""), log_interval=4)
    found = compare(scratch_off=RUNS / "scratch-off", scratch_on=every_fourth)
    assert "no loss for the same steps" in found.of("Pair", "no verdict")


def test_a_model_that_the_ledger_does_not_know_is_judged_without_it(compare):
    found = compare(**{arm: log(arm, multi_latent_attention=True) for arm in ARMS[2:]})
    assert (found.status, found.report["explanations"]) == (1, {})
    assert "could change Megatron's memory: --multi-latent-attention" in found.of("Memory", "skipped")


@pytest.mark.parametrize(
    ("argument", "value", "predicts"),
    [
        ("tp_comm_overlap", True, True),
        ("qk_l2_norm", True, True),
        ("multi_latent_attention", True, False),
        ("use_precision_aware_optimizer", True, False),
        ("exp_avg_dtype", "torch.bfloat16", False),
    ],
)
def test_explain_and_compare_read_a_log_alike(compare, capsys, tmp_path, argument, value, predicts):
    found = compare(**{arm: log(arm, **{argument: value}) for arm in ARMS[2:]})
    status = main(["explain", str(tmp_path / "resume-on"), "--trainer", "megatron-0.14", "--json"])
    assert status == (0 if predicts else 2)
    assert bool(found.report["explanations"]) == predicts
    if predicts:
        explained, (compared,) = json.loads(capsys.readouterr().out), found.report["explanations"].values()
        assert explained["arms"] == compared["arms"]
        assert f"--{argument.replace('_', '-')}" in explained["notes"][-1]


def golden(losses, peak):
    steps = ["1", "5", "10", "15"]
    metrics = {"lm loss": losses, "mem-max-allocated-bytes": [9e9, peak, peak, peak]}
    return {tag: {"start_step": 1, "values": dict(zip(steps, row, strict=True))} for tag, row in metrics.items()}


@pytest.mark.parametrize(
    ("losses", "peak", "status"),
    [
        ([9, 8, 7, 6.001], 1e10, 0),
        ([9, 8, 7, 6.01], 1e10, 1),
        ([9, 8, 7, 6], 1e10 + 21 * MIB, 1),
        ([9, 8, math.nan, 6], 1e10, 1),
        ([9, 8, None, 6], 1e10, 1),
        ([9, 8, "nan", 6], 1e10, 3),
        ([9, 8, 7, "nan"], 1e10, 3),
        ([9, 8, 7, 6], math.inf, 3),
        ([9, 8, 7, 6], 0, 3),
    ],
)
def test_golden_values(compare, losses, peak, status):
    found = compare(scratch_off=golden([9, 8, 7, 6], 1e10), scratch_on=golden(losses, peak))
    assert found.status == status
    assert "on trust" in found.of("Arms", "skipped")


def test_a_folder_may_hold_each_ranks_log_and_other_files(compare, tmp_path):
    folder = shutil.copytree(RUNS / "resume-on", tmp_path / "folder" / "tensorboard").parent
    lines = (folder / "tensorboard" / "stdout.log").read_text().splitlines(keepends=True)
    (folder / "tensorboard" / "stdout.log").unlink()
    for name, last in (("rank0.log", False), ("rank3.log", True)):
        (folder / name).write_text("".join(line for line in lines if ("consumed samples" in line) == last))
    (folder / "tokenizer.json").write_text("{")
    split, whole = (compare(resume_off=RUNS / "resume-off", resume_on=on) for on in (folder, RUNS / "resume-on"))
    assert split.report["runs"] == whole.report["runs"]
    assert split.report["counts"] == whole.report["counts"]


def record(arm, *, last=4, loss=3.0, load_spike=0, flags="", device="a CPU"):
    """A record that obeys every rule, as JSON."""
    start, gather = 2 * arm.startswith("resume"), "--fp8-param-gather" * arm.endswith("on")
    spec = scenario_spec(f"--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 {gather} {flags}")

    def phase(name, step, above_rest=0):
        owners = dict.fromkeys(get_args(Owner), 0) | resting_bytes(spec, 0, after_forward=name == "step")
        return Phase(name, step, sum(owners.values()) + above_rest, sum(owners.values()), owners, None, None, [])

    steps = range(start + 1, last + 1)
    phases = [phase("build", 0), *[phase("load", 2, load_spike)] * bool(start), *(phase("step", n, MIB) for n in steps)]
    sample = read_record(DATA / "format-1" / "record.json")
    made = replace(
        sample,
        spec=asdict(spec) | {"deterministic": False},
        environment=sample.environment | {"device": device},
        steps=[Step(n, n, loss if n == 3 else 3.0, None, 1.0, 1e-3) for n in steps],
        evaluations=[],
        states=[
            State(event, {"iteration": n}, {"head": "0"}, "")
            for event, n in (("load" if start else "save", 2), ("end", last))
        ],
        ranks=[Rank(0, max(one.peak_bytes for one in phases), phases, {})],
    )
    return {"format": 1, **{key: value for key, value in asdict(made).items() if key not in ("name", "expected")}}


ONE_BIT_MORE = math.nextafter(3.0, 4)


def test_records_get_the_suites_own_checks(compare):
    found = compare(**{arm: record(arm) for arm in ARMS})
    assert found.status == 0
    assert "bit for bit" in found.of("Pair", "passed")
    assert "bit for bit" in found.of("Resume", "passed")
    found = compare(
        resume_off=record("resume-off"), resume_on=record("resume-on", loss=ONE_BIT_MORE, load_spike=99_999)
    )
    assert "lm_loss is 3.0000000000000004" in found.of("Pair", "failed")
    assert "load at step 2" in found.of("Memory", "failed")


def test_records_of_different_lengths_are_held_to_the_steps_they_share(compare):
    assert compare(scratch_off=record("scratch-off"), scratch_on=record("scratch-on", last=3)).status == 0
    assert compare(scratch_off=record("scratch-off"), scratch_on=record("scratch-on", last=1)).status == 3
    other = record("scratch-on", last=3, loss=ONE_BIT_MORE)
    assert "step 3" in compare(scratch_off=record("scratch-off"), scratch_on=other).of("Pair", "failed")


def test_a_resume_from_another_runs_checkpoint_is_compared_from_the_load_on(compare):
    scratch = record("scratch-on")
    del scratch["states"][0]
    assert compare(scratch_on=scratch, resume_on=record("resume-on")).status == 0
    assert compare(scratch_on=scratch, resume_on=record("resume-on", loss=ONE_BIT_MORE)).status == 1


def test_a_subject_that_does_not_repeat_itself_is_never_called_equal(compare):
    off, on = record("scratch-off"), record("scratch-on")
    found = compare(scratch_off=off, scratch_on=on, repeat=record("scratch-off", loss=3.0001))
    assert "within tolerance: 1.3e-04" in found.of("Pair", "passed")
    off, on = record("scratch-off", device="H100"), record("scratch-on", device="H100", loss=3.0001)
    assert "within tolerance" in compare(scratch_off=off, scratch_on=on).of("Pair", "passed")
    assert "bit for bit" in compare(scratch_off=off, scratch_on=on, repeat=off).of("Pair", "failed")


def test_records_that_are_not_a_pair(compare):
    found = compare(scratch_off=record("scratch-off"), scratch_on=record("scratch-on", flags="--seed 5"))
    assert re.search(r"seed is \d+ in one and 5 in the other", found.of("Arms", "no verdict"))
    found = compare(scratch_off=record("scratch-off"), scratch_on=RUNS / "scratch-on")
    assert "a record and a log" in found.of("Memory", "no verdict")


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"lm_loss": 3.0', '"lm_loss": "3"', "Expected `float`, got `str` - at `$.steps[0].lm_loss`"),
        ('"masters"', '"others"', "'others'"),
        ('"masters"', '"moments"', "rank 0, build has no masters"),
        ('"ranks": 1', '"ranks": 0', "its ranks"),
        ('"moe"', '"x"', "moe"),
    ],
)
def test_a_damaged_record_is_refused(refusal, tmp_path, old, new, says):
    (tmp_path / "run.json").write_text(json.dumps(record("scratch-on")).replace(old, new))
    assert says in refusal("compare", "--scratch-on", tmp_path).partition("is not a whole record")[2]


def test_bad_input(refusal, tmp_path):
    assert "compare needs runs" in refusal("compare", "--repeat", RUNS)
    assert "No such file" in refusal("compare", "--scratch-on", tmp_path / "gone")
    assert "has no losses" in refusal("compare", "--scratch-on", tmp_path)
    assert "holds more than one run" in refusal("compare", "--scratch-on", RUNS)
    assert "compared with itself" in refusal("compare", "--scratch-on", RUNS / "saver", "--repeat", RUNS / "saver")
    assert "--report" in refusal("compare", "--scratch-on", RUNS / "saver", "--report", RUNS / "README.md")


def test_real_logs_of_0_20_show_the_same_bug_and_an_exact_resume(compare):
    logs = {name: DATA / f"megatron-0.20/{name}.log" for name in ("scratch-on", "resume-off", "resume-on")}
    compared = compare(**logs)
    assert compared.status == 1
    assert "rank 0: +108 MiB; resume-on peaks at 1,618 MiB and resume-off at 1,510" in compared.of("Memory", "failed")
    # Each run's second line is a mean over its first two steps, so step 5 cannot be compared.
    assert "over 2 steps in the log, no difference shows" in compared.of("Resume", "passed")


def test_a_fault_of_ours_is_no_failed_check(monkeypatch, capsys):
    monkeypatch.setattr("reftrain.cli.compare.compare", lambda records: records["no such arm"])
    assert main(["compare", "--scratch-on", str(RUNS / "scratch-on")]) == 3
    assert re.fullmatch(r"(?s)Traceback.*KeyError: 'no such arm'\n", capsys.readouterr().err)
