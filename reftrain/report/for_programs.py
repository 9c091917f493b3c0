"""The results for scripts, as strict JSON, and for CI systems, as JUnit XML and as a GitHub job summary."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any, get_args
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from reftrain import __version__
from reftrain.checks.known_failures import Bug
from reftrain.report.answer import Cause, answer, counted
from reftrain.report.explanation import render as render_explanation
from reftrain.report.outline import (
    LABEL_COLUMNS,
    Entry,
    Section,
    memory_captions,
    memory_table,
    sections,
    tally,
)
from reftrain.report.results import Figures, Finding, Outcome, Results
from reftrain.report.text import first_of, one_line, shortened, visible

FORMAT = 1
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_json(results: Results) -> str:
    found = sections(results)
    said, outcomes = answer(results, found), [finding.outcome for finding in results.findings]
    lines = {label.lower().replace(" ", "_"): text for label, text in said.lines.items()}
    report = {
        "format": FORMAT,
        "reftrain": __version__,
        "outcome": results.outcome,
        "answer": {"headline": said.headline, **lines},
        "causes": [_cause_as_json(cause) for cause in said.causes],
        "tested": {section.group: section.tested for section in found if section.tested},
        "not_tested": results.untested,
        "counts": {outcome: outcomes.count(outcome) for outcome in get_args(Outcome)},
        "findings": [asdict(finding) for finding in results.findings],
        "runs": [_run(run) for section in found for run in section.runs],
        "changes": {section.group: section.changes for section in found if section.changes},
        "explanations": {group: explanation.as_json() for group, explanation in results.explanations.items()},
    }
    return json.dumps(_strict(report), indent=1, allow_nan=False) + "\n"


def _cause_as_json(cause: Cause) -> dict[str, Any]:
    bug = cause.bug and {field.name: getattr(cause.bug, field.name) for field in fields(Bug)}
    told = {"title": cause.title, "harm": cause.harm, "bug": bug, "checks": len(cause.findings)}
    return told | {"command": cause.lead.command}


def _run(run: Figures) -> dict[str, Any]:
    figures = {name: value for name, value in vars(run).items() if name not in ("losses", "phases")}
    phase_keys = ("name", "iteration", "peak_bytes", "resting_bytes", "owners")
    return figures | {
        "steps": [{"iteration": iteration, "lm_loss": loss} for iteration, loss in run.losses.items()],
        "phases": [{key: getattr(phase, key) for key in phase_keys} for phase in run.phases],
    }


def _strict(value: Any) -> Any:
    """Without what other languages' parsers refuse: numbers that are not finite, and lone surrogates."""
    if isinstance(value, dict):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, str):
        return _SURROGATE.sub(lambda found: visible(found[0]), value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


_TAGS: dict[Outcome, str] = {
    "failed": "failure",
    "no verdict": "error",
    "outdated": "skipped",
    "unchecked": "skipped",
    "skipped": "skipped",
}


def as_junit(results: Results) -> str:
    """A suite for each group, and a test case for each finding."""
    root = Element("testsuites", _totals("reftrain", results.findings))
    for section in sections(results):
        suite = SubElement(root, "testsuite", _totals(section.group, section.findings))
        if section.tested:
            tested = one_line(" ".join(section.tested))
            SubElement(SubElement(suite, "properties"), "property", name="tested", value=tested)
        suite.extend(_case(finding) for finding in section.findings)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _totals(name: str, findings: Sequence[Finding]) -> dict[str, str]:
    tags = [_TAGS.get(finding.outcome) for finding in findings]
    return {
        "name": one_line(name),
        "tests": str(len(findings)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "skipped": str(tags.count("skipped")),
        "time": f"{sum(finding.seconds for finding in findings):.3f}",
    }


def _case(finding: Finding) -> Element:
    case = Element(
        "testcase",
        classname=one_line(f"{finding.group}.{finding.check}"),
        name=one_line(f"{finding.claim} [{finding.case}]"),
        time=f"{finding.seconds:.3f}",
    )
    if tag := _TAGS.get(finding.outcome):
        # By this, CI systems tell an expected failure from a skip.
        kind = "pytest.xfail" if finding.expected_failure else finding.outcome
        message = one_line(f"{finding.standing}: {finding.expected_failure or finding.first_line or finding.claim}")
        element = SubElement(case, tag, type=kind, message=message)
        element.text = visible("\n".join([*finding.details, *([f"$ {finding.command}"] if finding.command else [])]))
    elif finding.details:
        SubElement(case, "system-out").text = visible("\n".join(finding.details))
    return case


_MOST_BYTES = 1_000_000  # GitHub drops a summary above 1 MiB
_CUT = "The rest is left out, to fit a job summary. It is in `report.html`."
# What could start markup, a table cell, an entity, a formula, an emoji or an automatic link.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~#!$:@]|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def as_markdown(results: Results) -> str:
    found = sections(results)
    said = answer(results, found)
    blocks = [f"# reftrain: {said.headline}"]
    blocks.append("\n".join(f"- **{label}:** {_text(text, 4000)}" for label, text in said.lines.items()))
    blocks += [f"{tally(results.findings).capitalize()}.", *map(_cause, said.causes)]
    blocks += [block for section in found for block in _blocks(section)]
    kept, room = [], _MOST_BYTES
    for block in blocks:
        if (room := room - len(block.encode()) - 2) < 0:
            kept.append(_CUT)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _text(text: str, most: int = 1000) -> str:
    return _SPECIAL.sub(r"\\\g<0>", shortened(one_line(text).strip(), most))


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
    yield from map(_text, section.changes)
    for entry in section.entries:
        if entry.standing != "passed":
            yield _entry(entry)
    if any(run.peak_bytes for run in section.runs):
        yield _table(memory_table(section.runs), LABEL_COLUMNS)
        yield _text(" ".join(memory_captions(section.runs)))
    if section.has_a_verdict:
        yield _table([["Check", "Cases"], *([check, tally(same)] for check, same in section.checks.items())], labels=2)
    if section.explanation:
        yield "### By formula"
        yield _code(render_explanation(section.explanation))


def _cause(cause: Cause) -> str:
    """What is known is told in one line of what was seen."""
    heading = f"**{cause.label.capitalize()}** {_text(cause.title)} ({counted(len(cause.findings), 'check')})"
    if not cause.bug:
        return _with_body(heading, cause.lead.details, cause.lead.command)
    link = f" <{cause.bug.link}>" if cause.bug.link else ""
    return _with_body(f"{heading}. Cure: {_text(cause.bug.cure)}{link}", [cause.lead.first_line], cause.lead.command)


def _entry(entry: Entry) -> str:
    claim = f": {_text(entry.claim)}" if entry.claim else ""
    heading = f"**{entry.standing.capitalize()}** {_text(entry.subject(most_cases=6))}{claim}"
    return _with_body(heading, entry.details, entry.command)


def _with_body(heading: str, details: list[str], command: str | None) -> str:
    blocks = ["\n".join(first_of(details, 5)), command]
    return "\n\n".join([heading, *(_code(block) for block in blocks if block)])
