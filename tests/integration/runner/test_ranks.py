"""A broken rank fails its run alone, says why, and leaves no process behind."""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from reftrain.errors import RunError
from reftrain.runner.ranks import run_ranks
from reftrain.runner.supervisor import Supervisor, report_progress
from reftrain.subjects.reference.subject import ReferenceRuns

MISDEEDS = {
    "raises": lambda: int("the cause"),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "runs out of memory": lambda: import_module("torch").empty(2**58),
    "leaves": lambda: os._exit(0),
    "crashes": lambda: ctypes.string_at(0),
    "hangs": lambda: time.sleep(600),
    "hangs with the GIL": lambda: ctypes.PyDLL(None).system(b"sleep 600"),
}


def misbehave(how, folder, rendezvous):
    import torch.distributed as dist  # here, so that a parent of its own starts without torch

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", rendezvous, world_size=3, rank=rank)
    for pid in (os.getpid(), subprocess.Popen(["sleep", "600"]).pid):
        (folder / f"{pid}.pid").touch()
    print(f"hello from {rank}")
    report_progress("second act")
    dist.barrier()
    (folder / f"{rank}.ready").touch()
    if rank == 1:
        MISDEEDS[how]()
    dist.barrier()


def alive(pids):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,stat="], capture_output=True, text=True, check=True).stdout
    return [pid for pid, state in map(str.split, listing.splitlines()) if pid in pids and state[0] != "Z"]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("how", "cause", "has_a_stack"),
    [
        ("raises", "rank 1 failed: ValueError: invalid literal for int() with base 10: 'the cause'", True),
        ("is killed", "rank 1 was killed by SIGKILL, which often means that memory ran out", False),
        ("runs out of memory", "rank 1 failed: RuntimeError", True),
        ("leaves", "rank 1 exited with 0 before its end", False),
        ("crashes", "rank 1 was killed by SIGSEGV", True),
        ("hangs", "no rank made progress for 2 s, in the second act\nthe others are waiting for rank 1", True),
        ("hangs with the GIL", "no rank made progress for 2 s, in the second act\nthe others are waiting", True),
    ],
    ids=MISDEEDS,
)
def test_a_failure_gives_its_first_cause_and_every_ranks_stack_and_log(tmp_path, monkeypatch, how, cause, has_a_stack):
    is_silent = Supervisor._is_silent
    # On a busy machine, starting may take longer than the timeout.
    monkeypatch.setattr(
        Supervisor, "_is_silent", lambda self: len([*tmp_path.glob("*.ready")]) == 3 and is_silent(self)
    )
    with pytest.raises(RunError) as caught:
        run_ranks(partial(misbehave, how, tmp_path), 3, logs=tmp_path, timeout=2 if "hangs" in how else 120)
    message = str(caught.value)
    assert message.startswith(cause)
    assert ("in <lambda>" in message) == has_a_stack
    assert "in barrier" in message
    for rank in range(3):
        assert f"log of rank {rank}, {tmp_path}" in message
        assert f"hello from {rank}" in (tmp_path / f"rank{rank}.log").read_text()
    pids = [path.stem for path in tmp_path.glob("*.pid")]
    assert len(pids) == 6
    eventually(lambda: not alive(pids))


def wait_for_each_other(late_by, rendezvous):
    import torch
    import torch.distributed as dist

    from reftrain import emulator

    emulator.install()
    rank = int(os.environ["RANK"])
    dist.init_process_group("nccl", rendezvous, world_size=2, rank=rank)
    time.sleep(rank * late_by)
    dist.all_reduce(torch.ones(1 if late_by else 1 + rank, device="cuda"))
    torch.cuda.synchronize()


def test_emulated_ranks_that_wait_for_each_other_do_not_wait_for_the_timeout(tmp_path):
    with pytest.raises(RunError, match="every rank waits in a collective for another"):
        run_ranks(partial(wait_for_each_other, 0), 2, logs=tmp_path, timeout=120)
    run_ranks(partial(wait_for_each_other, 14), 2, logs=tmp_path, timeout=120)


def dies_unnoticed_at_first(folder, rendezvous):
    (folder / os.environ["RANK"]).touch()
    eventually(lambda: (folder / "0").exists() and (folder / "1").exists())
    if os.environ["RANK"] == "0":
        raise ConnectionError("closed by peer")
    time.sleep(0.15)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_is_the_cause_even_if_its_effect_is_heard_of_first(tmp_path):
    with pytest.raises(RunError, match=r"^rank 1 was killed"):
        run_ranks(partial(dies_unnoticed_at_first, tmp_path), 2, timeout=120)


def breaks_in_few_words(how, rendezvous):
    if os.environ["RANK"] == "0":
        raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:9")
    time.sleep(0.1)
    if how == "flag":
        argparse.ArgumentParser().parse_args(["--novel"])
    assert not how


@pytest.mark.parametrize(("how", "cause"), [("flag", "unrecognized arguments: --novel"), ("bare", "assert not how")])
def test_the_cause_is_in_words_and_never_a_closed_connection(tmp_path, how, cause):
    with pytest.raises(RunError, match=f"^rank 1 failed: .*{cause}"):
        run_ranks(partial(breaks_in_few_words, how), 2, logs=tmp_path, timeout=120)


def plod(rendezvous):
    for _ in range(60):
        report_progress("long walk")
        time.sleep(0.1)


def test_each_sign_of_progress_earns_the_whole_timeout_again(tmp_path):
    run_ranks(plod, 1, logs=tmp_path, timeout=4)
    assert (tmp_path / "rank0.log").read_text().count("long walk") == 60


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_stopping_the_parent_leaves_no_process(tmp_path, stop):
    program = (
        "import sys; from functools import partial; from pathlib import Path;"
        "from tests.integration.runner.test_ranks import misbehave, run_ranks;"
        "run_ranks(partial(misbehave, 'hangs', Path(sys.argv[1])), 3, logs=Path(sys.argv[1]))"
    )
    options = {"cwd": Path(__file__).parents[3], "start_new_session": True, "stderr": subprocess.DEVNULL}
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    parent = subprocess.Popen([sys.executable, "-c", program, tmp_path], preexec_fn=restore, **options)
    eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 6)
    session = subprocess.run(["pgrep", "-s", str(parent.pid)], capture_output=True, text=True).stdout.split()
    assert len(session) > 7, "the ranks, their children, the parent and its server"
    (os.killpg if stop == signal.SIGINT else os.kill)(parent.pid, stop)
    parent.wait(60)
    eventually(lambda: not alive(session))


def leave_a_mark(folder, rendezvous):
    (folder / "ran").touch()


def test_a_rank_that_is_born_as_its_parent_gives_up_does_not_run(tmp_path, monkeypatch):
    receive, born = Connection.recv, []

    def interrupted(channel):
        born.append(str(receive(channel)))
        raise KeyboardInterrupt

    monkeypatch.setattr(Connection, "recv", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_ranks(partial(leave_a_mark, tmp_path), 1)
    eventually(lambda: not alive(born))
    assert not (tmp_path / "ran").exists()


def write_to_a_full_disk(rendezvous):
    Path("/dev/full").write_text("more")


def test_a_full_disk_is_one_line():
    with pytest.raises(RunError, match=r"^cannot write the output: No space left on device$"):
        run_ranks(write_to_a_full_disk, 1)


def test_a_broken_run_is_made_once_and_spoils_no_other(tmp_path):
    attempts = []

    def broken(record):
        attempts.append(record)
        raise RunError("the cause")

    for _ in range(2):
        with pytest.raises(RunError, match="the run one broke: the cause"):
            ReferenceRuns(tmp_path).once("one", broken)
    assert len(attempts) == 1
    assert len(ReferenceRuns(tmp_path).get("other", ["--train-iters", 2, "--device", "cpu"]).steps) == 2


def test_the_server_prepares_for_gpus_without_asking_cuda():
    pytest.importorskip("triton")
    script = """
import os, sys, torch
exists, asked = os.path.exists, []
os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: asked.append("CUDA") or 0
import reftrain.subjects.reference.preload
assert not asked
assert "torch._inductor" in sys.modules
homes = [sys.modules[name] for name in ("triton.runtime.cache", "triton.compiler.compiler")]
assert any(home.triton_key.cache_info().currsize for home in homes if hasattr(home, "triton_key"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
