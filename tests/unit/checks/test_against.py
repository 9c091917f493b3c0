"""How a fork's verdict is held against its base's."""

import pytest

from reftrain.checks.baselines import no_worse_than, unless_no_worse
from reftrain.checks.equality import loads_what_was_saved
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


@pytest.mark.parametrize(
    ("ours", "excused"),
    [
        (["step 4: master.w differs by 0.2, in /tmp/fork/saver"], True),
        (["step 3: master.w differs by 0.1, in /tmp/base/saver", "step 3: the schedule starts afresh"], False),
    ],
)
def test_a_failure_without_a_size_excuses_only_its_own_problems(ours, excused):
    fork, base = Verdict("failed", ours), Verdict("failed", ["step 3: master.w differs by 0.1, in /tmp/base/saver"])
    verdict, excuse = unless_no_worse(fork, [(fork, base)], loads_what_was_saved, "the base")
    assert (bool(excuse), verdict.details[0]) == (excused, ours[-1])
