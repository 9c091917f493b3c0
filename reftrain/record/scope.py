"""What a verdict is about, where that is not simply the job that the user gave."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scope:
    notices: list[str] = field(default_factory=list)  # sentences for a report's first lines
    changes: list[str] = field(default_factory=list)  # sentences on how the suite changed the job
    untested: list[str] = field(default_factory=list)  # what the user asked for, and no run had

    def __add__(self, other: "Scope") -> "Scope":
        return Scope(**{name: list(dict.fromkeys(own + getattr(other, name))) for name, own in vars(self).items()})
