"""Times cases of the suite, and the same jobs as `reftrain train` runs them. The difference is what the suite costs.

    python -m benchmarks.watching [--tier cpu|gpu]

docs/measurements.md has the figures.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.common import parser_for
from reftrain.runner.settings import Settings
from reftrain.subjects.reference.cases import BASELINE
from reftrain.subjects.reference.start import prepare
from reftrain.subjects.reference.subject import Reference

CASES = ("scratch-off-overlap", "scratch-on", "scratch-reuse", "scratch-reuse-overlap")


def seconds_watched(subject: Reference, name: str) -> float:
    started = time.monotonic()
    subject[name]
    return time.monotonic() - started


def seconds_alone(subject: Reference, name: str) -> float:
    """It evaluates and saves as the case does, and has a memory meter. It has no audit, record or snapshots."""
    folder = subject.root / f"{name}-alone"
    flags = ["--device", subject.device, "--save", folder]
    job = subject.scenario.job_of(subject.cases[name], flags, subject.root / "corpus")
    started = time.monotonic()
    subject.runs.launch(prepare(replace(job, audited=False)), job.spec.parallel.ranks, subject.device, folder)
    return time.monotonic() - started


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tier", choices=("cpu", "gpu"), default="cpu")
    tier = parser.parse_args().tier
    with tempfile.TemporaryDirectory() as folder:
        subject = Reference(Path(folder), tier, Settings())
        subject[BASELINE]  # not timed: it waits for the imports, and compiles kernels
        times = [(seconds_watched(subject, name), seconds_alone(subject, name)) for name in CASES]
    for name, (watched, alone) in zip(CASES, times, strict=True):
        print(f"{name:22} {watched:5.2f} s, and {alone:5.2f} s without the suite")


if __name__ == "__main__":
    main()
