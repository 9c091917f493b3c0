"""Most benchmarks need a GPU, a checkout or minutes, so this only sees that each still starts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = [path for path in (ROOT / "benchmarks").rglob("*.py") if '__name__ == "__main__"' in path.read_text()]
NAMES = sorted(path.relative_to(ROOT).parts[1].removesuffix(".py") for path in PROGRAMS)


def benchmark(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_imports_and_parses_its_arguments(name):
    said = benchmark(name, "--help")
    assert said.startswith("usage: ")
    assert f"python -m benchmarks.{name}" in said


def test_the_manual_names_every_benchmark_and_no_other():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert sorted(set(re.findall(r"-m benchmarks\.(\w+)", manual))) == NAMES


def test_the_shared_set_up_traces_a_job_and_its_load():
    said = benchmark("traced_features", "0.21.0", "dense")
    assert re.search(r"(?m)^dense +[\d,]+ +[\d,]+$", said), said
