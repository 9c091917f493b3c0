"""The reporter's six experiments on the GB200 model at full size, traced on fake tensors."""

from functools import cache
from pathlib import Path

import pytest

from reftrain.checks import memory
from reftrain.config.launch import read_job
from reftrain.conformance.matrix import GATHER, OVERLAP, Arm
from reftrain.conformance.require import require
from reftrain.ledger.reference import fullest_rank
from reftrain.plugin import add_to_table
from reftrain.record import Record
from reftrain.standin.trace import trace

pytestmark = pytest.mark.cpu

GB200 = Path(__file__).with_name("gb200.sh")
TARGET_MIB = 40_000
ROWS = [
    Arm(gather, overlap, resumed)
    for resumed, overlap in ((True, False), (True, True), (False, True))
    for gather in ("off", "reuse")
]


@cache
def traced(arm: Arm) -> Record:
    removed = [word for flag in (*GATHER["reuse"], *OVERLAP) for word in ("--without", flag)]
    spec = read_job([str(GB200), *removed, *arm.flags, "--eval-iters", "0"], environment={}).spec
    return trace(spec, fullest_rank(spec), resumed=arm.resumed)


@pytest.mark.parametrize("arm", ROWS, ids=str)
def test_reporters_row(arm: Arm, request: pytest.FixtureRequest) -> None:
    record = traced(arm)
    add_to_table(request, record)
    require(memory.rest_equals_ledger(record))
    require(memory.nothing_accumulates(record))
    require(memory.stays_near_rest(record, "load" if arm.resumed else "build"))
    if arm.resumed:
        # The reporter ran from scratch only with overlap.
        require(memory.resume_costs_no_memory(traced(Arm(arm.gather, overlap=True)), record))
    if arm.gather != "off":
        require(memory.gather_saves_in_full(traced(arm.without_gather), record))
        peak_mib = record.ranks[0].peak_bytes / 2**20
        assert peak_mib <= TARGET_MIB
