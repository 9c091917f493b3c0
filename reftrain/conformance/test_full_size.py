"""The reporter's six experiments on the GB200 model at full size, traced without values."""

from pathlib import Path

import pytest

from reftrain.checks import memory, savings
from reftrain.config.arms import GATHER, OVERLAP, Arm
from reftrain.config.flags import without
from reftrain.conformance.findings import FindingDraft
from reftrain.conformance.options import settings_of
from reftrain.conformance.planned import assert_passed
from reftrain.record.model import Record
from reftrain.record.stored import write_record
from reftrain.runner.runs import Runs
from reftrain.subjects.reference.cases import REPORTERS_ARMS
from reftrain.subjects.reference.dry_run import trace
from reftrain.subjects.reference.job import read_job
from reftrain.subjects.reference.ledger import fullest_rank
from reftrain.subjects.reference.records import with_expectations
from reftrain.subjects.reference.scenario import scenario_of
from reftrain.subjects.scenarios import GB200

pytestmark = pytest.mark.cpu
CHECK = "Memory"
TARGET_MIB = 37_300


@pytest.fixture
def traces(pytestconfig: pytest.Config, shared_folder: Path, draft: FindingDraft) -> Runs:
    draft.note(group="GB200 model at full size, traced")
    if not scenario_of(settings_of(pytestconfig), "cpu").is_default:
        pytest.skip("needs the default scenario")
    return Runs(shared_folder / "reftrain-traces", with_expectations)


def traced(traces: Runs, arm: Arm) -> Record:
    flags = [str(GB200), *without(*GATHER["reuse"], *OVERLAP), *arm.flags, "--eval-iters", "0"]
    spec = read_job(flags, environment={}).spec
    return traces.once(str(arm), lambda path: write_record(trace(spec, fullest_rank(spec), resumed=arm.resumed), path))


@pytest.mark.parametrize("arm", REPORTERS_ARMS, ids=str)
def test_the_reporters_row_obeys_the_memory_rules(traces: Runs, arm: Arm, draft: FindingDraft) -> None:
    record = traced(traces, arm)
    draft.show(str(arm), traces.path(str(arm)))
    assert_passed(memory.rest_equals_ledger(record))
    assert_passed(memory.nothing_accumulates(record))
    assert_passed((memory.load_stays_near_rest if arm.resumed else memory.build_stays_near_rest)(record))
    if arm.resumed:
        # The reporter ran from scratch only with overlap.
        assert_passed(savings.resume_costs_no_memory(traced(traces, Arm(arm.gather, overlap=True)), record))
    if arm.gather != "off":
        assert_passed(savings.gather_saves_memory(traced(traces, arm.without_gather), record))
        peak_mib = record.ranks[0].peak_bytes / 2**20
        assert peak_mib <= TARGET_MIB
