"""The pytest plugin: markers, options and the memory table. It loads in every pytest run, so no torch."""

import json
from collections import defaultdict

import pytest

from reftrain.record import Record
from reftrain.report import memory_table

# Tests hand rows to the summary as report properties, which also cross from xdist's workers.
_TABLE_ROW = "reftrain_memory_row"


def add_to_table(request: pytest.FixtureRequest, record: Record) -> None:
    request.node.user_properties.append(
        (_TABLE_ROW, json.dumps([memory_table.title(record), memory_table.row(record)]))
    )


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("reftrain").addoption(
        "--reftrain-ranks",
        type=int,
        default=4,
        metavar="N",
        help="ranks in the conformance matrix (default: 4)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cpu: reftrain checks that run anywhere")
    config.addinivalue_line("markers", "gpu: reftrain checks that need a CUDA device")
    if config.getoption("reftrain_ranks") < 1:
        raise pytest.UsageError("--reftrain-ranks must be at least 1")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    tables = defaultdict(list)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in getattr(report, "user_properties", ()):
            if name == _TABLE_ROW:
                title, row = json.loads(value)
                tables[title].append(row)
    for title, rows in sorted(tables.items()):
        terminalreporter.section("reftrain: peak memory")
        terminalreporter.line("\n".join([title, "", *memory_table.lines(rows)]))
