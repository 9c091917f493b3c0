"""The table of upstream bugs, which is in bugs.toml, and which of them a job meets."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version

from reftrain.checks.known_failures import Bug
from reftrain.config.flags import Flags
from reftrain.files import read_as
from reftrain.subjects.megatron.releases.known import release_of, series


@dataclass(frozen=True)
class Symptom:
    """bugs.toml explains the fields."""

    tests: str
    shows: str = ""
    bound: float | None = None
    unit: str = ""
    elsewhere: float = 0.0
    norm_bound: float = 3e-5
    follows: bool = False
    conditions: str = ""


@dataclass(frozen=True)
class Holding:
    """bugs.toml explains the fields."""

    phase: str
    lines: str
    size: str
    beyond: str = "nothing"


@dataclass(frozen=True)
class Row(Bug):
    line: str  # of Megatron, Transformer Engine or torch
    symptoms: tuple[Symptom, ...] = ()
    holds: tuple[Holding, ...] = ()

    def is_in(self, version: str, *, or_its_branch: bool = False) -> bool:
        """A branch takes a release's number long before that release's fixes, and calls itself 0.N.0."""
        major, minor = series(version)
        is_branch = Version(version).micro == 0 and Version(version) < Version(release_of(version).newest)
        has_the_fixes_of = major, minor - (or_its_branch and is_branch)
        spans = (span.split() for span in self.releases.split(", "))
        return any(
            series(span[0]) <= (major, minor) and (span[-1] == "on" or has_the_fixes_of <= series(span[-1]))
            for span in spans
        )


@cache
def table() -> dict[str, Row]:
    rows = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {name: read_as(Row, {"name": name, "link": "", **row}, name) for name, row in rows.items()}


def reads_as_a_known_crash(cause: str) -> bool:
    crashes = (bug for bug in table().values() if bug.harm == "crash")
    return any(re.search(symptom.shows, cause) for bug in crashes for symptom in bug.symptoms)


def facts_of(
    flags: Flags, version: str, gathered: str | None, *, ranks: int | None = None, torch: str | None = None
) -> dict[str, bool]:
    """Whatever a bug's conditions can name. `gathered` is the recipe, if the job gathers. `torch` is its version."""
    size, has_experts = flags.parallel_size, flags.has("num-experts")
    recipe = flags.value("fp8-recipe") if flags.has("fp8-format") else None
    groups_by_default = release_of(version).ungrouped_experts and not flags.has("no-moe-grouped-gemm")
    return {
        "gather": bool(gathered),
        "MXFP8": recipe == "mxfp8",
        "blockwise": recipe == "blockwise",
        "tensorwise": recipe == "tensorwise",
        "delayed scaling": recipe == "delayed",
        "bf16": flags.has("bf16"),
        "overlap": flags.has("overlap-param-gather"),
        "overlapped reductions": flags.has("overlap-grad-reduce"),
        "aligned reductions": flags.has("overlap-grad-reduce") and not flags.has("no-align-grad-reduce"),
        "a deferred embedding gradient": flags.has("defer-embedding-wgrad-compute"),
        "a save": flags.has("save"),
        "a reshardable save": flags.has("save") and flags.has("dist-ckpt-optim-fully-reshardable"),
        "a load": flags.has("load") or flags.has("pretrained-checkpoint"),
        "a streamed load": not flags.has("no-stream-ckpt-dequant"),
        "masters from the checkpoint": flags.has("load-main-params-from-ckpt"),
        "an evaluation": "eval-iters" in flags.doubts() or flags.get("eval-iters") != 0,
        "a check of hashes": flags.has("check-weight-hash-across-dp-replicas-interval"),
        "replicas": ranks != size("tensor-model") * size("pipeline-model"),  # over DP or CP; most jobs have them
        "TP": size("tensor-model") > 1,
        "SP": flags.has("sequence-parallel"),
        "PP": size("pipeline-model") > 1,
        "CP": size("context") > 1,
        "EP": size("expert-model") > 1,
        "ETP other than TP": has_experts and size("expert-tensor") != size("tensor-model"),
        "ETP": has_experts and size("expert-tensor") > 1,
        "optimizer instances": flags.get("num-distributed-optimizer-instances", 1) > 1,
        "the precision-aware optimizer": flags.has("use-precision-aware-optimizer"),
        "padded buckets": flags.has("ddp-pad-buckets-for-high-nccl-busbw"),
        "experts": has_experts,
        "grouped experts": has_experts and bool(flags.has("moe-grouped-gemm") or groups_by_default),
        "dense layers among experts": has_experts and flags.has("moe-layer-freq"),
        "expert bias": flags.has("moe-router-enable-expert-bias"),
        "seq_aux_loss": "seq_aux_loss" in flags.words_of("moe-router-load-balancing-type"),
        "latent attention": flags.has("multi-latent-attention"),
        "fused RoPE": not flags.has("no-rope-fusion") and not flags.has("enable-experimental"),
        "MTP": flags.has_mtp,
        "tied embeddings": flags.ties_embeddings,
        "biases": not flags.has("disable-bias-linear"),
        "a per-token loss": flags.has("calculate-per-token-loss"),
        "microbatches above 1": flags.words_of("micro-batch-size")[1:] != ["1"],
        "a recomputed MLP": "mlp" in flags.words_of("recompute-modules"),
        "full recomputation": "full" in flags.words_of("recompute-granularity"),
        "torch before 2.11": bool(re.match(r"2\.(\d|10)\.", torch or "")),
    }


def are_met(conditions: str, facts: dict[str, bool]) -> bool:
    clauses = [clause.split(" or ") for clause in conditions.split(", ") if clause]
    return all(any(facts[fact.removeprefix("no ")] != fact.startswith("no ") for fact in clause) for clause in clauses)


def warnings_for(flags: Flags, version: str, *, gathered: str | None, ranks: int) -> list[str]:
    """Of the bugs that give wrong values or crash. `gathered` is the recipe, if the job gathers."""
    major, minor = series(version)
    facts = facts_of(flags, version, gathered, ranks=ranks)
    return [
        f"In stock Megatron {major}.{minor}, with {bug.needs}: {bug.effect} (bug {bug.name} in docs/verdicts.md)."
        for bug in table().values()
        if bug.harm in ("values", "crash") and bug.is_in(version) and are_met(bug.conditions, facts)
    ]
