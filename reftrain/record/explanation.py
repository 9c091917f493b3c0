"""Where the bytes go in the four arms."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from reftrain.config.arms import FOUR_ARMS
from reftrain.record.allocations import Communicator, History
from reftrain.record.model import Phase

NO_FP8 = "Gather has nothing to save: the job does not use FP8."
ACTIVATIONS = "activations and temporaries"
LIBRARIES = "libraries' workspaces"
NOT_SHARDED = "Gather cannot be turned on: it needs --use-distributed-optimizer."


Fit = Literal["fits", "tight", "does not fit", "unknown"]


class Range(NamedTuple):
    """Of bytes that cannot be known exactly."""

    low: int
    high: int


def total(parts: Iterable[Range]) -> Range:
    return Range(*map(sum, zip(Range(0, 0), *parts, strict=True)))


@dataclass(frozen=True)
class Footprint:
    """One arm's bytes, on its fullest rank."""

    rank: int
    resident: dict[str, int]
    loading: dict[str, int] | None = None  # what is alive at the load's peak
    phases: list[Phase] = field(default_factory=list)  # where the trainer was traced or replayed
    library_bytes: int | None = None  # Transformer Engine's dummy gradients, on top of the resident bytes
    # Where Megatron was traced. Its library bytes also include the workspaces.
    at_peak: dict[str, int] | None = None
    timeline: list[list[int]] = field(default_factory=list)  # for each phase, the bytes in the order of allocation
    stages: list["Footprint"] = field(default_factory=list)  # one rank of each pipeline stage
    history: History | None = None
    communicators: list[Communicator] = field(default_factory=list)
    # Where the history was replayed on a GPU. The timeline lacks a save that the job does not make.
    reserved_bytes: int | None = None
    reserved_timeline: list[list[int]] = field(default_factory=list)

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident.values())

    @property
    def load_peak_bytes(self) -> int | None:
        return None if self.loading is None else sum(self.loading.values())

    @property
    def peak_bytes(self) -> int | None:
        return max((phase.peak_bytes for phase in self.phases), default=None)

    @property
    def peak_phase(self) -> Phase:
        return max(self.phases, key=lambda phase: phase.peak_bytes)

    @property
    def stage(self) -> int:
        """Of an arm, the pipeline stage that its figures are from."""
        return next((number for number, stage in enumerate(self.stages) if stage.rank == self.rank), 0)

    def as_json(self, *, resumed: bool) -> dict[str, Any]:
        figures: dict[str, Any] = {"rank": self.rank, "resident_bytes": self.resident_bytes}
        figures["resident_terms"] = self.resident
        if self.library_bytes is not None:
            figures["library_bytes"] = self.library_bytes
        if resumed:
            figures |= {"load_peak_bytes": self.load_peak_bytes, "load_terms": self.loading}
        if self.phases:
            figures |= {"peak_bytes": self.peak_bytes, "phases": [asdict(phase) for phase in self.phases]}
        if self.reserved_bytes is not None:
            figures["reserved_bytes"] = self.reserved_bytes
        if self.at_peak:
            figures |= {"peak_phase": self.peak_phase.name, "peak_terms": self.at_peak}
        if self.stages:
            stages = enumerate(self.stages)
            figures["stages"] = [{"stage": number, **stage.as_json(resumed=resumed)} for number, stage in stages]
        return figures

    def highest(self) -> dict[str, int]:
        """What is alive at the highest point that is known."""
        if self.at_peak:
            return self.at_peak
        activations = {ACTIVATIONS: self.peak_bytes - self.resident_bytes} if self.peak_bytes else {}
        return max(self.resident | activations, self.loading or {}, key=lambda terms: sum(terms.values()))


@dataclass(frozen=True)
class Suggestion:
    change: str  # flags, a variable or a launcher
    fit: Fit
    room_bytes: Range
    verdict: str
    warnings: list[str]  # the bugs that the job meets only with this change


@dataclass(frozen=True)
class Explanation:
    trainer: str
    ranks: int
    figures: dict[str, str]  # how each figure came about
    arms: dict[str, Footprint]
    verdict: str
    notes: list[str]
    advice: str | None = None  # one line, which holds a command
    # Where Megatron was traced.
    fit: Fit | None = None
    gpu: str | None = None
    capacity_bytes: int | None = None
    own_arm: str | None = None  # the arm that is the job as it was given, at its highest
    # Of the rank that decides the verdict.
    room_bytes: Range | None = None
    outside_bytes: dict[str, Range] = field(default_factory=dict)
    imbalance_limit: float | None = None
    suggestions: list[Suggestion] | None = None
    load_fix_saves_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)
    fine_tunes: bool = False  # the resume arms start from a checkpoint's weights alone

    def title_of(self, arm: str) -> str:
        return arm.replace("resume", "finetune") if self.fine_tunes else arm

    def stacks(self) -> dict[str, dict[str, int]]:
        """By each arm's title, what is alive at its highest."""
        stages = {name: f", stage {arm.stage}" if len(arm.stages) > 1 else "" for name, arm in self.arms.items()}
        return {f"{self.title_of(name)}{stages[name]}": arm.highest() for name, arm in self.arms.items()}

    def __post_init__(self) -> None:
        self.notes[:] = [f"{note[:1].upper()}{note[1:].removesuffix('.')}." for note in self.notes]

    def as_json(self) -> dict[str, Any]:
        arms = {name: arm.as_json(resumed=FOUR_ARMS[name].resumed) for name, arm in self.arms.items()}
        suggestions = None if self.suggestions is None else [asdict(each) for each in self.suggestions]
        fits = self.fit and self.fit == "fits"
        return {**vars(self), "fits": fits, "arms": arms, "suggestions": suggestions}
