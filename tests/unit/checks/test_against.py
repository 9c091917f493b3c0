"""How a fork's verdict is held against its base's."""

import pytest

from reftrain.checks.baselines import no_worse_than
from reftrain.checks.memory import load_stays_near_rest
from reftrain.checks.verdict import Verdict
from reftrain.checks.weights import weights_are_current


@pytest.mark.parametrize(
    ("rule", "theirs", "ours", "excused"),
    [
        (weights_are_current, 5e-8, 2e-7, True),
        (weights_are_current, 5e-8, 1e-4, False),
        (weights_are_current, 0.1, 0.19, True),
        (weights_are_current, 0.1, 0.21, False),
        (load_stays_near_rest, 1000, 1030, True),
        (load_stays_near_rest, 1000, 1050, False),
    ],
)
def test_only_a_failure_that_is_measurably_larger_is_worse(rule, theirs, ours, excused):
    known = no_worse_than(Verdict("failed", size=theirs), rule, "the base")
    assert known.excuses(Verdict("failed", size=ours)) == excused
