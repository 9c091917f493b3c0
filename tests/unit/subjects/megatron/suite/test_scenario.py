"""From a launch file to the flags of the suite's runs on Megatron."""

from dataclasses import replace

import pytest

from reftrain.errors import InputError, RunError
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.releases.sources import OUR_ENTRY_SCRIPT, megatron_source
from reftrain.subjects.megatron.suite.cases import cases_of
from reftrain.subjects.megatron.suite.scenario import Hardware, Scenario
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.helpers import DATA, shared

CHECKOUT = DATA / "stand-in-megatron"
SOURCE = megatron_source(str(CHECKOUT), print)


def scenario_of(tmp_path, text, *custom, capability=9):
    (script := tmp_path / "job.sh").write_text(text)
    return Scenario(SOURCE, script, custom, Hardware(capability=capability))


def line(scenario, name):
    case = next(case for case in cases_of(scenario.job.gather, (), parallel=True) if case.name == name)
    return f"{' '.join(scenario.job_of(case).words)} "


def test_unknown_flags_pass_through_as_they_were_spelled_and_folders_do_not(tmp_path):
    flags = "--my_fork-flag a -1 --moe-router-padding-for-quantization --save $(date) --load x --wandb-project y"
    scenario = scenario_of(
        tmp_path, f"torchrun --nnodes 2 --nproc_per_node 4 $ROOT/pretrain_gpt.py {flags}", "--another", "b"
    )
    assert line(scenario, "scratch-off").startswith("--my_fork-flag a -1 --moe-router-padding-for-quantization --")
    assert "--another b " in line(scenario, "scratch-off")
    assert not {"--save", "--load", "--wandb-project"} & set(line(scenario, "resume-on").split())
    assert (scenario.job.ranks, scenario.job.entry, SOURCE.version) == (8, CHECKOUT / "pretrain_gpt.py", "0.14.0")


@pytest.mark.parametrize(
    ("flags", "capability", "recipe", "reuses"),
    [
        ("--fp8-format hybrid", 9, "delayed", False),
        ("--fp8-format e4m3 --fp8-recipe blockwise", 10, "blockwise", False),
        ("--fp8-format e4m3 --fp8-recipe mxfp8", None, "mxfp8", True),
        ("--fp8-format hybrid --fp8-recipe tensorwise", 9, "tensorwise", False),
        ("--bf16", 9, "blockwise", False),
        ("--bf16", 10, "mxfp8", True),
    ],
)
def test_the_recipe_is_the_scripts_or_else_the_hardwares(tmp_path, flags, capability, recipe, reuses):
    scenario = scenario_of(tmp_path, f"python pretrain_gpt.py {flags}", capability=capability)
    assert f"--fp8-recipe {recipe} " in line(scenario, "scratch-off")
    assert "--fp8-param-gather" not in line(scenario, "scratch-off")
    assert ("--fp8-param-gather" in line(scenario, "resume-on"), "--reuse" in line(scenario, "resume-on")) == (
        True,
        reuses,
    )


@pytest.mark.parametrize(
    ("flags", "hardware", "recipe", "gpu"),
    [
        ("", Hardware(emulated=True), "mxfp8", "gb200"),
        ("--seed 3", Hardware(capability=9), "blockwise", "h100"),
        ("--fp8-recipe blockwise", Hardware(emulated=True), "blockwise", "h100"),
        ("--without fp8-recipe", Hardware(emulated=True), "delayed", "h100"),
    ],
)
def test_the_built_in_job_takes_the_recipe_of_the_flags(flags, hardware, recipe, gpu):
    scenario = Scenario(SOURCE, None, flags.split(), hardware)
    assert (scenario.job.recipe, scenario.emulated_gpu) == (recipe, gpu)
    assert (scenario.precision, scenario.untested(cases_of(scenario.job.gather, (), parallel=False))) == (
        f"The FP8 recipe is {recipe}.",
        [],
    )


@pytest.mark.parametrize(
    ("flags", "capability", "cause"),
    [("--fp8-format e4m3 --fp8-recipe mxfp8", 9, "mxfp8, which these GPUs"), ("--fp4-format e2m1", 10, "nvfp4")],
)
def test_a_recipe_that_cannot_be_run_is_not_replaced(tmp_path, flags, capability, cause):
    with pytest.raises(RunError, match=f"the job's recipe is {cause}"):
        line(scenario_of(tmp_path, f"python pretrain_gpt.py {flags}", capability=capability), "repeat")


@pytest.mark.parametrize(
    ("flags", "untested"),
    [
        ("--async-save --wandb-project x --lr-warmup-fraction 0.1 --without lr-warmup-iters", []),
        ("--moe-token-dispatcher-type flex", ["DeepEP or HybridEP"]),
        ("--tp-comm-overlap --attention-backend flash", ["flash-attn", "user buffers"]),
        ("--overlap-param-gather-with-optimizer-step", ["--overlap-param-gather-with-optimizer-step"]),
        ("--fp8-recipe mxfp8", ["MXFP8 gather without buffer reuse"]),
        ("--without bf16", ["training without --bf16"]),
        ("--without use-distributed-optimizer", ["training without --use-distributed-optimizer"]),
        ("--sft --fim-data --fim-rate 0.5", ["--sft", "--fim-data"]),
        ("--use-flash-attn", ["flash-attn"]),
        ("--pipeline-model-parallel-size 2", ["replicas of the experts"]),
        (
            "--use-tp-pp-dp-mapping --pipeline-model-parallel-size 2 --tensor-model-parallel-size 4 "
            "--expert-model-parallel-size 2 --expert-tensor-parallel-size 2",
            ["tensor parallelism of the experts"],
        ),
    ],
)
def test_a_feature_that_no_case_runs_is_named(flags, untested):
    custom = f"--pipeline-model-parallel-size 1 {flags}".split()
    scenario = Scenario(SOURCE, DATA / "cases/qwen3-30b-blockwise.sh", custom, Hardware(emulated=True))
    assert scenario.untested(cases_of(scenario.job.gather, ["--async-save"], parallel=False)) == untested


def test_only_delayed_scaling_trusts_pickles_and_only_if_the_script_does_not_say(tmp_path):
    name = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
    delayed = "python pretrain_gpt.py --fp8-format hybrid"
    for script, value in {delayed: "1", f"{name}=0 {delayed}": "0", f"{delayed} --fp8-recipe tensorwise": None}.items():
        scenario = scenario_of(tmp_path, script)
        assert (scenario.environment.get(name), name in "".join(scenario.notices)) == (value, value == "1")


@pytest.mark.parametrize(
    ("flags", "trusts"),
    [
        ("--load {0} --pretrained-checkpoint {0} --ckpt-fully-parallel-load --ckpt-format torch_dist", True),
        ("--export-kd-teacher-load /on/another/machine", False),
        ("--my-forks-teacher {0}", False),
    ],
)
def test_pickles_are_not_trusted_if_the_job_reads_a_checkpoint_of_its_own(tmp_path, flags, trusts):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    settings = Settings(megatron=str(CHECKOUT), flags=f"--fp8-recipe delayed {flags.format(tmp_path)}")
    subject = Megatron(tmp_path, "gpu", settings)
    assert ("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE" in subject.scenario.environment) == trusts
    assert ("sets it" if trusts else f"unset, since {flags.split()[0]}") in subject.scope_of(None).notices[1]


def test_a_job_without_fp8_is_told_what_it_gets(tmp_path):
    scenario = scenario_of(tmp_path, "python pretrain_gpt.py --bf16")
    assert scenario.precision == "The job has no FP8, so the suite adds the hardware's recipe, blockwise."


def test_a_long_schedule_keeps_its_shape_and_exports_are_passed_on(tmp_path):
    script = "export A=1 MASTER_ADDR=far B=$(date); C=2; D=3; export D\nE=4 python pretrain_gpt.py --train-iters 500000"
    scenario = scenario_of(tmp_path, script)
    assert "--train-iters 100 " in line(scenario, "repeat")
    assert "--lr-decay-iters 500000 " in line(scenario, "repeat")
    environment = scenario.job.environment
    assert {name: environment.get(name) for name in "ABCDE"} == {"A": "1", "B": None, "C": None, "D": "3", "E": "4"}
    assert "MASTER_ADDR" not in environment


def test_the_reporters_script_needs_only_what_it_cannot_know():
    scenario = Scenario(
        SOURCE, shared("launch/gb200-report.sh"), ["--mock-data", "--ranks", "4"], Hardware(capability=10)
    )
    assert "--fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag " in line(scenario, "resume-on-overlap")


@pytest.mark.parametrize("clip", ["1.0", "0"])
def test_under_emulation_the_job_keeps_its_clipping(tmp_path, clip):
    model = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64"
    (path := tmp_path / "job.sh").write_text(f"python pretrain_gpt.py {model} --clip-grad {clip}")
    scenario = Scenario(SOURCE, path, [], Hardware(emulated=True))
    assert f"--clip-grad {clip} " in line(scenario, "scratch-on")


def test_a_rare_check_of_the_hashes_is_brought_within_the_run(tmp_path):
    flag = "--check-weight-hash-across-dp-replicas-interval"
    assert f"{flag} 5 " in line(scenario_of(tmp_path, f"python pretrain_gpt.py {flag} 20000"), "scratch-on")
    assert flag not in line(scenario_of(tmp_path, "python pretrain_gpt.py --bf16"), "scratch-on")


@pytest.mark.parametrize(
    ("flags", "gathers"),
    [("--fp8-recipe blockwise", False), ("--fp8-recipe delayed", True), ("--fp8-param-gather", True)],
)
def test_an_offloaded_optimizer_has_no_runs_that_megatron_would_refuse(tmp_path, flags, gathers):
    subject = Megatron(tmp_path, "gpu", Settings(megatron=str(CHECKOUT), flags=f"--optimizer-cpu-offload {flags}"))
    assert {"resume-off", "resume-off-finetune"} <= subject.cases.keys()
    assert {case for check in subject.checks for case in check.cases} <= subject.cases.keys()
    assert any(case.arm.gathers for case in subject.cases.values()) == gathers
    assert ("resume-off-flipped" in subject.cases) == gathers
    assert ("gather, since Megatron refuses" in " ".join(subject.scope_of(None).untested)) != gathers


@pytest.mark.parametrize(("optimizer", "loads_masters"), [("adam", True), ("muon", False)])
def test_muon_is_not_asked_to_load_its_masters_from_the_weights(tmp_path, optimizer, loads_masters):
    subject = Megatron(tmp_path, "gpu", Settings(megatron=str(CHECKOUT), flags=f"--optimizer {optimizer}"))
    assert "resume-off-finetune" in subject.cases
    assert ("resume-on-finetune" in subject.cases) == ("resume-on-no-optim" in subject.cases) == loads_masters
    assert ("a fine-tune with gather" in " ".join(subject.scope_of(None).untested)) != loads_masters


@pytest.mark.parametrize(
    ("options", "untested"),
    [
        ({}, []),
        ({"flags": "--fp8-recipe blockwise"}, ["tensor parallelism, pipeline parallelism, Equivalent's built-in"]),
        ({"flags": "--pipeline-model-parallel-size 2", "ranks": 4}, ["tensor parallelism, Equivalent's built-in"]),
        ({"launcher": "env"}, ["tensor parallelism and pipeline parallelism, since the launcher"]),
        ({"launch": DATA / "cases/qwen3-30b-blockwise.sh", "thorough": True}, ["every pair of settings"]),
    ],
)
def test_what_an_option_takes_from_the_built_in_scenario_is_named(tmp_path, options, untested):
    found = Megatron(tmp_path, "gpu", Settings(megatron=str(CHECKOUT), **options)).scope_of(None).untested
    assert [said[: len(start)] for said, start in zip(found, untested, strict=True)] == untested


def test_emulated_fsdp_has_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr("reftrain.subjects.megatron.suite.subject.transformer_engine_source", lambda *_: SOURCE)
    with pytest.raises(RunError, match="--use-megatron-fsdp: the emulator cannot run FSDP"):
        Megatron(tmp_path, "cpu", Settings(megatron=str(CHECKOUT), flags="--use-megatron-fsdp"))


def test_a_layer_pattern_goes_with_the_hybrid_entry_script(tmp_path):
    def entry(folder, program, *flags):
        (script := tmp_path / "job.sh").write_text(f"python {program} --bf16")
        megatron = replace(SOURCE, folder=tmp_path / folder)
        return Scenario(megatron, script if program else None, flags, Hardware()).job.entry

    pattern = ("--hybrid-layer-pattern", "*E")
    (tmp_path / "checkout").mkdir()
    for name in ("pretrain_gpt.py", "pretrain_hybrid.py"):
        (tmp_path / "checkout" / name).touch()
    hybrid = tmp_path / "checkout/pretrain_hybrid.py"
    assert entry("checkout", "pretrain_hybrid.py", *pattern) == entry("checkout", None, *pattern) == hybrid
    assert entry("wheel", "pretrain_hybrid.py", *pattern) == entry("wheel", None, *pattern) == OUR_ENTRY_SCRIPT
    for mismatch in (("pretrain_hybrid.py",), ("pretrain_gpt.py", *pattern)):
        with pytest.raises(InputError, match="go together"):
            entry("wheel", *mismatch)


def test_what_cannot_be_known_is_refused(tmp_path):
    with pytest.raises(InputError, match="--theirs cannot be known"):
        line(scenario_of(tmp_path, "python pretrain_gpt.py --theirs $(date)"), "repeat")
    with pytest.raises(InputError, match="not a Megatron-LM checkout"):
        megatron_source(str(tmp_path), print)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "too large for the oracle"),
        ("--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 is not supported"),
        ("--multi-latent-attention", "not supported: --multi-latent-attention"),
    ],
)
def test_a_job_that_the_oracle_does_not_know_is_skipped_without_a_run(tmp_path, flags, reason):
    subject = Megatron(tmp_path, "gpu", Settings(megatron=str(DATA / "stand-in-megatron"), flags=flags))
    assert reason in subject.why_impossible(next(check for check in subject.checks if check.kind == "Oracle"))
