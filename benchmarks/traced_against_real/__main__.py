"""Measures eight jobs on a GPU, from scratch and resumed, and compares their peaks with their traces.

    python -m benchmarks.traced_against_real measure FILE CHECKOUT_OF_0.14      # on a Hopper GPU
    python -m benchmarks.traced_against_real compare FILE CHECKOUT_OF_0.14      # anywhere

FILE is the JSON that the first writes and the second reads. The jobs run side by side, each with the real router.

Verdicts have other jobs: twelve that each have an H100 to themselves, and six in 3% more and less than their budget.

    python -m benchmarks.traced_against_real predict FILE                       # anywhere, and first
    python -m benchmarks.traced_against_real run FILE                           # on an idle H100, until none is left
    python -m benchmarks.traced_against_real judge FILE                         # anywhere
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.common import fetch, job_of, parser_for, print_table, run_traces, scratch_and_resumed
from benchmarks.plain_megatron.runs import Phases, run_plainly
from benchmarks.traced_against_real import verdicts
from benchmarks.traced_against_real.jobs import JOBS
from reftrain.config.flags import Flags, without
from reftrain.errors import RunError
from reftrain.record.model import mib
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.fit.traces import STEPS
from reftrain.subjects.megatron.releases.sources import Source

TOLERANCE = 0.05
FIGURES = [("scratch", "step"), ("resumed", "load"), ("resumed", "step")]


def named_job(name: str, checkout: str) -> tuple[Source, TracedJob]:
    release, flags = JOBS[name]
    megatron = fetch(checkout if release == "0.14" else release)
    return megatron, job_of(flags.split(), megatron)


def measure(name: str, checkout: str) -> dict[str, list[Phases]]:
    """With the whole batch, which a trace shortens."""
    megatron, job = named_job(name, checkout)
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = f"{folder}/checkpoints"
        loading = [*without("save"), "--load", checkpoints, *(["--finetune"] if job.fine_tunes else [])]
        try:
            for start, more in {"scratch": ["--save", checkpoints], "resumed": loading}.items():
                flags = Flags(job.words, [*more, "--exit-interval", str(STEPS)]).words()
                runs[start] = run_plainly(megatron, job, flags, Path(folder, start))
        except RunError as error:
            print(f"{name} broke: {error}", flush=True)
    return runs


def measure_all(jobs: list[str], checkout: str, file: Path) -> None:
    measured: dict[str, Any] = {"transformer_engine": metadata.version("transformer_engine"), "jobs": {}}
    with ThreadPoolExecutor(len(JOBS)) as pool:
        names = {pool.submit(measure, name, checkout): name for name in jobs}
        for done in as_completed(names):
            measured["jobs"][names[done]] = done.result()
            file.write_text(json.dumps(measured))


def traced_peaks(name: str, checkout: str, engine: str) -> dict[tuple[str, str], int]:
    """Each is the highest of any rank."""
    megatron, job = named_job(name, checkout)
    traces = [trace for stage in range(job.stages) for trace in scratch_and_resumed(job, name, stage)]
    outcomes = run_traces(megatron, "h100", traces, engine=engine)
    peaks: dict[tuple[str, str], int] = {}
    for start, outcome in zip(["scratch", "resumed"] * job.stages, outcomes, strict=True):
        if outcome.footprint is None:
            raise RunError(f"{name} has no trace: {outcome.failure or outcome.unrecognized}")
        for phase in outcome.footprint.phases:
            peaks[start, phase.name] = max(phase.peak_bytes, peaks.get((start, phase.name), 0))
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
    print_table(rows, labels=2)
    print(f"Within {TOLERANCE:.0%}: {sum(abs(error) <= TOLERANCE for error in errors)} of {len(errors)}")


def main() -> None:
    parser = parser_for(__doc__)
    subparsers = parser.add_subparsers(dest="action", required=True)
    actions = {name: subparsers.add_parser(name) for name in ("measure", "compare", "predict", "run", "judge")}
    for action in actions.values():
        action.add_argument("file", type=Path, metavar="FILE")
    for name in ("measure", "compare"):
        actions[name].add_argument("checkout", metavar="CHECKOUT_OF_0.14")
    actions["measure"].add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB")
    actions["predict"].add_argument(
        "--transformer-engine", default="2.12.0", help="the GPU machine's (default: 2.12.0)"
    )
    actions["run"].add_argument("--minutes", type=float, default=7, help="start no job after these (default: 7)")
    options = parser.parse_args()
    match options.action:
        case "measure":
            measure_all(options.only, options.checkout, options.file)
        case "compare":
            compare(json.loads(options.file.read_text()), options.checkout)
        case "predict":
            verdicts.predict(options.file, options.transformer_engine)
        case "run":
            verdicts.run(options.file, options.minutes)
        case "judge":
            verdicts.judge(options.file)


if __name__ == "__main__":
    main()
