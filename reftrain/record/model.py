"""The record. Our trainer, a probed Megatron and last week's log all leave one; they differ in the parts they have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from reftrain.config.terms import Evaluation, Owner, PhaseName, Step
from reftrain.record.expected import Expected
from reftrain.record.logged import Logged, Losses, Peaks, Series

# What rules can ask for.
Part = Literal[
    "losses",  # for some steps at least, and perhaps rounded
    "peaks",  # of some rank at least, since its process began
    "saving",  # what gather should save
    "steps",  # every step and every phase, with exact results
    "load",
    "evaluation",
    "save",
    "memory",  # every rank's bytes in every phase
    "ledger",  # what those should be at rest
    "states",  # digests of the masters and moments
    "reads",  # the weights as the model read them
    "gradients",  # the buffers before a step adds to them
    "features",  # signs that each flag took effect
    "microbatches",
    "codec",
    "oracle",
    "update",  # each step's, repeated from its own gradients
]
PARTS: frozenset[Part] = frozenset(get_args(Part))
AUDITED_PARTS: frozenset[Part] = frozenset(
    {"reads", "gradients", "features", "microbatches", "codec", "oracle", "update"}
)
PROBED_PARTS = PARTS - {"losses", "peaks", "saving"}
LINES_SHOWN = 12  # of those that hold bytes at a peak


@dataclass(frozen=True)
class State:
    """Digests of the whole state, which do not depend on the layout, gather mode or recipe."""

    event: PhaseName | Literal["end"]
    progress: dict[str, int]
    tensors: dict[str, str]
    digest: str
    # For saying how much two states differ, and where.
    sketches: dict[str, list[float]] = field(default_factory=dict)
    shares: dict[str, list[str]] = field(default_factory=dict)  # a short digest of each rank's rows
    # Only in the runs of Equivalent.
    unequal_copies: dict[str, float] = field(default_factory=dict)  # how far apart, relative to the tensor
    random: dict[str, str] = field(default_factory=dict)  # a digest of each rank's every random state

    @property
    def iteration(self) -> int:
        return self.progress["iteration"]


def relative(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def relative_error(found: float, expected: float) -> float:
    return relative(abs(found - expected), abs(expected))


def sketch_error(found: Sequence[float], expected: Sequence[float]) -> float:
    """An estimate of two tensors' relative L2 distance, from the same random projections of both."""
    return relative(math.dist(found, expected), math.hypot(*expected))


def mib(size: float | None, decimals: int, sign: str = "") -> str:
    """The bare figure, for a table."""
    return "-" if size is None else f"{size / 2**20:{sign},.{decimals}f}"


def in_mib(size: float, sign: str = "") -> str:
    """For a sentence. What would round to nothing is given in bytes."""
    if 0 < abs(size) < 2**20 / 100:
        return f"{size:{sign},.0f} bytes"
    return f"{mib(size, 0 if abs(size) >= 10 * 2**20 else 2, sign)} MiB"


@dataclass(frozen=True)
class Allocation:
    """The tensors that one line of code made."""

    line: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Phase:
    """Apart from the peaks, figures are those at the phase's end."""

    name: PhaseName
    iteration: int
    peak_bytes: int
    resting_bytes: int
    owners: dict[Owner, int]  # of the resting bytes
    reserved_bytes: int | None  # the CUDA allocator's peak
    nvml_bytes: int | None
    alive_at_peak: list[Allocation]  # the largest, where they were tracked

    @property
    def largest_at_peak(self) -> list[Allocation]:
        """Enough for a reader. A load's or a save's own bytes may come lower, behind all that is there at rest."""
        return self.alive_at_peak[:LINES_SHOWN]

    def __str__(self) -> str:
        return phase_title(self.name, self.iteration)


def phase_title(name: str, iteration: int) -> str:
    if name == "build":
        return name
    return f"step {iteration}" if name == "step" else f"{name} at step {iteration}"


def first_forward(phases: Sequence[Phase]) -> int:
    """The index of the first phase that runs the model, and so makes whatever is allocated on first use."""
    return next((index for index, phase in enumerate(phases) if phase.name in ("step", "evaluation")), len(phases))


@dataclass(frozen=True)
class Collective:
    kind: Literal["reduce", "gather"]
    dtype: str
    awaited: bool = False
    overlapped: bool = False  # training went on while it was in flight
    disturbed: bool = False  # its buffer was written while it was in flight


@dataclass
class PhaseAudit:
    """What was seen from inside one phase. Tensors are named as parameters are."""

    samples: str = ""  # a digest of the tokens
    bytes_before_microbatches: list[int] = field(default_factory=list)
    read_plain: list[str] = field(default_factory=list)
    read_mxfp8: list[str] = field(default_factory=list)
    stale: dict[str, float] = field(default_factory=dict)  # weights that were not the masters', and how far off
    first_gradients: dict[str, float] = field(default_factory=dict)  # the largest stale magnitude that each took in
    elements: list[str] = field(default_factory=list)  # the FP8 formats that activations and gradients took
    router_dtype: str | None = None  # of its logits
    row_multiple: int = 0  # the greatest common divisor of the row counts sent to experts
    collectives: list[Collective] = field(default_factory=list)  # those that it started, each sort once
    save_completed: bool = False
    oracle: dict[str, dict[str, float]] = field(default_factory=dict)  # relative errors by quantity and tensor
    reencoded: list[str] = field(default_factory=list)  # weights with the masters' values, but in other bytes
    state_bits: dict[str, int] = field(default_factory=dict)  # after a step: the narrowest element of each kind
    host_bytes: list[int] = field(default_factory=list)  # around a watched load or save; the last adds the run's end
    update: dict[str, dict[str, float]] = field(default_factory=dict)  # as `oracle`, for this rank's shards


@dataclass(frozen=True)
class Audit:
    phases: list[PhaseAudit]  # one for each of the rank's phases
    codec: dict[str, str]  # what the run's quantizer and dequantizer made of the known vectors
    parameters: list[str] = field(default_factory=list)  # this rank's, where the settings do not give them
    # What the probe could see of collectives. Without it, a fault of that kind may go unnoticed.
    watched: list[Literal["waits", "writes"]] = field(default_factory=list)
    # Of the parameters, where the settings do not give them: "quantized" for those that FP8 GEMMs read, and "plain".
    elements: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Rank:
    rank: int
    peak_bytes: int
    phases: list[Phase]
    weights: dict[str, str]  # digests of this rank's last weights, as its model reads them
    audit: Audit | None = None  # only in the suite's runs

    def moment(self, index: int) -> str:
        """Phase `index`, with the event before it."""
        return f"{self.phases[index]}{f' (after {self.phases[index - 1]})' if index else ''}"


@dataclass(frozen=True)
class Record:
    spec: dict[str, Any]  # our trainer's spec, or Megatron's arguments as it prints them
    environment: dict[str, str | None]
    largest_parameter_bytes: int
    state_digest: str
    steps: list[Step]
    evaluations: list[Evaluation]
    states: list[State]
    ranks: list[Rank]
    labels: dict[str, str] = field(default_factory=dict)  # in the suite's runs: scenario, tier and case
    subject: Literal["reftrain", "megatron"] = "reftrain"
    logged: Logged | None = None
    absent: dict[Part, str] = field(default_factory=dict)  # why, for each part that the source could not give

    # The reader adds these, and they are not stored.
    name: str = field(default="the run", compare=False)
    expected: Expected = field(default_factory=Expected, compare=False)

    @classmethod
    def of_logs(cls, arguments: dict[str, str], logged: Logged) -> Self:
        absent = dict.fromkeys(sorted(PROBED_PARTS), "logs do not show this")
        return cls(arguments, {}, 0, "", [], [], [], [], subject="megatron", logged=logged, absent=absent)

    def has(self, *parts: Part) -> bool:
        return not any(part in self.absent for part in parts)

    def state(self, event: str, iteration: int | None = None) -> State | None:
        matching = (state for state in self.states if state.event == event)
        return next((state for state in matching if iteration in (None, state.iteration)), None)

    def phases(self, name: PhaseName) -> list[Phase]:
        """Of all ranks."""
        return [phase for rank in self.ranks for phase in rank.phases if phase.name == name]

    @property
    def resumed(self) -> bool | None:
        return self.logged.resumed if self.logged else bool(self.phases("load"))

    @property
    def loaded_step(self) -> int | None:
        if self.logged:
            return self.logged.loaded_step
        return next((phase.iteration for phase in self.phases("load")), None)

    @property
    def continues(self) -> bool:
        """A load at step 0, as with --finetune, begins a fresh run."""
        return bool(self.resumed) and self.loaded_step != 0

    @property
    def start(self) -> int:
        return self.loaded_step or 0

    @property
    def finished(self) -> bool | None:
        """The probe writes nothing before the end."""
        return self.logged.finished if self.logged else True

    @property
    def losses(self) -> list[Losses]:
        """One for each file that has them."""
        if self.logged:
            return self.logged.losses
        values = Series((step.iteration, step.lm_loss) for step in self.steps)
        return [Losses("the record", values, interval=1)] if values else []

    @property
    def peaks(self) -> list[Peaks]:
        """The probe's if there are any: it has every rank's, and without the allocator's rounding."""
        if self.logged and not self.has("memory"):
            return self.logged.peaks
        return [peaks for peaks in map(_peaks_of, self.ranks) if peaks.values]

    @property
    def last_step(self) -> int:
        series = [losses.values for losses in self.losses] + [peaks.values for peaks in self.peaks]
        return max((values.last_step for values in series), default=0)


def _peaks_of(rank: Rank) -> Peaks:
    peaks = Peaks("the record", rank.rank)
    highest = 0
    for phase in rank.phases:
        highest = max(highest, phase.peak_bytes)
        if phase.name == "step":
            peaks.values.add(phase.iteration, highest)
            peaks.resting.add(phase.iteration, phase.resting_bytes)
    return peaks
