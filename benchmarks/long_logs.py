"""Times `reftrain compare` on two logs of a given size, made by continuing two recorded runs.

python benchmarks/long_logs.py MEGABYTES
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "tests" / "data" / "megatron-0.14"


def write_log(arm: str, size: int, path: Path) -> int:
    """Nothing but iteration lines, which cost the most to read. Returns their number."""
    recorded = (RECORDED / arm / "stdout.log").read_text().replace("after 1 iterations", "after 2 iterations")
    line = next(line for line in recorded.splitlines(keepends=True) if "consumed samples" in line)
    before, after = line.split(f"{1:8d}/")
    steps = range(1, size // len(line) + 1)
    with path.open("w") as log:
        log.write(recorded[: recorded.index(line)])
        log.writelines(f"{before}{step:8d}/{after}" for step in steps)
        log.write("[after training is done]\n")
    return len(steps)


def main(megabytes: int) -> None:
    command = [sys.executable, "-m", "reftrain", "compare"]
    with tempfile.TemporaryDirectory() as folder:
        for arm in ("scratch-off", "scratch-on"):
            steps = write_log(arm, megabytes * 10**6, Path(folder, arm))
            command += [f"--{arm}", str(Path(folder, arm))]
        subprocess.run([*command, "--report", folder], check=True, stdout=subprocess.DEVNULL)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"two logs of {steps:,} steps: {used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    main(int(sys.argv[1]))
