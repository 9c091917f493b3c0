"""The checks must be able to fail: on doctored records, and on real runs with the reported faults."""

import linecache
import math
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from reftrain.checks import active, equality, memory, oracle, savings, weights
from reftrain.config.arms import Arm
from reftrain.record.model import Audit, PhaseAudit
from reftrain.subjects.reference.cases import BASELINE, MXFP8
from reftrain.subjects.reference.records import with_expectations
from reftrain.subjects.reference.scenario import layout
from reftrain.trainer.events import Listener
from reftrain.trainer.model.parameters import parameters
from tests.faults.memory import load_dequantizes
from tests.faults.planting import planted
from tests.helpers import scenario_spec

GATHER = Arm("reuse", overlap=True)
RESUMED = replace(GATHER, resumed=True)


def changed(items, index, **fields):
    return [replace(item, **fields) if item is items[index] else item for item in items]


DOCTORED = {
    "step 3 (after save at step 2): lm_loss": lambda r: {
        "steps": changed(r.steps, 2, lm_loss=math.nextafter(r.steps[2].lm_loss, 9))
    },
    "step 5 (after save at step 4): grad_norm": lambda r: {"steps": changed(r.steps, 4, grad_norm=0.0)},
    "it ran steps [1, 2, 3, 5]": lambda r: {"steps": [*r.steps[:3], r.steps[4]]},
    "evaluation at step 3 (after step 3): the validation loss is missing": lambda r: {"evaluations": r.evaluations[1:]},
    "final state: master.head": lambda r: {
        "states": changed(r.states, -1, tensors=r.states[-1].tensors | {"master.head": "0"})
    },
    "final weights on rank 2: head": lambda r: {
        "ranks": changed(r.ranks, 2, weights=r.ranks[2].weights | {"head": "0"})
    },
}


@pytest.mark.parametrize("named", DOCTORED)
def test_any_difference_is_named(matrix, named):
    record = matrix[BASELINE]
    assert named in equality.same_bits(record, replace(record, **DOCTORED[named](record))).details[0]


def test_nan_and_nothing_never_pass(matrix):
    record = matrix[BASELINE]
    for steps in (changed(record.steps, 0, lm_loss=math.nan), []):
        assert not equality.same_bits(replace(record, steps=steps), replace(record, steps=steps)).passed
    assert not savings.gather_costs_no_memory(record, replace(record, ranks=[])).passed


def test_a_resume_that_started_from_scratch_fails(matrix):
    assert not equality.resumes_exactly(matrix[BASELINE], matrix[BASELINE]).passed
    assert not memory.load_stays_near_rest(matrix[BASELINE]).passed


def test_clean_claims_only_what_was_watched(matrix):
    record = matrix[BASELINE]
    assert "awaited; nothing writes" in weights.buffers_are_clean(record).claim
    unwatched = [replace(rank, audit=replace(rank.audit, watched=[])) for rank in record.ranks]
    verdict = weights.buffers_are_clean(replace(record, ranks=unwatched))
    assert (verdict.passed, verdict.claim) == (True, "nothing from before a step ends up in its gradients")
    assert [note.partition(":")[0] for note in verdict.details] == ["not measured"] * 2


def test_a_load_that_leaves_garbage_until_the_first_step_does_not_raise_its_own_budget(matrix):
    record = matrix[RESUMED]
    record = replace(record, expected=replace(record.expected, builds_its_moments=False))
    assert memory.load_stays_near_rest(record).passed
    phases = record.ranks[0].phases
    held = phases[1].resting_bytes + 2 * record.largest_parameter_bytes
    kept = changed(phases, 1, peak_bytes=held, resting_bytes=held)
    assert not memory.load_stays_near_rest(replace(record, ranks=changed(record.ranks, 0, phases=kept))).passed


def test_what_the_build_leaves_until_the_first_step_is_not_charged_to_the_load(matrix):
    record = matrix[RESUMED]
    record = replace(record, expected=replace(record.expected, builds_its_moments=False))
    phases, left = record.ranks[0].phases, 2 * record.largest_parameter_bytes
    for index in (0, 1):
        sizes = {name: getattr(phases[index], name) + left for name in ("peak_bytes", "resting_bytes")}
        phases = changed(phases, index, **sizes)
    assert memory.load_stays_near_rest(replace(record, ranks=changed(record.ranks, 0, phases=phases))).passed


def test_one_byte_on_one_rank_fails(matrix):
    record = matrix[BASELINE]
    phases = record.ranks[3].phases
    heavier = replace(
        record, ranks=changed(record.ranks, 3, phases=changed(phases, 2, peak_bytes=phases[2].peak_bytes + 1))
    )
    (problem,) = savings.gather_costs_no_memory(record, heavier).details
    assert re.match(r"rank 3, step 2 \(after step 1\): the peak of [\d,]+ bytes is 1 above the limit", problem)


def test_a_flag_that_saves_nothing_fails(matrix):
    assert savings.gather_costs_no_memory(matrix[BASELINE], matrix[BASELINE]).passed
    problems = savings.gather_saves_memory(matrix[BASELINE], matrix[BASELINE]).details
    assert "saves 0 bytes at rest" in problems[0]
    assert "above the limit" in problems[5]


def test_the_ledger_can_disagree(matrix):
    record = matrix[GATHER]
    other_buckets = record.spec | {"parallel": record.spec["parallel"] | {"bucket_elements": 10**6}}
    doctored = with_expectations(replace(record, spec=other_buckets))
    assert "masters hold" in memory.rest_equals_ledger(doctored).details[0]


def test_the_baseline_is_larger_by_exactly_the_bf16_weights(matrix):
    quantized = [one for one in parameters(scenario_spec().model) if one.quantizable]
    elements = sum(one.rows * one.width // (2 if one.is_expert else 1) for one in quantized)
    for arm in (GATHER, Arm("on", overlap=False)):
        for off, on in zip(matrix[BASELINE].ranks, matrix[arm].ranks, strict=True):
            assert off.phases[-1].resting_bytes - on.phases[-1].resting_bytes == 2 * elements


def test_the_reported_bug_hides_from_every_rule_but_the_load_budget_which_names_its_line(matrix):
    flags = [*MXFP8, *GATHER.flags, *matrix.resume_flags(GATHER)]
    faulty = matrix.run("reported", *flags, observer=partial(with_fault, load_dequantizes))
    assert savings.gather_costs_no_memory(matrix[RESUMED.without_gather], faulty).passed
    assert savings.resume_costs_no_memory(matrix[GATHER], faulty).passed
    first, *others = memory.load_stays_near_rest(faulty).details
    assert (first.startswith("rank 0, load at step 2 (after build): the peak of"), len(others)) == (True, 3)
    line = re.search(r"172,032 bytes in +8 from kernels/base.py:\d+ from faults/memory.py:(\d+)", first)[1]
    assert "dequantize" in linecache.getline(load_dequantizes.__code__.co_filename, int(line))


def with_fault(plant, folder):
    return planted(plant)


class Takes(Listener):
    """Allocates as a phase starts, and perhaps keeps it."""

    def __init__(self, phase, size, keeps, folder):
        self.phase, self.size, self.keeps, self.kept = phase, size, keeps, []

    def phase_started(self, trainer, name):
        if name == self.phase:
            self.kept.append(torch.empty(self.size, dtype=torch.uint8))
            del self.kept[: 0 if self.keeps else None]


def run_taking(matrix, tmp_path, phase, size, keeps):
    flags = [*MXFP8, *GATHER.flags, *layout(1, 1, microbatches=1), "--save", tmp_path, "--exit-interval", 3]
    return matrix.run(f"takes-{phase}-{keeps}", *flags, observer=partial(Takes, phase, size, keeps))


@pytest.mark.parametrize(
    ("phase", "first"),
    [
        ("step", "step 2 (after step 1)"),
        ("save", "save at step 2 (after step 2)"),
        ("evaluation", "evaluation at step 3 (after step 3)"),
    ],
)
def test_a_leak_of_one_byte_fails(matrix, tmp_path, phase, first):
    faulty = run_taking(matrix, tmp_path, phase, 1, keeps=True)
    assert memory.nothing_accumulates(faulty).details[0].startswith(f"rank 0, {first}: it kept 1 bytes")
    assert "1 bytes at rest are unexplained" in memory.rest_equals_ledger(faulty).details[0]


@pytest.mark.parametrize(("phase", "size"), [("build", 2**23), ("save", 256 * 64 * 4 + 1)])
def test_a_spike_fails(matrix, tmp_path, phase, size):
    faulty = run_taking(matrix, tmp_path, phase, size, keeps=False)
    assert not getattr(memory, f"{phase}_stays_near_rest")(faulty).passed
    assert memory.nothing_accumulates(faulty).passed


def test_a_load_holds_one_window_and_nothing_that_another_thread_frees(matrix):
    """Anything more would come and go with that thread's timing, and fail the load's budget at random."""
    for rank in matrix[RESUMED].ranks:
        assert [one.count for one in rank.phases[1].alive_at_peak if one.line.startswith("checkpoint/tensors.py")] == [
            1
        ]


@pytest.mark.parametrize("named", ["step 3 was due", "lm_loss is nan", "load at step 2 was due", "3 of 4 ranks"])
def test_a_run_alone_must_have_every_phase_and_finite_figures(matrix, named):
    record = matrix[RESUMED]
    dropped = {"step 3 was due": 2, "load at step 2 was due": 1}.get(named)
    phases = [phase for index, phase in enumerate(record.ranks[1].phases) if index != dropped]
    doctored = replace(record, ranks=changed(record.ranks, 1, phases=phases)[: 3 if "ranks" in named else 4])
    if "nan" in named:
        doctored = replace(doctored, steps=changed(record.steps, 1, lm_loss=math.nan))
    assert named in active.ran_every_phase(doctored).details[0]


@pytest.mark.parametrize(
    "rule",
    [
        weights.weights_are_current,
        weights.buffers_are_clean,
        active.features_are_active,
        oracle.gives_known_vectors,
        oracle.matches_oracle,
    ],
)
def test_an_audit_that_saw_nothing_never_passes(matrix, rule):
    record = matrix[BASELINE]
    blind = Audit([PhaseAudit() for _ in record.ranks[0].phases], codec={})
    assert rule(record).passed
    for audit in (None, blind):
        assert not rule(replace(record, ranks=changed(record.ranks, 0, audit=audit))).passed
