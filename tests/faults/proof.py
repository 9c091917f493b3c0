"""Runs the whole plan on every planted fault, and on the unmodified trainer under many seeds.

    python -m tests.faults.proof faults    rewrites the table in docs/faults.md
    python -m tests.faults.proof seeds

Baselines play no part. Either command exits 1 if a fault is missed or an alarm is false.
"""

import argparse
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from reftrain.checks.oracle import TOLERANCES
from reftrain.files import write_text
from reftrain.suite.matrix import Matrix
from reftrain.suite.plan import CHECKS
from reftrain.suite.settings import Settings
from tests.faults import FAULTS

PAGE = Path(__file__).parents[2] / "docs/faults.md"
LOSS_TOLERANCE = 0.05


def failures(matrix):
    verdicts = ((judgement, judgement(matrix.__getitem__)) for judgement in matrix.scenario.judgements)
    return [(judgement, verdict) for judgement, verdict in verdicts if not verdict.passed]


def worst_loss_error(clean, faulty):
    """Over every training and evaluation loss of every case."""
    losses = (
        [one.lm_loss for case in matrix.scenario.cases for one in (*matrix[case].steps, *matrix[case].evaluations)]
        for matrix in (clean, faulty)
    )
    return max(abs(found / due - 1) for due, found in zip(*losses, strict=True))


def prove_faults(folder):
    clean, rows, missed = Matrix(folder / "clean", "cpu", Settings()), [], 0
    if alarms := failures(clean):
        sys.exit(f"the unmodified trainer fails {alarms[0][0]}: {alarms[0][1]}")
    for number, fault in FAULTS.items():
        faulty = Matrix(folder / f"fault-{number}", "cpu", Settings(), fault.observers)
        caught = {judgement.check for judgement, _ in failures(faulty)}
        error, missed = worst_loss_error(clean, faulty), missed + (not caught)
        by_loss = f"{'caught' if error > LOSS_TOLERANCE else 'missed'} ({f'{error:.2%}' if error else 'equal'})"
        rows.append(
            [str(number), fault.summary, fault.seen_in, *("x" * (check in caught) for check in CHECKS), by_loss]
        )
        print(number, sorted(caught) or "MISSED", by_loss, flush=True)
    header = ["#", "Fault", "Seen in", *CHECKS, f"Loss within {LOSS_TOLERANCE:.0%}"]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    write_text(PAGE, re.sub(r"(?m)^\| # \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text()))
    return missed


def prove_seeds(folder, seeds):
    alarms, worst = 0, defaultdict(float)
    for seed in range(1, seeds + 1):
        matrix = Matrix(folder / f"seed-{seed}", "cpu", Settings(flags=f"--seed {seed}"))
        found = failures(matrix)
        alarms += len(found)
        print(f"seed {seed}: {len(found)} of {len(matrix.scenario.judgements)} failed", flush=True)
        for judgement, verdict in found:
            print(judgement, verdict)
        for case in (case for case in matrix.scenario.cases.values() if case.with_oracle):
            for phase in matrix[case.name].ranks[0].audit.phases:
                for quantity, errors in phase.oracle.items():
                    worst[quantity, case.fp32] = max(worst[quantity, case.fp32], *errors.values())
    for quantity in TOLERANCES:
        print(
            f"largest error of the {quantity}: {worst[quantity, True]:.1e} in fp32, {worst[quantity, False]:.1e} in MXFP8"
        )
    return alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["faults", "seeds"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those that it holds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        return bool(prove_faults(folder) if options.what == "faults" else prove_seeds(folder, options.seeds))


if __name__ == "__main__":
    sys.exit(main())
