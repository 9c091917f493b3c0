"""CPU time and peak resident memory at a usual size and at ten times that size.

    python benchmarks/ten_times.py

Each command is one process on one thread, so the figures hold on a busy machine. The logs take 2 GB of temporary disk.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from long_logs import write_log

from reftrain.report.text import aligned
from reftrain.subjects.scenarios import GB200, SCENARIO

# As under torchrun, so that the only rank is the process being measured.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
TRAIN = "train --device cpu --bf16 --fp8-format e4m3 --fp8-param-gather"


def measure(arguments: str, folder: Path) -> list[str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (ONE_RANK if arguments.startswith("train") else {})
    command = [sys.executable, "-m", "reftrain", *arguments.split()]
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: reftrain {arguments}")
    return [f"{used.ru_utime + used.ru_stime:.1f}", f"{used.ru_maxrss / 1024:,.0f}"]


def main(folder: Path) -> None:
    (folder / "gb200.sh").symlink_to(GB200)
    (folder / "scenario.sh").symlink_to(SCENARIO)

    def on_logs(arguments: str) -> Callable[[int], str]:
        def written(megabytes: int) -> str:
            for arm in ("off", "on"):
                write_log(f"scratch-{arm}", megabytes * 10**6, folder / arm)
            return arguments

        return written

    cases: dict[str, tuple[int, Callable[[int], str]]] = {
        "train, steps": (100, f"{TRAIN} --train-iters {{}}".format),
        "train, layers": (2, f"{TRAIN} --train-iters 100 --num-layers {{}}".format),
        "explain, layers": (2, "explain scenario.sh --num-layers {}".format),
        "explain Megatron, layers": (8, "explain gb200.sh --trainer megatron-0.14 --num-layers {}".format),
        "compare, MB a log": (100, on_logs("compare --scratch-off off --scratch-on on --report report")),
        "a log as launch file, MB": (100, on_logs("explain on --trainer megatron-0.14")),
    }
    rows = [["", *["Size", "CPU s", "Peak MiB"] * 2]]
    for name, (usual, arguments) in cases.items():
        sizes = usual, 10 * usual
        rows.append([name, *(cell for size in sizes for cell in (f"{size:,}", *measure(arguments(size), folder)))])
    print("\n".join(aligned(rows, labels=1)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
