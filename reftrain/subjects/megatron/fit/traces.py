"""What passes between `explain` and a traced rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from reftrain.files import read_as, read_json_object
from reftrain.record.explanation import Footprint

STEPS = 2
OUTCOME = "outcome.json"
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
CHECKPOINTS = "{checkpoints}"  # in a trace's folder, and the word that stands for that path in its flags


@dataclass(frozen=True)
class TracerSettings:
    stage: int
    rank: int
    ranks: int
    imbalance: float = 1.0
    microbatches_left_out: int = 0  # of each step
    in_a_round: int = 1  # the microbatches after which the schedule repeats itself
    evaluation_batch: int = 0  # none if the job never evaluates
    until: str = "save"  # or "parse", "build", "load", or "forward": the first pass through every layer
    flags_without_values: list[str] = field(default_factory=list)  # the parser is only asked if it knows them


@dataclass(frozen=True, eq=False)
class Trace:
    title: str
    entry: str
    flags: list[str]
    settings: TracerSettings
    environment: Mapping[str, str]
    load_fix: bool = False
    saver: "Trace | None" = None  # whose checkpoint it loads


@dataclass(frozen=True)
class Failure:
    phase: str  # or "parser" or "emulator"
    message: str


@dataclass(frozen=True)
class Outcome:
    """A rank that failed in its save has a footprint too."""

    footprint: Footprint | None = None
    failure: Failure | None = None
    unrecognized: list[str] = field(default_factory=list)  # by Megatron's parser: flags, some with their value
    vocabulary: int | None = None  # with its padding
    left_out: list[str] = field(default_factory=list)  # the load fix's repairs that did not know Megatron's code
    other_ranks: list[int] = field(default_factory=list)  # of the same stage, which may need more


def read_outcome(folder: Path) -> Outcome:
    return read_as(Outcome, read_json_object(folder / OUTCOME), str(folder / OUTCOME))
