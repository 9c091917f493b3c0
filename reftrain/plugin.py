"""The pytest plugin's options and markers. It loads in every pytest run, so it imports little, and no torch."""

import re
from pathlib import Path

import pytest

from reftrain.conformance.findings import Collector, Progress
from reftrain.conformance.options import PREFIX, refuse_bad_options, report_folder
from reftrain.errors import InputError, RunError
from reftrain.report.files import remove_reports, write_reports
from reftrain.report.results import Finding, Results
from reftrain.runner.platforms import refuse_windows
from reftrain.runner.settings import TIERS, add_options


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("reftrain").addoption
    add_options(add, PREFIX)
    add(
        f"--{PREFIX}against", metavar="SOURCE", help="also run this Megatron, and fail only on what is worse than in it"
    )
    add(f"--{PREFIX}rehearsal", action="store_true", help="run the gb200 tier on a smaller model, on any hardware")
    add(
        f"--{PREFIX}thorough",
        action="store_true",
        help="Equivalent tries every pair of settings, for a release or a night",
    )
    add(f"--{PREFIX}baselines", type=Path, metavar="DIR", help="where the baselines are (default: baselines)")
    add(f"--{PREFIX}report", type=Path, metavar="DIR", help="write HTML, Markdown, JSON, JUnit and the records here")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Where the suite cannot even be imported, only a run that names it is refused."""
    if any(re.search(r"reftrain[./\\]conformance", path) for path in early_config.known_args_namespace.file_or_dir):
        try:
            refuse_windows()
        except InputError as error:
            raise pytest.UsageError(str(error)) from error


def pytest_configure(config: pytest.Config) -> None:
    for tier, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{tier}: {meaning}")
    report = report_folder(config)
    try:
        if report and not hasattr(config, "workerinput"):
            remove_reports(report, records_too=True)
        refuse_bad_options(config)
    except InputError as error:
        raise pytest.UsageError(f"reftrain: {error}") from error
    except RunError as error:
        if report:  # CI shows it, and would otherwise have nothing to show
            refusal = Finding("pytest", "Run", "", "the suite can run this job", "no verdict", [str(error)])
            write_reports(Results([], [refusal]), report)
        pytest.exit(f"reftrain: no verdict: {error}", returncode=error.exit_status)
    config.pluginmanager.register(Collector(config))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress())
