"""A guarded rank changes nothing outside its own folder, and yet finds what it wrote."""

import ctypes
import subprocess
import sys
import textwrap

import pytest

needs_landlock = pytest.mark.skipif(ctypes.CDLL(None).syscall(444, None, 0, 1) < 3, reason="needs Linux 6.2's Landlock")
START = """
import io, os, shutil, subprocess, sys, tempfile
from os import remove as early_remove
from pathlib import Path
from reftrain.runner import guard
guard.install(Path(sys.argv[1]), [Path(sys.argv[2])])
"""
# Each runs in the user's folder, and checks that the job saw what it would have seen unguarded.
WRITES = {
    "open": """
        print("new", file=open("old.txt", "w"), flush=True)
        with open(file="run/trace.jsonl", mode="a") as file:
            file.write(" and more")
        assert (open("old.txt").read(), open("run/trace.jsonl").read()) == ("new\\n", "trace and more")
        assert open("link").read() == "new\\n"
        import pickle
        assert pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]
    """,
    "pathlib": """
        Path("a/b").mkdir(parents=True)
        Path("a/b/c").write_text("c")
        Path("link").write_text("through")
        Path("run/trace.jsonl").touch()
        Path("run/trace.jsonl").chmod(0o400)
        assert (Path("a/b/c").read_text(), Path("old.txt").read_text()) == ("c", "through")
        assert sorted(path.name for path in Path().iterdir()) == ["a", "link", "old.txt", "run"]
    """,
    "renames": """
        with tempfile.NamedTemporaryFile("w", dir="run", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "run/trace.jsonl")
        os.rename("old.txt", "run/moved")
        os.mkdir("partial")
        shutil.copy2("run/moved", "partial")
        os.rename("partial", "whole")
        assert [Path(name).read_text() for name in ("run/trace.jsonl", "whole/moved")] == ["atomic", "old"]
        assert not os.path.exists("old.txt")
    """,
    "deletions": """
        os.remove("link")
        assert os.path.exists("old.txt")
        os.truncate("old.txt", 1)
        shutil.rmtree("run")
        assert (os.listdir(), Path("old.txt").read_text()) == (["old.txt"], "o")
        os.makedirs("run/deep")
        assert os.listdir("run/deep") == []
    """,
    "torch.save": """
        import torch
        torch.save(torch.ones(2), "old.txt")
        torch.save(torch.ones(3), Path("run/new.pt"))
        assert torch.load("old.txt").sum() + torch.load("run/new.pt").sum() == 5
    """,
    "numpy": """
        import numpy
        numpy.save("run/index", numpy.arange(3))
        numpy.arange(4, dtype="u1").tofile("old.txt")
        numpy.memmap("run/trace.jsonl", mode="r+")[0] = ord("g")
        assert numpy.load("run/index.npy", mmap_mode="r").sum() + numpy.fromfile("old.txt", "u1").sum() == 9
        assert open("run/trace.jsonl").read() == "grace"
    """,
    "tensorboard": """
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("run/board") as writer:
            writer.add_scalar("loss", 1.0, 1)
        assert "tfevents" in os.listdir("run/board")[0]
    """,
    "python child": """
        child = "import os; open('old.txt', 'w').write('child'); os.remove('link')"
        subprocess.run([sys.executable, "-c", child], check=True)
        assert (open("old.txt").read(), os.path.lexists("link")) == ("child", False)
    """,
    "child with its own environment and folder": """
        os.makedirs("work")
        child = f"open('{os.getcwd()}/old.txt', 'w').write('child'); open('here', 'w')"
        subprocess.run([sys.executable, "-c", child], env={"PYTHONPATH": "."}, cwd="work", check=True)
        assert (open("old.txt").read(), os.listdir("work")) == ("child", ["here"])
    """,
    "databases, archives and pipes": """
        import sqlite3, tarfile
        with sqlite3.connect("run/metrics.db") as database, sqlite3.connect(":memory:"):
            database.execute("create table losses (loss)")
        with tarfile.open("run.tar.bz2", "w:bz2") as archive:
            archive.add("run")
        assert len(tarfile.open("run.tar.bz2").getnames()) == 5
        os.mkfifo("pipe")
    """,
    "safetensors": """
        import numpy, safetensors.numpy
        safetensors.numpy.save_file({"weight": numpy.ones(2)}, "old.txt")
        assert safetensors.numpy.load_file("old.txt")["weight"].sum() == 2
    """,
    "a folder that was written in still lists its own": """
        Path("run/new").touch()
        assert sorted(map(str, Path("run").rglob("*"))) == ["run/deep", "run/deep/shard", "run/new", "run/trace.jsonl"]
        shutil.copytree("run", "copy", symlinks=True)
        assert not Path("copy/trace.jsonl").is_symlink() and Path("copy/deep/shard").read_text() == "shard"
    """,
    "shared memory": """
        from multiprocessing.shared_memory import SharedMemory
        SharedMemory(create=True, size=8).unlink()
    """,
    "temporary files and sockets": """
        import multiprocessing
        with multiprocessing.Manager() as manager:
            assert manager.list([1])[0] == 1
        assert os.path.realpath(tempfile.mkdtemp()).startswith(sys.argv[1])
    """,
}


def everything_in(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_ctime_ns)
        for path in [folder, *folder.rglob("*")]
    }


@pytest.fixture
def guarded(tmp_path):
    theirs = tmp_path / "theirs"
    (theirs / "run/deep").mkdir(parents=True)
    (theirs / "run/deep/shard").write_text("shard")
    (theirs / "run/trace.jsonl").write_text("trace")
    (theirs / "old.txt").write_text("old")
    (theirs / "link").symlink_to("old.txt")

    def run(program, *, restricted=False):
        before = everything_in(theirs)
        program = START + "guard.restrict()\n" * restricted + textwrap.dedent(program)
        folders = [tmp_path / ("a long name for the run's own folder " * 3), tmp_path / "cache"]
        done = subprocess.run([sys.executable, "-c", program, *folders], cwd=theirs, capture_output=True, text=True)
        assert everything_in(theirs) == before
        return done

    return run


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_is_redirected(guarded, kind):
    done = guarded(WRITES[kind])
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("write", "path"),
    [
        ("io.FileIO('old.txt', 'w')", "old.txt"),
        ("early_remove('shard', dir_fd=os.open('run/deep', os.O_RDONLY))", "run/deep/shard"),
        ("os.rename('run', 'other')", "run"),
        ("os.fchmod(os.open('link', os.O_RDONLY), 0o400)", "old.txt"),
    ],
)
def test_one_that_cannot_be_stops_the_rank_past_any_except(guarded, tmp_path, write, path):
    done = guarded(f"try: {write}\nexcept BaseException: pass")
    assert done.returncode == 3
    assert done.stderr.splitlines()[-1].startswith(f"the job was stopped before it changed {tmp_path}/theirs/{path}: ")


@needs_landlock
def test_the_kernel_holds_other_programs_and_compiled_code(guarded, tmp_path):
    program = f"""
        import ctypes
        subprocess.run("echo x > old.txt; rm -r run; touch new", shell=True)
        subprocess.run("echo own > $TMPDIR/own; touch {tmp_path}/cache/kept", shell=True)
        assert ctypes.CDLL(None).unlink(b"old.txt") == -1
        assert Path(tempfile.gettempdir(), "own").read_text() == "own\\n"
    """
    done = guarded(textwrap.dedent(program) + textwrap.dedent(WRITES["renames"]), restricted=True)
    assert done.returncode == 0, done.stderr
    assert "old.txt: Permission denied" in done.stderr
    assert (tmp_path / "cache/kept").exists()


def test_a_forked_rank_keeps_what_its_server_wrote_and_the_server_gets_nothing_back(guarded):
    done = guarded(
        """
        os.mkdir("logs")
        made_on_import = Path(tempfile.mkdtemp())
        if not os.fork():
            guard.install(Path(sys.argv[1], "rank"), [])
            Path("logs/rank").touch()
            (made_on_import / "rank").touch()
            os._exit(0)
        assert (os.wait()[1], os.listdir("logs")) == (0, [])
    """,
        restricted=True,
    )
    assert done.returncode == 0, done.stderr
