"""Where the bytes go in the four arms."""

from dataclasses import asdict, dataclass, field
from typing import Any

from reftrain.record import Phase

ARMS = {
    f"{'resume' if resumed else 'scratch'}-{'on' if gather else 'off'}": (resumed, gather)
    for resumed in (False, True)
    for gather in (False, True)
}


@dataclass(frozen=True)
class Arm:
    rank: int
    resident: dict[str, int]
    loading: dict[str, int] | None = None  # what is alive at the load's peak
    phases: list[Phase] = field(default_factory=list)  # where the trainer was traced or replayed

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident.values())

    @property
    def load_peak_bytes(self) -> int | None:
        return None if self.loading is None else sum(self.loading.values())

    @property
    def peak_bytes(self) -> int | None:
        return max((phase.peak_bytes for phase in self.phases), default=None)


@dataclass(frozen=True)
class Explanation:
    trainer: str
    ranks: int
    figures: dict[str, str]  # how each figure came about
    arms: dict[str, Arm]
    verdict: str
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        arms: dict[str, dict[str, Any]] = {}
        for name, arm in self.arms.items():
            arms[name] = {"rank": arm.rank, "resident_bytes": arm.resident_bytes, "resident_terms": arm.resident}
            if ARMS[name][0]:
                arms[name] |= {"load_peak_bytes": arm.load_peak_bytes, "load_terms": arm.loading}
            if arm.phases:
                arms[name] |= {"peak_bytes": arm.peak_bytes, "phases": [asdict(phase) for phase in arm.phases]}
        return {**vars(self), "arms": arms}
