"""The oracle and the audits hold in other layouts of the reference trainer, and for other models."""

import pytest

from reftrain.checks import active, equality, memory, oracle, weights
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.conformance.planned import assert_passed
from reftrain.subjects.reference.cases import MXFP8
from reftrain.subjects.reference.scenario import layout

SOFTMAX = """--moe-router-score-function softmax --moe-router-load-balancing-type aux_loss
    --without moe-router-enable-expert-bias"""
VARIANTS = {
    "1-rank": layout(1, 1, microbatches=5),
    "2-ranks-ep2-softmax": [*layout(2, 2), *SOFTMAX.split()],
    "2-ranks-dense": [*layout(2, 1), "--without", "num-experts", "--ffn-hidden-size", "96"],
    "3-ranks-ep1": layout(3, 1),
    "4-ranks-ep4": layout(4, 4),
    # In a smaller batch, MXFP8's rounding would average out less than the tolerances assume.
    "2-ranks-ep1-hybrid-gather": [*layout(2, 1, microbatches=6), *MXFP8, *GATHER["on"], "--fp8-format", "hybrid"],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_another_layout_matches_the_oracle(matrix, name):
    # The second step shows that the updates and the expert bias reached every rank.
    flags = [*VARIANTS[name], *OVERLAP, "--exit-interval", 2]
    record = matrix.run(f"layout-{name}", *flags, audited=True, with_oracle=True)
    if record.spec["model"] == matrix["fp32"].spec["model"]:
        assert_passed(equality.same_start(matrix["fp32"], record))
    assert_passed(oracle.matches_oracle(record))
    for rule in (memory.rest_equals_ledger, weights.weights_are_current, weights.buffers_are_clean):
        assert_passed(rule(record))
    assert_passed(active.features_are_active(record))
