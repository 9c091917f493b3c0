import json
import os
import re
import subprocess
import sys

import pytest

from reftrain.cli import main
from reftrain.conformance.conftest import reference_on, shared_folder  # noqa: F401
from reftrain.runner.settings import TIERS


def pytest_ignore_collect(config):
    """No test here is in a tier, and a machine that runs one need not have the test extras."""
    return config.option.markexpr in TIERS or None


@pytest.fixture
def matrix(reference_on):  # noqa: F811
    return reference_on("cpu")


@pytest.fixture
def refusal(capsys):
    """Runs the command line, which must exit 2 with one message, and gives that message."""

    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 2
        # These lines come only if the cache is empty, or the machine slow.
        message = re.sub(r"(?m)^reftrain: (Fetching|\d+ of \d+) .*\n", "", capsys.readouterr().err)
        assert message.startswith("reftrain: error: ")
        assert "Traceback" not in message
        return message

    return run


@pytest.fixture
def run_pytest(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "CI": "true"}  # pytest prints more in CI, and alike everywhere

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/runs", *arguments]
        options = {"cwd": tmp_path, "env": environment, "timeout": 900}
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        return done.returncode, done.stdout

    return run


class Compared:
    def __init__(self, status, report):
        self.status, self.report = status, report

    def of(self, check, outcome):
        """The details of the findings of this kind, of which there must be one."""
        found = [one for one in self.report["findings"] if (one["check"], one["outcome"]) == (check, outcome)]
        assert found, self.report["findings"]
        return "\n".join(line for one in found for line in (one["claim"], *one["details"]))


@pytest.fixture
def compare(capsys, tmp_path):
    """Each run is a path, a log's text, or a JSON object."""

    def run(**runs):
        arguments = ["compare", "--json"]
        for name, given in runs.items():
            if isinstance(given, str | dict):
                (tmp_path / name).write_text(given if isinstance(given, str) else json.dumps(given))
                given = tmp_path / name
            arguments += [f"--{name.replace('_', '-')}", str(given)]
        return Compared(main(arguments), json.loads(capsys.readouterr().out))

    return run
