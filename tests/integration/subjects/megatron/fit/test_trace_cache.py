"""A trace is taken from the cache only while all that it read is the same, and it changes none of the user's files."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from reftrain.cli import main
from reftrain.subjects.megatron.fit import inputs, runs
from reftrain.subjects.megatron.rank import start
from reftrain.subjects.megatron.releases.sources import OUR_ENTRY_SCRIPT, megatron_source

READER = """
import os, sys
from pathlib import Path
from reftrain.runner import guard
from reftrain.subjects.megatron.fit import inputs
guard.install(Path(sys.argv[1]), [])
inputs.install()
sys.path[:0] = ["first", "linked"]
import package.sizes
open("precision.yaml").read(), os.path.exists("switch"), os.listdir("shards"), os.getenv("WIDTH"), os.getenv("DEPTH")
Path("current").resolve()
exec(sys.argv[2])
inputs.write(Path(sys.argv[1]))
"""
EDITS = {
    "a module in a subfolder, behind a link": lambda: Path("real/package/sizes.py").write_text("SIZE = 2"),
    "a module that comes earlier on the path": lambda: Path("first/package").mkdir(parents=True),
    "where a link leads": lambda: (
        shutil.copytree("real", "other"),
        os.remove("linked"),
        os.symlink("other", "linked"),
    ),
    "where a link to a folder leads": lambda: (os.remove("current"), os.symlink("shards", "current")),
    "a file": lambda: Path("precision.yaml").write_text("bf16"),
    "a file that was missing": lambda: Path("switch").touch(),
    "a folder that was listed": lambda: Path("shards/1").touch(),
    "a variable": lambda: os.environ.update(WIDTH="2"),
    "a variable that was unset": lambda: os.environ.update(DEPTH="2"),
}


@pytest.fixture
def stamp_of(tmp_path, monkeypatch):
    """Runs a program that reads some of everything, and gives the function that stamps its folder."""
    for folder in ("real/package", "shards"):
        (tmp_path / "job" / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setattr(os, "environ", {**os.environ, "WIDTH": "1"})
    Path("real/package/sizes.py").write_text("SIZE = 1")
    Path("precision.yaml").write_text("fp8")
    os.symlink("real", "linked")
    os.symlink("real", "current")

    def run(more=""):
        subprocess.run([sys.executable, "-P", "-c", READER, tmp_path / "trace", more], check=True)
        return lambda: inputs.stamp(tmp_path / "trace", os.environ)

    return run


@pytest.mark.parametrize("edit", EDITS)
def test_the_stamp_follows_all_that_was_read_and_nothing_else(stamp_of, edit):
    stamp = stamp_of()
    before = stamp()
    Path("notes.txt").touch()
    os.environ["UNREAD"] = "1"
    assert stamp() == before is not None
    EDITS[edit]()
    assert stamp() != before


def test_code_that_looks_through_the_variables_depends_on_all(stamp_of):
    stamp = stamp_of("[name for name in os.environ if name.startswith('MY_')]")
    before = stamp()
    os.environ["MY_WIDTH"] = "1"
    assert stamp() != before


def test_what_another_program_read_is_not_known(stamp_of):
    assert stamp_of("os.system('true')")() is None


MODEL = """--num-layers 1 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --micro-batch-size 1 --bf16
    --vocab-size 1024 --use-distributed-optimizer --disable-bias-linear"""
# It holds as many MiB as a module, a variable and a file say.
ENTRY = """
import os, runpy, torch
from helpers.sizes import MIB
mib = MIB + int(os.environ["MORE"]) + int(open("more.txt").read())
ballast = torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
os.makedirs("logs", exist_ok=True)
runpy.run_path({ours!r}, run_name="__main__")
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "traces_folder", lambda: tmp_path / "traces")
    folder = tmp_path / "job"
    (folder / "helpers").mkdir(parents=True)
    monkeypatch.chdir(folder)
    Path("helpers/sizes.py").write_text("MIB = 0")
    Path("more.txt").write_text("0")
    Path("train.py").write_text(ENTRY.format(ours=str(OUR_ENTRY_SCRIPT)))
    Path("job.sh").write_text(f"export MORE=0\ntorchrun --nproc_per_node 2 train.py {' '.join(MODEL.split())}")
    return folder


def peak_mib(capsys, *flags):
    assert main(["explain", "job.sh", "--megatron", "0.21.0", "--load-fix", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["arms"]["resume-off"]["peak_bytes"] / 2**20


def test_an_edit_gives_a_new_trace_even_if_it_is_made_during_one(job, capsys, monkeypatch):
    remember = runs.Tracing._remember

    def editing_meanwhile(tracing, trace, outcome):
        if trace.saver:
            Path("beside.py").touch()
            Path("helpers/sizes.py").write_text("MIB = 1000")
        remember(tracing, trace, outcome)

    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(runs.Tracing, "_remember", editing_meanwhile)
        plain = peak_mib(capsys)
    Path("more.txt").write_text("10")
    Path("job.sh").write_text(Path("job.sh").read_text().replace("MORE=0", "MORE=100"))
    assert peak_mib(capsys) == plain + 1110
    monkeypatch.setattr(start, "ForkServer", None)
    assert peak_mib(capsys) == plain + 1110
    assert not Path("logs").exists()


def logs_in(folder):
    return "".join(log.read_text() for log in folder.rglob("rank*.log"))


def test_stock_flags_that_write_leave_a_running_jobs_files_alone(job, capsys, run_pytest):
    Path("routes").mkdir()
    Path("routes/router_trace_rank0.jsonl").write_text("real")
    writers = f"""--num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
        --moe-routing-trace-path {job}/routes
        --ckpt-pg-tensors-cache-path {job}/shards --ckpt-pg-tensors-cache-create"""
    before = set(job.rglob("*"))
    assert peak_mib(capsys, *writers.split()) > 0
    assert f"changes in {job}/routes go to" in logs_in(job.parent / "traces")
    suite = ["--pyargs", "reftrain.conformance", "-m", "cpu", "-k", "run-sound-repeat", "--reftrain-megatron=0.21.0"]
    status, output = run_pytest(*suite, f"--reftrain-flags={writers}")
    assert status == 0, output
    assert f"changes in {job}/routes go to" in logs_in(job.parent / "runs")
    assert (set(job.rglob("*")), Path("routes/router_trace_rank0.jsonl").read_text()) == (before, "real")


def test_a_write_that_cannot_be_redirected_ends_the_trace_with_its_path(job, capsys):
    Path("train.py").write_text("import os; os.rename('helpers', 'moved')")
    assert main(["explain", "job.sh", "--megatron", "0.21.0"]) == 3
    assert f"the job was stopped before it changed {job}/helpers: " in capsys.readouterr().err


def test_an_entry_script_that_breaks_is_not_answered_for_with_the_stock_one(job, capsys):
    Path("train.py").write_text("open('missing.yaml')")
    assert main(["explain", "job.sh", "--megatron", "0.21.0"]) == 3
    assert "train.py does not start: FileNotFoundError" in capsys.readouterr().err


def test_the_next_trace_removes_what_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.setenv("REFTRAIN_CACHE", str(tmp_path))
    program = "import time; from reftrain.subjects.megatron.fit.runs import Tracing\n"
    program += "with Tracing([], 'h100', {}): print(flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        (unused := tmp_path / "traces/unused").mkdir()
        os.utime(unused, (0, 0))
        with runs.Tracing([], "h100", {}):
            assert len([*tmp_path.glob("traces/*")]) == 2, "its own folder, and that of the command that still runs"
        other.send_signal(signal.SIGKILL)
    with runs.Tracing([], "h100", {}):
        pass
    assert not [*tmp_path.glob("traces/*")]


def test_a_colon_in_the_checkouts_path_is_named(job, refusal, tmp_path):
    (tmp_path / "a:b").symlink_to(megatron_source("0.21.0", print).folder)
    assert "a:b cannot go on Python's path, because it has a colon" in refusal(
        "explain", "job.sh", "--megatron", tmp_path / "a:b"
    )


def test_a_value_that_megatrons_parser_refuses_is_bad_input(job, capsys):
    assert main(["explain", "job.sh", "--megatron", "0.21.0", "--optimizer-offload-fraction", "none"]) == 2
    assert "--optimizer-offload-fraction: invalid float value: 'none'" in capsys.readouterr().err
