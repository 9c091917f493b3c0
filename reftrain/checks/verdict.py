"""What a rule is, what it answers, and how its problems are worded and ordered."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from reftrain.record.model import Audit, Part, Rank, Record

_SHOWN = 5
MOST_LISTED = 8  # steps or ranks, in one verdict's details
CRASH = re.compile(r"accepts it, and then (crashes|hangs)")  # in a problem that Equivalent found
# Any run should give these, so without them there is no verdict. Without another part, a rule is only skipped.
_ESSENTIAL: dict[Part, str] = {"losses": "losses", "peaks": "memory figures"}


@dataclass(frozen=True)
class Verdict:
    """A rule that is not measured is "skipped" if the source cannot show it, and has "no verdict" if it should have."""

    outcome: Literal["passed", "failed", "skipped", "no verdict"]
    details: list[str] = field(default_factory=list)  # problems with the earliest first, reasons, or notes on a pass
    claim: str = ""
    size: float | None = None  # of a failure, in the rule's own unit
    norm_error: float | None = None  # the gradient norm's largest, where the size is another quantity's
    sizes: dict[str, float | None] = field(default_factory=dict)  # by problem, where each has one of its own

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def measured(self) -> bool:
        return self.outcome in ("passed", "failed")

    @property
    def problems(self) -> dict[str, float | None]:
        """A failure's, with their sizes. Where the rule has one size for them all, the earliest stands for the rest."""
        if self.sizes:
            return self.sizes
        return dict.fromkeys(self.details if self.size is None else self.details[:1], self.size)

    @property
    def first_details(self) -> list[str]:
        more = len(self.details) - _SHOWN
        return [*self.details[:_SHOWN], *([f"and {more} more"] if more > 0 else [])]

    def __str__(self) -> str:
        lead = {"passed": "holds:", "failed": "does not hold:", "skipped": "not measured:"}
        return "\n  ".join([f"{lead.get(self.outcome, 'no verdict on whether')} {self.claim}", *self.first_details])


def failed_if(problems: Iterable[str], claim: str = "", size: float | None = None) -> Verdict:
    found = list(problems)
    return Verdict("failed", found, claim, size) if found else Verdict("passed", [], claim)


def failed_with(sizes: dict[str, float | None], claim: str = "") -> Verdict:
    """From problems and their sizes. The failure has a size only if all have one, and a NaN is the largest."""
    known = [math.inf if math.isnan(size) else size for size in sizes.values() if size is not None]
    largest = max(known) if known and len(known) == len(sizes) else None
    return replace(failed_if(sizes, claim, largest), sizes=sizes)


@dataclass(frozen=True)
class Rule:
    """A function from records to a verdict. The last record is the one judged."""

    claim: str  # a verdict may word it more precisely
    needs: frozenset[Part]
    function: Callable[..., Verdict]

    def __call__(self, *records: Record, **options: Any) -> Verdict:
        verdict = self._unmeasured(records) or self.function(*records, **options)
        return replace(verdict, claim=verdict.claim or self.claim)

    def _unmeasured(self, records: tuple[Record, ...]) -> Verdict | None:
        for part in sorted(self.needs, key=lambda part: (part not in _ESSENTIAL, part)):
            lacking = [record for record in records if not record.has(part)]
            if not lacking:
                continue
            reason = lacking[0].absent[part]
            if part not in _ESSENTIAL:
                return Verdict("skipped", [reason])
            names = " or ".join(record.name for record in lacking)
            return Verdict("no verdict", [f"there are no {_ESSENTIAL[part]} for {names}", reason])
        return None


def rule(claim: str, needs: Iterable[Part] = ()) -> Callable[[Callable[..., Verdict]], Rule]:
    return lambda function: Rule(claim, frozenset(needs), function)


@dataclass(frozen=True)
class Problem:
    phase: int  # its index among the rank's phases
    what: str
    size: float | None = None


Problems = Iterator[Problem]


def on_each_rank(run: Record, problems_of: Callable[[Rank], Problems], claim: str = "") -> Verdict:
    found = [(rank, problem) for rank in run.ranks for problem in problems_of(rank)]
    found.sort(key=lambda pair: pair[1].phase)
    sizes = {f"rank {rank.rank}, {rank.moment(problem.phase)}: {problem.what}": problem.size for rank, problem in found}
    return failed_with(sizes, claim)


def on_each_audit(run: Record, problems_of: Callable[[Rank, Audit], Problems], claim: str = "") -> Verdict:
    audits = {rank.rank: rank.audit for rank in run.ranks if rank.audit and len(rank.audit.phases) == len(rank.phases)}
    if not run.steps or not len(audits) == len(run.ranks) == run.expected.ranks:
        return failed_if(["the run has no audit of a step on every rank"], claim)
    return on_each_rank(run, lambda rank: problems_of(rank, audits[rank.rank]), claim)


def off_by(error: float) -> str:
    """For an error that was estimated from sketches, which miss the last bit of a few elements."""
    if error < 1e-7:
        return "by less than 1e-07 of its norm"
    return f"by about {error:.1e} of its norm" if error < float("inf") else "without bound (zero was due, or NaN came)"
