"""Logs and scripts as people really have them. The files in data/cases are modelled on public reports."""

import json
import os
import re
import shutil
import threading

import pytest

from reftrain.cli import main
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.trainer.data.corpus import open_corpus
from tests.helpers import DATA, job_of

CASES = DATA / "cases"
DUMPS = DATA / "megatron-dumps"
PLAIN = (CASES / "plain-scratch.log").read_text()
MODEL = "--num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --vocab-size 256 --bf16"


@pytest.fixture
def explain(capsys):
    def run(path, *flags):
        assert main(["explain", str(path), "--trainer", "megatron-0.20", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def written(tmp_path, text, name="job.sh"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def pair(name):
    return {"scratch_off": CASES / f"{name}-scratch.log", "resume_off": CASES / f"{name}-resume.log"}


def test_srun_may_cut_a_log_anywhere(tmp_path):
    lines = PLAIN.replace("num_layers ...................................... 4", "num_layers " + "." * 38 + " 32")
    lines = [*lines.splitlines()[:31], "  successfully loaded checkpoint from ckpt [ t 1/1 ] at iteration 30"]
    whole = read_log(written(tmp_path, "\n".join(lines) + "\n", "whole.log"))
    assert whole.spec["num_layers"] == "32"
    for number, line in enumerate(lines):
        for cut in range(1, len(line)):
            parts = [*lines[:number], line[:cut], line[cut:], *lines[number + 1 :]]
            found = read_log(written(tmp_path, "".join(f"0: {part}\n" for part in parts), "cut.log"))
            where = f"{line[:cut]!r} {line[cut:]!r}"
            assert found.spec == whole.spec, where
            assert found.loaded_step == 30, where
            assert list(found.losses[0].values) == list(whole.losses[0].values), where
            assert list(found.peaks[0].values) == list(whole.peaks[0].values), where


def test_defaults_that_nobody_set_change_nothing_and_a_forks_argument_is_a_caveat(explain, tmp_path):
    plain = explain(CASES / "plain-scratch.log")
    assert explain(CASES / "modelopt-defaults.log") == plain
    fork = explain(written(tmp_path, PLAIN.replace("  bf16 ", f"  our_knob {'.' * 40} 3\n  bf16 "), "fork.log"))
    assert fork["arms"] == plain["arms"]
    assert fork["notes"][-1].endswith("take them to change nothing: --our-knob.")


# The load's peak on rank 0, in the emulated suite's run `resume-on`, which printed the dump.
LOAD_PEAKS = {
    "0.14": 3_343_244,
    "0.15": 2_950_796,
    "0.16": 2_950_796,
    "0.17": 2_883_340,
    "0.18": 2_883_340,
    "0.19": 2_686_732,
    "0.20": 2_883_388,
    "0.21": 2_884_412,
}


@pytest.mark.parametrize("release", LOAD_PEAKS)
@pytest.mark.parametrize("trainer", ["megatron-0.14", "megatron-0.20"])
def test_a_log_is_explained_as_its_own_release(explain, release, trainer):
    explanation = explain(DUMPS / f"{release}.log", "--trainer", trainer)
    assert explanation["trainer"] == f"megatron-{release}"
    arm = explanation["arms"]["resume-on"]
    # The formulas leave out buffers such as the router's, and the checkpoint's padding.
    assert 0 <= LOAD_PEAKS[release] - arm["load_peak_bytes"] < 4096
    assert bool(arm["load_terms"]["load: FP8 weights dequantized"]) == (release != "0.19")
    assert bool(arm["resident_terms"]["bf16 weights, a second time"]) == (release <= "0.16")
    assert not any("do not know" in note for note in explanation["notes"])
    assert all(re.fullmatch(r"[^a-z].*[^.]\.", note) for note in explanation["notes"])


@pytest.mark.parametrize("release", LOAD_PEAKS)
def test_the_reference_trainer_takes_a_stock_dump(release):
    spec = job_of([DUMPS / f"{release}.log", "--mock-data"]).spec
    assert (spec.model.hidden, spec.model.vocab, spec.precision.gather) == (64, 256, "reuse")


@pytest.mark.parametrize(("release", "rows"), [("0.17", 384), ("0.18", 256)])
def test_the_null_tokenizer_adds_a_token_through_0_17(explain, tmp_path, release, rows):
    text = re.sub(r"(\n  vocab_size \.+ )255", r"\g<1>256", (DUMPS / f"{release}.log").read_text())
    weights = [
        explain(path)["arms"]["scratch-off"]["resident_terms"]["bf16 weights"]
        for path in (DUMPS / f"{release}.log", written(tmp_path, text, "job.log"))
    ]
    assert weights[1] - weights[0] == 2 * 2 * 64 * (rows - 256)


def test_explain_names_every_load_term_and_the_fix(explain, tmp_path):
    script = DATA.parents[1] / "reftrain/subjects/scenarios/gb200.sh"
    explanation = explain(script, "--trainer", "megatron-0.14")
    terms = r"[\d,]+ MiB of FP8 weights dequantized, [\d,]+ MiB of fc1's halves concatenated and [\d,]+ MiB of moments"
    assert re.search(terms, " ".join(explanation["notes"]))
    assert "-m reftrain.load_fix pretrain_gpt.py" in explanation["advice"]
    for launcher in ("-m reftrain.load_fix", "tools/load_fix.py"):
        fixed = explain(written(tmp_path, script.read_text().replace("pretrain_gpt.py", f"{launcher} pretrain_gpt.py")))
        assert (fixed["advice"], fixed["arms"]["resume-on"]["load_peak_bytes"]) == (None, None)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("data-list-from-file.sh", 8), ("srun-tasks.sh", 32), ("parallel-load.sh", 56), ("here-document.sh", 1)],
)
def test_real_scripts_get_a_prediction(explain, name, ranks):
    explanation = explain(CASES / name)
    assert explanation["ranks"] == ranks
    assert explanation["arms"]["scratch-off"]["resident_bytes"] > 0


def test_quotes_inside_a_here_documents_expansion_quote():
    assert read_launch(CASES / "here-document.sh", {"NODEID": "7"}).exported == {"D": "cache_7"}


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("export WORLD_SIZE=6\npython", 6),
        ("#SBATCH -N 2 --ntasks-per-node 3\nsrun python", 6),
        ("#SBATCH --ntasks=6\nexport WORLD_SIZE=$SLURM_NTASKS\npython", 6),
        ("#SBATCH --nodes=3\n#SBATCH --ntasks-per-node=1\nsrun torchrun --nnodes $SLURM_NNODES --nproc-per-node 2", 6),
        ("#SBATCH --ntasks=64\nsrun -n 6 python", 6),
        ("##SBATCH --ntasks=64\nsrun python", None),
    ],
)
def test_the_number_of_ranks(tmp_path, script, ranks):
    assert read_launch(written(tmp_path, f"{script} pretrain_gpt.py {MODEL}"), {}).ranks() == ranks


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", f"python pretrain_gpt.py {MODEL} \\\n  --swiglu \\ \n  --lr 1", "line 2 of .*a.sh: a blank follows"),
        ("a.sh", f"torchrun pretrain_gpt.py \\ \n  {MODEL}", "line 1 of .*a.sh: a blank follows"),
        ("a.sh", f"python pretrain_gpt.py {MODEL} \\\n --kv-channels wide", "a.sh, line 2: --kv-channels wide is not"),
        ("a.sh", f"A='--nonesuch 3'\npython pretrain_gpt.py {MODEL} $A", "a.sh, line 1: not modelled.*--nonesuch"),
        ("a.yaml", "MODEL_ARGS:\n  --num-layers: 2\n  --swiglu: yes", "a.yaml, line 3: .*'yes'.*true or false"),
        ("a.yaml", "MODEL_ARGS:\n  --bf16: no", "a.yaml, line 2: .*'no'.*true or false"),
        ("a.sh", (CASES / "swift.sh").read_text(), "a.sh runs ms-swift.*Give the job's log"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(refusal, tmp_path, name, text, message):
    path = written(tmp_path, text, name)
    assert re.search(message, refusal("explain", path, "--trainer", "megatron-0.20", "--ranks", 1))


@pytest.mark.parametrize("name", ["fp16", "pretrained", "key-value", "reserved"])
def test_a_sound_resume_passes(compare, name):
    result = compare(**pair(name))
    assert result.status == 0
    assert re.search(r"over [23] steps in the log", result.of("Resume", "passed"))
    assert ("reserves 20,070 MiB more" in result.of("Memory", "passed")) == (name == "reserved")


@pytest.mark.parametrize(("more_mib", "status"), [(1, 0), (20, 0), (21, 1)])
def test_logged_peaks_may_differ_by_the_allocators_rounding(compare, more_mib, status):
    second = (CASES / "golden-second.json").read_text().replace("1429209088", str(1428160512 + more_mib * 2**20))
    assert compare(scratch_off=CASES / "golden-first.json", resume_off=second).status == status


def test_a_resume_that_alone_runs_out_of_memory_fails_and_is_told_the_fix(compare):
    result = compare(scratch_off=PLAIN, resume_off=CASES / "resume-oom.log")
    assert result.status == 1
    assert re.search(r"(?s)ran out of memory.* MiB of moments.*-m reftrain.load_fix", result.of("Memory", "failed"))
    both = PLAIN.replace("[after training is done]", "torch.OutOfMemoryError: CUDA out of memory")
    assert compare(scratch_off=both, resume_off=CASES / "resume-oom.log").status == 3


def with_auxiliary_loss(*values):
    values = iter(values)
    return re.sub(r"\| loss scale", lambda found: f"{next(values)}{found[0]}", PLAIN)


BALANCE = "| load_balancing_loss: 1.0E+00 "


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (CASES / "nan-on.log", "Megatron stopped on a loss or gradient that is not finite"),
        (CASES / "fp16-all-skipped.log", "step 1: the log has a loss or gradient that is not finite, or skipped"),
        (re.sub(r"lm loss: \S+", "lm loss: 0.000000E+00", PLAIN), "every loss in the log is 0"),
        (with_auxiliary_loss(*[BALANCE] * 2, *["| load_balancing_loss: NAN "] * 4), "step 3: the log has an auxiliary"),
        (with_auxiliary_loss(*[BALANCE] * 2, *[""] * 4), "step 3: an auxiliary loss is gone"),
    ],
    ids=["stopped", "skipped", "zero", "printed", "left-out"],
)
def test_bad_numbers_fail(compare, log, message):
    result = compare(scratch_off=log)
    assert result.status == 1
    assert message in result.of("Run", "failed")


def test_a_run_does_not_pass_without_a_loss(compare):
    result = compare(scratch_off=re.sub(r".*lm loss.*\n", "", PLAIN))
    assert "no loss could be read" in result.of("Run", "no verdict")


def test_a_resume_that_began_again_at_step_0_is_no_resume(compare):
    again = (CASES / "pretrained-scratch.log").read_text().replace("00:01:00", "00:02:00")
    result = compare(scratch_off=CASES / "pretrained-scratch.log", resume_off=again)
    assert result.status == 3
    assert "began again at step 0" in result.of("Arms", "no verdict")


def test_compare_drops_nothing_in_silence_and_leaves_no_old_report(refusal, tmp_path):
    log, report = CASES / "key-value-scratch.log", ["--report", tmp_path / "report"]
    passing = ["compare", "--scratch-off", log, "--resume-off", CASES / "key-value-resume.log", *report]
    assert main(list(map(str, passing))) == 0
    (tmp_path / "copy.log").write_bytes(log.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert "copies of one file" in refusal(
        "compare", "--scratch-off", log, "--scratch-on", tmp_path / "copy.log", *report
    )
    assert not any((tmp_path / "report").iterdir())
    assert "--resume-on is empty" in refusal("compare", "--scratch-off", log, "--resume-on", "")
    assert "--scratch-off is given 2 times" in refusal("compare", "--scratch-off", log, "--scratch-off", log)
    shutil.copy(CASES / "golden-first.json", tmp_path)
    golden = ["--scratch-off", CASES / "golden-first.json", "--repeat", tmp_path / "golden-first.json"]
    assert "copies of one file" in refusal("compare", *golden)


@pytest.mark.parametrize("name", ["corpus.txt", "pipe"])
def test_json_lines_under_any_name_with_nulls_skipped_and_counted(tmp_path, capsys, name):
    path, text = tmp_path / name, '\n{"text": "a"}\n{"text": null}\n{"text": "b"}\n'
    if name == "pipe":
        os.mkfifo(path)
    writer = threading.Thread(target=path.write_text, args=[text])
    writer.start()
    writer.join(0 if name == "pipe" else None)
    assert main(["data", "build", str(path), "--output", str(tmp_path / "out")]) == 0
    assert open_corpus(str(tmp_path / "out")).tokens.tolist() == [ord("a"), 255, ord("b"), 255]
    assert "skipped 1 line(s) whose 'text' is null" in capsys.readouterr().out
