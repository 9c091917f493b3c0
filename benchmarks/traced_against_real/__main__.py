"""Measures eight jobs on a GPU, from scratch and resumed, and compares their peaks with their traces.

    python -m benchmarks.traced_against_real measure FILE CHECKOUT_OF_0.14      # on a Hopper GPU
    python -m benchmarks.traced_against_real compare FILE CHECKOUT_OF_0.14      # anywhere

FILE is the JSON that the first writes and the second reads. The jobs run side by side, each with the real router.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.plain_megatron.runs import Phases, run_plainly
from benchmarks.traced_against_real.jobs import JOBS
from reftrain.config.flags import Flags, without
from reftrain.errors import RunError
from reftrain.record.model import mib
from reftrain.report.progress import showing_progress
from reftrain.report.text import aligned
from reftrain.subjects.megatron.fit.job import TracedJob, read_job
from reftrain.subjects.megatron.fit.orders import STEPS
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.job.launch import launch_from_arguments
from reftrain.subjects.megatron.releases.sources import Source, megatron_source, python_path, transformer_engine_source

TOLERANCE = 0.05
FIGURES = [("scratch", "step"), ("resumed", "load"), ("resumed", "step")]


def job_of(name: str, checkout: str) -> tuple[Source, TracedJob]:
    release, flags = JOBS[name]
    megatron = megatron_source(checkout if release == "0.14" else release, print)
    return megatron, read_job(*launch_from_arguments(flags.split(), {}), megatron)


def measure(name: str, checkout: str) -> dict[str, list[Phases]]:
    """With the whole batch, which a trace shortens."""
    megatron, job = job_of(name, checkout)
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = f"{folder}/checkpoints"
        loading = [*without("save"), "--load", checkpoints, *(["--finetune"] if job.fine_tunes else [])]
        try:
            for start, more in {"scratch": ["--save", checkpoints], "resumed": loading}.items():
                flags = Flags(job.words, [*more, "--exit-interval", str(STEPS)], refusal=None).words()
                runs[start] = run_plainly(megatron, job, flags, Path(folder, start))
        except RunError as error:
            print(f"{name} broke: {error}", flush=True)
    return runs


def traced_peaks(name: str, checkout: str, engine: str) -> dict[tuple[str, str], int]:
    """Each is the highest of any rank."""
    megatron, job = job_of(name, checkout)
    folders = python_path(megatron, transformer_engine_source(engine, megatron, print), print)
    traces = []
    for stage in range(job.stages):
        scratch = job.trace("scratch", stage, gathers=job.gathers)
        traces += [scratch, job.trace("resumed", stage, gathers=job.gathers, saver=scratch)]
    with Tracing(folders, "h100", {}) as tracing, showing_progress(name, len(traces)) as show:
        outcomes = tracing.run(traces, show)
    peaks: dict[tuple[str, str], int] = {}
    for trace, outcome in zip(traces, outcomes, strict=True):
        if outcome.footprint is None:
            raise RunError(f"{name} has no trace: {outcome.failure or outcome.unrecognized}")
        for phase in outcome.footprint.phases:
            peaks[trace.title, phase.name] = max(phase.peak_bytes, peaks.get((trace.title, phase.name), 0))
    return peaks


def compare(measured: dict[str, Any], checkout: str) -> None:
    rows, errors = [["Job", "Peak", "Measured MiB", "Traced MiB", "Error"]], []
    for name in JOBS:
        runs = measured["jobs"].get(name, {})
        traced = traced_peaks(name, checkout, measured["transformer_engine"])
        for start, kind in FIGURES:
            peaks = [phase["peak_bytes"] for rank in runs.get(start, []) for phase in rank if phase["name"] == kind]
            real = max(peaks, default=None)
            errors.append(traced[start, kind] / real - 1 if real else float("nan"))
            rows.append([name, f"{kind}, {start}", mib(real, 0), mib(traced[start, kind], 0), f"{errors[-1]:+.1%}"])
    print("\n".join(aligned(rows, labels=2)))
    print(f"Within {TOLERANCE:.0%}: {sum(abs(error) <= TOLERANCE for error in errors)} of {len(errors)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "compare"])
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("checkout", metavar="CHECKOUT_OF_0.14")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB", help="measure only these")
    options = parser.parse_args()
    if options.action == "compare":
        compare(json.loads(options.file.read_text()), options.checkout)
        return
    measured: dict[str, Any] = {"transformer_engine": metadata.version("transformer_engine"), "jobs": {}}
    with ThreadPoolExecutor(len(JOBS)) as pool:
        names = {pool.submit(measure, name, options.checkout): name for name in options.only}
        for done in as_completed(names):
            measured["jobs"][names[done]] = done.result()
            options.file.write_text(json.dumps(measured))


if __name__ == "__main__":
    main()
