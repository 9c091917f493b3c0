"""Loads each checkpoint with and without the fix, and compares the loaded bytes, the next step and the load's cost.

    python -m benchmarks.load_fix FOLDER --megatron SOURCE [--tier gpu] [--only LOAD ...] [--precision bf16|fp8]

The runs are kept in FOLDER. The exit status is 1 if the fix changes a bit, or breaks a load that works without it.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from benchmarks.load_fix.loads import Load, loads_of
from reftrain.checks.cases import Case
from reftrain.config.arms import Arm
from reftrain.errors import RunError
from reftrain.record.model import Record, in_mib
from reftrain.report.text import aligned
from reftrain.runner.settings import Settings, add_options
from reftrain.subjects.megatron.suite.cases import RESUME_AT
from reftrain.subjects.megatron.suite.subject import Megatron

Precision = Literal["bf16", "fp8"]
OBSERVER = Path(__file__).with_name("observer.py")


def cases_of(load: Load, precision: Precision, megatron: Megatron) -> tuple[Case, Case]:
    """The saver, and a run that loads its checkpoint and takes one step."""
    arm = Arm(megatron.job.gather if precision == "fp8" else "off", overlap=True)
    saving = f"{load.flags} --eval-iters 0 --exit-interval {RESUME_AT}".split()
    saver = Case(f"{precision}-{load.saver}-saver", arm, RESUME_AT, tuple(saving), precision, saves=True)
    loading = (*saving, *load.loader_flags.split(), "--exit-interval", "1")
    return saver, Case(
        f"{precision}-{load.name}", arm, RESUME_AT + 1, loading, precision, loads=(saver.name, RESUME_AT)
    )


def notes_of(megatron: Megatron, case: Case) -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted((megatron.runs.root / case.name).glob("loaded-*.json"))]


def load_above_rest(run: Record) -> int:
    return max(phase.peak_bytes - phase.resting_bytes for phase in run.phases("load"))


def differences(stock: Megatron, fixed: Megatron, case: Case) -> list[str]:
    found = []
    for theirs, ours in zip(notes_of(stock, case), notes_of(fixed, case), strict=True):
        names = theirs["digests"] | ours["digests"]
        found += [name for name in names if theirs["digests"].get(name) != ours["digests"].get(name)]
    unrepaired, repaired = stock[case.name], fixed[case.name]
    if unrepaired.steps[0].lm_loss != repaired.steps[0].lm_loss:
        found.append("the next loss")
    # Without --deterministic-mode, a GPU's backward pass adds in another order in every run.
    if unrepaired.expected.deterministic and unrepaired.state_digest != repaired.state_digest:
        found.append("the state after a step")
    return found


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


def row_of(stock: Megatron, fixed: Megatron, saver: Case, case: Case) -> list[str]:
    for subject in (stock, fixed):
        subject.cases |= {saver.name: saver, case.name: case}
    shared = fixed.runs.root / saver.name
    shared.parent.mkdir(parents=True, exist_ok=True)
    if not shared.is_symlink():
        shared.symlink_to(stock.runs.root / saver.name)
    try:
        stock[saver.name]
        with ThreadPoolExecutor(1) as pool:  # side by side, so that both meet the same disk and the same neighbours
            repaired = pool.submit(fixed.__getitem__, case.name)
            unrepaired = stock[case.name]
        if not unrepaired.steps:
            raise RunError("Megatron gave up on the checkpoint, and exited with 0")
    except RunError as error:
        return [case.name, f"not without the fix either: {str(error).splitlines()[0][:140]}", "", ""]
    if repaired.exception():
        return [case.name, f"BROKEN: {str(repaired.exception()).splitlines()[0][:140]}", "", ""]
    different = differences(stock, fixed, case)
    outcome = f"DIFFERENT: {len(different)}, such as {different[0]}" if different else "the same bits"
    return [case.name, outcome, f"{load_above_rest(unrepaired):,}", f"{load_above_rest(repaired.result()):,}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--tier", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--only", nargs="+", metavar="LOAD", help="some of the loads in loads.py")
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
    print("\n".join([*aligned([["Load", "With the fix", "Bytes above rest", "Fixed"], *rows], labels=2), *lines]))
    return int(any(row[1].startswith(("BROKEN", "DIFFERENT")) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
