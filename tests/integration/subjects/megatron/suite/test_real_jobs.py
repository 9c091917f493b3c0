"""What real jobs use and the built-in scenario lacks, emulated. Each test makes only the runs that it needs."""

from dataclasses import replace
from threading import Event, Timer

from reftrain.errors import InputError
from reftrain.runner.settings import Settings
from reftrain.subjects.choice import Recorded
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.helpers import DATA


def subject_for(folder, flags=None, megatron="0.21.0", launch=None):
    return Megatron(folder, "cpu", Settings(megatron=megatron, flags=flags, launch=launch))


def verdict_of(subject, name):
    return subject.judge(next(check for check in subject.all_checks if str(check) == name))


def assert_pass(subject, *names):
    for name in names:
        verdict = verdict_of(subject, name)
        assert verdict.passed, f"{name}: {verdict}"


def test_muon_is_judged_with_its_momentum(tmp_path):
    subject = subject_for(tmp_path, "--optimizer muon")
    assert_pass(subject, "coherent-weights-scratch-on", "clean-buffers-scratch-on", "resume-load-resume-on")
    state, matrix = subject["resume-on"].state("load").tensors, "decoder.layers.0.self_attention.linear_qkv.weight"
    assert (f"exp_avg.{matrix}" in state, f"exp_avg_sq.{matrix}" in state) == (True, False)


def test_an_offloaded_optimizer_fine_tunes_from_masters_on_the_host(tmp_path):
    subject = subject_for(tmp_path, "--optimizer-cpu-offload --use-precision-aware-optimizer")
    assert_pass(subject, "resume-weights-resume-off-finetune", "coherent-weights-resume-off-finetune")


def test_a_deferred_embedding_gradient_keeps_its_fusion_and_its_bug_is_known_in_every_check(tmp_path):
    subject = subject_for(tmp_path, launch=DATA / "cases/deferred-wgrad.sh")
    checks = {str(check): check for check in subject.all_checks}
    for name in ("clean-buffers-saver-on", "pair-bits-saver-on", "equivalent-gradients-script-dp"):
        bugs = subject.recognize(checks[name], subject.judge(checks[name]))
        assert [bug.name for bug in bugs] == ["deferred-reduction"], name

    # No gradient can change the first loss.
    run = subject["saver-on"]
    first = replace(run.steps[0], lm_loss=run.steps[0].lm_loss * 1.001)
    records = {case: subject[case] for case in subject.cases if subject.runs.path(case).exists()}
    recorded = Recorded(records | {"saver-on": replace(run, steps=[first, *run.steps[1:]])}, "stock")
    pair = checks["pair-bits-saver-on"]
    assert recorded.recognize(pair, recorded.judge(pair)) == []
    recorded = Recorded(records | {"saver-on": run}, "stock")
    assert [bug.name for bug in recorded.recognize(pair, recorded.judge(pair))] == ["deferred-reduction"]


def test_equivalent_runs_a_job_that_is_only_flags(tmp_path):
    subject = subject_for(tmp_path, "--optimizer-cpu-offload --use-precision-aware-optimizer")
    assert_pass(subject, "equivalent-gradients-script-precision-aware")


def test_a_wheel_trains_a_hybrid(tmp_path):
    spec = "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
    subject = subject_for(tmp_path, f"{spec} --hybrid-layer-pattern *-*E/*E --without num-layers")
    assert_pass(subject, "coherent-weights-scratch-on", "active-features-scratch-on")
    names = " ".join(subject["scratch-on"].state("step").tensors)
    for layer in ("0.self_attention.linear_qkv", "1.mlp.linear_fc1", "2.self_attention.linear_qkv", "3.mlp.router"):
        assert f"decoder.layers.{layer}" in names


def test_a_check_of_the_hashes_corrupts_the_weights_without_any_save(tmp_path):
    subject = subject_for(tmp_path, megatron="0.18.2", flags="--check-weight-hash-across-dp-replicas-interval 500")
    assert {phase.name for phase in subject["quiet"].ranks[0].phases} == {"build", "step"}
    for name in ("coherent-weights-quiet", "clean-buffers-quiet"):
        verdict = verdict_of(subject, name)
        assert (verdict.outcome, ", step 6 (after step 5): " in verdict.details[0]) == ("failed", True), verdict


def test_shrinking_keeps_the_padding_that_scrambles_a_reshardable_save(tmp_path):
    subject = subject_for(tmp_path, megatron="0.19.2", launch=DATA / "cases/reshardable-48.sh")
    assert verdict_of(subject, "resume-load-resume-off-overlap").outcome == "failed"


def test_only_the_selected_runs_are_made_ahead_and_none_before_a_run_has_ended_well(tmp_path, monkeypatch):
    subject, made, stop = subject_for(tmp_path), [], Event()

    def refuse(variant, record):
        made.append(str(variant))
        raise InputError("which must not end the others")

    monkeypatch.setattr(subject.comparisons, "make", refuse)
    checks = [check for check in subject.all_checks if str(check).endswith(("gpt-tp", "scratch-on"))]
    Timer(0.5, stop.set).start()
    subject.run_ahead(checks, stop)
    assert made == []
    (tmp_path / "quiet").mkdir()
    subject.runs.path("quiet").touch()
    subject.run_ahead(checks, stop)
    assert made == []
    subject.run_ahead(checks, Event())
    assert made == ["tp", "plain"]
