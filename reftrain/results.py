"""What a session of checks found. Every report is drawn from this. Imports no torch."""

from dataclasses import dataclass, field
from typing import Literal

from reftrain.record import Record

# "no verdict": a run broke, or the evidence is not enough. "unchecked": there is no baseline to compare with.
# "outdated": a run needs much less memory than its baseline allows. "skipped": the hardware is missing.
Outcome = Literal["failed", "no verdict", "outdated", "unchecked", "skipped", "passed"]


@dataclass(frozen=True)
class Run:
    group: str  # the runs of one table, such as "default scenario on cpu"
    case: str
    record: Record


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


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    findings: list[Finding]
