"""Times `reftrain explain --megatron`, and compares its peaks with those of the bug report and of an H100.

    python -m benchmarks.traced_targets report CHECKOUT_OF_0.14     the report's four resume rows, and the load fix
    python -m benchmarks.traced_targets time FILE SOURCE [FLAGS]    seconds and memory, with no trace in the cache
    python -m benchmarks.traced_targets reserved CHECKOUT           peaks beside an H100's, at d98e8a6

It needs psutil. The memory is the largest sum of proportional set sizes, so that shared pages count once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import fetch, job_of, parser_for, print_table, run_traces
from reftrain.subjects.megatron.fit.allocator import replay
from reftrain.subjects.megatron.releases.sources import cache_folder
from reftrain.subjects.scenarios import GB200

EXPLAIN = [sys.executable, "-m", "reftrain", "explain"]
REPORTED = {"resume-off": 60_718, "resume-on": 65_063}
NO_OVERLAP = ["--without", "overlap-grad-reduce", "--without", "overlap-param-gather"]
JOBS = Path(__file__).parents[1] / "tests/data/allocator"
EXPANDABLE = "expandable_segments:True"
# In MiB, on rank 0 of six steps with Transformer Engine 2.12: the H100's total less what lay outside the allocator,
# and max_memory_reserved() by the allocator's settings. None stands for running out of memory.
H100 = 81_079
MEASURED: dict[str, tuple[int, dict[str, int | None]]] = {
    "edge-dense": (H100 - 2_882, {"": None}),
    "near-dense": (H100 - 2_882, {"": 74_790}),
    "dense-small": (H100 - 2_882, {"": 11_646, EXPANDABLE: 11_524}),
    "dense-pp": (H100 - 1_900, {"": 6_728, EXPANDABLE: 6_244}),
    "moe-fp8-ep": (H100 - 3_218, {"": 7_068, EXPANDABLE: 6_820}),
    "deterministic": (H100 - 2_818, {"": 20_728}),
    "gelu": (H100 - 2_882, {"": 4_306}),
}
ALLOCATED = {
    "near-dense": 67_775,
    "dense-small": 10_800,
    "dense-pp": 5_982,
    "moe-fp8-ep": 6_288,
    "deterministic": 12_008,
    "gelu": 3_643,
}


def arms(source: str, *more: str) -> dict[str, Any]:
    output = subprocess.run(
        [*EXPLAIN, str(GB200), "--megatron", source, "--json", *more], stdout=subprocess.PIPE, check=True
    )
    return dict(json.loads(output.stdout)["arms"])


def report(checkout: str) -> None:
    for overlap, flags in (("on", []), ("off", NO_OVERLAP)):
        traced = arms(checkout, *flags)
        for name, reported in REPORTED.items():
            load = traced[name]["load_peak_bytes"] / 2**20
            print(f"{name}, overlap {overlap}: traced {load:,.1f}, reported {reported:,}")
    for source in (checkout, "0.21.0"):
        arm = arms(source, "--load-fix")["resume-on"]
        load, rest, peak = (arm[figure] / 2**20 for figure in ("load_peak_bytes", "resident_bytes", "peak_bytes"))
        print(f"{source} with the load fix: load {load:,.0f}, at rest {rest:,.0f}, the run's peak {peak:,.0f}")


def reserved(checkout: str) -> None:
    megatron = fetch(checkout)
    jobs = {name: job_of([str(JOBS / f"{name}.sh")], megatron) for name in MEASURED}
    traces = [job.trace(name, 0, gathers=job.gathers) for name, job in jobs.items()]
    rows = [["Job", "Peak", "Measured MiB", "Traced MiB", "Error"]]
    for name, outcome in zip(jobs, run_traces(megatron, "h100", traces, engine="2.12.0"), strict=True):
        if not (outcome.footprint and outcome.footprint.history):
            sys.exit(f"{name} was not traced: {outcome.failure}")
        unsaved = tuple(phase for phase in outcome.footprint.history.phases if phase.name != "save")
        if allocated := ALLOCATED.get(name):
            traced = max(phase.peak_bytes for phase in outcome.footprint.phases if phase.name != "save") / 2**20
            rows.append([name, "allocated", f"{allocated:,}", f"{traced:,.0f}", f"{traced / allocated - 1:+.1%}"])
        budget, peaks = MEASURED[name]
        for settings, measured in peaks.items():
            found = replay(replace(outcome.footprint.history, phases=unsaved, settings=(settings,)), budget << 20)
            replayed = found.reserved_bytes >> 20 if found.runs else None
            figures = [f"{peak:,}" if peak else "out of memory" for peak in (measured, replayed)]
            error = f"{replayed / measured - 1:+.1%}" if measured and replayed else ""
            rows.append([name, f"reserved {settings}", *figures, error])
    print_table(rows, labels=2)


class Usage:
    """Of a process and all that it starts, as far as a look every half second shows."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self._start = process, time.monotonic()
        self._cpu_seconds: dict[int, float] = {}
        self._most_bytes = 0

    def look(self) -> None:
        total = 0
        with suppress(psutil.Error):
            for member in (self._process, *self._process.children(recursive=True)):
                with suppress(psutil.Error):
                    self._cpu_seconds[member.pid] = sum(member.cpu_times()[:2])
                    total += member.memory_full_info().pss
        self._most_bytes = max(self._most_bytes, total)

    def __str__(self) -> str:
        seconds = f"{time.monotonic() - self._start:.0f} s on {len(os.sched_getaffinity(0))} cores"
        return f"{seconds}, {sum(self._cpu_seconds.values()):.0f} CPU-seconds, {self._most_bytes / 1e9:.1f} GB"


def timed(launch_file: str, source: str, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for kept in ("packages", "bytecode", "dataset-helpers"):
            (cache_folder() / kept).mkdir(parents=True, exist_ok=True)
            Path(cache, kept).symlink_to(cache_folder() / kept)
        answer, has_verdict = Path(cache, "answer"), False
        with answer.open("w") as output:
            command = [*EXPLAIN, launch_file, "--megatron", source, *flags]
            process = psutil.Popen(command, env=os.environ | {"REFTRAIN_CACHE": cache}, stdout=output)
        usage = Usage(process)
        while process.poll() is None:
            usage.look()
            if not has_verdict and (has_verdict := bool(answer.read_text())):
                print(f"{answer.read_text()}\nThe verdict: {usage}", flush=True)
            time.sleep(0.5)
    print(f"The whole answer, with status {process.returncode}: {usage}")


def main() -> None:
    parser = parser_for(__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("report").add_argument("checkout", metavar="CHECKOUT_OF_0.14")
    actions.add_parser("reserved").add_argument("checkout", metavar="CHECKOUT")
    timing = actions.add_parser("time")
    timing.add_argument("launch_file", metavar="FILE")
    timing.add_argument("source", metavar="SOURCE")
    timing.add_argument("flags", nargs=argparse.REMAINDER, metavar="FLAG")
    options = parser.parse_args()
    if options.action == "report":
        report(options.checkout)
    elif options.action == "reserved":
        reserved(options.checkout)
    else:
        timed(options.launch_file, options.source, options.flags)


if __name__ == "__main__":
    main()
