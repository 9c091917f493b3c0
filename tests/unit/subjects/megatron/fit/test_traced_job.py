"""What `explain --megatron` decides before it starts Megatron."""

import re
from pathlib import Path

import pytest

from reftrain.cli import main
from reftrain.subjects.megatron.fit.job import read_job
from reftrain.subjects.megatron.fit.stand_ins import tokens_per_expert
from reftrain.subjects.megatron.job.launch import launch_from_arguments
from reftrain.subjects.megatron.releases.sources import Source
from reftrain.subjects.scenarios import GB200
from tests.helpers import DATA

MODEL = "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --micro-batch-size 2"


def job_for(arguments, version="0.21.0", environment=None):
    launch, flags = launch_from_arguments([*map(str, arguments)], environment or {})
    return read_job(launch, flags, Source("Megatron", Path("/nowhere"), version))


def value_of(flag, words):
    return words[words.index(flag) + 1]


def test_everything_that_is_missing_is_named_at_once_and_nothing_that_does_not_matter(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(
        "python pretrain_gpt.py --num-layers $LAYERS --hidden-size 64 --num-attention-heads 4 "
        "--seq-length $(cat length) --lr $RATE --data-path $DATA --save $OUT --wandb-project $PROJECT "
        "--tokenizer-type Llama2Tokenizer"
    )
    job = job_for([script])
    assert list(job.missing) == ["num-layers", "seq-length", "micro-batch-size", "vocab-size", "ranks"]
    assert "\n  --num-layers: $LAYERS on line 1 of" in job.what_to_give()


def test_a_program_that_is_not_at_hand_may_set_the_flags_that_matter_most(tmp_path):
    (script := tmp_path / "job.sh").write_text(f"python train.py {MODEL}")
    (caution,) = job_for([script]).cautions
    assert caution.startswith("Nothing here gives --bf16 or --use-distributed-optimizer. If train.py ")
    assert job_for([script, "--fp16", "--use-distributed-optimizer"]).cautions == []
    assert job_for(MODEL.split()).cautions == []


def test_only_advice_on_a_flag_of_the_job_is_taken():
    refusal = "It is disabled. Use --cross-entropy-fusion-impl native, or omit it."
    job = job_for([*MODEL.split(), "--cross-entropy-fusion-impl", "te"])
    assert value_of("--cross-entropy-fusion-impl", job.with_flags(job.advised_by(refusal)).words) == "native"
    assert job.advised_by("Use --num-layers instead.") == []
    assert job_for(MODEL.split()).advised_by(refusal) == []


def test_a_script_that_only_lists_flags_is_a_job(tmp_path):
    (tmp_path / "model.sh").write_text(f"OTHER=(a b)\nMODEL_ARGS=({MODEL})")
    job = job_for([tmp_path / "model.sh", "--ranks", "2", "--vocab-size", "128"])
    assert value_of("--hidden-size", job.words) == "64"
    assert "$MODEL_ARGS is taken for the flags" in job.notes[0]


@pytest.mark.parametrize(
    ("launcher", "environment", "ranks"),
    [
        ("--nnodes 3 --nproc_per_node 4 pretrain_gpt.py", {}, 12),
        ("--nproc-per-node=2 -m reftrain.load_fix some/where/pretrain_gpt.py", {}, 2),
        ("pretrain_gpt.py", {"WORLD_SIZE": "16"}, 16),
        ("--ranks 5", {"WORLD_SIZE": "16"}, 5),
    ],
)
def test_the_command_line_can_be_the_job(launcher, environment, ranks):
    job = job_for(f"{launcher} {MODEL} --vocab-size 100".split(), environment=environment)
    assert (job.ranks, job.missing) == (ranks, {})
    assert value_of("--num-layers", job.words) == "4"


@pytest.mark.parametrize(
    ("flags", "version", "size"),
    [
        ("--vocab-size 128 --tokenizer-type NullTokenizer", "0.14.0", "128"),
        ("--vocab-size 128 --tokenizer-type HuggingFaceTokenizer", "0.14.0", "127"),
        ("--vocab-size 128 --tokenizer-type HuggingFaceTokenizer", "0.21.0", "128"),
        ("--vocab-file /nowhere/vocab.json", "0.21.0", "50257"),
    ],
)
def test_the_null_tokenizer_gets_as_many_tokens_as_the_jobs_own(flags, version, size):
    assert value_of("--vocab-size", job_for(f"--ranks 1 {MODEL} {flags}".split(), version).words) == size


def test_whatever_is_left_out_or_replaced_is_listed():
    flags = "--moe-token-dispatcher-type flex --moe-enable-deepep --cuda-graph-impl local --qk-layernorm"
    job = job_for(f"--ranks 1 {MODEL} --vocab-size 128 {flags} --without qk-layernorm".split())
    for flag in ("--moe-enable-deepep", "--cuda-graph-impl", "--qk-layernorm"):
        assert flag in " ".join(job.notes)
        assert flag not in job.words
    assert value_of("--moe-token-dispatcher-type", job.words) == "alltoall"


def test_a_stage_gets_only_the_microbatches_that_fill_it():
    job = job_for(f"--ranks 8 {MODEL} --vocab-size 128 --pipeline-model-parallel-size 4 --global-batch-size 16".split())
    traces = [job.trace("", stage, gathers=False) for stage in range(4)]
    assert [value_of("--global-batch-size", each.flags) for each in traces] == ["16", "16", "12", "8"]
    assert [each.settings.rank for each in traces] == [0, 2, 4, 6]


DEFERRED = "--pipeline-model-parallel-size 2 --defer-embedding-wgrad-compute"


@pytest.mark.parametrize(
    ("version", "flags", "bugs"),
    [
        ("0.14.0", "--without overlap-param-gather", "zeroed-weights scrambled-weights"),
        ("0.14.0", "--eval-iters 0 --save x", "scrambled-weights dirty-first-step stale-save"),
        ("0.18.2", "--eval-iters 1 --save x", "nan-after-save stale-evaluation"),
        (
            "0.18.2",
            "--eval-iters 0 --without save --check-weight-hash-across-dp-replicas-interval 500",
            "nan-after-save",
        ),
        ("0.19.2", "--eval-iters 0 --without save --check-weight-hash-across-dp-replicas-interval 500", ""),
        ("0.14.0", "--without fp8-param-gather", ""),
        ("0.19.2", "--load x --finetune --load-main-params-from-ckpt", "streamed-masters expert-rng"),
        ("0.21.0", "--save x", ""),
        ("0.17.1", "--fp8-recipe blockwise --save x", "stale-transposes"),
        ("0.17.1", "--fp8-recipe blockwise --without overlap-param-gather", ""),
        ("0.21.0", "--fp8-recipe delayed --without moe-grouped-gemm", "delayed-load"),
        ("0.20.1", "--fp8-recipe delayed --without moe-grouped-gemm", ""),
        ("0.21.0", "--recompute-modules mlp --without disable-bias-linear", "recomputed-bias"),
        ("0.21.0", "--recompute-modules mlp", ""),
        ("0.21.0", "--mtp-num-layers 1 --pipeline-model-parallel-size 2", ""),
        (
            "0.21.0",
            "--mtp-num-layers 1 --pipeline-model-parallel-size 2 --without untie-embeddings-and-output-weights",
            "tied-mtp-save",
        ),
        ("0.18.2", "--eval-iters 0 --without save --mtp-num-layers 1 --calculate-per-token-loss", "mtp-per-token"),
        ("0.21.0", "--multi-latent-attention --tensor-model-parallel-size 2 --without sequence-parallel", "latent-tp"),
        ("0.21.0", "--multi-latent-attention --tensor-model-parallel-size 2 --sequence-parallel", ""),
        ("0.21.0", "--num-distributed-optimizer-instances 2 --pipeline-model-parallel-size 2", "double-reduction"),
        (
            "0.21.0",
            "--num-distributed-optimizer-instances 2 --pipeline-model-parallel-size 2 --no-align-grad-reduce",
            "",
        ),
        ("0.21.0", DEFERRED, "deferred-reduction"),
        ("0.21.0", f"{DEFERRED} --without overlap-grad-reduce --without overlap-param-gather", ""),
        ("0.21.0", f"{DEFERRED} --mtp-num-layers 1", "deferred-reduction deferred-mtp"),
        ("0.19.2", "--dist-ckpt-optim-fully-reshardable --save x", "scrambled-checkpoint"),
        ("0.20.1", "--mtp-num-layers 1 --context-parallel-size 2", "mtp-context"),
        (
            "0.18.2",
            "--eval-iters 0 --without save --expert-model-parallel-size 1 --expert-tensor-parallel-size 2",
            "dense-experts grouped-norm",
        ),
    ],
)
def test_warnings_follow_the_release_and_the_flags(version, flags, bugs):
    warnings = job_for([GB200, *flags.split()], version).known_bugs(version)
    counts_in_bf16 = {"bf16-token-counts"} if version < "0.20" else set()
    assert {warning.partition("(bug ")[2].split()[0] for warning in warnings} == {*bugs.split(), *counts_in_bf16}


def test_an_imbalance_takes_its_tokens_from_the_other_experts():
    assert tokens_per_expert(tokens=8, experts=4, top_k=2, local=1, imbalance=1) == [4, 4, 4, 4]
    assert tokens_per_expert(tokens=8, experts=4, top_k=2, local=1, imbalance=1.5) == [6, 4, 3, 3]
    assert tokens_per_expert(tokens=8, experts=4, top_k=2, local=1, imbalance=9) == [8, 3, 3, 2]
    assert tokens_per_expert(tokens=8, experts=4, top_k=2, local=4, imbalance=2) == [4, 4, 4, 4]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--megatron 0.21.0 --trainer reftrain", "excludes --trainer and --replay"),
        ("--megatron 0.21.0 --replay", "excludes --trainer and --replay"),
        ("--gpu h100 --load-fix", "--gpu, --load-fix can be used only with --megatron"),
        ("--megatron 0.21.0 --use-megatron-fsdp", "--use-megatron-fsdp: FSDP cannot be traced"),
        ("--trainer megatron-0.20 --multi-latent-attention", "--megatron SOURCE can"),
    ],
)
def test_what_cannot_be_answered_says_why(refusal, options, problem):
    assert problem in refusal("explain", GB200, *options.split())


def test_the_formulas_name_a_fine_tune_and_what_was_left_out(capsys):
    assert main(["explain", str(GB200), "--trainer", "megatron-0.20", "--finetune", "--without", "qk-layernorm"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "finetune-on" in text
    assert "resum" not in text
    assert "This is the job without --qk-layernorm" in text


@pytest.mark.parametrize("switch", ["--use-distributed-optimizer", "--a-forks-own-switch"])
def test_an_unset_variable_after_a_switch_is_dropped(tmp_path, switch):
    (script := tmp_path / "job.sh").write_text(f"python pretrain_gpt.py {MODEL} {switch} $EXTRA $MORE --bf16")
    job = job_for([script, "--ranks", "2", "--vocab-size", "128"])
    assert (job.missing, value_of(switch, job.words)) == ({}, "--bf16")


@pytest.mark.parametrize(
    ("tuning", "switch", "note"),
    [
        ("--disable-tp-comm-bulk-wgrad --disable-tp-comm-overlap-ag", "--tp-comm-overlap", "user buffers"),
        ("--tp-comm-overlap-cfg overlap.yaml", "--tp-comm-overlap", "user buffers"),
        ("--moe-deepep-num-sms 20", "--moe-token-dispatcher-type flex", "DeepEP"),
        ("--te-rng-tracker --cuda-graph-scope attn --cuda-graph-impl none", "--cuda-graph-impl local", "CUDA graphs"),
        ("--disable-symmetric-registration", "--use-nccl-ub", "ordinary tensors"),
    ],
)
def test_only_a_feature_that_is_on_gets_a_note(tuning, switch, note):
    assert note not in " ".join(job_for(f"{MODEL} {tuning}".split()).notes)
    assert note in " ".join(job_for(f"{MODEL} {tuning} {switch}".split()).notes)


def test_the_reference_trainers_refusal_says_how_to_ask_megatron(refusal):
    job = ["explain", *MODEL.split(), "--multi-latent-attention"]
    assert "give --megatron" in refusal(*job)
    assert "--megatron" not in refusal(*job, "--trainer", "reftrain")


def words_from_a_log(tmp_path, **arguments):
    text = (DATA / "megatron-dumps/0.21.log").read_text()
    for name, value in arguments.items():
        text, count = re.subn(rf"(?m)^(  {name} \.+ ).*", rf"\g<1>{value}", text)
        assert count == 1
    (log := tmp_path / "job.log").write_text(text)
    return " ".join(job_for([log]).words) + " "


@pytest.mark.parametrize(
    ("feature", "setting", "flag"),
    [
        ({"optimizer": "muon"}, {"muon_scalar_optimizer": "lion"}, "--muon-scalar-optimizer lion "),
        ({"optimizer_cpu_offload": True}, {"optimizer_offload_fraction": 0.0}, "--optimizer-offload-fraction 0.0 "),
        ({"hybrid_layer_pattern": "M*"}, {"mamba_state_dim": 16}, "--mamba-state-dim 16 "),
        ({"experimental_attention_variant": "gdn"}, {"linear_num_key_heads": 4}, "--linear-num-key-heads 4 "),
    ],
)
def test_a_log_gives_the_settings_of_the_features_that_are_on(tmp_path, feature, setting, flag):
    assert flag in words_from_a_log(tmp_path, **feature, **setting)
    assert flag not in words_from_a_log(tmp_path, **setting)


def test_a_log_gives_the_flags_that_are_not_named_as_their_arguments(tmp_path):
    words = words_from_a_log(tmp_path, optimizer="muon", muon_split_qkv=False, fp8=None, fp4="e2m1")
    assert "--muon-no-split-qkv " in words
    assert "--fp4-format e2m1 " in words


def test_an_interleaved_pipeline_keeps_its_last_round_for_megatron_to_judge():
    virtual = "--ranks 2 --vocab-size 128 --pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2"
    for batch, traced in ((200, "12"), (202, "14")):
        job = job_for(f"{MODEL} {virtual} --global-batch-size {batch}".split())
        assert value_of("--global-batch-size", job.trace("", 0, gathers=False).flags) == traced


@pytest.mark.parametrize("pattern", ["M*", "M*/M"])  # Megatron appends an older MTP pattern to its copy
def test_a_log_with_both_spellings_of_the_hybrid_pattern_gives_only_the_newer(tmp_path, pattern):
    words = words_from_a_log(tmp_path, hybrid_layer_pattern=pattern, hybrid_override_pattern="M*")
    assert f"--hybrid-layer-pattern {pattern} " in words
    assert "--hybrid-override-pattern" not in words


def test_a_log_with_only_the_older_spelling_of_the_hybrid_pattern_keeps_it(tmp_path):
    assert "--hybrid-override-pattern M* " in words_from_a_log(tmp_path, hybrid_override_pattern="M*")
