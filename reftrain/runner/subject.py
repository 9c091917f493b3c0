"""What the suite asks of a subject."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.checks.equivalence import is_equivalent
from reftrain.checks.known_failures import Bug, KnownFailure
from reftrain.checks.plan import Check, Judge
from reftrain.checks.soundness import is_sound
from reftrain.checks.verdict import Verdict
from reftrain.config.arms import Arm
from reftrain.record.model import Record
from reftrain.record.scope import Scope
from reftrain.runner.comparisons import Comparisons
from reftrain.runner.runs import Runs


class Subject(ABC):
    """A trainer in one scenario, on one kind of device. Its runs are made as they are asked for."""

    runs: Runs
    title = "the reference trainer"
    tier: str
    scenario_name: str  # in the names of records and baselines
    cases: dict[str, Case]
    checks: list[Check]  # of the cases. Those of Equivalent are the comparisons'
    comparisons: Comparisons
    excuses_upstream_bugs = False

    @abstractmethod
    def make(self, case: Case, record: Path) -> None:
        """Run the case in the record's folder. The run whose checkpoint it loads has been made."""

    def refuse_bad_input(self) -> None:
        """Raise InputError, before any run, for what making the subject did not already refuse."""
        return

    def why_impossible(self, check: Check) -> str | None:
        """If the scenario rules it out, so that no run need be made to find that out."""
        return None

    def scope_of(self, check: Check | None) -> Scope:
        """None stands for the test of a baseline."""
        return Scope()

    def known_failure(self, check: Check) -> KnownFailure | None:
        return None

    def recognize(self, check: Check, verdict: Verdict) -> list[Bug]:
        """The upstream bugs whose evidence explains all of a failure or of a crash. None, if any of it is left."""
        return []

    def _unsound_runs(self, check: Check, verdict: Verdict) -> list[tuple[Check, Verdict]]:
        """The checks of soundness for want of which this one has no verdict."""
        if verdict.outcome != "no verdict" or check.rule is is_sound:
            return []
        of_its_runs = (other for other in self.checks if other.rule is is_sound and other.cases[0] in check.cases)
        return [(other, found) for other in of_its_runs if not (found := self.judge(other)).passed]

    def bugs_behind(self, check: Check, verdict: Verdict) -> list[Bug]:
        """A bug that ends in NaN is also behind the checks that it stopped."""
        found = [self.recognize(*one) for one in self._unsound_runs(check, verdict) or [(check, verdict)]]
        return list(dict.fromkeys(bug for bugs in found for bug in bugs)) if all(found) else []

    def excuse(self, check: Check, verdict: Verdict) -> KnownFailure | None:
        """The known failure that this verdict is. A known NaN also excuses the checks that it stopped."""
        known = self.known_failure(check)
        if known and known.excuses(verdict):
            return known
        if self.excuses_upstream_bugs and verdict.outcome == "failed" and (bugs := self.recognize(check, verdict)):
            return KnownFailure(f"known upstream: {', '.join(bug.name for bug in bugs)}")
        excuses = [self.excuse(*one) for one in self._unsound_runs(check, verdict)]
        return excuses[0] if excuses and all(excuses) else None

    def __getitem__(self, name: Arm | str) -> Record:
        case = self.cases[str(name)]
        if case.loads:
            self[case.loads[0]]
        return self.runs.once(case.name, lambda record: self.make(case, record))

    def checkpoints(self, name: Arm | str) -> Path:
        return self.runs.root / str(name) / "checkpoints"

    @property
    def all_checks(self) -> list[Check]:
        return self.checks + self.comparisons.checks

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.cases.values(), self.__getitem__)

    def judge(self, check: Check) -> Verdict:
        return self.comparisons.judge(check) if check.kind == "Equivalent" else self._judge(check)

    def beside(self, other: "Subject", check: Check, verdict: Verdict) -> Iterable[tuple[Verdict, Verdict]]:
        """Whatever of the check did not pass, with the other subject's verdict on the same."""
        if check.rule is is_equivalent:
            return self.comparisons.beside(other.comparisons, check)
        return [] if verdict.passed else [(verdict, other.judge(check))]
