"""Starts a job's ranks on this machine. They share its GPUs if there are too few."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import reftrain
from reftrain.runner.leases import visible_gpus
from reftrain.runner.ranks import local_ranks
from reftrain.runner.supervisor import Supervisor, start_command
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.rank.main import Command, observer_in
from reftrain.subjects.megatron.rank.start import environment_with, native_command
from reftrain.subjects.megatron.releases.sources import Source, cache_folder

_TIMEOUT_SECONDS = 300
Phases = list[dict[str, Any]]


def run_plainly(megatron: Source, job: TracedJob, flags: Sequence[str], folder: Path) -> list[Phases]:
    """Each rank's loads and steps. `flags` are the job's words, with whatever the caller has changed."""
    folder.mkdir(parents=True, exist_ok=True)
    command = Command(str(job.entry), flags, [partial(observer_in, Path(__file__).with_name("rank.py"))])
    start = partial(start_command, native_command(command, folder, folder, cache_folder()))
    environment = environment_with(
        [megatron.folder, Path(reftrain.__file__).parents[1]], job.environment, cache_folder()
    )
    with local_ranks(job.ranks, len(visible_gpus())) as ranks, Supervisor(folder, _TIMEOUT_SECONDS) as supervisor:
        supervisor.start(start, {name: own | environment for name, own in ranks.items()})
        supervisor.wait()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(job.ranks)]
