"""Trials that share a process keep their own outcomes."""

import os

import pytest

from reftrain.conformance.trials import Batch
from reftrain.errors import InputError, RunError
from reftrain.runner.settings import Settings
from reftrain.subjects.reference.subject import Reference


def says_where(device):
    return f"{device} {os.getpid()}"


def fails(device):
    assert device == "elsewhere"


def skips(device):
    pytest.skip("not here")


def crashes(device):
    os._exit(7)


def test_one_process_runs_a_batch_and_a_crash_takes_only_the_later_verdicts(tmp_path, capsys):
    subject = Reference(tmp_path, "cpu", Settings())
    subject.device = "meta"  # like a GPU, it is not used in pytest's own process
    trials = {"first": says_where, "fails": fails, "skips": skips, "second": says_where}
    batch = Batch("batch", trials | {"crashes": crashes, "late": says_where})

    batch.check("second", subject)
    batch.check("first", subject)
    (shown,) = set(capsys.readouterr().out.splitlines())
    assert shown.startswith("meta ")
    assert shown != says_where("meta")
    with pytest.raises(pytest.fail.Exception, match='assert device == "elsewhere"'):
        batch.check("fails", subject)
    with pytest.raises(pytest.skip.Exception, match="not here"):
        batch.check("skips", subject)
    for name in ("crashes", "late"):
        with pytest.raises(RunError, match="exited with 7"):
            batch.check(name, subject)


def lacks_its_library(device):
    raise InputError("the library cannot be loaded")


def test_a_library_that_cannot_be_used_gives_no_verdict(tmp_path):
    subject = Reference(tmp_path, "cpu", Settings())
    subject.device = "meta"
    with pytest.raises(RunError, match="the library cannot be loaded"):
        Batch("batch", {"one": lacks_its_library}).check("one", subject)
