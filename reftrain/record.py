"""What a run leaves behind: plain data that can be judged on any machine. Imports no torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from reftrain.errors import InputError
from reftrain.files import read_json_object, write_text

FORMAT = 1

PhaseName = Literal["build", "load", "step", "evaluation", "save"]
# Who holds the bytes at rest. Workspaces are cuBLAS's; whatever nobody claims is unexplained.
Owner = Literal["weights", "mxfp8", "gradients", "masters", "moments", "workspaces", "unexplained"]


@dataclass(frozen=True)
class Step:
    iteration: int
    consumed_samples: int
    lm_loss: float
    balance_loss: float | None
    grad_norm: float
    learning_rate: float  # as Megatron logs it: the next step's


@dataclass(frozen=True)
class Evaluation:
    iteration: int
    part: str
    final: bool
    lm_loss: float


@dataclass(frozen=True)
class State:
    """Digests of the whole state, which do not depend on the layout, gather mode or recipe."""

    event: Literal["load", "save", "end"]
    progress: dict[str, int]
    tensors: dict[str, str]
    digest: str

    @property
    def iteration(self) -> int:
        return self.progress["iteration"]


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

    def __str__(self) -> str:
        return {"step": f"step {self.iteration}", "build": "build"}.get(
            self.name, f"{self.name} at step {self.iteration}"
        )


def first_forward(phases: Sequence[Phase]) -> int:
    """The index of the first phase that runs the model, and so makes whatever is allocated on first use."""
    return next((index for index, phase in enumerate(phases) if phase.name in ("step", "evaluation")), len(phases))


@dataclass(frozen=True)
class Rank:
    rank: int
    peak_bytes: int
    phases: list[Phase]
    weights: dict[str, str]  # digests of what this rank's model would read next, expert bias included


@dataclass(frozen=True)
class Record:
    spec: dict[str, Any]
    environment: dict[str, str | None]
    largest_parameter_bytes: int
    state_digest: str
    steps: list[Step]
    evaluations: list[Evaluation]
    states: list[State]
    ranks: list[Rank]

    @property
    def resumed(self) -> bool:
        return any(phase.name == "load" for rank in self.ranks for phase in rank.phases)

    def state(self, event: str, iteration: int | None = None) -> State | None:
        matching = (state for state in self.states if state.event == event)
        return next((state for state in matching if iteration in (None, state.iteration)), None)


def write_record(record: Record, path: Path) -> None:
    write_text(path, json.dumps({"format": FORMAT, **asdict(record)}, indent=1) + "\n")


def read_record(path: Path) -> Record:
    fields = read_json_object(path)
    if (version := fields.pop("format", None)) != FORMAT:
        raise InputError(f"{path} has record format {version}; this release reads {FORMAT}")
    try:
        for rank in fields["ranks"]:
            for phase in rank["phases"]:
                phase["alive_at_peak"] = [Allocation(**entry) for entry in phase["alive_at_peak"]]
            rank["phases"] = [Phase(**phase) for phase in rank["phases"]]
        for name, kind in {"steps": Step, "evaluations": Evaluation, "states": State, "ranks": Rank}.items():
            fields[name] = [kind(**entry) for entry in fields[name]]
        return Record(**fields)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a whole record: {error!r}") from error
