"""Megatron's YAML and a log's argument dump as launch files, and what holds for all three kinds."""

import json
import os
import re
import threading
from dataclasses import replace

import pytest

from reftrain.cli import main
from reftrain.errors import InputError
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.releases.sources import Source
from reftrain.subjects.reference.scenario import Scenario
from reftrain.subjects.scenarios import SCENARIO
from tests.helpers import DATA, job_of, shared
from tests.unit.samples import LOG, MXFP8, YAML

ENVIRONMENT = {"DATA_PATH": "/data"}
KINDS = {"script": (SCENARIO.read_text(), ["--mock-data"]), "yaml": (YAML, []), "log": (LOG, MXFP8)}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "launch").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def dump_with(**arguments):
    text = LOG
    for name, value in arguments.items():
        text = re.sub(rf"(?m)^  {name} \.+ .*\n", "", text)
        text = text.replace("  yaml_cfg ", f"  {name} {'.' * (48 - len(name))} {value}\n  yaml_cfg ")
    return text


def test_yaml(saved):
    spec = job_of([saved(YAML)], ENVIRONMENT).spec
    assert (spec.model.layers, spec.model.hidden, spec.model.heads, spec.model.qk_norm) == (3, 96, 4, False)
    assert (spec.iterations, spec.schedule.lr, spec.data.path, spec.parallel.ranks) == (10, 1e-3, "/data/text", 2)
    assert job_of([saved(YAML)], ENVIRONMENT | {"WIDTH": "128", "HEADS": "8"}).spec.model.head_dim == 16


def test_an_unset_variable_in_yaml_is_named_and_can_be_given(saved):
    with pytest.raises(InputError, match=r"--data-path cannot be known.*\$DATA_PATH on line 28"):
        job_of([saved(YAML)])
    assert job_of([saved(YAML), "--mock-data"]).spec.data.path is None


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--a: [x y]", ["x", "y"]),
        ("--a: [1, 2]", ["1", "2"]),
        ('--a: "[2 2]"', ["2", "2"]),
        ("--a: 0:384 200B:768", ["0:384 200B:768"]),
        ('--a: \'say "$V" \\"\'', ['say "v" \\"']),
        ("--a: $((2 * 4))", ["8"]),
        ("--a: off", ["off"]),
        ("--a:", []),
        ("--moe-layer-freq: ([0]*1+[1]*2)", ["([0]*1+[1]*2)"]),
        ("--moe-layer-freq: [0, 1]", ["[0,1]"]),
    ],
)
def test_yaml_values(saved, line, words):
    assert read_launch(saved(f"MODEL_ARGS:\n  {line}\n"), {"V": "v"}).flags[1:] == words


def test_a_recipe_has_flags_with_underscores_and_does_not_say_its_ranks(saved):
    launch = read_launch(saved((DATA / "cases/recipe-args.yaml").read_text() + "  qk_layernorm:\n"), {})
    flags = " ".join(launch.flags)
    assert flags.startswith("--num-layers 4 --hidden-size 1024 ")
    assert " --disable-bias-linear --num-experts 8 --expert-model-parallel-size 8 " in flags
    assert " --recompute-modules moe_act layernorm " in flags
    assert flags.endswith(" --vocab-size 32000")
    assert (launch.ranks(), launch.exported) == (None, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


@pytest.mark.parametrize(
    ("name", "flag"), [("add_bias_linear", "disable_bias_linear"), ("rope_fusion", "no_rope_fusion")]
)
def test_a_recipe_cannot_turn_a_default_off_by_false(saved, name, flag):
    with pytest.raises(InputError, match=f"line 2: {name} is on by default: write `{flag}: true`"):
        read_launch(saved(f"ARGS:\n  {name}: false\n"), {})


@pytest.mark.parametrize(
    ("name", "framework"), [("recipe-overrides", "Primus"), ("bridge-run-config", "Megatron-Bridge")]
)
def test_another_frameworks_yaml_is_named(refusal, name, framework):
    message = refusal("explain", DATA / f"cases/{name}.yaml", "--megatron", "0.21.0")
    assert framework in message
    assert "under ARGS" in message


def test_the_overrides_of_primus_can_be_listed_under_args(saved):
    overrides = (DATA / "cases/recipe-overrides.yaml").read_text().partition("overrides:")[2].replace("SEQ:", "SEQ:-")
    flags = " ".join(read_launch(saved(f"ARGS:{overrides}"), {}).flags)
    assert "--seq-length 2048 " in flags
    assert "--bf16 --mock-data --tokenizer-type" in flags


def test_an_unset_variable_does_not_turn_a_switch_on(saved):
    path = saved(YAML.replace("  --seq-length", "  --deterministic-mode: ${EXACT}\n  --seq-length"))
    with pytest.raises(InputError, match=r"--deterministic-mode cannot be known.*\$EXACT on line 19"):
        job_of([path], ENVIRONMENT)
    for value in (True, False):
        assert job_of([path], ENVIRONMENT | {"EXACT": str(value)}).spec.deterministic is value


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("job", "# tune num_layers, hidden_size ... as needed"),
        ("job.sh", "cat > notes.yaml <<END\nMODEL_ARGS:\nEND"),
        ("job", "\n#!/bin/bash\ncat > notes.yaml <<END\nMODEL_ARGS:\nEND"),
    ],
)
def test_a_script_is_not_taken_for_a_log_or_for_yaml(tmp_path, name, start):
    (tmp_path / name).write_text(f"{start}\npython pretrain_gpt.py --num-layers 2\n")
    assert read_launch(tmp_path / name, {}).flags == ["--num-layers", "2"]


def test_the_null_tokenizer_adds_a_token_only_in_a_dump_of_an_early_release(saved):
    null = {"tokenizer_type": "NullTokenizer", "vocab_size": 6400}
    assert job_of([saved(dump_with(**null)), *MXFP8]).spec.data.tokens == 6401
    later = dump_with(**null, start_eval_at_iter=None)
    assert job_of([saved(later), *MXFP8]).spec.data.tokens == 6400


def test_a_dump_gives_the_run_that_printed_it(saved):
    job = job_of([saved(LOG), *MXFP8])
    model, moe, spec = job.spec.model, job.spec.model.moe, job.spec
    assert (model.layers, model.hidden, model.kv_groups, model.vocab, model.norm_eps) == (2, 1024, 2, 6464, 1e-6)
    assert (moe.experts, moe.topk, moe.groups, moe.balance, moe.bias_rate) == (64, 8, 8, "seq_aux_loss", 1e-3)
    assert (spec.precision.gather, spec.parallel.ranks, spec.parallel.overlap_gather) == ("on", 4, True)
    assert (spec.data.eval_iters, spec.schedule.warmup_samples, spec.checkpoint.load) == (0, 1000, "runs/big/m14")
    assert " ".join(job.notes).count("--") < 20, "hundreds of defaults are not worth listing"


@pytest.mark.parametrize("run", ["trajectory/bf16", "trajectory/fp32", "memory/saver", "memory/resume-on"])
def test_a_dump_resolves_as_the_script_beside_it(run):
    folder = shared(f"recordings/{run}")
    assert job_of([folder / "stdout.log", *MXFP8]).spec == job_of([folder / "launch.sh", *MXFP8]).spec


def test_values_in_a_dump(saved):
    text = dump_with(clip_grad=0.0, seed=0, mock_data=False, data_path=["a b/text"], vocab_size=None)
    spec = job_of([saved(text.replace("NullTokenizer", "TikTokenizer")), *MXFP8]).spec
    assert (spec.optimizer.clip, spec.seed, spec.data.path, spec.data.tokens) == (0, 0, "a b/text", 6464)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"multi_latent_attention": True}, "--multi-latent-attention"),
        ({"fp8_wgrad": False}, "--no-fp8-wgrad"),
        ({"add_bias_linear": True}, "give: --disable-bias-linear"),
        ({"hidden_dropout": 0.1}, "give: --hidden-dropout 0"),
        ({"end_weight_decay": 0.0}, "--end-weight-decay"),
        ({"exp_avg_dtype": "torch.bfloat16"}, "--exp-avg-dtype bf16"),
        ({"moe_layer_freq": [0, 1]}, "--moe-layer-freq '[0, 1]'"),
        ({"a_forks_own_setting": 3}, "--a-forks-own-setting"),
        ({"world_size": 1024}, "1,024 ranks are above the 128"),
    ],
)
def test_what_a_dump_turns_on_is_refused_like_its_flag(saved, refusal, arguments, named):
    assert named in refusal("train", saved(dump_with(**arguments)), *MXFP8)


def test_the_last_dump_of_a_long_log_is_read(saved):
    noise = "NCCL INFO connecting\n" * 50_000
    assert job_of([saved(noise + LOG + noise + dump_with(seed=5) + noise), *MXFP8]).spec.seed == 5


def test_explain_takes_a_dump(saved, capsys):
    assert main(["explain", str(saved(LOG)), "--trainer", "megatron-0.14", "--json"]) == 0
    arms = json.loads(capsys.readouterr().out)["arms"]
    assert round((arms["resume-on"]["load_peak_bytes"] - arms["resume-off"]["load_peak_bytes"]) / 2**20) == 202


def test_the_suite_takes_a_dump_but_megatron_is_not_started_from_one(saved):
    assert Scenario("log", "cpu", saved(LOG), custom=tuple(MXFP8)).spec.model.moe.experts == 64
    checkout = Source("Megatron", DATA / "stand-in-megatron", "0.14.0")
    with pytest.raises(InputError, match="Give the job's script or YAML"):
        _ = Job(checkout, read_launch(saved(LOG), {})).entry
    job = Job(checkout, read_launch(saved(YAML), {}))
    assert (job.entry.name, job.ranks, job.environment["CUBLAS_WORKSPACE_CONFIG"]) == ("pretrain_gpt.py", 2, ":4096:8")


AS_SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: "\n\n" + re.sub(r"(?<!\\)\n", "\n\n", text),
    "colours": lambda text: re.sub(r"\b[a-z]+\b", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("how", AS_SAVED)
@pytest.mark.parametrize("kind", KINDS)
def test_however_saved(saved, kind, how):
    text, flags = KINDS[kind]
    expected = job_of([saved(text), *flags], ENVIRONMENT).spec
    assert job_of([saved(AS_SAVED[how](text)), *flags], ENVIRONMENT).spec == expected


@pytest.mark.parametrize("width", [80, 200])
def test_a_dump_with_prefixes_wraps_and_stray_bytes(saved, width):
    text = re.sub(rf"(.{{{width}}})(?=.)", "\\1\n", re.sub("(?m)^", "[default0]:", LOG))
    assert read_launch(saved(b"\xff\0\n" + text.encode()), {}) == read_launch(saved(LOG), {})


@pytest.mark.parametrize("kind", KINDS)
def test_from_a_pipe(tmp_path, saved, kind):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[KINDS[kind][0]], daemon=True).start()
    assert read_launch(pipe, ENVIRONMENT).flags == read_launch(saved(KINDS[kind][0]), ENVIRONMENT).flags


def test_a_script_that_quotes_another_kind_is_still_a_script(saved, tmp_path):
    text = f"{SCENARIO.read_text()}\n# num_layers ....... 9\ncat <<EOF\nMODEL_ARGS:\n--- arguments ---\nEOF\n"
    assert read_launch(saved(text), {}) == replace(read_launch(SCENARIO, {}), folder=tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LOG[: LOG.index("  moe_router_topk ")], "is cut short"),
        (LOG[LOG.index("  hidden_size ") :], "lacks its start"),
        (LOG[LOG.index("end of arguments") :], "a log with no argument dump"),
        (LOG.replace("  world_size ", ""), "it has no world_size"),
        (YAML.replace("  --seq-length", "\t--seq-length"), "line 19: not valid YAML"),
        (YAML[: YAML.index("[0 1]") + 2], "line 27: not valid YAML"),
        (YAML.replace("--seq-length", "model.seq_length"), "line 19: 'model.seq_length' is not a flag"),
        (YAML.replace("64", "{a: 1}"), "line 19: expected a plain value"),
        (YAML.replace("64", "$(nproc)"), "`$(nproc)` on line 19"),
        (YAML.encode().replace(b"merged", b"m\xe9rged"), "line 16: not UTF-8"),
        ("\n", "is empty"),
        ("MODEL_ARGS:\n", "no flags under MODEL_ARGS"),
        ("MODEL_ARGS: [--bf16]\n", "line 1: expected `name: value` lines"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_read_is_named(saved, refusal, content, cause):
    assert cause in refusal("train", saved(content), "--mock-data")


def test_only_a_script_takes_arguments(saved, refusal):
    assert "unexpected '7'" in refusal("train", saved(YAML), "7")
