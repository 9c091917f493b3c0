"""Megatron's own training loop, on its mock data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import fetch, job_of
from benchmarks.plain_megatron.runs import run_plainly
from benchmarks.speed.clock import WARM_UP
from reftrain.config.flags import Flags, without

RELEASE = "0.21.0"


def measure(arguments: Sequence[str], steps: int, folder: Path) -> dict[str, Any]:
    """`arguments` are a launch file and flags. Only `train_step` is timed, so Megatron's logging is not."""
    megatron = fetch(RELEASE)
    job = job_of(arguments, megatron)
    schedule = ["--train-iters", str(WARM_UP + steps), "--lr", "3.9e-7"]  # where the job's warm-up starts
    flags = Flags(job.words, [*without("save"), *schedule]).words()
    (phases,) = run_plainly(megatron, job, flags, folder / "megatron")
    timed = [phase for phase in phases if phase["name"] == "step"][WARM_UP:]
    return {
        "ms": [step["ms"] for step in timed],
        "mib": max(step["peak_bytes"] for step in timed) / 2**20,
        "loss": timed[-1]["loss"],
        "profile": [],
    }
