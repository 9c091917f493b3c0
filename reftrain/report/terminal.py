"""What a terminal shows: progress, and then the results."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from reftrain.report.answer import Cause, answer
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
from reftrain.report.text import aligned, first_of, one_line, shortened, visible

_SECONDS_BETWEEN_LINES = 15

# How many parts are done, and the titles of those that are running.
ShowProgress = Callable[[int, Sequence[str]], None]


@contextmanager
def showing_progress(what: str, total: int) -> Iterator[ShowProgress]:
    console = Console(stderr=True)
    columns = (TimeElapsedColumn(), BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    last_line = time.monotonic()
    bar = Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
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
_OF_THE_MATRIX = re.compile(r"(scratch|resume)-(off|on|reuse)(-overlap)?")


def lines(results: Results, *, every_run: bool = False, full: bool = False) -> list[str]:
    """Brief by default. `every_run` adds the runs outside the matrix and a tally, and `full` all details."""
    found = sections(results)
    said = answer(results, found)
    outcome, comma, rest = said.headline.partition(",")
    leading = aligned([[f"{label}:", one_line(text)] for label, text in said.lines.items()], labels=2)
    blocks = [[f"{outcome.upper()}{comma}{rest}", *leading]]
    blocks.append([line for cause in said.causes for line in _cause(cause, full)])
    blocks += [block for section in found for block in _blocks(section, len(found) > 1, every_run, full)]
    blocks.append([f"{results.outcome.upper()}: {one_line(summary(results))}"])
    return [line for block in blocks if block for line in ("", *block)][1:]


def _cause(cause: Cause, full: bool) -> list[str]:
    body = []
    if full:
        for entry in cause.entries:
            named = [f"{entry.subject(most_cases=4)}: {entry.claim or ''}"] if cause.bug or cause.entries[1:] else []
            body += [*named, *first_of(entry.details, _FULL_DETAILS)]
    elif not cause.bug:
        body = _first_lines(cause.lead.details)
    if cause.bug:
        body.append(f"Cure: {cause.bug.cure}" + f" See {cause.bug.link}" * bool(cause.bug.link))
    heading = f"{cause.label.upper()} {cause.title}{f' ({len(cause.findings)} checks)' * (len(cause.findings) > 1)}"
    return _with_body(heading, body, cause.lead.command)


def _blocks(section: Section, is_one_of_several: bool, every_run: bool, full: bool) -> Iterator[list[str]]:
    group = one_line(section.group)
    heading = [group, "-" * min(len(group), 100)] * is_one_of_several
    yield [*heading, *map(one_line, section.changes)]
    runs = section.runs
    if len(runs) > _BRIEF_ENTRIES and not (every_run or full):
        runs = [run for run in runs if _OF_THE_MATRIX.fullmatch(run.case)]
    if any(run.peak_bytes for run in runs):
        yield [*aligned(memory_table(runs), LABEL_COLUMNS), *memory_captions(runs)]
    if full:
        for _, same in groupby(section.entries, key=lambda entry: entry.standing):
            yield [
                line for entry in same for line in _entry(entry, first_of(entry.details, _FULL_DETAILS), most_cases=4)
            ]
        if section.explanation:
            yield visible(f"By formula: {render(section.explanation)}").split("\n")
        return
    if every_run and section.has_a_verdict:
        yield aligned([[one_line(check), tally(findings)] for check, findings in section.checks.items()], labels=2)
    entries = [entry for entry in section.entries if entry.standing != "passed"]
    shown = entries[:_BRIEF_ENTRIES]
    yield [line for entry in shown for line in _entry(entry, _first_lines(entry.details), most_cases=3)]
    if len(entries) > len(shown):
        yield [f"and {sum(entry.count for entry in entries[len(shown) :])} more that did not run"]


def _first_lines(details: list[str]) -> list[str]:
    """Of the first two details. Allocation lists and stacks come after a detail's first line."""
    return [shortened(detail.partition("\n")[0], 300) for detail in details[:2]]


def _entry(entry: Entry, details: list[str], most_cases: int) -> list[str]:
    heading = f"{entry.standing.upper()} {entry.subject(most_cases)}{f': {entry.claim}' if entry.claim else ''}"
    return _with_body(heading, details, entry.command)


def _with_body(heading: str, details: list[str], command: str | None) -> list[str]:
    body = [line for detail in details for line in visible(detail).split("\n")]
    body += [f"$ {one_line(command)}"] if command else []
    return [one_line(heading), *(f"    {line}" for line in body)]
