"""What a terminal shows: progress, and then the results."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from reftrain.report.explanation import render
from reftrain.report.outline import (
    LABEL_COLUMNS,
    Entry,
    Section,
    memory_captions,
    memory_table,
    sections,
    summary,
    tally,
)
from reftrain.report.results import Results
from reftrain.report.text import aligned, one_line, shortened, visible

_SECONDS_BETWEEN_LINES = 15

# How many parts are done, and the titles of those that are running.
ShowProgress = Callable[[int, Sequence[str]], None]


@contextmanager
def showing_progress(what: str, total: int) -> Iterator[ShowProgress]:
    console = Console(stderr=True)
    columns = (TimeElapsedColumn(), BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    last_line = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(what, total=total)

        def show(done: int, running: Sequence[str]) -> None:
            nonlocal last_line
            description = f"{what}: {'; '.join(running)}" if running else what
            bar.update(task, completed=done, description=description)
            if running and not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.out(f"reftrain: {done} of {total} {description}", highlight=False)

        yield show


_BRIEF_ENTRIES = 12
_FULL_DETAILS = 20


def lines(results: Results, *, full: bool = False) -> list[str]:
    """Brief by default, because pytest prints each failure itself. `full` has every finding with its details."""
    blocks = [block for section in sections(results) for block in _blocks(section, full) if block]
    blocks.append([f"{results.outcome.upper()}: {one_line(summary(results))}"])
    return [line for block in blocks for line in ("", *block)][1:]


def _blocks(section: Section, full: bool) -> Iterator[list[str]]:
    group = one_line(section.group)
    yield [group, "-" * min(len(group), 100)]
    yield [one_line(sentence) for sentence in [*section.tested, *section.changes]]
    if any(run.peak_bytes for run in section.runs):
        yield aligned(memory_table(section.runs), LABEL_COLUMNS)
        yield memory_captions(section.runs)
    if full:
        for _, same in groupby(section.entries, key=lambda entry: entry.outcome):
            yield [line for entry in same for line in _entry(entry, _first_details(entry), most_cases=4)]
        if section.explanation:
            yield visible(f"By formula: {render(section.explanation)}").split("\n")
        return
    if any(finding.outcome != "skipped" for finding in section.findings):
        yield aligned([[one_line(check), tally(findings)] for check, findings in section.checks.items()], labels=2)
    entries = [entry for entry in section.entries if entry.outcome != "passed"]
    yield [line for entry in entries[:_BRIEF_ENTRIES] for line in _entry(entry, _first_line(entry), most_cases=3)]
    if len(entries) > _BRIEF_ENTRIES:
        yield [f"and {sum(entry.count for entry in entries[_BRIEF_ENTRIES:])} more that did not pass"]


def _first_line(entry: Entry) -> list[str]:
    more = f" (and {len(entry.details) - 1} more)" if len(entry.details) > 1 else ""
    return [shortened(detail.partition("\n")[0], 300) + more for detail in entry.details[:1]]


def _first_details(entry: Entry) -> list[str]:
    more = len(entry.details) - _FULL_DETAILS
    return entry.details[:_FULL_DETAILS] + ([f"and {more:,} more"] if more > 0 else [])


def _entry(entry: Entry, details: list[str], most_cases: int) -> list[str]:
    heading = f"{entry.outcome.upper()} {entry.subject(most_cases)}{f': {entry.claim}' if entry.claim else ''}"
    body = [line for detail in details for line in visible(detail).split("\n")]
    if entry.command:
        body.append(f"$ {one_line(entry.command)}")
    return [one_line(heading), *(f"    {line}" for line in body)]
