from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """`claim` holds unless there are problems. The earliest problem comes first."""

    claim: str
    problems: list[str]

    @property
    def passed(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        if self.passed:
            return f"holds: {self.claim}"
        more = [f"and {len(self.problems) - 5} more"] if len(self.problems) > 5 else []
        return "\n  ".join([f"does not hold: {self.claim}", *self.problems[:5], *more])
