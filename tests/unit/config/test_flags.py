import subprocess
import sys

import pytest

from reftrain.config.catalog import Tag, tagged
from reftrain.config.resolve import KINDS
from reftrain.errors import InputError
from reftrain.subjects.scenarios import SCENARIO
from tests.helpers import job_of, scenario_spec

FP8 = "--bf16 --fp8-format e4m3"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 is not supported"),
        ("--pipeline_model_parallel_size=4", "--pipeline-model-parallel-size 4"),
        ("--recompute-granularity full --fp16", "--recompute-granularity, --fp16"),
        ("--num-layer 2", "did you mean --num-layers"),
        ("--hidden-dropout 0.1", "--hidden-dropout 0.1"),
        ("--without swiglu --without normalization", "give: --swiglu --normalization RMSNorm"),
        ("--without lod", "no such flag"),
        ("--without", "needs the name"),
        ("--lr nan", "--lr nan"),
        ("--lr", "--lr takes a number"),
        ("--bf16=0", "--bf16 takes no value"),
        ("--bf16 true", "unexpected 'true' after --bf16"),
        ("--num-layers -1", "--num-layers -1"),
        (f"{FP8} --fp8-recipe blockwise", "--fp8-recipe blockwise"),
        (f"{FP8} --without fp8-recipe", "--fp8-recipe is required"),
        ("--fp8-format e4m3", "--bf16 is required"),
        ("--bf16 --fp8-param-gather", "needs --fp8-format"),
        (f"{FP8} --fp8-param-gather --without use-distributed-optimizer", "needs --use-distributed-optimizer"),
        (f"{FP8} --reuse-grad-buf-for-mxfp8-param-ag", "needs --fp8-param-gather"),
        (f"{FP8} --moe-ffn-hidden-size 48", "ffn-hidden-size (48)"),
        (f"{FP8} --seq-length 10", "--seq-length (20)"),
        (f"{FP8} --mxfp8-backend te", "Blackwell"),
        (f"{FP8} --mxfp8-backend triton --device cpu", "needs a CUDA device"),
        ("--overlap-param-gather", "needs --overlap-grad-reduce"),
        ("--moe-router-enable-expert-bias", "sigmoid"),
        ("--moe-router-topk 9", "exceeds --num-experts"),
        ("--ranks 3 --expert-model-parallel-size 2", "--ranks (3)"),
        ("--ranks 3 --expert-model-parallel-size 3", "--num-experts (8)"),
        ("--ranks 3 --global-batch-size 8", "--global-batch-size (8)"),
        ("--train-iters 5 --train-samples 10", "only one of"),
        ("--lr-warmup-iters 100", "warm-up"),
        ("--split 0,1,1", "--split"),
        ("--data-path 0.5 a 0.5 b", "blends"),
        ("--data-path /nowhere/text", "/nowhere/text.idx"),
        ("--without vocab-size --tokenizer-type HuggingFaceTokenizer --tokenizer-model /nowhere", "no such file"),
        ("--mxfp8-backend bogus", "--mxfp8-backend bogus"),
        (f"--ranks 2 {SCENARIO}", "a launch file goes before the flags"),
        ("--device cpu --hidden-size 65536 --num-layers 100", "GiB or more"),
        ("/nowhere/launch.sh", "cannot read /nowhere/launch.sh"),
    ],
)
def test_refused_by_name_before_any_rank_starts(refusal, monkeypatch, flags, named):
    monkeypatch.setattr("reftrain.runner.ranks.run_ranks", lambda *_: pytest.fail("ranks were started"))
    assert named in refusal("train", *flags.split())


def example(name):
    """A valid use of a flag that is unlike the default."""
    kind = KINDS[name]
    if not kind.most_values:
        return []
    special = {"split": "7,2,1", "rotary-percent": "0.5", "lr-warmup-init": "1e-5", "min-lr": "1e-5"}
    special |= {"vocab-size": "999", "make-vocab-size-divisible-by": "96", "tokenizer-type": "NullTokenizer"}
    special |= dict.fromkeys(["hidden-size", "train-samples", "lr-decay-samples"], "128")
    for value in [special.get(name, "4"), "0.25", *kind.expected.split(" or ")[::-1]]:
        try:
            kind.parse(value)
            return [value]
        except ValueError:
            continue
    raise AssertionError(name)


@pytest.mark.parametrize("context", ["", f"{FP8} --save s --load l --tensorboard-dir t --overlap-grad-reduce"])
@pytest.mark.parametrize("name", sorted(KINDS.keys() - tagged(Tag.NEUTRAL | Tag.REQUIRED)))
def test_each_flag_changes_the_job_or_is_listed_once_or_is_refused(name, context):
    def attempt(*flags):
        try:
            return job_of([*context.split(), *flags])
        except InputError as error:
            return str(error)

    given, absent = attempt(f"--{name}", *example(name)), attempt("--without", name)
    if isinstance(given, str):
        assert f"--{name}" in given
    elif not isinstance(absent, str):
        listed = " ".join(note for note in given.notes if note.startswith("no effect")).split().count(f"--{name}")
        changed = (given.spec, given.record) != (absent.spec, absent.record)
        # These restate what the job does anyway.
        restated = name in (
            "use-distributed-optimizer",
            "mock-data",
            "group-query-attention",
            "moe-router-load-balancing-type",
        )
        assert (changed, listed) in ((True, 0), (False, 1)) or (restated and not listed)


def test_command_line_overrides_the_file_in_either_unit():
    job = job_of([SCENARIO, "--mock-data", "--hidden_size=128", "--train-samples", "800", "--lr-warmup-samples 16"])
    assert (job.spec.model.hidden, job.spec.iterations, job.spec.schedule.warmup_samples) == (128, 100, 16)
    assert "no effect (replaced on the command line): --train-iters --lr-warmup-iters" in job.notes


@pytest.mark.parametrize("spelling", ["--without clip-grad", "--without --clip-grad", "--without=--clip_grad"])
def test_without_removes_a_flag_and_its_value(spelling):
    assert scenario_spec(spelling).optimizer.clip == 1.0
    assert scenario_spec(f"{spelling} --clip-grad 3").optimizer.clip == 3.0


def test_without_removes_a_flag_that_would_be_refused():
    assert job_of("--recompute-modules moe mlp --without recompute-modules").spec == job_of("").spec


def test_ranks_come_from_torchrun_then_the_flag_then_the_script():
    torchrun = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    assert job_of([SCENARIO, "--mock-data"]).spec.parallel.ranks == 4
    assert job_of([SCENARIO, "--mock-data", "--ranks", "3"]).spec.parallel.ranks == 3
    assert job_of([SCENARIO, "--mock-data"], torchrun).spec.parallel.ranks == 2
    with pytest.raises(InputError, match="torchrun"):
        job_of("--ranks 4", torchrun)


def test_vocabulary_is_padded_as_in_megatron():
    assert job_of("--vocab-size 256").spec.model.vocab == 384
    assert job_of("--vocab-size 6463 --make-vocab-size-divisible-by 3232").spec.model.vocab == 6464


def test_judging_and_refusing_need_no_torch():
    modules = "cli cli.compare plugin checks.plan report.explanation trainer.data.build subjects.reference.start"
    modules += " subjects.megatron.estimate.explain subjects.megatron.suite.subject"
    program = "".join(f"import reftrain.{name}\n" for name in modules.split())
    subprocess.run([sys.executable, "-c", f"{program}import sys\nassert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(("given", "chosen"), [("torch", "torch"), ("triton", "auto"), ("te", "auto")])
def test_without_fp8_a_run_can_still_avoid_triton(given, chosen):
    assert job_of(f"--bf16 --mxfp8-backend {given}").spec.precision.backend == chosen
