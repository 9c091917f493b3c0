"""CPU time and peak resident memory at a usual size and at ten times that size.

    python -m benchmarks.ten_times

Each command is one process on one thread, so the figures hold on a busy machine. The logs take 2 GB of temporary disk.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import parser_for, print_table
from reftrain.subjects.scenarios import GB200, SCENARIO

# As under torchrun, so that the only rank is the process being measured.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
TRAIN = "train --device cpu --bf16 --fp8-format e4m3 --fp8-param-gather"
RECORDED = Path(__file__).parents[1] / "tests" / "data" / "megatron-0.14"


def write_log(arm: str, size: int, path: Path) -> None:
    """Continues a recorded run with nothing but iteration lines, which cost the most to read."""
    recorded = (RECORDED / arm / "stdout.log").read_text().replace("after 1 iterations", "after 2 iterations")
    line = next(line for line in recorded.splitlines(keepends=True) if "consumed samples" in line)
    before, after = line.split(f"{1:8d}/")
    steps = range(1, size // len(line) + 1)
    with path.open("w") as log:
        log.write(recorded[: recorded.index(line)])
        log.writelines(f"{before}{step:8d}/{after}" for step in steps)
        log.write("[after training is done]\n")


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
    print_table(rows, labels=1)


if __name__ == "__main__":
    parser_for(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
