"""One job, for the suite and for a trace: a launch on a Megatron, with flags that override the launch's own."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from reftrain.config import unknown
from reftrain.config.arms import GATHER
from reftrain.config.catalog import ALTERNATIVES, HYBRID_PATTERNS
from reftrain.config.flags import Flags, without
from reftrain.config.launch_files.command import Launch
from reftrain.config.spec import Gather
from reftrain.errors import InputError
from reftrain.subjects.megatron.job.launch import ranks_of
from reftrain.subjects.megatron.releases.sources import OUR_ENTRY_SCRIPT, Source, entry_script

_GPT_PROGRAM = "pretrain_gpt.py"
_HYBRID_PROGRAMS = ("pretrain_hybrid.py", "pretrain_mamba.py")
# Megatron's deterministic mode insists on these.
_DETERMINISTIC = {"NCCL_ALGO": "Ring", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
_PLACEMENT = re.compile(r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_\w+|CUDA_VISIBLE_DEVICES")


def _said_otherwise_by(layer: Sequence[str]) -> list[str]:
    """A layer's --train-iters replaces the --train-samples of those below it."""
    given = {word.removeprefix("--").partition("=")[0] for word in layer if word.startswith("--")}
    return [name for names in ALTERNATIVES if given & set(names) for name in names if name not in given]


@dataclass(frozen=True)
class Job:
    """Flags that reftrain does not know pass through, for Megatron's own parser to judge."""

    megatron: Source
    launch: Launch
    overrides: tuple[str, ...] = ()  # as on a command line: the last value counts, and `--without NAME` removes a flag

    def with_flags(self, *layers: Sequence[str]) -> Self:
        words = (word for layer in layers for word in (*without(*_said_otherwise_by(layer)), *layer))
        return replace(self, overrides=(*self.overrides, *words))

    def with_gather(self, gathers: bool) -> Self:
        if gathers == self.gathers:
            return self
        return self.with_flags(self.gather_flags if gathers else without(*self.gather_flags))

    def with_stock_entry(self) -> Self:
        return replace(self, launch=replace(self.launch, program=_GPT_PROGRAM, folder=None))

    @cached_property
    def flags(self) -> Flags:
        return Flags(self.launch.flags, self.overrides)

    @property
    def words(self) -> list[str]:
        """What Megatron is given. --ranks is reftrain's own."""
        return self.with_flags(without("ranks")).flags.words()

    @property
    def ranks(self) -> int:
        return ranks_of(self.flags, self.launch)

    def size(self, kind: str) -> int:
        return self.flags.parallel_size(kind)

    @property
    def stages(self) -> int:
        return self.size("pipeline-model")

    @property
    def replicas(self) -> int:
        return self.ranks // self.flags.dense_ranks

    @property
    def recipe(self) -> str | None:
        if self.flags.has("fp8-format"):
            return str(self.flags.value("fp8-recipe"))
        return "nvfp4" if self.flags.has("fp4-format") else None

    @property
    def gather(self) -> Gather:
        """The way to gather that the recipe needs, whether or not the job gathers."""
        return "reuse" if self.recipe == "mxfp8" else "on"

    @property
    def gather_flags(self) -> list[str]:
        return ["--fp4-param-gather"] if self.recipe == "nvfp4" else GATHER[self.gather]

    @property
    def gathers(self) -> bool:
        return self.recipe is not None and self.flags.has(self.gather_flags[0].removeprefix("--"))

    @property
    def can_gather(self) -> bool:
        return self.recipe is not None and self.flags.has("use-distributed-optimizer")

    @property
    def why_no_gather(self) -> str | None:
        """What Megatron would say to gather. A job that asks for it anyway may be on a fork that allows it."""
        if self.flags.has("optimizer-cpu-offload") and self.recipe != "delayed" and not self.gathers:
            return "Megatron refuses it with --optimizer-cpu-offload, except in delayed scaling"
        return None

    @property
    def can_load_masters(self) -> bool:
        """Whether Megatron takes --load-main-params-from-ckpt, which the optimizers of Muon's kind refuse."""
        return self.flags.value("optimizer") in ("adam", "sgd")

    @cached_property
    def entry(self) -> Path:
        """In Megatron's folder, wherever the script says; or else the user's own, beside the script or here."""
        named, folder = Path(unknown.known_part(self.launch.entry)), self.megatron.folder
        is_hybrid = any(map(self.flags.has, HYBRID_PATTERNS))
        if is_hybrid and named.name == _GPT_PROGRAM and not self.launch.folder:  # the user has named no program
            named = Path(_HYBRID_PROGRAMS[0])
        places = [folder.joinpath(*named.parts[start:]) for start in range(named.is_absolute(), len(named.parts))]
        if self.launch.folder:
            places += [self.launch.folder / named, named.absolute()]
        for path in places:
            if path.is_file():
                return path
        if named.name in (_GPT_PROGRAM, *_HYBRID_PROGRAMS) and entry_script(self.megatron) == OUR_ENTRY_SCRIPT:
            if is_hybrid == (named.name in _HYBRID_PROGRAMS):
                return OUR_ENTRY_SCRIPT
            raise InputError(
                f"the script runs {named.name}, but {_HYBRID_PROGRAMS[0]} and --{HYBRID_PATTERNS[0]} go together"
            )
        raise InputError(f"the script runs {named}, which is neither in {folder} nor where it says")

    @property
    def environment(self) -> dict[str, str]:
        """What the script exports, where that is known and is not the launcher's to say."""
        values = {name: unknown.as_shell_sees(value) for name, value in self.launch.exported.items()}
        exported = {name: value for name, value in values.items() if value and not _PLACEMENT.fullmatch(name)}
        if self.flags.has("deterministic-mode"):
            return {name: os.environ.get(name, value) for name, value in _DETERMINISTIC.items()} | exported
        return exported
