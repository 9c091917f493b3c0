"""Ways in which a run once passed, or lost data, without a word. These need no ranks."""

import subprocess
from types import SimpleNamespace

import pytest

from reftrain.errors import InputError, RunError
from reftrain.report import files
from reftrain.report.results import Results
from reftrain.report.text import shell_command
from reftrain.subjects.reference import capacity
from tests.helpers import scenario_spec


def test_reports_are_written_all_or_none(tmp_path):
    (tmp_path / "summary.md").mkdir()
    with pytest.raises(InputError, match=r"cannot write .*summary\.md"):
        files.write_reports(Results([], []), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.md"]


def test_a_gpu_that_is_in_use_is_refused_before_the_run(monkeypatch):
    gpus = [SimpleNamespace(visible_as="0", memory_bytes=2**37)]
    monkeypatch.setattr(capacity, "free_bytes", lambda gpu: 2**36)
    capacity.check_free_gpu_memory(scenario_spec(), gpus)
    monkeypatch.setattr(capacity, "free_bytes", lambda gpu: 1000)
    with pytest.raises(RunError, match=r"GPU 0 has 0\.0 of its 128\.0 GiB free"):
        capacity.check_free_gpu_memory(scenario_spec(), gpus)


@pytest.mark.parametrize("path", ["a b", "it's", "$(x)", "line\nbreak", "tab\t\\", "caf\udce9", "\u202e"])
def test_a_printed_command_gives_bash_the_same_path(path):
    printed = subprocess.check_output(["bash", "-c", shell_command(["printf", "%s", path])])
    assert printed.decode(errors="surrogateescape") == path
