"""Upstream's bugs excuse what their evidence explains, and nothing more."""

import gzip
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest

from reftrain.checks.equality import loads_only_the_weights, loads_what_was_saved
from reftrain.checks.known_failures import KnownFailure
from reftrain.checks.plan import Check, Judge
from reftrain.checks.verdict import Verdict, failed_with
from reftrain.config.flags import Flags
from reftrain.conformance import planned
from reftrain.conformance.findings import FindingDraft
from reftrain.record.model import Allocation
from reftrain.subjects.choice import Recorded, read_run
from reftrain.subjects.megatron.releases.bugs import facts_of, table
from reftrain.subjects.megatron.suite.cases import cases_of, checks_of
from reftrain.subjects.megatron.suite.evidence import Recognizer, bugs_in
from tests.helpers import DATA

CASES = cases_of("reuse", (), parallel=True)
CHECKS = {str(check): check for check in checks_of(CASES)}
MOE = "--num-experts 4 --expert-model-parallel-size 2 --bf16 --fp8-format e4m3"


@pytest.mark.parametrize("bug", table().values(), ids=table())
def test_every_bug_has_known_conditions_and_bounded_evidence(bug):
    conditions = ", ".join([bug.conditions, *(symptom.conditions for symptom in bug.symptoms)])
    named = {fact.removeprefix("no ") for fact in conditions.replace(" or ", ", ").split(", ") if fact}
    assert named <= facts_of(Flags([], []), "0.21.0", None).keys()
    assert bug.symptoms or bug.holds
    for symptom in bug.symptoms:
        assert symptom.shows if symptom.bound is None else math.isfinite(symptom.bound)
        assert math.isfinite(symptom.elsewhere + symptom.norm_bound)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "record.json"
    path.write_bytes(gzip.decompress((DATA / "format-1/megatron/record.json.gz").read_bytes()))
    return read_run(path)


@pytest.mark.parametrize(
    ("line", "size", "excused"),
    [
        ("training/checkpointing.py:1", 0, True),
        ("training/checkpointing.py:1", 500_000_000, False),
        ("training/checkpointing.py:1", 100_000, False),  # less than the bug's own copies
        ("core/fp8_utils.py:1 from dist_checkpointing/utils.py:1", 500_000_000, False),
        ("optimizer/distrib_optimizer.py:1", 100_000, False),
    ],
)
def test_a_load_is_excused_only_for_the_lines_and_sizes_of_its_copies(resumed, line, size, excused):
    def holding_more(phase):
        alive = [Allocation(line, 1, size), *phase.alive_at_peak]
        return (
            replace(phase, peak_bytes=phase.peak_bytes + size, alive_at_peak=alive) if phase.name == "load" else phase
        )

    run = replace(resumed, ranks=[replace(rank, phases=[*map(holding_more, rank.phases)]) for rank in resumed.ranks])
    subject, check = Recorded({"resume-on": run, "scratch-on": run}, "stock"), CHECKS["memory-load-budget-resume-on"]
    verdict = subject.judge(check)
    assert (verdict.outcome, bool(subject.excuse(check, verdict))) == ("failed", excused)


def test_a_loads_copies_are_known_whatever_lies_below_the_other_runs_save(resumed):
    highest = max(phase.peak_bytes for rank in resumed.ranks for phase in rank.phases if phase.name == "step")
    copies = [Allocation("transformer/mlp.py:1 from dist_checkpointing/mapping.py:1", 1, 1000)]

    def with_phases(**changes):
        ranks = [[replace(phase, **changes.get(phase.name, {})) for phase in rank.phases] for rank in resumed.ranks]
        return replace(
            resumed, ranks=[replace(rank, phases=own) for rank, own in zip(resumed.ranks, ranks, strict=True)]
        )

    save = {"name": "save", "peak_bytes": highest + 1000, "alive_at_peak": copies}
    runs = {"scratch-on": with_phases(load=save), "resume-on": with_phases(step={"peak_bytes": highest + 500})}
    subject, check = Recorded(runs, "stock"), CHECKS["memory-resume-cost-resume-on"]
    assert [bug.name for bug in subject.recognize(check, subject.judge(check))] == ["load-copies"]


@pytest.mark.parametrize(
    ("torch", "step", "more", "excused"),
    [
        ("2.8.0+cu128", 4, 0, True),
        ("2.10.0a0+b4e4ee81d3", 4, 0, True),
        ("2.11.0", 4, 0, False),
        ("2.8.0", 5, 0, False),
        ("2.8.0", 4, 1000, False),
    ],
)
def test_a_loads_moments_may_last_into_one_step_and_only_on_an_older_torch(resumed, torch, step, more, excused):
    def keeping_copies(phase):
        if str(phase) != f"step {step}":
            return phase
        moments = phase.owners["moments"]
        alive = [Allocation("optimizer/distrib_optimizer.py:1", 1, 2 * moments + more)]
        return replace(phase, peak_bytes=highest + moments + more, alive_at_peak=alive)

    def with_phases(change):
        ranks = [replace(rank, phases=[*map(change, rank.phases)]) for rank in resumed.ranks]
        return replace(resumed, ranks=ranks, environment=resumed.environment | {"torch": torch})

    highest = max(rank.peak_bytes for rank in resumed.ranks)
    scratch = with_phases(lambda phase: replace(phase, peak_bytes=highest, alive_at_peak=[]))
    subject = Recorded({"scratch-on": scratch, "resume-on": with_phases(keeping_copies)}, "stock")
    check = CHECKS["memory-resume-cost-resume-on"]
    verdict = subject.judge(check)
    assert verdict.outcome == "failed"
    assert [bug.name for bug in subject.recognize(check, verdict)] == ["checkpoint-cycle"] * excused


@pytest.mark.parametrize(
    ("torch", "flag", "bytes_an_element", "excused"),
    [
        ("2.8.0", "--dist-ckpt-optim-fully-reshardable", 12, True),
        ("2.8.0", "--dist-ckpt-optim-fully-reshardable", 24, False),
        ("2.8.0", "", 12, False),
        ("2.11.0", "--dist-ckpt-optim-fully-reshardable", 12, False),
    ],
)
def test_an_older_torch_may_keep_one_reshardable_state_on_the_host(resumed, torch, flag, bytes_an_element, excused):
    elements = 50_000_000

    def keeping(rank):
        kept = [0, bytes_an_element * elements]
        phases = [replace(seen, host_bytes=seen.host_bytes and kept) for seen in rank.audit.phases]
        return replace(rank, audit=replace(rank.audit, phases=phases, elements={"plain": elements}))

    run = replace(
        resumed,
        ranks=[*map(keeping, resumed.ranks)],
        environment=resumed.environment | {"torch": torch},
        labels=resumed.labels | {"flags": f"{resumed.labels['flags']} --save x {flag}"},
    )
    subject, check = Recorded({"resume-on": run, "scratch-on": run}, "stock"), CHECKS["memory-host-resume-on"]
    verdict = subject.judge(check)
    assert verdict.outcome == "failed"
    assert [bug.name for bug in subject.recognize(check, verdict)] == ["checkpoint-cycle"] * excused


def test_with_the_load_fix_a_loads_copies_are_news(resumed):
    fixed = replace(resumed, labels=resumed.labels | {"load_fix": "True"})
    subject = Recorded({"resume-on": fixed, "scratch-on": fixed}, "stock")
    check = CHECKS["memory-load-budget-resume-on"]
    assert not subject.excuse(check, subject.judge(check))


@pytest.mark.parametrize(
    ("bound", "base", "upstream"),
    [
        (None, None, ["load-copies"]),
        (10**9, None, ["load-copies"]),
        (1, None, []),
        (None, Verdict("failed", ["too high"], size=10**9), ["load-copies"]),
        (None, Verdict("passed"), []),
    ],
)
def test_a_known_bug_is_new_where_the_base_or_an_entry_does_not_allow_it(resumed, bound, base, upstream, monkeypatch):
    subject, draft = Recorded({"resume-on": resumed, "scratch-on": resumed}, None), FindingDraft()
    monkeypatch.setattr(subject, "known_failure", lambda check: bound and KnownFailure("ours", bound))
    monkeypatch.setattr(subject, "runs", Mock(), raising=False)
    other = base and Mock(title="the base", judge=lambda check: base)
    with pytest.raises(pytest.fail.Exception):
        planned.test_check(subject, other, CHECKS["memory-load-budget-resume-on"], draft)
    assert draft.changes["upstream"] == upstream
    assert ("it looks like upstream's load-copies" in draft.changes["details"]) == (not upstream)


class Told(Judge):
    """It has verdicts, and no runs."""

    def __init__(self, verdicts):
        super().__init__(CASES, None)
        self.verdicts = verdicts

    def __call__(self, check):
        return self.verdicts.get(str(check), Verdict("passed"))


def recognized(test, verdicts, version, recipe="mxfp8"):
    judge = Told(verdicts)

    def job_of(name):
        case = judge.cases[name]
        return [*MOE.split(), "--fp8-recipe", recipe, *case.arm.flags, *case.more_flags], version

    return [bug.name for bug in Recognizer(judge, list(CHECKS.values()), job_of)(CHECKS[test], verdicts[test])]


@pytest.mark.parametrize(
    ("version", "tensor", "error", "bugs"),
    [
        ("0.14.0", "experts", 0.025, ["expert-masters"]),
        ("0.14.0", "experts", 1.4, []),  # random weights
        ("0.14.0", "linear_qkv", 0.025, []),
        ("0.21.0", "experts", 0.025, []),  # it has come back
    ],
)
def test_a_fine_tune_is_excused_only_for_fp8s_rounding_of_the_experts(resumed, version, tensor, error, bugs):
    saved = resumed.state("load")
    name = next(name for name in saved.tensors if name.startswith("master.") and tensor in name)
    fresh = {name: [0.0] * 8 if name.startswith("exp_avg") else sketch for name, sketch in saved.sketches.items()}
    loaded = replace(
        saved,
        progress={"iteration": 3, "optimizer_steps": 0, "scheduled_samples": 0},
        tensors=saved.tensors | {name: "other"},
        sketches=fresh | {name: [value * (1 + error) for value in saved.sketches[name]]},
    )
    saver, run = replace(resumed, states=[replace(saved, event="save")]), replace(resumed, states=[loaded])
    test = "resume-weights-resume-on-no-optim"
    verdict = loads_only_the_weights(saver, run, case=Told({}).cases["resume-on-no-optim"])
    assert verdict.size == pytest.approx(error)
    assert recognized(test, {test: verdict}, version) == bugs


@pytest.mark.parametrize(
    ("stale", "norm", "bugs"),
    [(0.02, 1.4, ["stale-save"]), (0.02, 30, []), (0.02, math.nan, []), (50, 1.4, []), (None, 1.4, [])],
)
def test_what_follows_from_a_bug_is_excused_only_where_the_bug_shows(stale, norm, bugs):
    verdicts = {"pair-bits-saver-on": Verdict("failed", ["the loss differs"], size=5e-3, norm_error=norm)}
    if stale:
        problem = "rank 0, step 4 (after save at step 3): a weight differs from what the masters give"
        verdicts["coherent-weights-saver-on"] = failed_with({problem: stale})
    assert recognized("pair-bits-saver-on", verdicts, "0.17.1") == bugs


def test_a_bug_with_wide_bounds_is_not_named_for_what_two_others_explain():
    test, differs = "coherent-weights-resume-on-finetune", "rowwise differs from what the masters give by"
    problems = {f"experts.weight, {differs} less than 1e-07": 3e-8, f"linear_qkv.weight, {differs} about 1.0e+00": 1.0}
    assert recognized(test, {test: failed_with(problems)}, "0.14.0") == ["requantized-load", "zeroed-weights"]


@pytest.mark.parametrize(("norm", "bugs"), [(5.2e-3, ["evaluation-amax"]), (0.5, [])])
def test_a_small_error_in_the_loss_does_not_excuse_a_large_one_in_the_norm(norm, bugs):
    test = "neutral-later-scratch-on-overlap"
    assert recognized(test, {test: Verdict("failed", ["x"], size=2e-4, norm_error=norm)}, "0.21.0", "delayed") == bugs


@pytest.mark.parametrize(
    ("weight", "error", "is_known"),
    [
        ("mlp.router.weight", 50, True),
        ("mlp.router.weight", 500, False),
        ("word_embeddings.weight (part 1)", 10, True),
        ("word_embeddings.weight", 50, False),
        ("q_layernorm.weight", 1, True),
        ("q_layernorm.weight", 10, False),
        ("linear_qkv.weight, rowwise", 1, False),
    ],
)
def test_only_plain_weights_are_scrambled_and_only_small_ones_by_much(weight, error, is_known):
    test, problem = "coherent-weights-quiet", f"rank 0, step 2: {weight} differs from what the masters give"
    assert recognized(test, {test: failed_with({problem: error})}, "0.16.1") == ["scrambled-weights"] * is_known


@pytest.mark.parametrize(
    ("factor", "counters", "size", "is_known"),
    [
        (-0.1, {}, 1.1, True),
        (10, {}, 9, False),
        (1.004, {}, 0.004, False),  # rounded, and not moved
        (math.nan, {}, math.inf, False),
        (-0.1, {"optimizer_steps": 0}, None, False),
    ],
)
def test_a_scrambled_checkpoint_is_off_by_no_more_than_moved_values_could_be(resumed, factor, counters, size, is_known):
    saved = resumed.state("load")
    loaded = replace(
        saved,
        progress=saved.progress | counters,
        tensors=dict.fromkeys(saved.tensors, "other"),
        sketches={name: [factor * value for value in sketch] for name, sketch in saved.sketches.items()},
    )
    saver, run = replace(resumed, states=[replace(saved, event="save")]), replace(resumed, states=[loaded], ranks=[])
    verdict, check = loads_what_was_saved(saver, run), Check("Equivalent", "checkpoint", None, ("gpt",))
    assert verdict.size == pytest.approx(size)
    found = bugs_in(check, [(RESHARDABLE.split(), verdict)], "0.19.2")
    assert [bug.name for bug in found] == ["scrambled-checkpoint"] * is_known


RESHARDABLE = "--save x --dist-ckpt-optim-fully-reshardable --overlap-grad-reduce"
GATHERING = f"{MOE} --fp8-recipe mxfp8 --fp8-param-gather"
LOSS = {"the loss is 5.1, not 5": 0.02}
LATENT = "--multi-latent-attention --tensor-model-parallel-size 2"
COPIES = {"the copies of the gradient of layers.0.linear_kv_down_proj.weight differ": 0.92}
EXPERTS = {"the gradient of layers.0.mlp.experts.linear_fc1.weight differs": 2.0}
DEFERRED = "--pipeline-model-parallel-size 2 --defer-embedding-wgrad-compute"
UNTIED = "--untie-embeddings-and-output-weights"
OUTPUT = {"the gradient of output_layer.weight differs by about 1.0e+00 of its norm": 1.0}
UNREDUCED = {"the gradient of output_layer.weight differs": 0.6}
EMBEDDING = {"the gradient of embedding.word_embeddings.weight differs": 0.6}
RECOMPUTED = "--recompute-modules mlp"
POP = "IndexError: pop from empty list (megatron/core/pipeline_parallel/schedules.py:9)"


@pytest.mark.parametrize(
    ("version", "flags", "problems", "norm", "bugs"),
    [
        ("0.21.0", LATENT, COPIES, 0.02, ["latent-tp"]),
        ("0.99.0", LATENT, COPIES, 0.02, ["latent-tp"]),
        ("0.21.0", LATENT, COPIES, 0.5, []),
        ("0.21.0", LATENT, COPIES | {"the gradient of output_layer.weight differs": 2.0}, 0.02, []),
        ("0.21.0", LATENT, {"the gradient of output_layer.weight differs": 0.1}, 0.02, []),
        ("0.21.0", LATENT, COPIES | {"the gradient of embedding.weight differs": 0.3}, 0.02, ["latent-tp"]),
        ("0.21.0", LATENT, COPIES | {"the gradient of decoder.layers.0.mlp.weight differs": 0.5}, 0.02, []),
        ("0.21.0", LATENT, COPIES | {"the gradient of output_layer.weight differs": 0.1}, 0.02, []),
        ("0.21.0", LATENT, COPIES | {"the updated weight decoder.layers.0.mlp.weight differs": 0.1}, 0.02, []),
        ("0.21.0", LATENT, COPIES | LOSS, 0.02, []),
        ("0.21.0", LATENT, {"the gradient of layers.0.input_layernorm.weight differs": 0.3}, 0, []),
        ("0.16.1", LATENT, COPIES | {"the gradient norm is 2.7": 0.08}, 0.08, ["latent-norm", "latent-tp"]),
        ("0.21.0", LATENT, COPIES | {"the gradient norm is 2.7": 0.08}, 0.08, []),
        ("0.14.0", GATHERING, LOSS | {"the gradient of mlp.router.weight differs": 80}, 0.5, ["scrambled-weights"]),
        ("0.14.0", GATHERING, LOSS | {"the gradient of output_layer.weight differs": 80}, 0.5, []),
        ("0.14.0", GATHERING, LOSS | {"the updated weight output_layer.weight differs": 1}, 0.5, []),
        ("0.21.0", f"{LATENT} --sequence-parallel", COPIES, 0.02, []),
        ("0.19.0", "--num-experts 4 --expert-tensor-parallel-size 2", EXPERTS, 0, ["dense-experts"]),  # as dev
        ("0.19.2", "--num-experts 4 --expert-tensor-parallel-size 2", EXPERTS, 0, []),
        ("0.21.0", f"{DEFERRED} --overlap-grad-reduce", UNREDUCED, 1e-3, ["deferred-reduction"]),
        ("0.21.0", f"{DEFERRED} --overlap-grad-reduce", OUTPUT, 1e-3, []),
        ("0.21.0", f"{DEFERRED} --overlap-grad-reduce", UNREDUCED | LOSS, 1e-3, []),
        ("0.21.0", f"{DEFERRED} --overlap-grad-reduce --ranks 2", UNREDUCED, 1e-3, []),
        ("0.21.0", f"{DEFERRED} --overlap-grad-reduce", EMBEDDING, 1e-3, ["deferred-reduction"]),
        ("0.21.0", f"{DEFERRED} --overlap-grad-reduce {UNTIED}", EMBEDDING, 1e-3, []),
        ("0.21.0", f"{DEFERRED} --mtp-num-layers 1 {UNTIED}", OUTPUT, 1e-3, ["deferred-mtp"]),
        ("0.21.0", f"{DEFERRED} --mtp-num-layers 1 {UNTIED}", OUTPUT | EXPERTS, 1e-3, []),
        ("0.21.0", f"{DEFERRED} --mtp-num-layers 1 {UNTIED}", UNREDUCED | EMBEDDING, 1e-3, []),
        ("0.21.0", DEFERRED, OUTPUT, 1e-3, []),
        ("0.21.0", RECOMPUTED, {POP: None}, None, ["recomputed-bias"]),
        ("0.21.0", RECOMPUTED, {"KeyError: 1 (megatron/core/pipeline_parallel/schedules.py:9)": None}, None, []),
    ],
)
def test_equivalent_is_excused_only_for_the_bugs_setting_tensors_and_crash_site(version, flags, problems, norm, bugs):
    check, failure = Check("Equivalent", "gradients", None, ("any",)), replace(failed_with(problems), norm_error=norm)
    assert [bug.name for bug in bugs_in(check, [(flags.split(), failure)], version)] == bugs
