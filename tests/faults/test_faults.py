"""Each planted fault must fail one check of the suite's own plan. `tests.faults.proof` makes all the others."""

import re
from functools import partial
from pathlib import Path

import pytest

from reftrain.checks import weights
from reftrain.runner.settings import Settings
from reftrain.subjects.reference.subject import Reference
from tests.faults import FAULTS
from tests.faults.gather import clears_and_adds
from tests.faults.planting import planted


@pytest.mark.parametrize("fault", FAULTS.values(), ids=lambda fault: f"{fault.number}-{fault.plant.__name__}")
def test_fault_is_caught(matrix, tmp_path, fault):
    (check,) = (one for one in matrix.checks if str(one) == fault.witness)
    faulty, judged = Reference(tmp_path, "cpu", Settings(), fault.observers), matrix.scenario.cases[check.cases[-1]]
    # The faults that these checks see leave the other runs alone, so the session's own will do.
    for name in {*check.cases[:-1], *(judged.loads or ())[:1]} if not fault.in_the_saver else ():
        matrix[name]
        (tmp_path / name).symlink_to(matrix.root / name)
    assert matrix.judge(check).passed
    verdict = faulty.judge(check)
    assert verdict.outcome == "failed"
    first = verdict.details[0]
    assert re.search(r"\b(build|step \d)", first), "it must say when"
    how_much = r"\de[-+]\d|\d bytes|up to \d|samples|in flight|unquant|the right values in other bytes"
    assert check.kind == "Codec" or re.search(how_much, first)


def test_clearing_and_adding_gradients_is_no_fault_by_itself(matrix, tmp_path):
    clearing = Reference(tmp_path, "cpu", Settings(), [partial(planted, clears_and_adds)])
    name = "scratch-reuse-overlap"
    assert clearing[name].state_digest == matrix[name].state_digest
    assert weights.buffers_are_clean(clearing[name]).passed


def test_the_manual_lists_every_fault_as_caught_by_its_witness():
    rows = (
        line.split("|")[1:-1] for line in (Path(__file__).parents[2] / "docs/measurements.md").read_text().splitlines()
    )
    header, _, *table = ([cell.strip() for cell in row] for row in rows if len(row) > 10)
    assert list(FAULTS) == list(range(1, 30))
    for fault, row in zip(FAULTS.values(), table, strict=True):
        cells = dict(zip(header, row, strict=True))
        assert cells["Fault"] == fault.summary
        assert cells[fault.witness.partition("-")[0].title()] == "x"
