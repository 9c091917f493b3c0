"""A scenario is a launch script and the cases to run of it. This turns one case into a job."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from reftrain.checks.baselines import scenario_name
from reftrain.checks.cases import Case
from reftrain.checks.oracle import too_large_for_oracle
from reftrain.checks.plan import Check
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.config.catalog import Tag, tagged
from reftrain.config.flags import without
from reftrain.config.resolve import KINDS
from reftrain.config.spec import Spec
from reftrain.errors import InputError
from reftrain.runner.leases import visible_gpus
from reftrain.runner.settings import Settings, Tier
from reftrain.subjects.megatron.job.launch import split_arguments
from reftrain.subjects.reference.cases import MXFP8, STEPS, STEPS_AT_FULL_SIZE, cases_of, checks_of
from reftrain.subjects.reference.job import Job, read_job
from reftrain.subjects.scenarios import GB200, SCENARIO
from reftrain.trainer.data.samples import split_corpus

# The GB200 model, cut down for a rehearsal. Four ranks of the wide one take about 50 GiB between them.
_WIDE = "--num-layers 2 --vocab-size 12928 --seq-length 1024"
_WIDE_BYTES = 64 * 2**30
_NARROW = """--num-layers 2 --hidden-size 128 --kv-channels 8 --moe-ffn-hidden-size 32 --seq-length 64
    --vocab-size 512 --make-vocab-size-divisible-by 128 --ddp-bucket-size 100000"""


def layout(ranks: int, expert_parallel: int, microbatches: int = 2) -> list[str]:
    """For the default scenario, whose microbatches have two sequences."""
    batch = 2 * microbatches * ranks
    return f"--ranks {ranks} --expert-model-parallel-size {expert_parallel} --global-batch-size {batch}".split()


# Whatever the script and the user say of these, the suite decides. So none of their folders is ever touched.
_OURS_TO_DECIDE = without(
    *GATHER["reuse"], *OVERLAP, *tagged(Tag.SIDE_EFFECTS, KINDS), "record", "exit-interval", "device"
)
_ALWAYS = "--deterministic-mode --use-distributed-optimizer --log-interval 1 --eval-iters 1 --split 3,1,0"


@dataclass(frozen=True)
class Scenario:
    stem: str
    tier: Tier
    script: Path
    sizes: tuple[str, ...] = ()  # what the suite adds to one of its own scripts
    custom: tuple[str, ...] = ()  # what the user adds: the script's arguments, then flags

    @property
    def name(self) -> str:
        return scenario_name(self.stem, self.custom)

    @property
    def is_default(self) -> bool:
        return self.script == SCENARIO and not self.custom

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in cases_of(self.tier)}

    @cached_property
    def spec(self) -> Spec:
        """In MXFP8, without the flags under test."""
        return self.job(self.mxfp8_flags).spec

    @cached_property
    def checks(self) -> list[Check]:
        return checks_of(self.tier)

    @cached_property
    def mxfp8_flags(self) -> list[str]:
        """A user's script keeps its element format and its routing."""
        own = self.job(["--bf16", "--fp8-recipe", "mxfp8"]).spec.precision.fp8
        flags = MXFP8 if self.script in (SCENARIO, GB200) else MXFP8[:-1]
        return [*flags, "--fp8-format", own or "e4m3"]

    def check(self) -> None:
        """Refuse, before any run, a script that could not show what the checks look for."""
        if empty := [name for name, part in split_corpus(self.spec).items() if not part.tokens]:
            raise InputError(f"{self.spec.data.path} has too few documents to give the {empty[0]} set one; add more")

    def job(self, flags: Sequence[object], data: Path | None = None) -> Job:
        """A few steps of the script, with its own schedule and precision, and more flags."""
        arguments, custom = split_arguments(self.custom)
        steps, timeline = STEPS, "--eval-interval 3 --save-interval 2"
        if self.tier == "gb200":
            steps, timeline = STEPS_AT_FULL_SIZE, "--eval-interval 2"
        corpus = ["--data-path", data] if data else ["--mock-data"] if self.script == SCENARIO else []
        words = [self.script, *arguments, *self.sizes, *corpus, *custom]
        words += [*_OURS_TO_DECIDE, *_ALWAYS.split(), *timeline.split(), *flags]
        environment = {} if self.script in (SCENARIO, GB200) else os.environ
        job = read_job(list(map(str, words)), environment)
        shortened = replace(job.spec.data, train_samples=steps * job.spec.data.global_batch)
        return replace(job, spec=replace(job.spec, data=shortened))

    def job_of(self, case: Case, flags: Sequence[object], data: Path | None) -> Job:
        precision = without("bf16", "fp8-format") if case.precision == "fp32" else self.mxfp8_flags
        return replace(
            self.job([*precision, *case.arm.flags, *case.more_flags, *flags], data),
            audited=True,
            with_oracle=case.with_oracle and not too_large_for_oracle(self.spec),
            watches_host=case.watches_host,
            labels={"scenario": self.name, "tier": self.tier, "case": case.name},
        )


def scenario_of(settings: Settings, tier: Tier) -> Scenario:
    custom = settings.words
    if tier == "gb200":
        if not settings.rehearsal:
            # Not auto, which would fall back to the emulation.
            return Scenario("gb200", tier, GB200, ("--mxfp8-backend", "te"))
        # A rank has one GPU, so more than four do not help.
        wide = sum(gpu.memory_bytes for gpu in visible_gpus()[:4]) >= _WIDE_BYTES
        sizes = tuple((_WIDE if wide else _NARROW).split())
        return Scenario("rehearsal", tier, GB200, sizes, () if settings.launch else custom)
    if settings.launch:
        custom += ("--ranks", str(settings.ranks)) if settings.ranks else ()
        return Scenario(f"script-{settings.launch.stem}", tier, settings.launch.absolute(), custom=custom)
    # With four ranks or more, experts are both split and replicated.
    ranks = settings.ranks or 4
    sizes = tuple(layout(ranks, 2 - ranks % 2))
    return Scenario("default" if ranks == 4 else f"default{ranks}", tier, SCENARIO, sizes, custom)
