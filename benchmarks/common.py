"""The benchmarks' set-up: arguments, fetching, tracing, judging and tables."""

import argparse
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import yaml

from reftrain.checks.plan import Check
from reftrain.checks.verdict import Verdict
from reftrain.errors import RunError
from reftrain.report.terminal import showing_progress
from reftrain.report.text import aligned
from reftrain.subjects.megatron.fit.job import TracedJob, read_job
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.fit.traces import Outcome, Trace
from reftrain.subjects.megatron.job.launch import launch_from_arguments
from reftrain.subjects.megatron.releases.sources import (
    Source,
    linear_attention_path,
    megatron_source,
    optimizers_path,
    python_path,
    transformer_engine_source,
)
from reftrain.subjects.megatron.suite.subject import Megatron


def parser_for(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_table(rows: list[list[str]], labels: int) -> None:
    """The first `labels` columns are words, and the others figures."""
    print("\n".join(aligned(rows, labels=labels)), flush=True)


def fetch(source: str | Path) -> Source:
    """A Megatron, by its folder or its release number."""
    return megatron_source(str(source), print)


def job_of(arguments: Sequence[str], megatron: Source) -> TracedJob:
    return read_job(*launch_from_arguments(arguments, {}), megatron)


def scratch_and_resumed(job: TracedJob, title: str, stage: int) -> list[Trace]:
    scratch = job.trace(title, stage, gathers=job.gathers)
    return [scratch, job.trace(title, stage, gathers=job.gathers, saver=scratch)]


def run_traces(
    megatron: Source, gpu: str, traces: list[Trace], *, engine: str | None = None, optimizer: str = "adam"
) -> list[Outcome]:
    """Megatron is imported once for all of them. `engine` is a Transformer Engine other than the release's own."""
    folders = python_path(megatron, transformer_engine_source(engine, megatron, print), print, async_save=True)
    folders += optimizers_path(optimizer, print) + linear_attention_path(megatron, print)
    with Tracing(folders, gpu, {}) as tracing, showing_progress(gpu, len(traces)) as show:
        return tracing.run(traces, show)


def is_training_test(config: Path) -> bool:
    test = yaml.safe_load(config.read_text())
    return bool(test.get("MODEL_ARGS")) and test.get("MODE", "pretraining") == "pretraining"


@cache
def _ranks_by_test(checkout: Path, gpu: str) -> dict[str, int]:
    ranks = {}
    for file in sorted(checkout.glob(f"tests/test_utils/recipes/{gpu}/*.yaml")):
        recipe = yaml.safe_load(file.read_text())
        for product in recipe.get("products") or []:
            for test in product.get("test_case", []):
                ranks[test] = int(recipe["spec"].get("nodes", 1)) * int(recipe["spec"].get("gpus", 8))
    return ranks


def ranks_of_test(checkout: Path, test: str, *gpus: str) -> int:
    """Of one of Megatron's functional tests, on the first of these GPUs that it is run on."""
    listed = (_ranks_by_test(checkout, gpu).get(test) for gpu in gpus)
    return next(filter(None, listed), 4 if test.endswith("_1node") else 8)


def golden_files(checkout: Path, gpu: str, kinds: Sequence[str] = ("gpt", "moe")) -> list[Path]:
    """Of Megatron's functional tests."""
    cases = checkout / "tests/functional_tests/test_cases"
    return sorted(path for kind in kinds for path in cases.glob(f"{kind}/*/golden_values_dev_dgx_{gpu}.json"))


def golden_bytes(file: Path, name: str) -> dict[int, int]:
    """By step."""
    values = json.loads(file.read_text()).get(name, {}).get("values", {})
    return {int(step): int(value) for step, value in values.items() if value != "nan"}


def verdict_of(megatron: Megatron, check: Check) -> Verdict:
    try:
        return megatron.judge(check)
    except RunError as error:
        return Verdict("no verdict", [str(error)])
