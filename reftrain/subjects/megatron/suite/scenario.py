"""From a Megatron and a launch script to the job of each case."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.config.catalog import Tag
from reftrain.config.flags import Flags, group, without
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.job.launch import read_launch, split_arguments
from reftrain.subjects.megatron.job.shrink import Shrunk, shrink
from reftrain.subjects.megatron.releases.sources import Source
from reftrain.subjects.megatron.suite.cases import EVALUATE_AT, RESUME_AT, STEPS
from reftrain.subjects.scenarios import MEGATRON

# On real GPUs the built-in job must outweigh the libraries' workspaces, and its load its steps.
# Triton would tune the fused permutation in a run's first step, with a buffer of 256 MB that could set the peak.
_WIDER = """--hidden-size 1024 --num-attention-heads 8 --kv-channels 96 --seq-length 512 --vocab-size 6399
    --num-experts 8 --moe-router-num-groups 4 --moe-ffn-hidden-size 2048 --ddp-bucket-size 4000000
    --without moe-permute-fusion"""
# A run that stopped at its first NaN would leave no record to say where that came from.
_ALWAYS = f"""--use-distributed-optimizer --exit-interval {STEPS} --eval-interval {EVALUATE_AT}
    --no-check-for-nan-in-loss-and-grad
    --log-interval 1 --tensorboard-log-interval 1 --log-memory-to-tensorboard"""
# Megatron orders every sample of the whole schedule before its first step.
_LONGEST = {"samples": 100_000, "iters": 100}
# The control's first weights are one rounding of bf16 larger, which sets off FP8's noise and changes little else.
_CONTROL_FACTOR = 1 + 2**-8
_FP8_FLAGS = ("fp8-format", "fp8-recipe", "moe-router-padding-for-fp8")


@dataclass(frozen=True)
class Hardware:
    emulated: bool = False
    capability: int | None = None  # of the GPUs, if they can be seen from here
    has_apex: bool = True  # Megatron's weight-gradient fusion needs it


@dataclass(frozen=True)
class Scenario:
    megatron: Source
    script: Path | None
    custom: Sequence[str]  # the script's arguments, then flags
    hardware: Hardware

    @property
    def is_built_in(self) -> bool:
        return not (self.script or self.custom)

    @cached_property
    def _given(self) -> Job:
        """The user's flags, over what the suite adds to its own script."""
        arguments, own = split_arguments(self.custom)
        launch = read_launch(self.script or MEGATRON, os.environ, arguments)
        if self.script:
            return Job(self.megatron, launch).with_flags(own)
        job = Job(self.megatron, replace(launch, folder=None))
        # Two microbatches a step.
        added = ["--global-batch-size", str(2 * job.with_flags(own).flags.get("ranks", 2))]
        if not self.hardware.emulated:
            added += _WIDER.split()
        if not self.hardware.has_apex:
            added.append("--no-gradient-accumulation-fusion")
        return job.with_flags(added, own)

    def _is_on_the_command_line(self, name: str) -> bool:
        return any(flag.name == name for flag in group(self._given.overrides, {})) and self._given.flags.has(name)

    @cached_property
    def _shrunk(self) -> Shrunk:
        job = self._given
        ranks = job.flags.get("ranks") or job.launch.ranks() or job.launch.count("nnodes") or 1
        if self.is_built_in or not self.hardware.emulated:
            return Shrunk([], ranks, [])
        return shrink(job.launch.flags, ranks, job.overrides)

    def _recipe(self) -> str:
        """Hopper has no MXFP8, and the emulator nothing else. On real GPUs the user's own flags have the last word."""
        if self.hardware.emulated:
            return "mxfp8"
        capability = self.hardware.capability
        recipe = str(self._given.flags.get("fp8-recipe", "mxfp8" if (capability or 0) >= 10 else "blockwise"))
        cannot_run = recipe == "mxfp8" and (capability or 10) < 10
        return "blockwise" if cannot_run and not self._is_on_the_command_line("fp8-recipe") else recipe

    @cached_property
    def job(self) -> Job:
        """The user's, fitted to the hardware and in FP8. Each case's job is derived from it."""
        fp8 = ["--bf16", "--fp8-format", self._given.flags.get("fp8-format", "e4m3"), "--fp8-recipe", self._recipe()]
        return self._given.with_flags(self._shrunk.flags, ["--ranks", str(self._shrunk.ranks)], fp8)

    @property
    def changes(self) -> list[str]:
        """How the job that runs differs from the user's."""
        recipe = self.job.recipe
        asked = self._given.flags.get("fp8-recipe", recipe)
        swapped = [f"The FP8 recipe is {recipe}, not {asked}."] if asked != recipe and self.script else []
        return [*self._shrunk.changes, *swapped]

    @property
    def needs_a_corpus(self) -> bool:
        return not self.script and not (self.job.flags.has("data-path") or self.job.flags.has("mock-data"))

    def job_of(self, case: Case) -> Job:
        """Without the flags that say where a run reads and writes."""
        return self.job.with_flags(
            without(*_FP8_FLAGS) if case.precision == "bf16" else [],
            without(*GATHER["reuse"], *OVERLAP, *self.job.flags.tagged(Tag.SIDE_EFFECTS)),
            _ALWAYS.split(),
            _shortened(self.job.flags),
            ["--save-interval", str(RESUME_AT)] if case.saves else [],
            ["--ckpt-step", str(case.loads[1])] if case.loads else [],
            _nudged(self.job.flags) if case.control_of else [],
            case.arm.flags,
            case.more_flags,
        )


def _nudged(flags: Flags) -> list[str]:
    return ["--init-method-std", str(flags.value("init-method-std") * _CONTROL_FACTOR)]


def _shortened(flags: Flags) -> list[str]:
    words = ["--eval-iters", str(min(1, flags.get("eval-iters", 1)))]
    for unit, longest in _LONGEST.items():
        length = flags.get(f"train-{unit}")
        if length:
            words += [] if flags.has(f"lr-decay-{unit}") else [f"--lr-decay-{unit}", str(length)]
            words += [f"--train-{unit}", str(longest)]
    return words
