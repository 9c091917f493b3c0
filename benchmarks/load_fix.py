"""Loads each checkpoint with and without the fix, and compares the loaded bytes, the next step and the load's cost.

    python -m benchmarks.load_fix FOLDER --megatron SOURCE [--tier gpu] [--only LOAD ...] [--precision bf16|fp8]

The runs are kept in FOLDER. The exit status is 1 if the fix changes a bit, or breaks a load that works without it.
"""

import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.common import parser_for, print_table
from reftrain.checks.cases import Case
from reftrain.record.model import in_mib
from reftrain.runner.settings import Settings, add_options
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.integration.load_fix.comparison import OBSERVER, cases_of, notes_of, row_of
from tests.integration.load_fix.loads import loads_of


def costs(stock: Megatron, fixed: Megatron, case: Case) -> str:
    """Only real GPUs have a host that is apart from the device, and a speed."""
    theirs, ours = (max(notes_of(subject, case), key=lambda notes: notes["seconds"]) for subject in (stock, fixed))
    peaks = [in_mib(max(phase.peak_bytes for phase in subject[case.name].phases("load"))) for subject in (stock, fixed)]
    step = in_mib(max(phase.peak_bytes for phase in fixed[case.name].phases("step")))
    return (
        f"{case.name}: the load peaks at {peaks[0]} and, fixed, at {peaks[1]}; the step at {step}. "
        f"It takes {theirs['seconds']:.2f} and {ours['seconds']:.2f} s, "
        f"and {in_mib(theirs['host_bytes'])} and {in_mib(ours['host_bytes'])} on the host. "
        f"The FP8 weights are {in_mib(2 * ours['fp8_elements'])} in bf16."
    )


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--tier", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--only", nargs="+", metavar="LOAD", help="some of the loads in tests/integration/load_fix/loads.py"
    )
    parser.add_argument("--precision", choices=["bf16", "fp8"], help="(default: both)")
    add_options(parser.add_argument, "")
    options = parser.parse_args()
    settings, folder = Settings.from_options(options, ""), options.folder.resolve()
    stock = Megatron(folder / "stock", options.tier, settings, OBSERVER)
    fixed = Megatron(folder / "fixed", options.tier, replace(settings, load_fix=True), OBSERVER)
    loads = [load for load in loads_of(stock.source.version) if not options.only or load.name in options.only]
    if not loads:
        parser.error("--only names no load")

    rows, lines = [], []
    for precision in [options.precision] if options.precision else ["bf16", "fp8"]:
        for load in loads:
            saver, case = cases_of(load, precision, stock)
            rows.append(row_of(stock, fixed, saver, case))
            if options.tier == "gpu" and rows[-1][-1]:
                lines.append(costs(stock, fixed, case))
    print(f"{stock.title}, {stock.job.recipe}, {'emulated' if options.tier == 'cpu' else 'measured'}")
    print_table([["Load", "With the fix", "Bytes above rest", "Fixed"], *rows], labels=2)
    print(*lines, sep="\n")
    return int(any(row[1].startswith(("BROKEN", "DIFFERENT")) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
