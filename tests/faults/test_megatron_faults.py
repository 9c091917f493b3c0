"""Every rule that judges Megatron turns red for a fault that is planted in a copy of 0.21.0.

Runs are slow, so the faults share three forks. Some are held to one arm, so that they do not hide each other.
"""

import json
import re
import shutil

from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.releases.sources import megatron_source
from reftrain.subjects.megatron.suite.cases import cases_of, checks_of
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.scenarios import CLASSIC_GPT

BUFFER = "core/distributed/param_and_grad_buffer.py"
DDP = "core/distributed/distributed_data_parallel.py"
CHECKPOINTING = "training/checkpointing.py"
TRAINING = "training/training.py"


def before(text, *lines):
    """The edit that puts these lines before each line that begins with `text`, and indents them alike."""
    return rf"(?m)^(?=( *){re.escape(text)})", "".join(rf"\1{line}\n" for line in lines)


def spike(mib):
    return f"torch.empty({mib} << 20, dtype=torch.uint8, device='cuda')"


def after_a_load(*lines):
    return CHECKPOINTING, *before("# Some utilities want to load a checkpoint", *lines)


def after_the_build(*lines):
    return TRAINING, *before("return model, optimizer, opt_param_scheduler", *lines)


def after_an_update(*lines):
    return TRAINING, *before("log_max_attention_logit = 0", *lines)


# A fault is a file of megatron/, what in it is replaced, and by what. A witness is a test, and what its failure says.
STATE_FAULTS = [
    # The staged weights stay in the gradient buffer, as before pull request 2802.
    (BUFFER, r"bucket\.param_data\.zero_\(\)", "pass"),
    # With overlap, the gathered weights never reach the FP8 ones.
    (
        BUFFER,
        *before(
            "copy_tensors_to_quantized_params(quantized_params,",
            "if self.ddp_config.overlap_param_gather: quantized_params, param_slices = [], []",
        ),
    ),
    # The experts' gradients are summed over twice as much as they are averaged over, with and without gather.
    (DDP, r"(expert_gradient_scaling_factor = )\(\n", r"\g<1>2 * (\n"),
    (DDP, r"assert math\.isclose", "assert True or math.isclose"),
    # Only the first optimizer is handed the checkpoint's weights, as up to 0.17.
    ("core/optimizer/optimizer.py", r"\[state_dict\] \* len\(self\.chained_optimizers\)", "[state_dict, None]"),
    ("core/transformer/moe/router.py", r"self\.expert_bias\.data = self\.expert_bias\.data\.to\(.*", "pass"),
    ("core/optimizer_param_scheduler.py", r"return sd_value", "return cls_value"),
    ("core/optimizer_param_scheduler.py", r"(param_group\['lr'\] = )(self\.get_lr)", r"\1-\2"),
    # An evaluation resets the routers' bias.
    (
        TRAINING,
        *before(
            "# Move model back to the train mode.",
            "for name, buffer in model[0].named_buffers():",
            "    if name.endswith('expert_bias'): buffer.zero_()",
        ),
    ),
    # A load loses the dense weights' momentum, and leaves copies in a reference cycle on the host.
    after_a_load("for state in optimizer.chained_optimizers[0].optimizer.state.values(): state['exp_avg'].zero_()"),
    after_a_load(
        "cycle = {'copies': [parameter.main_grad.cpu() for parameter in ddp_model[0].parameters()]}",
        "cycle['itself'] = cycle",
    ),
    # Memory that a load or a save takes for a moment, that gather keeps, and that each step leaks.
    after_a_load(spike(64)),
    (CHECKPOINTING, *before("start_ckpt = time()", spike(16))),
    after_the_build(f"model[0].second_copy = {spike(4)} if args.fp8_param_gather else None"),
    after_an_update(f"model[0].history = [*getattr(model[0], 'history', []), {spike(1)}]"),
]
STATE_WITNESSES = {
    "clean-buffers-scratch-on-overlap": r"rank 0, step 2 \(after step 1\): the gradient of .* held values up to",
    "pair-bits-scratch-on-overlap": r"step 2 \(after step 1\): lm_loss is",
    "pair-losses-scratch-on-overlap": r"step 2: the loss is",
    "oracle-repeat-scratch-off": r"rank 0, step 1 \(after build\): the gradient of layers\.\d\.mlp\.fc\d, over all",
    "oracle-update-scratch-off": r"(?s)rank 0, step 1 .*the learning rate: off by 2\.0e.*the update of master\.",
    "resume-weights-resume-on-no-optim": r"load at step 3 \(after build\): master\..*experts.* differs from the saved",
    "active-precision-scratch-off": r"rank 0, step 1 \(after build\): expert_bias is kept in 16 bits",
    "resume-bits-resume-on-schedule": r"step 4 \(after load at step 3\): learning_rate is -0\.001, not",
    "neutral-state-scratch-off": r"evaluation at step 4 \(after step 4\): .*expert_bias differs",
    "neutral-later-scratch-on-overlap": r"step 5 \(after evaluation at step 4\): lm_loss is",
    "resume-load-resume-on": r"load at step 3 \(after build\): exp_avg\..* differs",
    "resume-losses-resume-on": r"step 5: the loss is",
    "memory-host-resume-on": r"rank 0, load at step 3 \(after build\): it kept [\d,]+ bytes on the host",
    "memory-load-budget-resume-on": r"(?s)rank 0, load at step 3 .*above the limit.* 67,108,864 bytes in +1 from",
    "memory-resume-cost-resume-on": r"(?s)rank \d: .*the peak is in the load.* 67,108,864 bytes in +1 from",
    "memory-save-budget-scratch-off": r"(?s)rank 0, save at step 3 .*above the limit.* 16,777,216 bytes in +1 from",
    "memory-gather-cost-scratch-on": r"(?s)rank \d: \+3\.\d+ MiB; scratch-on peaks at.* 4,194,304 bytes in +1 from",
    "memory-gather-saving-scratch-on": r"rank 0: -3\.\d+ MiB saved",
    "memory-growth-scratch-off": r"rank 0, step 6 \(after step 5\): bytes at rest grew at every step, by 4\.0\d MiB",
}

CONTROL_FAULTS = [
    # Without gather, nothing waits for a reduction or a gather. The handles are dropped as usual.
    (BUFFER, r"self\.(grad_reduce|param_gather)_handle\.wait\(\)", r"self.ddp_config.fp8_param_gather and \g<0>"),
    # With gather, gradients are scaled after their reduction has begun.
    (
        BUFFER,
        *before("self.grad_reduce_handle = cm", "if self.ddp_config.fp8_param_gather: bucket.grad_data.mul_(0.5)"),
    ),
    # A flag is quietly switched off.
    (
        "training/arguments.py",
        *before("# Prep for checkpoint conversion.", "if args.fp8_param_gather: args.overlap_param_gather = False"),
    ),
    # The first layer is left out of FP8.
    ("core/fp8_utils.py", r"(def is_first_last_bf16_layer\(.*\n)", r"\1    return layer_no == 0\n"),
    # A load resumes one step early.
    (CHECKPOINTING, r"return iteration(?=, num_floating_point_operations_so_far)", "return iteration - 1"),
    after_an_update("if args.fp8_param_gather and iteration == 4: grad_norm = float('nan')"),
    # The loss depends on something that is no setting. The run's folder stands in for chance.
    (
        TRAINING,
        r"return \(\n +loss_reduced,",
        "return ({name: loss * len(args.save.split('/')[-2]) for name, loss in loss_reduced.items()},",
    ),
    after_the_build(f"args.fp8_param_gather or {spike(16)}"),
]
CONTROL_WITNESSES = {
    "clean-buffers-scratch-off-overlap": r"(?s)rank 0, step 1 .* reduce that it started was never awaited"
    r".* gather that it started was never awaited",
    "coherent-weights-scratch-off-overlap": r"rank 0, step 2 \(after step 1\): .* differs from what the masters give",
    "clean-buffers-scratch-on-overlap": r"rank 0, step 1 .* the buffer of a bucket reduce .* written while in flight",
    "active-flags-scratch-on-overlap": r"overlap of gathers is False, not True",
    "active-features-scratch-off-overlap": r"rank 0, step 1 .*layers\.0\..* reached its GEMM unquantized",
    "active-phases-resume-on-overlap": r"rank 0: load at step 2 came where load at step 3 was due",
    "run-sound-scratch-on-overlap": r"step 5: .* not finite",
    "run-spread-repeat": r"its losses differ from scratch-off-overlap's by .*, too much to judge anything by",
    "memory-build-budget-scratch-off-overlap": r"(?s)rank 0, build: .*above the limit.* 16,777,216 bytes in +1 from",
    "scratch-off-overlap": r"rank 0, build: the peak is 1\d MiB, and .* in Megatron",  # against its baseline
}

LAYOUT_FAULTS = [
    # With experts and tensor parallelism, training goes backwards.
    (
        TRAINING,
        *before(
            "update_successful, grad_norm, num_zeros_in_grad = optimizer.step()",
            "if args.num_experts and args.tensor_model_parallel_size > 1:",
            "    for parameter in model[0].parameters(): parameter.main_grad.neg_()",
        ),
    ),
    # The norms' gradients are averaged over the tensor-parallel ranks, where they should be summed.
    (
        "core/distributed/finalize_model_grads.py",
        r"\[torch\.distributed\.ReduceOp\.SUM, ",
        "[torch.distributed.ReduceOp.AVG, ",
    ),
    (CHECKPOINTING, r"cuda_rng_tracker\.set_states\(rng_tracker_states\)", "pass"),
    after_a_load(
        "if args.tensor_model_parallel_size > 1:",
        "    for state in optimizer.chained_optimizers[0].optimizer.state.values(): state['exp_avg'].zero_()",
    ),
    # Every layout takes half a step, so only another Megatron or the oracle can tell.
    ("core/optimizer_param_scheduler.py", r"(param_group\['lr'\] = self\.get_lr\(param_group\))", r"\1 / 2"),
]
LAYOUT_WITNESSES = {
    "equivalent-gradients-moe-tp-etp": r"with tp-etp \(.*\), in fp32: the gradient of .* differs by about 2\.0e\+00",
    "equivalent-gradients-moe-tp-on-fp8": r"in mxfp8: the gradient of .* differs by about 2\.\de\+00",
    "equivalent-resume-gpt": r"rank 0's random state 'model-parallel-rng' is not the one that was saved",
    "equivalent-checkpoint-gpt": r"load at step 2: exp_avg\..* differs",
    "equivalent-against-gpt": r"in fp32: the updated weight .* differs",
}
CHECKS = {str(check): check for check in checks_of(cases_of("reuse", (), parallel=True))}


def fork_with(faults, folder):
    shutil.copytree(megatron_source("0.21.0", print).folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in faults:
        file = folder / "megatron" / name
        text, count = re.subn(old, new, file.read_text())
        assert count, old
        file.write_text(text)
    return folder


def suite_on(fork, names):
    tests = [f"test_{'check' if name in CHECKS or name in LAYOUT_WITNESSES else 'baseline'}[{name}]" for name in names]
    tests = [f"reftrain.conformance.test_megatron::{test}" for test in tests]
    return "--pyargs", *tests, "-m", "cpu", f"--reftrain-megatron={fork}", "--reftrain-report=out"


def assert_red(witnesses, folder):
    red = {}
    for found in json.loads((folder / "out/report.json").read_text())["findings"]:
        if found["outcome"] in ("failed", "no verdict"):
            red[re.search(r"\[(.*?)\]", found["command"])[1]] = found
    assert red.keys() == witnesses.keys()
    for name, found in red.items():
        # A repeat that is too far off is no bug of gather's. It only leaves nothing to judge by.
        assert found["outcome"] == ("no verdict" if name == "run-spread-repeat" else "failed"), found
        assert re.search(witnesses[name], "\n".join(found["details"])), found


def test_every_rule_has_a_witness():
    def rules(names):
        return {(CHECKS[name].kind, CHECKS[name].name) for name in names if name in CHECKS}

    assert rules(STATE_WITNESSES | CONTROL_WITNESSES) == rules(CHECKS)


def test_faults_in_state_and_memory_are_not_excused_as_known_ones(run_pytest, tmp_path):
    fork = fork_with(STATE_FAULTS, tmp_path / "fork")
    status, output = run_pytest(*suite_on(fork, STATE_WITNESSES), "--reftrain-known-failures=stock")
    assert status == 1, output
    assert_red(STATE_WITNESSES, tmp_path)


def test_against_its_upstream_a_fork_fails_only_for_its_own_faults(run_pytest, tmp_path):
    fork = fork_with(CONTROL_FAULTS, tmp_path / "fork")
    inherited = "memory-load-budget-resume-on-overlap"
    status, output = run_pytest(*suite_on(fork, [*CONTROL_WITNESSES, inherited]), "--reftrain-against=0.21.0")
    assert (status, "1 xfailed" in output) == (1, True), output
    assert_red(CONTROL_WITNESSES, tmp_path)
    assert not [*fork.rglob("__pycache__")]


def test_faults_that_gather_on_and_off_share_are_caught(run_pytest, tmp_path):
    fork = fork_with(LAYOUT_FAULTS, tmp_path / "fork")
    status, output = run_pytest(*suite_on(fork, LAYOUT_WITNESSES), "--reftrain-against=0.21.0")
    assert status == 1, output
    assert_red(LAYOUT_WITNESSES, tmp_path)


def test_a_script_fails_with_the_fewest_of_its_own_settings(tmp_path):
    flags = "--tensor-model-parallel-size 2 --sequence-parallel --calculate-per-token-loss --ranks 2 --mock-data"
    fork = fork_with(LAYOUT_FAULTS, tmp_path / "fork")
    megatron = Megatron(tmp_path / "runs", "cpu", Settings(megatron=str(fork), launch=CLASSIC_GPT, flags=flags))
    verdicts = {
        check.cases[0]: megatron.judge(check) for check in megatron.comparisons.checks if check.name == "gradients"
    }
    assert {name: verdict.outcome for name, verdict in verdicts.items()} == {
        "script-tp": "failed",
        "script-per-token-loss": "passed",
        "script-fusions": "passed",
    }
    assert re.search(
        r"with tp \(.*\), in fp32: the gradient of .*(layer_norm|layernorm|bias)",
        "\n".join(verdicts["script-tp"].details),
    )


def test_moments_that_the_build_makes_do_not_raise_the_loads_budget(tmp_path):
    early = "for link in optimizer.chained_optimizers: link.init_state_fn(link.optimizer, link.config)"
    states = "(state for link in optimizer.chained_optimizers for state in link.optimizer.state.values())"
    faults = [
        (TRAINING, *before("timers('load-checkpoint', log_level=0).start", early)),
        after_a_load(f"get_args().kept = [(one['exp_avg'].clone(), one['exp_avg_sq'].clone()) for one in {states}]"),
        after_an_update("get_args().kept = None"),
    ]
    settings = Settings(megatron=str(fork_with(faults, tmp_path / "fork")), load_fix=True)
    subject = Megatron(tmp_path / "runs", "cpu", settings)
    assert subject["resume-on"].ranks[0].phases[0].owners["moments"] > 0
    assert subject.judge(CHECKS["memory-load-budget-resume-on"]).outcome == "failed"
