"""Gather mode x overlap x scratch/resume: the same bits, and never more memory."""

import pickle

import pytest

from reftrain.checks import equality, memory
from reftrain.conformance.matrix import ARMS, BASELINE, Arm, Matrix
from reftrain.conformance.observers import read_collectives
from reftrain.conformance.require import require
from reftrain.plugin import add_to_table

SCRATCH = [arm for arm in ARMS if not arm.resumed]
RESUMED = [arm for arm in ARMS if arm.resumed]


@pytest.mark.parametrize("arm", ARMS, ids=str)
def test_run_trains_with_clipping_and_a_moving_rate(matrix: Matrix, arm: Arm, request: pytest.FixtureRequest) -> None:
    record = matrix[arm]
    add_to_table(request, record)
    assert record.steps[-1].lm_loss < record.steps[0].lm_loss
    assert any(step.grad_norm > record.spec["optimizer"]["clip"] for step in record.steps)
    assert len({step.learning_rate for step in record.steps}) == len(record.steps)


@pytest.mark.parametrize("arm", [arm for arm in SCRATCH if arm != BASELINE], ids=str)
def test_modes_give_the_same_bits(matrix: Matrix, arm: Arm) -> None:
    require(equality.same_bits(matrix[BASELINE], matrix[arm]))


@pytest.mark.parametrize("arm", RESUMED, ids=str)
def test_resumed_run_equals_uninterrupted(matrix: Matrix, arm: Arm) -> None:
    require(equality.resumes_exactly(matrix[arm.from_scratch], matrix[arm]))


@pytest.mark.parametrize("arm", [arm for arm in ARMS if arm.gather != "off"], ids=str)
def test_gather_costs_no_memory(matrix: Matrix, arm: Arm) -> None:
    require(memory.gather_costs_no_memory(matrix[arm.without_gather], matrix[arm]))


@pytest.mark.parametrize("arm", RESUMED, ids=str)
def test_resume_costs_no_memory(matrix: Matrix, arm: Arm) -> None:
    require(memory.resume_costs_no_memory(matrix[arm.from_scratch], matrix[arm]))


@pytest.mark.parametrize("arm", RESUMED, ids=str)
def test_load_stays_near_rest(matrix: Matrix, arm: Arm) -> None:
    require(memory.stays_near_rest(matrix[arm], "load"))


@pytest.mark.parametrize("phase", ["build", "save"])
@pytest.mark.parametrize("arm", ARMS, ids=str)
def test_build_and_save_stay_near_rest(matrix: Matrix, arm: Arm, phase: str) -> None:
    require(memory.stays_near_rest(matrix[arm], phase))


@pytest.mark.parametrize("arm", [arm for arm in ARMS if arm.gather != "off"], ids=str)
def test_gather_saves_in_full(matrix: Matrix, arm: Arm) -> None:
    require(memory.gather_saves_in_full(matrix[arm.without_gather], matrix[arm]))


@pytest.mark.parametrize("arm", ARMS, ids=str)
def test_rest_equals_ledger(matrix: Matrix, arm: Arm) -> None:
    require(memory.rest_equals_ledger(matrix[arm]))


@pytest.mark.parametrize("arm", ARMS, ids=str)
def test_nothing_accumulates(matrix: Matrix, arm: Arm) -> None:
    require(memory.nothing_accumulates(matrix[arm]))


def test_a_failure_could_be_explained(matrix: Matrix, device: str) -> None:
    for rank in matrix[BASELINE].ranks:
        for phase in rank.phases:
            assert 0.8 * phase.peak_bytes < sum(one.bytes for one in phase.alive_at_peak) <= phase.peak_bytes
            assert any("parallel/buckets.py" in one.line for one in phase.alive_at_peak)
        if device == "cuda":
            assert all((phase.reserved_bytes or 0) >= phase.peak_bytes for phase in rank.phases)
            snapshot = matrix.root / str(BASELINE) / f"snapshot-rank{rank.rank}.pickle"
            assert pickle.loads(snapshot.read_bytes())["segments"]


@pytest.mark.parametrize("arm", SCRATCH, ids=str)
def test_collectives_overlap_only_when_asked_and_carry_what_was_asked(matrix: Matrix, arm: Arm) -> None:
    ranks = len(matrix[arm].ranks)
    if ranks == 1:
        pytest.skip("one rank has no collectives")
    for rank in range(ranks):
        collectives = read_collectives(matrix.root / str(arm), rank)
        assert all(one.gemms_before_wait is not None for one in collectives), "one was never awaited"
        carried = {(one.kind, one.dtype) for one in collectives}
        bytes_on_the_wire = {("gather", "uint8")} if arm.gather == "on" else set()
        assert carried == {("reduce", "float32"), ("gather", "bfloat16"), *bytes_on_the_wire}
        overlapped = {(one.kind, one.dtype) for one in collectives if one.gemms_before_wait}
        assert overlapped == (carried if arm.overlap else set())
