"""The results as a GitHub job summary."""

import re
from collections.abc import Iterator, Sequence

from reftrain.report.explanation import render as render_explanation
from reftrain.report.outline import LABEL_COLUMNS, Entry, Section, memory_captions, memory_table, sections, tally
from reftrain.report.results import Results
from reftrain.report.text import one_line, shortened, visible

_MOST_BYTES = 1_000_000  # GitHub drops a summary above 1 MiB
_CUT = "The rest is left out, to fit a job summary. It is in `report.html`."
# What could start markup, a table cell, an entity, a formula, an emoji or an automatic link.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~#!$:@]|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def render(results: Results) -> str:
    found = sections(results)
    blocks = [f"# reftrain: {results.outcome}", f"{tally(results.findings).capitalize()}."]
    blocks += [block for section in found for block in _blocks(section)]
    kept, room = [], _MOST_BYTES
    for block in blocks:
        if (room := room - len(block.encode()) - 2) < 0:
            kept.append(_CUT)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _text(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", shortened(one_line(text).strip(), 1000))


def _code(text: str) -> str:
    text = shortened(visible(text), 8000)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _table(rows: Sequence[Sequence[str]], labels: int) -> str:
    header, *body = [[_text(cell) for cell in row] for row in rows]
    rule = ["---" if index < labels else "--:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _blocks(section: Section) -> Iterator[str]:
    yield f"## {_text(section.group)}"
    yield from map(_text, [*section.tested, *section.changes])
    for entry in section.entries:
        if entry.outcome != "passed":
            yield _entry(entry)
    if any(run.peak_bytes for run in section.runs):
        yield _table(memory_table(section.runs), LABEL_COLUMNS)
        yield _text(" ".join(memory_captions(section.runs)))
    if any(finding.outcome != "skipped" for finding in section.findings):
        yield _table([["Check", "Cases"], *([check, tally(same)] for check, same in section.checks.items())], labels=2)
    if section.explanation:
        yield "### By formula"
        yield _code(render_explanation(section.explanation))


def _entry(entry: Entry) -> str:
    claim = f": {_text(entry.claim)}" if entry.claim else ""
    parts = [f"**{entry.outcome.capitalize()}** {_text(entry.subject(most_cases=6))}{claim}"]
    if entry.details:
        more = [f"and {len(entry.details) - 5} more"] if len(entry.details) > 5 else []
        parts.append(_code("\n".join([*entry.details[:5], *more])))
    if entry.command:
        parts.append(_code(entry.command))
    return "\n\n".join(parts)
