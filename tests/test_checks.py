"""The checks must be able to fail: on doctored records, and on real runs with the reported faults."""

import math
from dataclasses import replace

import pytest

from reftrain.checks import equality, memory
from reftrain.conformance.matrix import BASELINE, Arm
from reftrain.model.parameters import parameters
from reftrain.train.events import Listener
from tests.helpers import on_cpu, scenario_spec

pytestmark = on_cpu
GATHER = Arm("reuse", overlap=True)
RESUMED = replace(GATHER, resumed=True)


def changed(items, index, **fields):
    return [replace(item, **fields) if item is items[index] else item for item in items]


DOCTORED = {
    "step 3: lm_loss": lambda r: {"steps": changed(r.steps, 2, lm_loss=math.nextafter(r.steps[2].lm_loss, 9))},
    "step 6: grad_norm": lambda r: {"steps": changed(r.steps, 5, grad_norm=0.0)},
    "it ran steps [1, 2, 3, 4, 5]": lambda r: {"steps": r.steps[:-1]},
    "validation loss at step 3": lambda r: {"evaluations": r.evaluations[1:]},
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
    assert named in equality.same_bits(record, replace(record, **DOCTORED[named](record))).problems[0]


def test_nan_and_nothing_never_pass(matrix):
    record = matrix[BASELINE]
    for steps in (changed(record.steps, 0, lm_loss=math.nan), []):
        assert not equality.same_bits(replace(record, steps=steps), replace(record, steps=steps)).passed
    assert not memory.gather_costs_no_memory(record, replace(record, ranks=[])).passed


def test_a_resume_that_started_from_scratch_fails(matrix):
    assert not equality.resumes_exactly(matrix[BASELINE], matrix[BASELINE]).passed
    assert not memory.load_stays_near_rest(matrix[BASELINE]).passed


def test_one_byte_on_one_rank_fails(matrix):
    record = matrix[BASELINE]
    heavier = replace(record, ranks=changed(record.ranks, 3, peak_bytes=record.ranks[3].peak_bytes + 1))
    assert memory.gather_costs_no_memory(record, heavier).problems[0].startswith("rank 3 peaks")


def test_the_baseline_is_larger_by_exactly_the_bf16_weights(matrix):
    quantized = [one for one in parameters(scenario_spec().model) if one.quantizable]
    elements = sum(one.rows * one.width // (2 if one.is_expert else 1) for one in quantized)
    for arm in (GATHER, Arm("on", overlap=False)):
        for off, on in zip(matrix[BASELINE].ranks, matrix[arm].ranks, strict=True):
            assert off.phases[-1].resting_bytes - on.phases[-1].resting_bytes == 2 * elements


class DequantizesOnLoad(Listener):
    """The reported bug: every FP8 weight is dequantized up front."""

    keeps = False

    def __init__(self, folder):
        self.copies = []

    def phase_started(self, trainer, name):
        if name == "load":
            buckets = (bucket for bucket in trainer.buckets if bucket.layout.kind.quantizable)
            self.copies = [trainer.backend.dequantize(bucket.gather.quantized().rowwise) for bucket in buckets]
            if not self.keeps:
                self.copies = []


class KeepsWhatItLoaded(DequantizesOnLoad):
    keeps = True


def resume_with(matrix, fault):
    return matrix.run(fault.__name__, *GATHER.flags, *matrix.resume_flags(GATHER), observer=fault)


def test_the_reported_bug_hides_from_every_rule_but_the_load_budget(matrix):
    faulty = resume_with(matrix, DequantizesOnLoad)
    assert memory.gather_costs_no_memory(matrix[RESUMED.without_gather], faulty).passed
    assert memory.resume_costs_no_memory(matrix[GATHER], faulty).passed
    assert len(memory.load_stays_near_rest(faulty).problems) == 4


def test_a_load_that_keeps_memory_fails(matrix):
    faulty = resume_with(matrix, KeepsWhatItLoaded)
    assert not memory.resume_costs_no_memory(matrix[GATHER], faulty).passed
    assert not memory.load_stays_near_rest(faulty).passed
