"""A case is one run of a scenario, and how it relates to the others."""

from dataclasses import dataclass
from typing import Literal

from reftrain.config.arms import Arm

# The flags ask for another schedule, and the checkpoint's must win. Megatron 0.21 refuses to load under another --lr.
STORED_SCHEDULE = (
    *("--lr-decay-style", "constant", "--use-checkpoint-opt_param-scheduler"),  # as 0.14 spells it
    *("--without", "override-opt-param-scheduler"),
)


@dataclass(frozen=True)
class Case:
    """Other cases are given by name."""

    name: str
    arm: Arm
    last_step: int
    more_flags: tuple[str, ...] = ()
    precision: Literal["fp32", "bf16", "fp8"] = "fp8"
    saves: bool = False
    loads: tuple[str, int] | None = None  # whose checkpoint, of which step
    with_oracle: bool = False
    repeats_updates: bool = False  # for a subject whose oracle cannot repeat every job's whole step
    watches_host: bool = False
    has_baseline: bool = True  # not if it differs from another case only in what it loads

    same_bits_as: str | None = None
    without_gather: str | None = None
    uninterrupted: str | None = None
    same_peak_as: str | None = None  # if that is not the uninterrupted run
    quiet: str | None = None  # the same run without evaluations and saves
    same_start_as: str | None = None
    repeats: str | None = None
    control_of: str | None = None  # the same run, but for first weights that are a rounding away

    @property
    def loads_optimizer(self) -> bool:
        return bool(self.loads) and not {"--finetune", "--no-load-optim"} & set(self.more_flags)

    @property
    def start(self) -> int:
        return self.loads[1] if self.loads and "--finetune" not in self.more_flags else 0

    @property
    def steps(self) -> int:
        return self.last_step - self.start
