"""What a run's settings call for, in terms that are the same for every subject.

Each subject works this out whenever it reads a record. It is never stored, so nothing is taken on trust from a file.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from reftrain.config.spec import Gather
from reftrain.config.terms import Owner


@dataclass(frozen=True)
class Timeline:
    """When a run steps, evaluates, saves and stops."""

    last_step: int
    exit_interval: int | None = None
    evaluation_interval: int | None = None
    closing_evaluations: int = 0
    saves: bool = False
    save_interval: int | None = None

    def end_after(self, start: int) -> int:
        """Where a run that begins after step `start` stops, unless a clock or a signal stops it."""
        if self.exit_interval:
            return min(self.last_step, (start // self.exit_interval + 1) * self.exit_interval)
        return self.last_step

    def phases_after(self, start: int) -> Iterator[str]:
        for step in range(start + 1, self.last_step + 1):
            yield f"step {step}"
            if _falls_on(step, self.evaluation_interval):
                yield f"evaluation at step {step}"
            exits = _falls_on(step, self.exit_interval)
            if self.saves and (exits or step == self.last_step or _falls_on(step, self.save_interval)):
                yield f"save at step {step}"
            if exits:
                return
        yield from [f"evaluation at step {self.last_step}"] * self.closing_evaluations


def _falls_on(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


@dataclass(frozen=True)
class Ledger:
    """One rank's bytes at rest. Whatever is made on first use is missing before the first forward pass."""

    before_forward: dict[Owner, int]
    after_forward: dict[Owner, int]


@dataclass(frozen=True)
class Expected:
    """None means that the settings are not known, or do not say."""

    # For telling whether two runs are a pair. A setting whose value is None changes neither losses nor memory.
    settings: dict[str, str | None] = field(default_factory=dict)
    under_test: dict[str, Literal["gather", "resume"]] = field(default_factory=dict)
    spec_digest: str = ""  # of whatever decides the figures in a baseline

    warnings: list[str] = field(default_factory=list)  # that bear on every verdict, such as a release that is too new

    ranks: int | None = None
    gather: Gather | None = None
    overlap_reduce: bool | None = None
    overlap_gather: bool | None = None
    load_folder: str | None = None
    load_step: int | None = None
    loads_moments: bool = True
    load_advice: list[str] = field(default_factory=list)  # for when the load needs too much memory
    finetunes: bool = False  # so the steps count from 0 again
    asynchronous_save: bool | None = None
    timeline: Timeline | None = None

    rounded: bool = True  # the model computes in less than fp32
    state_bits: dict[str, int] = field(default_factory=dict)  # for an element of each kind, where that is not 32
    fp8_format: str | None = None
    fp8_layers: str = ""  # a pattern for the names of the weights that FP8 applies to
    parameters: list[str] = field(default_factory=list)
    element_formats: tuple[str, ...] | None = None  # of activations, and of gradients
    router_dtype: str | None = None
    row_multiple: int | None = None  # of the rows that are sent to each expert
    collectives: frozenset[str] | None = None  # such as "float32 reduce"
    has_oracle_tolerances: bool = False  # for this model, when it is rounded
    oracle_leaves_out: tuple[str, ...] = ()  # the quantities that it cannot know for this run

    ledgers: dict[int, Ledger] = field(default_factory=dict)  # by rank
    gather_saving_bytes: dict[int | None, int] = field(default_factory=dict)  # by rank; None is the last

    deterministic: bool = False
    clip: float = 0.0  # the gradient norm above which it clips, or 0
    replicas: int = 1  # the most ranks that add to one gradient
    routes_tokens: bool = False  # so its peaks move with its numbers

    # What else the evidence can be held to. Without one of these, its rules ask for less.
    accounts_for_every_byte: bool = False  # no library fills a cache as it goes
    builds_its_moments: bool = False  # and does not wait for a load or the first step
    gather_keeps_the_shards: bool = False  # so sums over them are taken in the same order
    overlaps_every_step: bool = False  # even the first, and those around evaluations and saves
    quantizes_only_masters: bool = False  # and never a weight that was FP8 before, which may take another scale
    loads_weights_from_masters: bool = False  # even where it leaves the optimizer out
