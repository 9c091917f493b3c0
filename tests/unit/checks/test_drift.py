"""Pair, where gather changes the order of a sum. Rounding must pass, and nothing else."""

from dataclasses import replace

import pytest

from reftrain.checks.baselines import no_worse_than
from reftrain.checks.cases import Case
from reftrain.checks.equality import resumes_exactly, same_bits
from reftrain.checks.known_failures import KnownFailure
from reftrain.checks.plan import Judge, plan
from reftrain.checks.soundness import Spread
from reftrain.config.arms import Arm
from reftrain.config.terms import Step
from reftrain.record.expected import Expected
from reftrain.record.logged import Logged, Losses, Series
from reftrain.record.model import Phase, Rank, Record, State

PEAK = 10 * 2**20
OFF = Case("off", Arm("off", overlap=False), 4)
CASES = [
    OFF,
    Case("on", Arm("on", overlap=False), 4, same_bits_as="off", without_gather="off"),
    replace(OFF, name="control", control_of="off"),
]
CHECKS = {str(check): check for check in plan(CASES)}


def run(gather, *, losses=(0, 0, 0, 0), states=(0, 0, 0, 0), norms=(0, 0, 0, 0), peak=PEAK, rate=1e-3, **settings):
    """Four steps with a gradient norm of 2, each off by so much from the plain run's."""
    steps, after = [], []
    for step, (loss, state, norm) in enumerate(zip(losses, states, norms, strict=True), 1):
        steps.append(Step(step, step, 3 * (1 + loss), None, 2 * (1 + norm), rate if step == 4 else 1e-3))
        after.append(State("step", {"iteration": step}, {"exp_avg.w": str(state)}, "", {"exp_avg.w": [1 + state]}))
    build = replace(after[0], event="build", progress={"iteration": 0}, tensors={"master.w": ""})
    phases = [Phase("step", step.iteration, peak, 1, {}, None, None, []) for step in steps]
    ranks = [Rank(0, peak, phases, {"w": str(states[-1])})]
    expected = Expected(
        gather=gather, deterministic=True, routes_tokens=True, **{"clip": 1.0, "replicas": 2} | settings
    )
    return Record({}, {}, 4, "", steps, [], [build, *after, replace(after[-1], event="end")], ranks, expected=expected)


CONTROL = run("off", losses=[1e-4] * 4, states=[0.05] * 4, norms=[1e-2] * 4)
ROUNDING = {"losses": (0, 0, 1e-4, 3e-4), "states": (5e-7, 5e-7, 0.03, 0.08), "norms": (1e-7, 0, 1e-3, 1e-2)}


def judged(test, on, control=CONTROL):
    return Judge(CASES, {"off": run("off"), "on": on, "control": control}.get)(CHECKS[test])


@pytest.mark.parametrize("test", ["pair-bits-on", "pair-losses-on"])
@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"clip": 1.0}, "passed"),
        ({"clip": 0.0, "replicas": 4}, "passed"),
        ({"clip": 0.0}, "failed"),
        ({"clip": 1000.0}, "failed"),
        ({"gather_keeps_the_shards": True}, "failed"),
    ],
)
def test_rounding_passes_only_where_a_sum_changes_its_order(test, settings, outcome):
    assert judged(test, run("on", **ROUNDING, **settings)).outcome == outcome


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"losses": (1e-7, 0, 0, 0)}, "step 1: lm_loss is"),
        ({"states": (1e-4, 0, 0, 0)}, "step 1: exp_avg is off by 1.0e-04"),
        ({"norms": (1e-4, 0, 0, 0)}, "step 1: grad_norm is off by 1.0e-04"),
        (
            {"states": (0, 0, 1e-4, 0), "losses": [0] * 4, "norms": [0] * 4},
            "step 3 (after step 2): exp_avg is off by 1.0e-04",
        ),
        (
            {"losses": (0, 0, 0, 2e-3)},
            "step 4 (after step 3): lm_loss is off by 2.0e-03, and rounding explains 8.0e-04",
        ),
        ({"states": (5e-7, 0.2, 0, 0)}, "step 2 (after step 1): exp_avg is off by 2.0e-01"),
        ({"states": (5e-7, float("nan"), 0, 0)}, "step 2 (after step 1): exp_avg is off by nan"),
        ({"norms": (0, 1, 0, 0)}, "step 2 (after step 1): grad_norm is off by 1.0e+00"),
        ({"rate": 1.0001e-3}, "step 4 (after step 3): learning_rate is"),
    ],
)
def test_more_than_rounding_fails(change, problem):
    verdict = judged("pair-bits-on", run("on", **ROUNDING | change))
    assert (verdict.outcome, verdict.details[0][: len(problem)]) == ("failed", problem)


@pytest.mark.parametrize(("loss", "outcome"), [(3e-4, "passed"), (2e-3, "failed")])
def test_a_control_that_shows_no_noise_leaves_the_default_tolerance(loss, outcome):
    on = run("on", **ROUNDING | {"losses": (0, 0, 0, loss)})
    assert judged("pair-bits-on", on, control=run("off")).outcome == outcome


def test_runs_that_keep_equal_bits_need_no_control():
    verdict = judged("pair-bits-on", run("on"), control=None)
    assert verdict.passed
    assert "bit for bit" in verdict.claim


@pytest.mark.parametrize(("loss", "outcome"), [(0, "passed"), (1e-7, "failed")])
def test_the_first_step_after_a_flipped_load_is_judged_sharply(loss, outcome):
    saver, whole = run("off"), run("on", losses=(0, 0, loss, 1e-4), states=(0, 0, 5e-7, 0.03))
    load = replace(whole.ranks[0].phases[1], name="load")
    resumed = replace(
        whole,
        steps=whole.steps[2:],
        states=[replace(whole.states[2], event="load"), *whole.states[3:]],
        ranks=[replace(whole.ranks[0], phases=[load, *whole.ranks[0].phases[2:]])],
    )
    assert resumes_exactly(saver, resumed).outcome == outcome


@pytest.mark.parametrize(
    ("numbers", "growth", "outcome"), [(ROUNDING, 1.02, "passed"), (ROUNDING, 1.05, "failed"), ({}, 1.02, "failed")]
)
def test_routing_may_move_a_peak_only_after_the_runs_have_parted(numbers, growth, outcome):
    assert judged("memory-gather-cost-on", run("on", **numbers, peak=int(growth * PEAK))).outcome == outcome


@pytest.mark.parametrize(("clip", "tolerance"), [(1.0, 1e-3), (0.0, 0.0)])
def test_an_exact_repeat_does_not_hold_logs_with_clipping_to_equal_losses(clip, tolerance):
    logged = Record.of_logs({}, Logged(losses=[Losses("the log", Series([(1, 3.0)]))]))
    off, on = (replace(logged, expected=Expected(gather=gather, clip=clip)) for gather in ("off", "on"))
    spread = Spread(replace(Spread().losses, relative=0.0))
    assert spread.tolerance_for(off, on).relative == tolerance


@pytest.mark.parametrize(("norm", "excused"), [(5.2e-3, True), (-0.5, False), (float("nan"), False)])
def test_a_small_error_in_the_loss_does_not_excuse_a_large_one_in_the_gradient_norm(norm, excused):
    def failure(norm):
        return same_bits(run("off"), run("off", losses=(0, 0, 0, 2e-4), norms=(0, 0, norm, 0)))

    known = no_worse_than(failure(5e-4), same_bits, "the base")
    assert known.excuses(failure(norm)) == excused
    assert excused or known.applied_to(failure(norm)).details[0].startswith("the gradient norm is off by")
    assert KnownFailure("An entry that bounds only the loss.", bound=1e-3).excuses(failure(norm))
