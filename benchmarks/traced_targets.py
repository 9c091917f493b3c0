"""Times `reftrain explain --megatron`, and compares its load peaks with those of the bug report.

    python -m benchmarks.traced_targets report CHECKOUT_OF_0.14     the report's four resume rows, and the load fix
    python -m benchmarks.traced_targets time LAUNCH_FILE SOURCE     seconds and memory, with no trace in the cache

It needs psutil. The memory is the largest sum of proportional set sizes, so that shared pages count once.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import parser_for
from reftrain.subjects.megatron.releases.sources import cache_folder
from reftrain.subjects.scenarios import GB200

EXPLAIN = [sys.executable, "-m", "reftrain", "explain"]
REPORTED = {"resume-off": 60_718, "resume-on": 65_063}
NO_OVERLAP = ["--without", "overlap-grad-reduce", "--without", "overlap-param-gather"]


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


def proportional_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def timed(launch_file: str, source: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for kept in ("packages", "bytecode", "dataset-helpers"):
            (cache_folder() / kept).mkdir(parents=True, exist_ok=True)
            Path(cache, kept).symlink_to(cache_folder() / kept)
        start, most = time.monotonic(), 0
        process = psutil.Popen(
            [*EXPLAIN, launch_file, "--megatron", source], env=os.environ | {"REFTRAIN_CACHE": cache}
        )
        while process.poll() is None:
            most = max(most, proportional_bytes(process))
            time.sleep(1)
    print(f"\n{time.monotonic() - start:.0f} s on {len(os.sched_getaffinity(0))} cores, {most / 1e9:.1f} GB")


def main() -> None:
    parser = parser_for(__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("report").add_argument("checkout", metavar="CHECKOUT_OF_0.14")
    timing = actions.add_parser("time")
    timing.add_argument("launch_file", metavar="LAUNCH_FILE")
    timing.add_argument("source", metavar="SOURCE")
    options = parser.parse_args()
    if options.action == "report":
        report(options.checkout)
    else:
        timed(options.launch_file, options.source)


if __name__ == "__main__":
    main()
