"""Starts a job's ranks on this machine. They share its GPUs if there are too few."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from reftrain.runner.commands import local_ranks, run_processes, start_command
from reftrain.runner.leases import visible_gpus
from reftrain.subjects.megatron.cache import cache_folder, environment_with
from reftrain.subjects.megatron.sources import Source
from reftrain.subjects.megatron.trace.job import TracedJob

_TIMEOUT_SECONDS = 300
Phases = list[dict[str, Any]]


def run_plainly(megatron: Source, job: TracedJob, flags: Sequence[str], folder: Path) -> list[Phases]:
    """Each rank's loads and steps. `flags` are the job's words, with whatever the caller has changed."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.plain_megatron.rank", str(folder), str(job.entry), *flags]
    environment = environment_with([megatron.folder], job.environment, cache_folder())
    with local_ranks(job.ranks, len(visible_gpus())) as ranks:
        environments = {name: own | environment for name, own in ranks.items()}
        run_processes(partial(start_command, command), environments, folder, _TIMEOUT_SECONDS)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(job.ranks)]
