"""Loads one checkpoint with and without the fix, and compares the loaded bytes and the next step."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from reftrain.checks.cases import Case
from reftrain.config.arms import Arm
from reftrain.errors import RunError
from reftrain.record.model import Record
from reftrain.subjects.megatron.suite.cases import RESUME_AT
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.integration.load_fix.loads import Load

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
