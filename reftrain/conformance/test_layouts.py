"""Other FP8 formats and padding, against the default scenario."""

import pytest

from reftrain.subjects.reference.cases import BASELINE, MXFP8
from reftrain.subjects.reference.subject import Reference

CHECK = "Oracle"


@pytest.mark.parametrize(
    "flags", ["--fp8-format hybrid", "--without moe-router-padding-for-fp8"], ids=["hybrid", "unpadded"]
)
def test_hybrid_and_router_padding_change_only_how_gradients_round(matrix: Reference, flags: str) -> None:
    plain, name = matrix[BASELINE].steps[0], flags.split()[1]
    (other,) = matrix.run(name, *MXFP8, *flags.split(), "--exit-interval", 1).steps
    assert other.lm_loss == pytest.approx(plain.lm_loss, rel=1e-6)
    assert other.grad_norm != plain.grad_norm
    assert other.grad_norm == pytest.approx(plain.grad_norm, rel=0.02)
