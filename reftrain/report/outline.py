"""What the reports show of each run, in the order that people read it: by group, the worst first, and nothing twice."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, get_args

from reftrain.checks.peaks import first_telling_step
from reftrain.errors import cause_in, tells_of_a_broken_run
from reftrain.record.explanation import Explanation
from reftrain.record.model import Record, mib
from reftrain.record.scope import Scope
from reftrain.report.results import RED, Figures, Finding, Results, Run, Standing, most
from reftrain.report.text import decimals_for, one_line

_MOST_STEPS = 10_000


def _precision(record: Record) -> str:
    facts = record.environment
    if record.subject == "reftrain":
        return f"MXFP8 {facts['mxfp8']}" if facts["mxfp8"] else f"{record.spec['precision']['dtype']}, no MXFP8"
    if not record.expected.fp8_format:
        return "no FP8"
    how = "emulated" if facts.get("figures") == "emulated" else "native"
    return f"Transformer Engine's {how} FP8, recipe {record.spec.get('fp8_recipe', 'unknown')}"


def _probed_label(record: Record) -> str:
    facts, ranks = record.environment, record.expected.ranks
    if facts.get("figures") == "traced":
        return f"one of {ranks} ranks at full size, traced without values; {_precision(record)}"
    which = f"largest of {ranks} ranks" if len(record.ranks) > 1 else "one rank"
    if record.subject == "megatron":
        versions = f"Megatron {facts.get('megatron')}, Transformer Engine {facts.get('transformer_engine')}"
        return f"{which} on {facts.get('device')}: {facts.get('memory')}, measured; {versions}; {_precision(record)}"
    kernels = f" with {facts['mxfp8_backend']} kernels" if facts["mxfp8"] else ""
    return (
        f"{which} on {facts['device']} over {facts['collectives']}: "
        f"{facts['memory']}, {facts['figures']}; {_precision(record)}{kernels}"
    )


def _shown_losses(record: Record) -> dict[int, float]:
    """Of a long log, every tenth or hundredth. They are all judged."""
    if not record.losses:
        return {}
    losses = max(record.losses, key=lambda losses: (not losses.averaged, len(losses.values)))
    values = losses.values
    if len(values) <= _MOST_STEPS or not record.logged:
        return dict(values)
    stride = losses.steps_apart() * 10 ** math.ceil(math.log10(len(values) / _MOST_STEPS))
    return {step: loss for step, loss in values if step % stride == 0 or step == values.first_not_finite}


def _whole(size: float) -> int | None:
    return round(size) if math.isfinite(size) else None


def _with_probed_memory(figures: Figures, record: Record) -> Figures:
    phases = [phase for rank in record.ranks for phase in rank.phases]
    side_by_side = zip(*(rank.phases for rank in record.ranks), strict=False)
    return replace(
        figures,
        label=_probed_label(record),
        peak_bytes=most(phase.peak_bytes for phase in phases),
        reserved_bytes=most(phase.reserved_bytes for phase in phases),
        nvml_bytes=most(phase.nvml_bytes for phase in phases),
        resting_bytes=most(rank.phases[-1].resting_bytes for rank in record.ranks if rank.phases),
        load_peak_bytes=most(phase.peak_bytes for phase in record.phases("load")),
        phases=[max(same, key=lambda phase: phase.peak_bytes) for same in side_by_side],
    )


def _with_logged_memory(figures: Figures, record: Record) -> Figures:
    precision = f"; {_precision(record)}" if record.expected.fp8_format else ""
    if not record.peaks:
        return replace(figures, label=f"no memory figures{precision}")
    peaks = max(record.peaks, key=lambda peaks: (peaks.values.last_step, peaks.values.last_value))
    label = f"measured on {peaks.rank_name}, {peaks.moment(peaks.values.last_step)}, from {peaks.source}"
    if peaks.values.last_step < first_telling_step(record):
        label += ", too early to be the run's peak"
    return replace(
        figures,
        label=label + precision,
        peak_bytes=_whole(peaks.values.last_value),
        reserved_bytes=peaks.reserved_bytes,
        resting_bytes=_whole(peaks.resting.last_value),
    )


def figures_of(run: Run) -> Figures:
    record = run.record
    figures = Figures(
        run.group,
        run.case,
        label="",
        resumed=record.resumed,
        gather=record.expected.gather,
        overlap=record.expected.overlap_gather,
        losses=_shown_losses(record),
    )
    return _with_probed_memory(figures, record) if record.has("memory") else _with_logged_memory(figures, record)


_LIBRARIES = {
    "transformer_engine": "Transformer Engine",
    "torch": "torch",
    "triton": "Triton",
    "cuda": "CUDA",
    "python": "Python",
}


def what_was_tested(record: Record) -> str:
    """In one sentence: the subject, its version, the device and the libraries."""
    facts = record.environment
    if record.subject == "reftrain":
        subject = f"the reference trainer of reftrain {facts.get('reftrain')}"
    elif facts.get("megatron"):
        subject = f"Megatron {facts['megatron']}"
    elif record.logged and "megatron" in record.logged.versions:
        return f"Tested: Megatron {record.logged.versions['megatron']}, from its logs, which do not give the device."
    else:
        return "Tested: Megatron, from its logs, which give neither its version nor the device."
    if record.labels.get("load_fix") == "True":
        subject += " and the load fix"
    libraries = ", ".join(f"{title} {facts[name]}" for name, title in _LIBRARIES.items() if facts.get(name))
    device = f" on {facts['device']}" if facts.get("device") else ""
    return f"Tested: {subject}{device}{f', with {libraries}' if libraries else ''}."


_STANDINGS: tuple[Standing, ...] = get_args(Standing)  # the worst first


@dataclass(frozen=True)
class Entry:
    """Findings that say the same."""

    standing: Standing
    checks: list[str]
    cases: list[str]
    count: int
    claim: str | None  # None where findings share only their reason
    details: list[str]
    command: str | None

    @classmethod
    def of(cls, same: Sequence[Finding]) -> Self:
        return cls(
            same[0].standing,
            checks=list(dict.fromkeys(one.check for one in same)),
            cases=list(dict.fromkeys(one.case for one in same)),
            count=len(same),
            claim=_shared(one.claim for one in same),
            details=same[0].details,
            command=_shared(one.command for one in same),
        )

    def subject(self, most_cases: int) -> str:
        checks = ", ".join(self.checks) if len(self.checks) <= 3 else f"{len(self.checks)} kinds of check"
        cases = ", ".join(self.cases) if len(self.cases) <= most_cases else f"{len(self.cases)} cases"
        return f"{checks} [{cases}]" if cases else checks


@dataclass(frozen=True)
class Section:
    group: str
    runs: list[Figures]
    findings: list[Finding]
    explanation: Explanation | None
    tested: list[str]  # one sentence, unless the runs are of several kinds; then notices and warnings
    changes: list[str]  # how the suite changed the user's job

    @property
    def checks(self) -> dict[str, list[Finding]]:
        by_check = defaultdict(list)
        for finding in self.findings:
            by_check[finding.check].append(finding)
        return dict(by_check)

    @property
    def entries(self) -> list[Entry]:
        """Of the findings that have no cause to be told under."""
        return fold([finding for finding in self.findings if finding.standing not in RED])

    @property
    def has_a_verdict(self) -> bool:
        return any(finding.standing != "skipped" for finding in self.findings)


def sections(results: Results) -> list[Section]:
    runs = sorted(map(figures_of, results.runs), key=_as_reported)
    groups = dict.fromkeys([*(run.group for run in runs), *(one.group for one in results.findings)])
    found = [
        Section(
            group,
            [run for run in runs if run.group == group],
            [finding for finding in results.findings if finding.group == group],
            results.explanations.get(group),
            _tested(results, group),
            _changes(results, group),
        )
        for group in groups
    ]
    return sorted(found, key=lambda section: (_urgency(section), section.group))


def _tested(results: Results, group: str) -> list[str]:
    records = [run.record for run in results.runs if run.group == group]
    warnings = [f"Warning: {warning}" for record in records for warning in record.expected.warnings]
    scope = results.scopes.get(group, Scope())
    untested = [not_tested(scope.untested)] if scope.untested else []
    return list(dict.fromkeys([*map(what_was_tested, records), *scope.notices, *untested, *warnings]))


def _changes(results: Results, group: str) -> list[str]:
    said = (run.record.labels.get("changes", "") for run in results.runs if run.group == group)
    in_records = (change for changes in said for change in changes.splitlines())
    return list(dict.fromkeys([*results.scopes.get(group, Scope()).changes, *in_records]))


def _as_reported(run: Figures) -> tuple[bool, bool, str, bool, str]:
    """The arms of the matrix come first, each next to those it is compared with."""
    extra = not run.case.startswith(("scratch-o", "scratch-reuse", "resume-o", "resume-reuse"))
    return extra, bool(run.resumed), run.gather or "", bool(run.overlap), run.case


def _urgency(section: Section) -> tuple[bool, ...]:
    outcomes = {finding.outcome for finding in section.findings}
    return "failed" not in outcomes, "no verdict" not in outcomes, not section.runs


def count(findings: Iterable[Finding]) -> dict[Standing, int]:
    counts = Counter(finding.standing for finding in findings)
    return {standing: counts[standing] for standing in _STANDINGS if counts[standing]}


def tally(findings: Iterable[Finding]) -> str:
    return ", ".join(f"{number} {outcome}" for outcome, number in count(findings).items()) or "nothing was checked"


def not_tested(features: Sequence[str]) -> str:
    return f"Not tested: {'; '.join(features)}."


def summary(results: Results) -> str:
    """What stands beside the outcome."""
    return tally(results.findings) + (f". {not_tested(results.untested)}" if results.untested else "")


def fold(findings: Sequence[Finding]) -> list[Entry]:
    alike = defaultdict(list)
    for one in sorted(findings, key=lambda finding: _STANDINGS.index(finding.standing)):
        by_reason = one.standing in ("skipped", "no verdict") and one.details
        command = None if one.standing == "passed" else one.command
        is_broken = by_reason and one.standing == "no verdict" and tells_of_a_broken_run(one.details[0])
        details = (cause_in(one.details[0]),) if is_broken else tuple(one.details)
        alike[(one.standing, details, None if by_reason else (one.claim, command))].append(one)
    return [Entry.of(same) for same in alike.values()]


def _shared(texts: Iterable[str | None]) -> str | None:
    first, *others = set(texts)
    return None if others else first


# The memory table has one row a run.

_HEADER = ["Case", "Start", "Gather", "Overlap", "Max allocated", "Max reserved", "nvidia-smi", "At rest", "Load peak"]
LABEL_COLUMNS = 4


def memory_decimals(runs: Sequence[Figures]) -> int:
    return decimals_for(max((run.peak_bytes or 0 for run in runs), default=0))


def _cells(run: Figures, places: int) -> list[str]:
    sizes = run.peak_bytes, run.reserved_bytes, run.nvml_bytes, run.resting_bytes, run.load_peak_bytes
    return [
        one_line(run.case),
        {True: "checkpoint", False: "scratch", None: "?"}[run.resumed],
        one_line(run.gather or "?").replace("reuse", "on + reuse"),
        {True: "on", False: "off", None: "?"}[run.overlap],
        *(mib(size, places) for size in sizes),
    ]


def memory_table(runs: Sequence[Figures]) -> list[list[str]]:
    """The header first, and no column that is empty throughout."""
    columns = zip(_HEADER, *(_cells(run, memory_decimals(runs)) for run in runs), strict=True)
    kept = [column for index, column in enumerate(columns) if index < LABEL_COLUMNS or set(column[1:]) != {"-"}]
    return [list(cells) for cells in zip(*kept, strict=True)]


def memory_captions(runs: Sequence[Figures]) -> list[str]:
    """How most of the figures came about, and then the exceptions."""
    cases = defaultdict(list)
    for run in runs:
        cases[run.label].append(run.case)
    usual, *others = sorted(cases, key=lambda one: -len(cases[one]))
    exceptions = (f"But {', '.join(cases[other])}: {other}." for other in others)
    return [one_line(caption) for caption in (f"MiB per rank; {usual}.", *exceptions)]
