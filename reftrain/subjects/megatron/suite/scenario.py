"""From a Megatron and a launch script to the command of each case. Flags that reftrain does not know pass through."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.config import catalog, unknown
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.config.flags import Flags, without
from reftrain.config.launch_files.command import Launch
from reftrain.config.spec import Gather
from reftrain.errors import InputError
from reftrain.subjects.megatron.job.job import environment_of, find_entry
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
# Whatever writes somewhere, reads another checkpoint, or decides when a run saves and stops.
_OURS_TO_DECIDE = """save load ckpt-step finetune no-load-optim no-save-optim pretrained-checkpoint async-save
    save-interval save-retain-interval persistent-save-interval non-persistent-save-interval non-persistent-ckpt-type
    non-persistent-global-ckpt-dir non-persistent-local-ckpt-dir ckpt-convert-format ckpt-convert-save
    save-wgrads-interval save-dgrads-interval tensorboard-dir data-cache-path config-logger-dir log-progress
    wandb-project wandb-exp-name wandb-save-dir wandb-entity profile record-memory-history memory-snapshot-path
    result-rejected-tracker-filename exit-duration-in-mins exit-signal-handler adlr-autoresume skip-train
    enable-ft-package overlap-param-gather-with-optimizer-step"""
# A run that stopped at its first NaN would leave no record to say where that came from.
_ALWAYS = f"""--use-distributed-optimizer --exit-interval {STEPS} --eval-interval {EVALUATE_AT}
    --no-check-for-nan-in-loss-and-grad
    --log-interval 1 --tensorboard-log-interval 1 --log-memory-to-tensorboard"""
# Megatron orders every sample of the whole schedule before its first step.
_LONGEST = {"samples": 100_000, "iters": 100}
_OUT_OF_REACH = 1000
_NO_CLIPPING = (
    f"Clipping never bites: --clip-grad {_OUT_OF_REACH}. Gather changes the order of the gradient norm's sum, "
    "and clipping would pass that rounding on to the weights."
)
_FP8_FLAGS = ("fp8-format", "fp8-recipe", "moe-router-padding-for-fp8")
_KINDS = catalog.KINDS | {"fp8-recipe": catalog.TEXT}


@dataclass(frozen=True)
class Hardware:
    emulated: bool = False
    capability: int | None = None  # of the GPUs, if they can be seen from here
    has_apex: bool = True  # Megatron's weight-gradient fusion needs it


@dataclass(frozen=True)
class MegatronJob:
    megatron: Source
    script: Path | None
    custom: Sequence[str]  # the script's arguments, then flags
    hardware: Hardware

    @property
    def is_built_in(self) -> bool:
        return not (self.script or self.custom)

    @cached_property
    def _launch(self) -> Launch:
        launch = read_launch(self.script or MEGATRON, os.environ, split_arguments(self.custom)[0])
        return launch if self.script else replace(launch, folder=None)

    @property
    def applies_load_fix(self) -> bool:
        return self._launch.applies_load_fix

    @cached_property
    def entry(self) -> Path:
        found = find_entry(self._launch, self.megatron)
        if found is None:
            named = unknown.known_part(self._launch.entry)
            raise InputError(f"the script runs {named}, which is neither in {self.megatron.folder} nor where it says")
        return found

    def _layered(self, *overrides: Sequence[str]) -> Flags:
        return Flags(self._launch.flags, [word for words in overrides for word in words], _KINDS, refusal=None)

    @cached_property
    def _given(self) -> list[str]:
        """The user's flags, over what the suite adds to its own script."""
        own = list(split_arguments(self.custom)[1])
        if self.script:
            return own
        # Two microbatches a step.
        added = ["--global-batch-size", str(2 * self._layered(own).get("ranks", 2))]
        if not self.hardware.emulated:
            added += _WIDER.split()
        if not self.hardware.has_apex:
            added.append("--no-gradient-accumulation-fusion")
        return [*added, *own]

    @cached_property
    def _fitted(self) -> Shrunk:
        """To the hardware."""
        ranks = self._layered(self._given).get("ranks")
        ranks = ranks or self._launch.ranks() or self._launch.count("nnodes") or 1
        if self.is_built_in or not self.hardware.emulated:
            return Shrunk([], ranks, [])
        shrunk = shrink(self._launch.flags, ranks, self._given)
        chosen = Flags([], self._given, _KINDS, refusal=None).has("clip-grad")
        if chosen or not 0 < self._layered().get("clip-grad", 1.0) < _OUT_OF_REACH:
            return shrunk
        return Shrunk([*shrunk.flags, "--clip-grad", str(_OUT_OF_REACH)], shrunk.ranks, [*shrunk.changes, _NO_CLIPPING])

    @cached_property
    def _base(self) -> Flags:
        return self._layered(self._given, self._fitted.flags)

    @cached_property
    def recipe(self) -> str:
        """Hopper has no MXFP8, and the emulator nothing else. On real GPUs the user's own flags have the last word."""
        if self.hardware.emulated:
            return "mxfp8"
        chosen = Flags([], self._given, _KINDS, refusal=None).get("fp8-recipe")
        capability = self.hardware.capability
        recipe = self._base.get("fp8-recipe", "mxfp8" if (capability or 0) >= 10 else "blockwise")
        return str(chosen or ("blockwise" if recipe == "mxfp8" and (capability or 10) < 10 else recipe))

    @property
    def gather(self) -> Gather:
        return "reuse" if self.recipe == "mxfp8" else "on"

    @property
    def changes(self) -> list[str]:
        """How the job that runs differs from the user's."""
        asked = self._base.get("fp8-recipe", self.recipe)
        swapped = [f"The FP8 recipe is {self.recipe}, not {asked}."] if asked != self.recipe and self.script else []
        return [*self._fitted.changes, *swapped]

    @property
    def needs_a_corpus(self) -> bool:
        return not self.script and not (self._base.has("data-path") or self._base.has("mock-data"))

    def ranks(self, case: Case) -> int:
        return int(Flags([], case.more_flags, refusal=None).get("ranks", self._fitted.ranks))

    @cached_property
    def environment(self) -> dict[str, str]:
        return environment_of(self._launch, self._base)

    def _shortened(self) -> list[str]:
        words = ["--eval-iters", str(min(1, self._base.get("eval-iters", 1)))]
        for unit, longest in _LONGEST.items():
            length = self._base.get(f"train-{unit}")
            if length:
                words += [] if self._base.has(f"lr-decay-{unit}") else [f"--lr-decay-{unit}", str(length)]
                words += [f"--train-{unit}", str(longest)]
        return words

    def flags(self, case: Case, folders: Sequence[str] = ()) -> list[str]:
        """`folders` are the flags that say where this run reads and writes."""
        return self._layered(
            self._given,
            self._fitted.flags,
            ["--bf16", "--fp8-format", self._base.get("fp8-format", "e4m3"), "--fp8-recipe", self.recipe],
            without(*_FP8_FLAGS) if case.precision == "bf16" else [],
            without(*GATHER["reuse"], *OVERLAP, *_OURS_TO_DECIDE.split()),
            _ALWAYS.split(),
            self._shortened(),
            ["--save-interval", str(RESUME_AT)] if case.saves else [],
            ["--ckpt-step", str(case.loads[1])] if case.loads else [],
            case.arm.flags,
            case.more_flags,
            without("ranks"),
            folders,
        ).words()
