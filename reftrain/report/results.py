"""What a session of checks found. Every report is drawn from this. Imports no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from reftrain.checks.known_failures import Bug
from reftrain.record.explanation import Explanation
from reftrain.record.model import Phase, Record
from reftrain.record.scope import Scope

# "no verdict": a run broke, or the evidence is not enough. "unchecked": there is no baseline to compare with.
# "outdated": a run needs much less memory than its baseline allows. "skipped": the hardware is missing.
Outcome = Literal["failed", "no verdict", "outdated", "unchecked", "skipped", "passed"]
# What people are shown. Scripts get an expected failure as "skipped", with its reason in a key of its own.
Standing = Literal["failed", "no verdict", "expected to fail", "outdated", "unchecked", "skipped", "passed"]
RED: tuple[Standing, ...] = ("failed", "no verdict", "expected to fail")  # those that have a cause
_KINDS_OF_PHASE = ("build", "load", "first step", "later steps", "evaluation", "save")


@dataclass(frozen=True)
class Run:
    group: str  # the runs of one table, such as "default scenario on cpu"
    case: str
    record: Record


@dataclass(frozen=True)
class Figures:
    """What the reports show of one run. Whatever is None was not measured, or is not known."""

    group: str
    case: str
    label: str  # how the figures came about
    resumed: bool | None = None
    gather: str | None = None
    overlap: bool | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    nvml_bytes: int | None = None
    resting_bytes: int | None = None
    load_peak_bytes: int | None = None
    losses: dict[int, float] = field(default_factory=dict)
    phases: list[Phase] = field(default_factory=list)  # each from the rank that peaks highest in it


@dataclass(frozen=True)
class Finding:
    group: str
    check: str  # the kind, such as "Pair" or "Memory"
    case: str
    claim: str
    outcome: Outcome
    details: list[str] = field(default_factory=list)  # the earliest problem first; each may have several lines
    command: str | None = None  # reruns just this case, or makes the baseline that is wanted
    seconds: float = 0.0
    test: str | None = None  # the id by which a known-failures file names it
    size: float | None = None  # of a failure, in its rule's unit
    norm_error: float | None = None
    upstream: list[str] = field(default_factory=list)  # the names of the bugs that explain it
    expected_failure: str | None = None  # why it is excused

    @property
    def standing(self) -> Standing:
        return "expected to fail" if self.expected_failure else self.outcome

    @property
    def first_line(self) -> str:
        """Of the earliest problem. Allocation lists and stacks come after it."""
        return "".join(self.details[:1]).partition("\n")[0]


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    findings: list[Finding]
    explanations: dict[str, Explanation] = field(default_factory=dict)  # the ledger's, by group
    scopes: dict[str, Scope] = field(default_factory=dict)  # by group
    bugs: Mapping[str, Bug] = field(default_factory=dict)  # by name; those that findings name must be here
    selection: str = ""  # what left some tests out

    @property
    def untested(self) -> list[str]:
        return sum(self.scopes.values(), Scope()).untested

    @property
    def outcome(self) -> Literal["failed", "no verdict", "passed"]:
        """A failure outranks a missing verdict, and checking nothing is never a pass."""
        standings = {finding.standing for finding in self.findings}
        if "failed" in standings:
            return "failed"
        is_judged = standings & {"passed", "outdated", "expected to fail"}
        return "passed" if is_judged and "no verdict" not in standings else "no verdict"


def most(sizes: Iterable[int | None]) -> int | None:
    return max(filter(None, sizes), default=None)


def highest_of_each_kind(phases: Sequence[Phase]) -> dict[str, Phase]:
    """The first step is a kind of its own, because it makes whatever is allocated on first use."""
    by_kind: dict[str, list[Phase]] = {kind: [] for kind in _KINDS_OF_PHASE}
    for phase in phases:
        kind_of_step = "later steps" if by_kind["first step"] else "first step"
        by_kind[kind_of_step if phase.name == "step" else phase.name].append(phase)
    return {kind: max(same, key=lambda phase: phase.peak_bytes) for kind, same in by_kind.items() if same}
