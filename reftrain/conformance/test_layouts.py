"""In fp32, splitting the work between ranks changes nothing but rounding.

Gradients are compared tensor by tensor, because Adam hides a wrong scale from the loss.
"""

import pytest
from torch import Tensor

from reftrain.conformance.matrix import OVERLAP, Matrix, layout
from reftrain.conformance.observers import FirstStep, read_first_step
from reftrain.record import Record

GRADIENT_TOLERANCE = 1e-5
# Adam's first update is about sign(gradient), which magnifies rounding in the elements nearest zero.
UPDATE_TOLERANCE = 1e-3


def _train(matrix: Matrix, ranks: int, expert_parallel: int) -> tuple[Record, dict[str, dict[str, Tensor]]]:
    name = f"fp32-{ranks}-ranks-ep{expert_parallel}"
    flags = [*layout(ranks, expert_parallel), *OVERLAP, "--global-batch-size", 24, "--exit-interval", 2]
    return matrix.run(name, *flags, observer=FirstStep), read_first_step(matrix.root / name)


def _too_far(found: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> dict[str, float]:
    assert found.keys() == expected.keys()
    errors = {name: ((found[name] - whole).norm() / whole.norm()).item() for name, whole in expected.items()}
    return {name: error for name, error in errors.items() if not error <= tolerance}


def _updates(step: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: step["after"][name] - before for name, before in step["before"].items()}


@pytest.mark.parametrize(("ranks", "expert_parallel"), [(2, 2), (3, 1), (4, 2), (4, 4)])
def test_layout_matches_a_single_process(matrix: Matrix, ranks: int, expert_parallel: int) -> None:
    single_record, single = _train(matrix, 1, 1)
    record, sharded = _train(matrix, ranks, expert_parallel)
    assert single["grad"]
    assert not _too_far(sharded["before"], single["before"], 0.0)
    assert not _too_far(sharded["grad"], single["grad"], GRADIENT_TOLERANCE)
    assert not _too_far(_updates(sharded), _updates(single), UPDATE_TOLERANCE)
    assert record.steps[0].grad_norm == pytest.approx(single_record.steps[0].grad_norm, rel=GRADIENT_TOLERANCE)
    # The second loss shows that the updates and the expert bias reached every rank.
    losses = [step.lm_loss for step in single_record.steps]
    assert [step.lm_loss for step in record.steps] == pytest.approx(losses, rel=GRADIENT_TOLERANCE)
