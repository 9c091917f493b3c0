"""The few lines with which every report leads, and the failures by cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from reftrain.checks.baselines import CLAIM as AS_IN_THE_BASELINE
from reftrain.checks.baselines import needs_no_more_memory
from reftrain.checks.differences import within_tolerance
from reftrain.checks.known_failures import STILL_FAILS, Bug, Harm, without_numbers
from reftrain.checks.verdict import CRASH
from reftrain.errors import cause_in, tells_of_a_broken_run
from reftrain.record.model import in_mib
from reftrain.report.outline import Entry, Section, fold
from reftrain.report.results import RED, Finding, Results, most

_TOO_SMALL = 1e-6  # of a weight's norm: ten times fp32's rounding
_MOST_NAMED = 3  # causes or cures in one line
_OF_THE_SET_UP = ("Run", "Active", "Arms", "Repeat")  # these say that runs can be judged, and not that they are right
_IN_GATHER = re.compile(r"with gather: (?!.*accepts it)")  # wrong numbers, where Equivalent gathers
_SPIKE = re.compile(r"(?:^rank \d+, (?=.*: the peak of)|the peak is in the )(build|load|save)")
_PLACE = re.compile(r"^(rank \d|step \d|load at|save at|evaluation at)[^:]*: ")


@dataclass(frozen=True)
class Cause:
    """Findings that one upstream bug explains, or else that say the same. The one to rerun is first."""

    bug: Bug | None
    findings: list[Finding]

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def harm(self) -> Harm:
        return self.bug.harm if self.bug else min(map(_harm_of, self.findings), key=get_args(Harm).index)

    @property
    def is_new(self) -> bool:
        return not self.bug and self.lead.standing == "failed"

    @property
    def is_a_fault(self) -> bool:
        """And not a want of evidence, a check that a known NaN stopped, or a known failure that has gone."""
        lead = self.lead
        is_stopped = lead.standing == "expected to fail" and lead.check == "Memory" and lead.size is None
        return bool(self.bug) or not (lead.standing == "no verdict" or is_stopped or lead.claim == STILL_FAILS)

    @property
    def label(self) -> str:
        return "known" if self.bug else self.lead.standing

    @property
    def title(self) -> str:
        if self.bug:
            return f"{self.bug.name}, with {self.bug.needs}: {self.bug.effect}"
        entry = Entry.of(self.findings)
        claim = self.lead.claim if self.is_a_fault else entry.claim
        return entry.subject(most_cases=3) + (f": {claim}" if claim else "")

    @property
    def entries(self) -> list[Entry]:
        return fold(self.findings)


def _is_of_memory(finding: Finding) -> bool:
    """A baseline has losses too, and lists them first."""
    of_bytes = finding.check == "Baseline" and finding.first_line.startswith("rank ")
    return finding.check == "Memory" or of_bytes or finding.claim == needs_no_more_memory.claim


def _harm_of(finding: Finding) -> Harm:
    if _is_of_memory(finding):
        return "memory"
    if finding.check == "Coherent" and finding.size is not None and finding.size < _TOO_SMALL:
        return "small"
    return "crash" if CRASH.search(finding.first_line) else "values"


def _likeness(finding: Finding) -> tuple[str | None, ...]:
    """What findings share if they have one cause, whichever case, rank and step it showed in."""
    first_line = finding.first_line
    if finding.standing == "no verdict":
        return finding.standing, cause_in(first_line) if tells_of_a_broken_run(first_line) else first_line
    if finding.check == "Memory" and (spike := _SPIKE.search(first_line)):  # one spike breaks several limits
        return finding.standing, finding.expected_failure, spike[1]
    said = "" if _is_of_memory(finding) else without_numbers(_PLACE.sub("", first_line))
    return finding.standing, finding.expected_failure, finding.check, without_numbers(finding.claim), said


def causes(results: Results) -> list[Cause]:
    """Wrong values, crashes, memory and then what is too small to matter; of each, the new ones first."""
    by_cause: dict[tuple[Bug | None, object], list[Finding]] = defaultdict(list)
    red = (finding for finding in results.findings if finding.standing in RED)
    largest_first = sorted(red, key=lambda one: 0 if one.upstream else -(one.size or 0))
    for finding in sorted(
        largest_first, key=lambda one: (RED.index(one.standing), one.size is None, len(one.upstream))
    ):
        for name in finding.upstream:
            by_cause[results.bugs[name], None].append(finding)
        if not finding.upstream:
            by_cause[None, (finding.group, _likeness(finding))].append(finding)

    def rank(cause: Cause) -> tuple[int, ...]:
        position = list(results.bugs).index(cause.bug.name) if cause.bug else 0
        return cause.label == "no verdict", get_args(Harm).index(cause.harm), not cause.is_new, position

    return sorted((Cause(bug, findings) for (bug, _), findings in by_cause.items()), key=rank)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return "; ".join([*items[:_MOST_NAMED], *([f"and {more} more below"] if more > 0 else [])])


def _where(cause: Cause) -> str:
    sizes = [finding.size for finding in cause.findings if finding.size and len(finding.upstream) <= 1]
    size = f", by up to {in_mib(max(sizes))}" if sizes and cause.harm == "memory" else ""
    if cause.bug:
        return f"with {cause.bug.needs}{size} ({cause.bug.name})"
    return f"in the check {Entry.of(cause.findings).subject(most_cases=2)}{size}{' (new)' * cause.is_new}"


def _state(findings: Sequence[Finding], found: Sequence[Cause], leads: dict[Harm, str]) -> str:
    """Of one kind of check. `leads` begin the sentence on each kind of harm."""
    faults = [cause for cause in found if cause.is_a_fault and cause.harm in (*leads, "small")]
    places = defaultdict(list)
    for cause in faults:
        if cause.harm in leads:
            places["Changed" if cause.lead.claim == AS_IN_THE_BASELINE else leads[cause.harm]].append(_where(cause))
    sentences = [f"{lead} {_listed(list(dict.fromkeys(where)))}." for lead, where in places.items()]

    passed = [one for one in findings if one.outcome in ("passed", "outdated") or one.claim == STILL_FAILS]
    red = [one for one in findings if one.standing in RED and one.claim != STILL_FAILS]
    told = {id(one) for cause in faults for one in cause.findings if one.outcome != "no verdict"}
    if undecided := sum(id(one) not in told for one in red):
        sentences.append(f"No verdict from {counted(undecided, 'check')}.")
    if sentences:
        return " ".join(sentences + [f"{counted(len(passed), 'other check')} passed."] * bool(passed))
    if all(one.check in _OF_THE_SET_UP for one in passed + red):
        return "Not checked."
    small = f", and {len(red)} found only differences too small to matter" * bool(red)
    return f"No fault found: {counted(len(passed), 'check')} passed{small}."


def _has_only_logs(results: Results) -> bool:
    return any(not run.record.has("states") and run.record.logged for run in results.runs)


def _of_gather(findings: Sequence[Finding], found: Sequence[Cause]) -> str:
    """What the pairs show, unless some failure could be gather's."""
    pairs = [finding for finding in findings if finding.check == "Pair" and finding.standing != "skipped"]
    harmful = (one for cause in found if cause.harm in ("values", "crash") for one in cause.findings)
    if not pairs or any(pair.standing != "passed" for pair in pairs):
        return ""
    if any(one.check not in ("Equivalent", "Oracle") or any(map(_IN_GATHER.search, one.details)) for one in harmful):
        return ""
    if in_bits := sum(not pair.claim.startswith(within_tolerance.claim) for pair in pairs):
        return f"--fp8-param-gather keeps the numbers, in {counted(in_bits, 'pair')} of runs with and without it. "
    return "With and without --fp8-param-gather, the losses agree; bits were not compared. "


def _values(results: Results, found: Sequence[Cause]) -> str:
    findings = [finding for finding in results.findings if not _is_of_memory(finding)]
    gather = _of_gather(findings, found)
    wrong = "For other reasons, values are wrong" if gather else "Wrong"
    return gather + _state(findings, found, {"values": wrong, "crash": "It crashes"})


def _memory(results: Results, found: Sequence[Cause], sections: Sequence[Section]) -> str:
    """A shrunken job's excess looks like nothing, unless its peak stands beside it."""
    said = _state([one for one in results.findings if _is_of_memory(one)], found, {"memory": "Too high"})
    peak = most(run.peak_bytes for section in sections for run in section.runs)
    return f"{said} For scale, the highest peak is {in_mib(peak)} a rank." if peak and "by up to" in said else said


def _origins(found: Sequence[Cause]) -> str:
    labels = Counter(cause.label for cause in found)
    bugs = [cause.bug for cause in found if cause.bug]
    names = ", ".join(bug.name + f" ({bug.reference})" * ("/issues/" in bug.link) for bug in bugs)
    sentences = {
        "failed": "new.",
        "no verdict": "left checks without a verdict.",
        "known": f"known upstream: {names}.",
        "expected to fail": "excused by your known-failures file or by --reftrain-against.",
    }
    said = [f"{labels[label]} {sentence}" for label, sentence in sentences.items() if labels[label]]
    if said and not (labels["failed"] or labels["no verdict"]):
        said.insert(0, "None is new.")
    return " ".join(said) or "None."


def _to_do(results: Results, found: Sequence[Cause]) -> Iterator[str]:
    if any(cause.is_new for cause in found):
        yield "Look into the new failures below."
    if results.outcome == "no verdict" or any(cause.label == "no verdict" for cause in found):
        yield "Fix what prevented a verdict, and run again."
    cures = list(dict.fromkeys(cause.bug.cure for cause in found if cause.bug and cause.harm != "small"))
    yield from cures[:_MOST_NAMED]
    if cures[_MOST_NAMED:]:
        yield f"See below for {counted(len(cures) - _MOST_NAMED, 'more cure')}."
    if any(finding.test and finding.upstream and finding.outcome == "failed" for finding in results.findings):
        yield "To excuse the known bugs in CI, add --reftrain-known-failures=stock."
    if any(finding.outcome == "outdated" for finding in results.findings):
        yield "Update the outdated baselines."


def _not_tested(results: Results, sections: Sequence[Section]) -> Iterator[str]:
    yield from results.untested
    if any(section.group.endswith(", emulated") for section in sections):
        yield "real GPUs"
    if any(run.record.labels.get("built_in") == "True" for run in results.runs if run.record.subject == "megatron"):
        yield "your own job (give --reftrain-launch=SCRIPT)"
    if _has_only_logs(results):
        yield "weights and gradients, which logs do not show"
    if results.selection:
        yield f"whatever {results.selection} leaves out"
    standings = Counter(finding.standing for finding in results.findings)
    if standings["unchecked"]:
        yield f"changes in {counted(standings['unchecked'], 'run')}, for want of a stored baseline"
    if standings["skipped"]:
        yield counted(standings["skipped"], "skipped check")


def _tested(sections: Sequence[Section]) -> Iterator[str]:
    for section in sections:
        sentences = [said.removeprefix("Tested: ") for said in section.tested if not said.startswith("Not tested: ")]
        sentences += ["The job was changed to run here, as listed below."] * bool(section.changes)
        if sentences:
            yield f"{section.group}: {' '.join(sentences)}"
        elif any(finding.outcome in ("passed", "failed") for finding in section.findings):
            yield f"{section.group}."


@dataclass(frozen=True)
class Answer:
    headline: str  # it begins with the overall outcome
    lines: dict[str, str]  # by label
    causes: list[Cause]
    is_all_known: bool  # it failed, and upstream's bugs explain all of that


def answer(results: Results, sections: Sequence[Section]) -> Answer:
    found = causes(results)
    is_all_known = results.outcome == "failed" and all(one.label in ("known", "expected to fail") for one in found)
    headline: str = results.outcome
    if is_all_known:
        headline += ", only on known upstream bugs"
    elif results.outcome == "passed" and found:
        headline += ", with expected failures"
    lines = {
        "Tested": " ".join(_tested(sections)) or "Nothing.",
        "Values": _values(results, found),
        "Memory": _memory(results, found, sections),
        "Causes": _origins(found),
        "To do": " ".join(_to_do(results, found)) or "Nothing.",
        "Not tested": f"{'; '.join(_not_tested(results, sections)) or 'Nothing that was selected'}.",
    }
    return Answer(headline, lines, found, is_all_known)
