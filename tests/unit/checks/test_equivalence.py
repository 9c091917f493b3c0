"""Equivalent's planning, splitting and rule, on a made-up trainer."""

import math
from dataclasses import replace
from itertools import combinations

import pytest

from reftrain.checks.baselines import unless_no_worse
from reftrain.checks.equivalence import is_equivalent, is_rounding, resumes_its_randomness
from reftrain.checks.variants import Setting, Variant, each_once, every_pair, variant_of
from reftrain.config.terms import Step
from reftrain.errors import CheckError, InputError, RunError
from reftrain.record.model import Record, State
from reftrain.record.stored import write_record
from reftrain.runner.comparisons import Comparisons

SETTINGS = [
    *(Setting(name, (f"--{name}",)) for name in "abcd"),
    *(Setting(name, (f"--{name}",), claims=frozenset("z")) for name in "ef"),
    *(Setting(name, (f"--{name}",), rounds_otherwise=False) for name in "gh"),
]


def record(error=0.0, loss=1.0, norm=1.0, **state):
    sketches = {"exp_avg.layers.1.router": [1 + error] * 8, "exp_avg.key_bias": [1e-9] * 8, "master.w": [1.0] * 8}
    states = [State("step", {"iteration": 2}, {}, "", sketches | state.pop("sketches", {}), **state)]
    return Record({}, {}, 0, "", [Step(2, 0, loss, None, norm, 0.0)], [], states, [])


class MadeUp(Comparisons):
    """`error_of` is given the settings' names, in one string, and the precision."""

    def __init__(self, root, error_of, *, thorough=False):
        super().__init__(root, {"model": SETTINGS}, thorough=thorough)
        self._error_of, self.made = error_of, []

    def make(self, variant, path):
        self.made.append(variant)
        write_record(record(self._error_of("".join(one.name for one in variant.settings), variant.precision)), path)

    def not_passed(self):
        verdicts = {check.cases[0].removeprefix("model-"): self.judge(check) for check in self.checks}
        return {name: verdict for name, verdict in verdicts.items() if not verdict.passed}


def test_every_setting_is_tried_once_in_its_own_precision():
    variants = each_once("model", SETTINGS, lambda variant: len(variant.settings) <= 4)
    assert [(str(one), one.precision) for one in variants] == [
        ("a+b+c+d", "fp32"),
        ("e", "fp32"),
        ("f", "fp32"),
        ("g+h", "recipe"),
    ]


def test_every_pair_that_can_meet_does_so_in_its_own_precision():
    variants = every_pair("model", SETTINGS, lambda variant: len(variant.settings) <= 3)
    for pair in combinations(SETTINGS, 2):
        met = {one.precision for one in variants if set(pair) <= set(one.settings)}
        assert (variant_of("model", pair).precision in met) != bool(pair[0].claims & pair[1].claims), pair
    assert max(len(one.settings) for one in variants) == 3


def test_a_sound_trainer_costs_no_split(tmp_path):
    trainer = MadeUp(tmp_path, lambda names, precision: 1e-7)
    assert (trainer.not_passed(), len(trainer.made)) == ({}, 5)


def test_only_the_fewest_settings_fail_and_one_fault_hides_no_other(tmp_path):
    found = MadeUp(
        tmp_path, lambda names, _: 0.1 * ("a" in names and "d" in names) + 0.02 * ("c" in names)
    ).not_passed()
    assert list(found) == ["a", "c", "d"]
    assert found["d"].details[0] == (
        "with a+d (--a --d), in fp32: the gradient of layers.1.router differs by about 1.0e-01 of its norm"
    )
    assert found["c"].size == pytest.approx(0.02)


def test_two_faults_that_share_a_setting_are_both_found(tmp_path):
    found = MadeUp(tmp_path, lambda names, _: 0.1 * ("a" in names) * (("b" in names) + ("c" in names))).not_passed()
    assert list(found) == ["a", "b", "c"]


def test_only_the_thorough_run_meets_every_pair(tmp_path):
    def error_of(names, precision):
        return 0.1 * ("f" in names and "g" in names)

    assert MadeUp(tmp_path, error_of).not_passed() == {}
    assert list(MadeUp(tmp_path, error_of, thorough=True).not_passed()) == ["f", "g"]


@pytest.mark.parametrize(
    ("error", "outcome"), [(InputError, "skipped"), (CheckError, "failed"), (RunError, "no verdict")]
)
def test_a_refusal_is_left_out_and_a_crash_is_reported(tmp_path, error, outcome):
    def error_of(names, precision):
        if "b" in names:
            raise error("the cause")
        return 0.0

    ((name, verdict),) = MadeUp(tmp_path, error_of).not_passed().items()
    assert (name, verdict.outcome, verdict.details[0].endswith("the cause")) == ("b", outcome, True)


@pytest.mark.parametrize(
    ("errors", "passes"),
    [
        ({"recipe": 4e-3}, True),  # bf16 has rounded a sum in another order
        ({"recipe": 4e-3, "fp32": 4e-3}, False),
        ({"recipe": 0.1}, False),
    ],
)
def test_the_recipes_rounding_is_excused_only_if_fp32_agrees(tmp_path, errors, passes):
    assert (
        not MadeUp(tmp_path, lambda names, precision: errors.get(precision, 0) * ("g" in names)).not_passed()
    ) == passes


def test_a_missing_update_is_not_taken_for_rounding(tmp_path):
    class Frozen(MadeUp):
        def make(self, variant, path):
            is_frozen = variant.precision == "recipe" and "g" in str(variant)
            write_record(record(sketches={"master.w": [1 + 8e-3 * is_frozen] * 8}), path)

    assert list(Frozen(tmp_path, None).not_passed()) == ["g"]


def test_settings_that_are_refused_only_together_are_judged_alone(tmp_path):
    def error_of(names, precision):
        if "a" in names and "b" in names:
            raise InputError("not together")
        return 0.1 * ("b" in names)

    assert {name: one.outcome for name, one in MadeUp(tmp_path, error_of).not_passed().items()} == {"b": "failed"}


@pytest.mark.parametrize(("in_fp32", "in_bf16", "passes"), [(0.7, 0.01, True), (0.7, 0.7, False), (0.1, 0.1, False)])
def test_a_fault_that_is_only_in_fp32_is_excused_if_bf16_would_show_it(tmp_path, in_fp32, in_bf16, passes):
    errors = {"fp32": in_fp32, "bf16": in_bf16}
    assert (
        not MadeUp(tmp_path, lambda names, precision: errors.get(precision, 0) * ("a" in names)).not_passed()
    ) == passes


class Routed(MadeUp):
    """Setting a gives these results in fp32, in bf16 with the job's routing, and with each token at every expert."""

    def make(self, variant, path):
        result = self._error_of[0 if variant.precision == "fp32" else 2 if variant.uses_all_experts else 1]
        if "a" in str(variant).split("+") and result == "crash":
            raise CheckError("it crashes")
        write_record(record(result if "a" in str(variant).split("+") else 0.0), path)


@pytest.mark.parametrize(
    ("results", "passes"),
    [
        ((0.7, 0.7, 0.0), False),
        (("crash", "crash", 0.0), False),
        (("crash", 0.2, 0.2), False),
        (("crash", 0.2, 0.0), True),  # no fp32 kernel, and rounding has changed a route
    ],
)
def test_a_fault_that_needs_uneven_routing_is_not_excused(tmp_path, results, passes):
    assert list(Routed(tmp_path, results).not_passed()) == ([] if passes else ["a"])


def test_a_changed_route_does_not_confirm_a_fault_that_is_only_in_fp32(tmp_path):
    class Flipping(MadeUp):
        def make(self, variant, path):
            is_tried = "a" in str(variant).split("+")
            in_fp32 = is_tried and variant.precision == "fp32"
            dense = {"exp_avg.attention": [1.0 + in_fp32] * 8}
            write_record(record(0.4 * (in_fp32 or (is_tried and not variant.uses_all_experts)), sketches=dense), path)

    assert Flipping(tmp_path, None).not_passed() == {}


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (record(loss=1.001), "the loss is 1.001, not 1"),
        (record(norm=2.0), "the gradient norm is 2, not 1"),
        (record(math.nan), "the gradient of layers.1.router differs without bound"),
        (record(sketches={"master.w": [1.001] * 8}), "the updated weight w differs by about 1.0e-03"),
        (record(sketches={"exp_avg.extra": [1.0] * 8}), "only one of the runs has the gradient of extra"),
        (record(unequal_copies={"master.w": 0.01}), "the copies of the updated weight w differ by 1.0e-02"),
    ],
)
def test_the_rule_names_what_differs(run, problem):
    assert is_equivalent(record(), run, tolerance=3e-5).details[0].startswith(problem)


def test_a_common_factor_shows_in_the_norm_even_in_bf16():
    assert is_equivalent(record(), record(norm=1.12), tolerance=0.15).details[0].startswith("the gradient norm is")


@pytest.mark.parametrize(
    ("error", "noise", "outcome"), [(0.2, 0, "passed"), (0.49, 0.1, "failed"), (0.6, 0.4, "skipped"), (-2, 5, "failed")]
)
def test_an_error_in_fp8_proves_nothing_if_the_model_rounds_as_much(tmp_path, error, noise, outcome):
    trainer = MadeUp(
        tmp_path, lambda names, precision: error if names else (precision == "bf16") * -noise / (1 + noise)
    )
    assert trainer.compare(variant_of("model", [Setting("x", (), in_fp8=True)])).outcome == outcome


def test_a_gradient_that_is_only_rounding_is_judged_against_the_largest():
    assert is_equivalent(record(), record(sketches={"exp_avg.key_bias": [-1e-9] * 8}), tolerance=3e-5).passed


def test_runs_without_gradients_are_not_called_equal():
    nothing = record(-1.0, sketches={"exp_avg.key_bias": [0.0] * 8})
    assert is_equivalent(nothing, nothing, tolerance=3e-5).outcome == "no verdict"


def test_a_random_state_that_a_resume_lost_is_named():
    def with_state(event, digest):
        return replace(
            record(), states=[State(event, {"iteration": 2}, {}, "", random={"rank 1's": digest}), *record().states]
        )

    assert resumes_its_randomness(with_state("save", "a"), with_state("load", "a"), tolerance=0).passed
    lost = resumes_its_randomness(with_state("save", "a"), with_state("load", "b"), tolerance=0)
    assert lost.details == ["rank 1's is not the one that was saved"]


def test_one_tensors_noise_excuses_no_other_tensor_and_no_copy():
    noisy = record(0.4)
    assert is_rounding(noisy, record(), record(0.5), tolerance=0.3)
    assert not is_rounding(noisy, record(), record(0.5, sketches={"master.w": [0.5] * 8}), tolerance=0.3)
    assert not is_rounding(noisy, record(), record(0.5, norm=1.2), tolerance=0.3)
    assert not is_rounding(noisy, record(), record(unequal_copies={"master.w": 0.01}), tolerance=0.3)


def raising_in(wanted, error, otherwise=0.0):
    def error_of(names, precision):
        if precision == wanted:
            raise error("the cause")
        return otherwise

    return error_of


@pytest.mark.parametrize(
    ("base", "fork", "outcome"),
    [
        (raising_in("fp32", InputError), raising_in("fp32", InputError), "passed"),
        (raising_in("fp32", InputError), raising_in("fp32", InputError, otherwise=0.2), "failed"),
        (lambda *_: 0.0, raising_in("fp8", CheckError), "failed"),
        (lambda *_: 0.0, raising_in("fp8", InputError), "no verdict"),
    ],
)
def test_a_fork_must_give_its_bases_numbers_in_the_finest_precision_that_the_base_has(tmp_path, base, fork, outcome):
    assert MadeUp(tmp_path / "fork", fork).against(MadeUp(tmp_path / "base", base), "model").outcome == outcome


@pytest.mark.parametrize(("error", "outcome"), [(None, "excused"), (CheckError, "failed"), (InputError, "no verdict")])
def test_a_fault_that_the_base_shares_hides_nothing_in_another_precision(tmp_path, error, outcome):
    def trainer(name, error):
        def error_of(names, precision):
            if error and names and precision == "fp8":
                raise error("the cause")
            return 0.01 * (bool(names) and precision == "fp32")

        made = MadeUp(tmp_path / name, error_of)
        made.variants = lambda model: [Variant(model, (SETTINGS[0],), precision) for precision in ("fp32", "fp8")]
        return made

    fork, base = trainer("fork", error), trainer("base", None)
    check = fork.checks[0]
    verdict, excuse = unless_no_worse(fork.judge(check), fork.beside(base, check), check.rule, "the base")
    assert ("excused" if excuse else verdict.outcome) == outcome


def against_base(tmp_path, base, fork):
    """Each gives the record of a run with setting a, or raises."""

    class Trainer(MadeUp):
        def make(self, variant, path):
            write_record(self._error_of() if "a" in str(variant).split("+") else record(), path)

    ours, theirs = Trainer(tmp_path / "fork", fork), Trainer(tmp_path / "base", base)
    check = ours.checks[0]
    return unless_no_worse(ours.judge(check), ours.beside(theirs, check), check.rule, "the base")


@pytest.mark.parametrize(("in_base", "in_fork", "excused"), [(0, 0.1, False), (0.01, 0.1, False), (0.1, 0.15, True)])
def test_the_bases_error_in_one_tensor_excuses_none_in_another(tmp_path, in_base, in_fork, excused):
    def with_error(error):
        return lambda: record(0.2, sketches={"master.w": [1 + error] * 8})

    verdict, excuse = against_base(tmp_path, with_error(in_base), with_error(in_fork))
    assert (bool(excuse), "the updated weight w differs" in verdict.details[1]) == (excused, True)


def test_the_bases_crash_excuses_a_crash_and_no_wrong_gradient(tmp_path):
    def crashing(cause):
        def crash():
            raise CheckError(f"Megatron accepts it, and then crashes: {cause}")

        return crash

    assert against_base(tmp_path / "1", crashing("on one rank"), crashing("on another"))[1]
    verdict, excuse = against_base(tmp_path / "2", crashing("on one rank"), lambda: record(0.2))
    assert (verdict.outcome, excuse) == ("failed", None)


@pytest.mark.parametrize(("faulty", "error", "failing"), [("", 0, ""), ("p", 0.1, "p"), ("h", 0.1, "h")])
def test_the_recipes_rounding_is_excused_beside_a_fault_or_a_setting_without_fp32(tmp_path, faulty, error, failing):
    def error_of(names, precision):
        if "p" in names and precision == "fp32":
            raise InputError("only in 16 bits")
        return 4e-3 * ("g" in names and precision == "recipe") + error * bool(faulty and faulty in names)

    trainer = MadeUp(tmp_path, error_of)
    narrow = Setting("p", ("--p",), rounds_otherwise=False, needs_16_bits=True)
    for order in ([*SETTINGS[-2:], narrow], [narrow, *reversed(SETTINGS[-2:])]):
        found = trainer._split(variant_of("model", order))
        assert "".join(str(variant) for variant, verdict in found if not verdict.passed) == failing


def test_fp32_does_not_speak_for_a_setting_that_it_cannot_run(tmp_path):
    trainer = MadeUp(tmp_path, lambda names, precision: 4e-3 * ("p" in names))
    narrow = Setting("p", ("--p",), rounds_otherwise=False, needs_16_bits=True)
    found = trainer._split(variant_of("model", [SETTINGS[-1], narrow]))
    assert {str(variant): verdict.outcome for variant, verdict in found} == {"p": "failed", "h": "passed"}
