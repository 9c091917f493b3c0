"""How long users wait: each command, and each way to run the suite, on a small and a large input.

    python -m benchmarks.waiting [PATTERN] [--against REVISION] [--small]

An earlier revision of reftrain runs each command just before this one does, in the same environment. No trace is
cached, but Megatron's packages and bytecode are. Everything takes over an hour, and 2 GB of temporary disk.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

from packaging.requirements import Requirement

from benchmarks.common import parser_for, print_table
from reftrain.subjects.megatron.releases.sources import cache_folder
from reftrain.subjects.scenarios import GB200, SCENARIO

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"
LINKED = (GB200, SCENARIO, ROOT / "benchmarks/deepseek_v3.sh", DATA / "cases/gpt-delayed.sh", ROOT / "baselines")
# As under torchrun, so that the only rank is the process being measured.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
TRAIN = "reftrain train --device cpu --bf16 --fp8-format e4m3 --fp8-param-gather"
SUITE = "pytest --pyargs reftrain.conformance -m cpu -q --basetemp=runs"
ON_MEGATRON = f"{SUITE} --reftrain-megatron=0.21.0"
# A command for `python -m`, and what takes the place of {} in it: the small input, and the large one.
COMMANDS = {
    "train, steps": (f"{TRAIN} --train-iters {{}}", "100", "1000"),
    "train, layers": (f"{TRAIN} --train-iters 100 --num-layers {{}}", "2", "20"),
    "data build, MB": ("reftrain data build text-{}.txt --document line --output corpus", "10", "100"),
    "explain, layers": ("reftrain explain scenario.sh --num-layers {}", "2", "20"),
    "explain --trainer, layers": ("reftrain explain gb200.sh --trainer megatron-0.14 --num-layers {}", "8", "80"),
    "explain --trainer, MB of log": ("reftrain explain on-{}.log --trainer megatron-0.14", "100", "1000"),
    "explain --megatron": ("reftrain explain {} --megatron 0.21.0", "gb200.sh", "deepseek_v3.sh"),
    "compare, MB a log": ("reftrain compare --scratch-off off-{0}.log --scratch-on on-{0}.log", "100", "1000"),
    "baselines diff, cases": ("reftrain baselines diff {}", "scratch-off", "*"),
    "suite, layers": (f"{SUITE} --reftrain-flags=--num-layers={{}}", "2", "8"),
    "suite, workers": (f"{SUITE} -n {{}}", "0", "2"),
    "suite on Megatron, workers": (f"{ON_MEGATRON} -n {{}}", "0", "2"),
    "suite on a script": (f"{ON_MEGATRON} --reftrain-launch={{}}", "gpt-delayed.sh", "deepseek_v3.sh"),
    "suite against a base, tests": (f"{ON_MEGATRON} --reftrain-against=0.21.0 -k {{}}", "pair", "test"),
}


def write_log(path: Path, arm: str, size: int) -> None:
    """Continues a recorded run with nothing but iteration lines, which cost the most to read."""
    recorded = (DATA / f"megatron-0.14/scratch-{arm}/stdout.log").read_text()
    recorded = recorded.replace("after 1 iterations", "after 2 iterations")
    line = next(line for line in recorded.splitlines(keepends=True) if "consumed samples" in line)
    before, after = line.split(f"{1:8d}/")
    with path.open("w") as log:
        log.write(recorded[: recorded.index(line)])
        log.writelines(f"{before}{step:8d}/{after}" for step in range(1, size // len(line) + 1))
        log.write("[after training is done]\n")


def write_text(path: Path, _: str, size: int) -> None:
    page = (ROOT / "README.md").read_text()
    with path.open("w") as text:
        text.writelines(repeat(page, size // len(page)))


WRITERS: dict[str, Callable[[Path, str, int], None]] = {"log": write_log, "txt": write_text}


def write_inputs(command: str, folder: Path) -> None:
    """Such as off-100.log, whose name gives its megabytes."""
    for found in re.finditer(r"(\w+)-(\d+)\.(log|txt)", command):
        if not (folder / found[0]).exists():
            WRITERS[found[3]](folder / found[0], found[1], int(found[2]) * 10**6)


def measure(command: str, reftrain: Path, folder: Path) -> list[str]:
    shutil.rmtree(folder / "cache/traces", ignore_errors=True)
    environment = os.environ | {"PYTHONPATH": str(reftrain), "REFTRAIN_CACHE": str(folder / "cache")}
    environment |= ONE_RANK if command.startswith(TRAIN) else {}
    started = time.monotonic()
    words = [sys.executable, "-m", *command.split()]
    process = subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    return [
        f"{time.monotonic() - started:.1f}",
        f"{used.ru_maxrss / 1024:,.0f}",
        str(os.waitstatus_to_exitcode(status)),
    ]


def _dependencies(reftrain: Path) -> set[str]:
    listed = tomllib.loads((reftrain / "pyproject.toml").read_text())["project"]["dependencies"]
    return {Requirement(line).name for line in listed}


def prepare(folder: Path, revision: str | None) -> list[Path]:
    """Gives the folders that hold the reftrains to time."""
    (folder / "cache").mkdir()
    for kept in ("packages", "bytecode", "dataset-helpers", "libraries"):
        (cache_folder() / kept).mkdir(parents=True, exist_ok=True)
        (folder / "cache" / kept).symlink_to(cache_folder() / kept)
    for file in LINKED:
        (folder / file.name).symlink_to(file)
    if not revision:
        return [ROOT]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "-C", ROOT, "archive", revision]))) as files:
        files.extractall(folder / revision, filter="data")
    if dropped := _dependencies(folder / revision) - _dependencies(ROOT):
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", folder / revision, *dropped], check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / revision / "reftrain"], check=True)
    return [folder / revision, ROOT]


def main(folder: Path) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows' names")
    parser.add_argument("--against", metavar="REVISION")
    parser.add_argument("--small", action="store_true", help="only the small inputs")
    options = parser.parse_args()
    reftrains = prepare(folder, options.against)
    rows = [["", "Input", *[f"{options.against}: s", "MiB", "Exit"] * bool(options.against), "Now: s", "MiB", "Exit"]]
    for name, (command, *inputs) in COMMANDS.items():
        for given in inputs[: 1 if options.small else 2] if re.search(options.pattern, name) else ():
            write_inputs(command.format(given), folder)
            rows.append(
                [name, given, *(cell for one in reftrains for cell in measure(command.format(given), one, folder))]
            )
            print(*rows[-1], sep="\t", file=sys.stderr)
    print_table(rows, labels=2)
    print("MiB are the largest process's, and at least this one's. The suite exits with 1 on stock Megatron.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
