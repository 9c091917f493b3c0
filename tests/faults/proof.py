"""Makes every check of the plan on every planted fault, and on the unmodified trainer under many seeds.

    python -m tests.faults.proof faults    rewrites the table in docs/measurements.md
    python -m tests.faults.proof seeds

Baselines play no part. Either command exits 1 if a fault is missed or an alarm is false.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from reftrain.checks.oracle import TOLERANCES
from reftrain.checks.plan import KINDS
from reftrain.files import write_text
from reftrain.runner.settings import Settings
from reftrain.subjects.reference.subject import Reference
from tests.faults import FAULTS

PAGE = Path(__file__).parents[2] / "docs/measurements.md"
LOSS_TOLERANCE = 0.05


def failures(matrix, strict=True):
    verdicts = ((check, matrix.judge(check)) for check in matrix.checks)
    return [
        (check, verdict)
        for check, verdict in verdicts
        if verdict.outcome == "failed" or (strict and not verdict.passed)
    ]


def losses(matrix):
    return [one.lm_loss for case in matrix.scenario.cases for one in (*matrix[case].steps, *matrix[case].evaluations)]


def try_fault(folder, number):
    """The checks that fail, and the furthest that any loss of any case moves."""
    clean = Reference(folder / "clean", "cpu", Settings())
    faulty = Reference(folder / f"fault-{number}", "cpu", Settings(), FAULTS[number].observers)
    if alarms := failures(clean):
        sys.exit(f"the unmodified trainer fails {alarms[0][0]}: {alarms[0][1]}")
    errors = (abs(found / due - 1) for due, found in zip(losses(clean), losses(faulty), strict=True))
    return {check.kind for check, _ in failures(faulty, strict=False)}, max(errors)


def prove_faults(folder, each):
    rows, missed = [], 0
    for fault, (caught, error) in zip(FAULTS.values(), each(partial(try_fault, folder), FAULTS), strict=True):
        by_loss = f"{'caught' if error > LOSS_TOLERANCE else 'missed'} ({f'{error:.3%}' if error else 'equal'})"
        marks = ["x" if check in caught else "" for check in KINDS]
        rows.append([str(fault.number), fault.summary, fault.seen_in, *marks, by_loss])
        missed += not caught
        print(f"fault {fault.number}: {', '.join(sorted(caught)) or 'MISSED'}; by the loss: {by_loss}", flush=True)
    header = ["#", "Fault", "Seen in", *KINDS, f"Loss within {LOSS_TOLERANCE:.0%}"]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    write_text(PAGE, re.sub(r"(?m)^\| # \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text()))
    return missed


def try_seed(folder, seed):
    """The false alarms, and each of the oracle's errors with its quantity and whether it was in fp32."""
    matrix = Reference(folder / f"seed-{seed}", "cpu", Settings(flags=f"--seed {seed}"))
    errors = [
        (quantity, case.precision == "fp32", max(by_tensor.values()))
        for case in matrix.scenario.cases.values()
        for phase in matrix[case.name].ranks[0].audit.phases
        for quantity, by_tensor in phase.oracle.items()
    ]
    return [f"{check} {verdict}" for check, verdict in failures(matrix)], errors


def prove_seeds(folder, each, count):
    false_alarms, worst = 0, defaultdict(float)
    for seed, (alarms, errors) in enumerate(each(partial(try_seed, folder), range(1, count + 1)), 1):
        false_alarms += len(alarms)
        print("\n".join([f"seed {seed}: {len(alarms)} false alarms", *alarms]), flush=True)
        for quantity, fp32, error in errors:
            worst[quantity, fp32] = max(worst[quantity, fp32], error)
    for quantity in TOLERANCES:
        print(f"{quantity}: at most {worst[quantity, True]:.1e} in fp32, and {worst[quantity, False]:.1e} in MXFP8")
    return false_alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["faults", "seeds"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=max(1, multiprocessing.cpu_count() // 2))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse those that it holds")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.jobs, spawn) as pool:
        folder = options.keep or Path(scratch)
        if options.what == "faults":
            return bool(prove_faults(folder, pool.map))
        return bool(prove_seeds(folder, pool.map, options.seeds))


if __name__ == "__main__":
    sys.exit(main())
