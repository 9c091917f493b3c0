"""Most faults hide in a simple run. The default scenario must go on giving them room, and its failures an account."""

import pickle

from reftrain.config.spec import spec_from_dict
from reftrain.subjects.reference.cases import BASELINE, RESUME_AT
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer.data.samples import split_corpus

CHECK = "Active"


def test_the_scenario_learns_with_and_without_clipping_and_with_a_moving_rate(matrix: Reference) -> None:
    steps = matrix[BASELINE].steps
    assert steps[-1].lm_loss < steps[0].lm_loss
    assert any(step.grad_norm > matrix.scenario.spec.optimizer.clip for step in steps)
    assert all(step.grad_norm < matrix["fp32"].spec["optimizer"]["clip"] for step in matrix["fp32"].steps)
    assert len({step.learning_rate for step in steps}) == len(steps)


def test_an_epoch_ends_after_the_first_resume(matrix: Reference) -> None:
    spec = spec_from_dict(matrix[BASELINE].spec)
    steps_in_an_epoch = split_corpus(spec)["train"].tokens / (spec.data.seq_length * spec.data.global_batch)
    assert RESUME_AT < steps_in_an_epoch < spec.iterations - 1


def test_a_memory_failure_could_be_explained(matrix: Reference) -> None:
    for rank in matrix[BASELINE].ranks:
        for phase in rank.phases:
            assert 0.8 * phase.peak_bytes < sum(one.bytes for one in phase.alive_at_peak) <= phase.peak_bytes
            assert any("parallel/buckets.py" in one.line for one in phase.alive_at_peak)
        if matrix.device == "cuda":
            assert all((phase.reserved_bytes or 0) >= phase.peak_bytes for phase in rank.phases)
            snapshot = matrix.root / str(BASELINE) / f"snapshot-rank{rank.rank}.pickle"
            assert pickle.loads(snapshot.read_bytes())["segments"]
