"""From a Megatron and a launch script to the job of each case."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.config.catalog import Tag
from reftrain.config.flags import Flags, group, without
from reftrain.errors import RunError
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.job.launch import read_launch, split_arguments
from reftrain.subjects.megatron.job.shrink import Shrunk, shrink
from reftrain.subjects.megatron.releases.sources import Source
from reftrain.subjects.megatron.suite.cases import EVALUATE_AT, HASHES_WEIGHTS, LOADS_MASTERS, RESUME_AT, STEPS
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
_FP8_FLAGS = ("fp8-format", "fp8-recipe", "moe-router-padding-for-fp8", "fp8-output-proj", "cross-entropy-mxfp8-grad")
_TRUST = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
_NAMES_A_CHECKPOINT = re.compile(r"(.*-)?(load|checkpoint|ckpt)(-dir|-path)?")
_IN_A_CHECKPOINT = ("latest_checkpointed_iteration.txt", ".metadata")
EMULATED_GPUS = {"mxfp8": "gb200", "blockwise": "h100", "tensorwise": "h100", "delayed": "h100"}
# The suite leaves such flags out too, but they turn on nothing that it could have tested.
_NOT_FEATURES = Tag.FILES | Tag.MONITORING | Tag.DATA | Tag.REAL_DATA | Tag.TUNING | Tag.IMPLIED
_FEATURES_OF_DATA = ("sft", "fim-data", "multiple-validation-sets", "full-validation")
_SAID_OTHERWISE = ("lr-warmup-fraction", "pretrained-checkpoint", "cp-comm-type")
_LIBRARIES = {
    Tag.DEEPEP: "DeepEP or HybridEP",
    Tag.USER_BUFFERS: "user buffers",
    Tag.CUDA_GRAPHS: "CUDA graphs",
}
_LIBRARY_OF_VALUE = {"flex": _LIBRARIES[Tag.DEEPEP], "flash": "flash-attn"}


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

    @property
    def _given_ranks(self) -> int:
        job = self._given
        return job.flags.get("ranks") or job.launch.ranks() or job.launch.count("nnodes") or 1

    @cached_property
    def _shrunk(self) -> Shrunk:
        if self.is_built_in or not self.hardware.emulated:
            return Shrunk([], self._given_ranks, [])
        return shrink(self._given.launch.flags, self._given_ranks, self._given.overrides)

    @property
    def _asked_recipe(self) -> str | None:
        """None if the user leaves it to the hardware. The recipe in our own script is not the user's."""
        given = self._given
        if given.flags.has("fp4-format"):
            return "nvfp4"
        overridden = any(flag.name == "fp8-recipe" for flag in group(given.overrides, {}))
        if not self.script and not overridden and given.flags.has("fp8-recipe"):
            return None
        return given.recipe or given.flags.get("fp8-recipe")

    @cached_property
    def recipe(self) -> str:
        """A recipe that the user asked for is never replaced: another one gathers with other code."""
        emulated, capability = self.hardware.emulated, self.hardware.capability
        recipe = self._asked_recipe or ("mxfp8" if emulated or (capability or 0) >= 10 else "blockwise")
        if recipe in ("nvfp4", "custom"):
            raise RunError(f"the job's recipe is {recipe}, and the suite tests only {', '.join(EMULATED_GPUS)}")
        if recipe == "mxfp8" and not emulated and (capability or 10) < 10:
            raise RunError(
                "the job's recipe is mxfp8, which these GPUs cannot run. `-m cpu` emulates it, "
                "and --fp8-recipe blockwise among the flags tests that recipe in its place"
            )
        return recipe

    @property
    def emulated_gpu(self) -> str:
        """Megatron itself refuses a recipe that does not exist."""
        return EMULATED_GPUS.get(self.recipe, "h100")

    @cached_property
    def job(self) -> Job:
        """The user's, fitted to the hardware and in FP8. Each case's job is derived from it."""
        fp8 = ["--bf16", "--fp8-format", self._given.flags.get("fp8-format", "e4m3"), "--fp8-recipe", self.recipe]
        fp8 += without("fp16", "fp16-lm-cross-entropy")
        if self._given.flags.get("transformer-impl") == "local":  # whose layers would quietly ignore FP8
            fp8 += ["--transformer-impl", "transformer_engine"]
        return self._given.with_flags(self._shrunk.flags, ["--ranks", str(self._shrunk.ranks)], fp8)

    @property
    def without_fp8(self) -> list[str]:
        """The words that take FP8 from the job, and give it back its own layers."""
        return [*without(*_FP8_FLAGS), *self._given.flags.words_of("transformer-impl")]

    @property
    def _needs_trust(self) -> bool:
        """Delayed scaling pickles its histories. If the user has said whether those may be loaded, that holds."""
        return self.recipe == "delayed" and _TRUST not in {*os.environ, *self.job.environment}

    @property
    def environment(self) -> dict[str, str]:
        trusts = self._needs_trust and not _flag_with_a_checkpoint(self.job.flags)
        return self.job.environment | ({_TRUST: "1"} if trusts else {})

    @property
    def changes(self) -> list[str]:
        """How the job that runs differs from the user's."""
        return self._shrunk.changes

    @property
    def notices(self) -> list[str]:
        """For a report's first lines."""
        if not self._needs_trust:
            return [self.precision]
        flag = _flag_with_a_checkpoint(self.job.flags)
        ours = (
            f"leaves it unset, since --{flag} reads one that it did not write" if flag else "sets it; your job does not"
        )
        need = f"Transformer Engine 2.16.1 and later load a checkpoint of delayed scaling only with {_TRUST}=1."
        return [self.precision, f"{need} The suite {ours}."]

    @property
    def precision(self) -> str:
        """In a sentence."""
        if self._given.recipe:
            return f"The FP8 recipe is {self.recipe}."
        whose = "" if self._asked_recipe else "the hardware's recipe, "
        return f"The job has no FP8, so the suite adds {whose}{self.recipe}."

    def untested(self, cases: Iterable[Case]) -> list[str]:
        """What the user asked for, and none of these cases runs."""
        given = self._given.with_flags(["--ranks", str(self._given_ranks)])
        flags, own = given.flags, self.job.flags
        run = {name for case in cases for name in self.job_of(case).flags.names()}
        not_features = {*flags.tagged(_NOT_FEATURES), *_SAID_OTHERWISE}.difference(_FEATURES_OF_DATA)
        gone = [name for name in flags.names() if name not in run | not_features]
        swapped = [name for name in flags.tagged(Tag.KERNELS) if own.get(name, flags.get(name)) != flags.get(name)]
        libraries = {name: title for tag, title in _LIBRARIES.items() for name in flags.tagged(tag)}
        found = [_LIBRARY_OF_VALUE.get(flags.get(name), " ".join(flags.words_of(name))) for name in swapped]
        found += [libraries.get(name, f"--{name}") for name in gone]
        asked = _shardings(given)
        found += [what for what, count in _shardings(self.job).items() if count <= 1 < asked[what]]
        if self.hardware.emulated and flags.has("use-flash-attn"):
            found.append(_LIBRARY_OF_VALUE["flash"])
        found += [f"training without --{name}" for name in ("bf16", "use-distributed-optimizer") if not flags.has(name)]
        if given.gathers and not all(flags.has(flag.removeprefix("--")) for flag in given.gather_flags):
            found.append("MXFP8 gather without buffer reuse")
        if not self.job.can_load_masters:
            found.append(f"a fine-tune with gather, since Megatron refuses {LOADS_MASTERS} with this optimizer")
        if self.job.why_no_gather:
            found.insert(0, f"gather, since {self.job.why_no_gather}")
        return list(dict.fromkeys(found))

    @property
    def needs_a_corpus(self) -> bool:
        return not self.script and not (self.job.flags.has("data-path") or self.job.flags.has("mock-data"))

    def job_of(self, case: Case) -> Job:
        """Without the flags that say where a run reads and writes."""
        return self.job.with_flags(
            self.without_fp8 if case.precision == "bf16" else [],
            without(*GATHER["reuse"], *OVERLAP, *self.job.flags.tagged(Tag.SIDE_EFFECTS)),
            _ALWAYS.split(),
            _shortened(self.job.flags),
            ["--save-interval", str(RESUME_AT)] if case.saves else [],
            ["--ckpt-step", str(case.loads[1])] if case.loads else [],
            _nudged(self.job.flags) if case.control_of else [],
            case.arm.flags,
            case.more_flags,
        )


def _flag_with_a_checkpoint(flags: Flags) -> str | None:
    """Of those that pass through. A fork's own flag is known by its name, or by what its folder holds."""
    for name in flags.names():
        values = [] if name in flags.tagged(Tag.SIDE_EFFECTS) else flags.words_of(name)[1:]
        is_there = any(os.path.exists(f"{value}/{file}") for value in values for file in _IN_A_CHECKPOINT)
        if is_there or (values and _NAMES_A_CHECKPOINT.fullmatch(name)):
            return name
    return None


def _shardings(job: Job) -> dict[str, int]:
    """Fewer ranks may leave only one of each."""
    has_experts = job.flags.has("num-experts")
    return {
        "data parallelism": job.replicas,
        "tensor parallelism": job.size("tensor-model"),
        "pipeline parallelism": job.stages,
        "context parallelism": job.size("context"),
        "expert parallelism": job.size("expert-model"),
        "tensor parallelism of the experts": job.size("expert-tensor") if has_experts else 0,
        "replicas of the experts": job.ranks // job.flags.expert_ranks if has_experts else 0,
        "several optimizer instances": job.flags.value("num-distributed-optimizer-instances"),
    }


def _nudged(flags: Flags) -> list[str]:
    return ["--init-method-std", str(flags.value("init-method-std") * _CONTROL_FACTOR)]


def _shortened(flags: Flags) -> list[str]:
    words = ["--eval-iters", str(min(1, flags.get("eval-iters", 1)))]
    words += HASHES_WEIGHTS if flags.has(HASHES_WEIGHTS[0].removeprefix("--")) else ()
    for unit, longest in _LONGEST.items():
        length = flags.get(f"train-{unit}")
        if length:
            words += [] if flags.has(f"lr-decay-{unit}") else [f"--lr-decay-{unit}", str(length)]
            words += [f"--train-{unit}", str(longest)]
    return words
