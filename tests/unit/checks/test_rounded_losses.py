"""A log has fewer digits than TensorBoard. That must never pass for a difference between two runs."""

from dataclasses import replace

import pytest

from reftrain.checks.differences import largest_difference
from reftrain.checks.savings import resume_costs_no_memory
from reftrain.checks.soundness import Spread
from reftrain.config.terms import Step
from reftrain.record.logged import Logged, Losses, Series
from reftrain.record.model import Phase, Rank
from reftrain.record.stored import read_record
from tests.helpers import DATA

LOSS, MIB = 3.123456789, 2**20


def probed(*, first_step=1, loss=LOSS, step_peak=10 * MIB):
    """As a Megatron run leaves it: the probe's figures, and the losses in two files."""
    steps = range(first_step, 5)
    files = [
        Losses("the log", Series((step, round(loss, 6)) for step in steps), rounding=5e-7 * loss),
        Losses("TensorBoard", Series((step, loss) for step in steps)),
    ]
    phases = [Phase("step", step, step_peak, MIB, {}, None, None, []) for step in steps]
    return replace(
        read_record(DATA / "format-1" / "record.json"),
        steps=[Step(step, step, loss, None, 1.0, 1e-3) for step in steps],
        ranks=[Rank(0, step_peak, phases, {})],
        logged=Logged(losses=files),
    )


@pytest.mark.parametrize("change", [0, 1e-7, 1e-3])
def test_the_largest_difference_is_that_of_the_losses_themselves(change):
    found = largest_difference(probed(), probed(loss=LOSS * (1 + change)))
    assert found == pytest.approx(change, rel=1e-3, abs=0)


@pytest.mark.parametrize(("loss", "outcome"), [(LOSS, "failed"), (LOSS + 1e-7, "skipped")])
def test_a_resumes_higher_peak_is_put_down_to_routing_only_if_its_losses_differ(loss, outcome):
    resumed = probed(first_step=3, loss=loss, step_peak=11 * MIB)
    assert resume_costs_no_memory(probed(), resumed, spread=Spread(repeats_its_bits=True)).outcome == outcome


def test_two_logs_that_differ_in_their_last_digit_do_differ():
    """A log's rounding follows its largest loss, so a resumed run's is not that of the run from scratch."""
    scratch, resumed = probed(), probed(first_step=3, loss=LOSS + 1e-6)
    for run in (scratch, resumed):
        del run.logged.losses[1:]
    assert largest_difference(scratch, resumed) == pytest.approx(1e-6 / LOSS, rel=1e-3)
