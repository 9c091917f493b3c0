"""The flags that reftrain knows. Any other is refused by name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    """What follows a flag. `parse` raises ValueError for a value that is not `expected`, or OverflowError."""

    expected: str
    parse: Callable[[str], Any] = str
    most_values: float = 1


def _number(expected: str, convert: Callable[[str], float], valid: Callable[[float], bool]) -> Kind:
    def parse(text: str) -> float:
        value = convert(text)
        if not valid(value):
            raise ValueError(text)
        if abs(value) >= 2**63:
            raise OverflowError(text)
        return value

    return Kind(expected, parse)


def choice(*values: str) -> Kind:
    return Kind(" or ".join(values), lambda text: values[values.index(text)])


def only(value: float) -> Kind:
    return _number(f"{value:g}", float, lambda given: given == value)


SWITCH = Kind("no value", most_values=0)
TEXT = Kind("one value")
WORDS = Kind("one or more values", most_values=math.inf)
COUNT = _number("a whole number above 0", int, lambda value: value > 0)
WHOLE = _number("a whole number, 0 or more", int, lambda value: value >= 0)
POSITIVE = _number("a number above 0", float, lambda value: value > 0)
AMOUNT = _number("a number, 0 or more", float, lambda value: value >= 0)
FRACTION = _number("a number from 0 to below 1", float, lambda value: 0 <= value < 1)


def each(kind: Kind, names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


# Far above any real job. Beyond them, even working out that a run cannot fit would not fit.
LIMITS = {
    "num-layers": 1024,
    "num-experts": 4096,
    **dict.fromkeys(("seq-length", "hidden-size", "ffn-hidden-size", "moe-ffn-hidden-size"), 2**20),
    **dict.fromkeys(("num-attention-heads", "kv-channels", "micro-batch-size"), 2**14),
    **dict.fromkeys(("vocab-size", "make-vocab-size-divisible-by"), 2**24),
    "distributed-timeout-minutes": 10**8,  # torch counts nanoseconds in 64 bits
}

# Megatron features that are not implemented: the flag is accepted only with the value that turns them off.
NEUTRAL: dict[str, Kind] = {
    **each(
        only(1),
        """tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size
        expert-tensor-parallel-size moe-layer-freq num-distributed-optimizer-instances""",
    ),
    **each(only(0), "moe-z-loss-coeff moe-input-jitter-eps mtp-num-layers vocab-extra-ids"),
    **each(choice("fp32"), "main-grads-dtype main-params-dtype exp-avg-dtype exp-avg-sq-dtype"),
    "optimizer": choice("adam"),
    "dataloader-type": choice("single"),
    "ckpt-format": choice("torch_dist"),
    "weight-decay-incr-style": choice("constant"),
    "accumulate-allreduce-grads-in-fp32": SWITCH,
}

# Without one of these, Megatron would build a model that is not implemented.
ARCHITECTURE: dict[str, Kind] = {
    **each(SWITCH, "swiglu disable-bias-linear untie-embeddings-and-output-weights"),
    **each(only(0), "attention-dropout hidden-dropout"),
    "normalization": choice("RMSNorm"),
    "position-embedding-type": choice("rope"),
}

# Flags that the spec is read from. One that a run's settings leave unread is listed as having no effect.
SETTINGS: dict[str, Kind] = {
    **each(
        COUNT,
        """ranks num-layers hidden-size ffn-hidden-size num-attention-heads num-query-groups kv-channels
        seq-length vocab-size make-vocab-size-divisible-by num-experts moe-ffn-hidden-size moe-router-topk
        moe-router-num-groups moe-router-group-topk expert-model-parallel-size ddp-bucket-size
        distributed-timeout-minutes micro-batch-size global-batch-size train-iters train-samples
        lr-decay-iters lr-decay-samples eval-interval save-interval ckpt-step exit-interval log-interval
        tensorboard-log-interval""",
    ),
    **each(WHOLE, "lr-warmup-iters lr-warmup-samples eval-iters"),
    **each(POSITIVE, "norm-epsilon rotary-base init-method-std moe-router-topk-scaling-factor adam-eps"),
    **each(
        AMOUNT,
        "lr min-lr lr-warmup-init weight-decay clip-grad moe-aux-loss-coeff moe-router-bias-update-rate",
    ),
    **each(FRACTION, "adam-beta1 adam-beta2 lr-warmup-fraction"),
    **each(
        TEXT, "record split tokenizer-type tokenizer-model vocab-file save load tensorboard-dir memory-snapshot-path"
    ),
    **each(
        SWITCH,
        """group-query-attention qk-layernorm moe-router-pre-softmax moe-router-enable-expert-bias
        moe-router-padding-for-fp8 bf16 fp8-param-gather reuse-grad-buf-for-mxfp8-param-ag
        use-distributed-optimizer overlap-grad-reduce overlap-param-gather mock-data async-save
        no-load-optim finetune override-opt-param-scheduler use-checkpoint-opt-param-scheduler
        record-memory-history
        deterministic-mode log-throughput log-timers-to-tensorboard log-memory-to-tensorboard
        log-world-size-to-tensorboard log-validation-ppl-to-tensorboard""",
    ),
    "data-path": WORDS,
    "seed": _number("a whole number from 0 to 2^32 - 1", int, lambda value: 0 <= value < 2**32),
    "rotary-percent": _number("a number above 0, at most 1", float, lambda value: 0 < value <= 1),
    "moe-router-score-function": choice("softmax", "sigmoid"),
    "moe-router-load-balancing-type": choice("aux_loss", "seq_aux_loss", "none"),
    "moe-router-dtype": choice("fp32"),
    "lr-decay-style": choice("constant", "linear", "cosine", "inverse-square-root"),
    "fp8-format": choice("e4m3", "hybrid"),
    "fp8-recipe": choice("mxfp8"),
    "mxfp8-backend": choice("auto", "torch", "triton", "te"),
    "device": choice("auto", "cpu", "cuda"),
}

# Flags that never change what is computed here, by reason.
NO_EFFECT: dict[str, dict[str, Kind]] = {
    "reftrain chooses its own kernels": {
        **each(TEXT, "transformer-impl attention-backend cross-entropy-fusion-impl"),
        **each(TEXT, "moe-token-dispatcher-type"),
        **each(
            SWITCH,
            """use-mcore-models use-flash-attn moe-grouped-gemm moe-permute-fusion moe-router-fusion
            cross-entropy-loss-fusion attention-softmax-in-fp32 no-masked-softmax-fusion no-rope-fusion
            no-bias-swiglu-fusion no-bias-gelu-fusion no-bias-dropout-fusion no-persist-layer-norm
            no-gradient-accumulation-fusion disable-bf16-reduced-precision-matmul enable-experimental""",
        ),
    },
    "for parallelism, attention or FP8 recipes that this run does not use": {
        **each(
            TEXT,
            """mscale mscale-all-dim rotary-scaling-factor max-position-embeddings fp8-margin
            fp8-amax-history-len fp8-amax-compute-algo""",
        ),
        **each(
            SWITCH, "sequence-parallel tp-comm-overlap no-position-embedding no-async-tensor-model-parallel-allreduce"
        ),
    },
    "reftrain manages its own processes, loading and checkpoint files": {
        **each(
            TEXT,
            """distributed-backend num-workers num-dataset-builder-threads data-cache-path merge-file
            manual-gc-interval empty-unused-memory-level dist-ckpt-strictness rerun-mode async-strategy
            tiktoken-pattern""",
        ),
        **each(
            SWITCH,
            """disable-gloo-process-groups no-create-attention-mask-in-dataloader no-mmap-bin-files
            manual-gc use-cpu-initialization auto-detect-ckpt-format ckpt-fully-parallel-load
            no-ckpt-fully-parallel-save ckpt-assume-constant-structure use-persistent-ckpt-worker
            dist-ckpt-optim-fully-reshardable distrib-optim-fully-reshardable-mem-efficient
            dist-ckpt-save-pre-mcore-014 ckpt-fully-parallel-save async-ckpt-use-cpu-shm verify-integrity""",
        ),
    },
    "training draws no random numbers": each(SWITCH, "no-load-rng no-save-rng"),
    "a non-finite loss or gradient always stops the run": each(SWITCH, "no-check-for-nan-in-loss-and-grad"),
    "SIGTERM always saves and exits": each(SWITCH, "exit-signal-handler"),
    "reftrain does not log or profile this": {
        **each(
            TEXT,
            """wandb-project wandb-exp-name wandb-save-dir wandb-entity tensorboard-queue-size
            timing-log-level timing-log-option logging-level profile-step-start profile-step-end""",
        ),
        **each(
            SWITCH,
            """log-params-norm log-num-zeros-in-grad log-progress moe-per-layer-logging no-one-logger
            profile use-pytorch-profiler""",
        ),
        "profile-ranks": WORDS,
    },
}

KINDS = NEUTRAL | ARCHITECTURE | SETTINGS | {name: kind for flags in NO_EFFECT.values() for name, kind in flags.items()}

ALIASES = {"moe-router-padding-for-quantization": "moe-router-padding-for-fp8"}

# The value of each is a list in Python's syntax, which stays one word.
PYTHON_LISTS = {"moe-layer-freq"}

# Each group says one thing in several ways. The command line's way replaces the launch file's.
ALTERNATIVES = [
    ("train-iters", "train-samples"),
    ("lr-decay-iters", "lr-decay-samples"),
    ("lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction"),
    ("data-path", "mock-data"),
    ("override-opt-param-scheduler", "use-checkpoint-opt-param-scheduler"),
]

# Stands in for a launch file. It holds only what Megatron has no usable default for.
BUILT_IN = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --num-experts 8 --seq-length 64
    --micro-batch-size 2 --train-iters 100 --lr 3e-3 --eval-iters 2 --log-interval 10
    --mock-data --split 90,5,5 --tokenizer-type NullTokenizer --vocab-size 255
    --fp8-recipe mxfp8 --use-distributed-optimizer
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --normalization RMSNorm
    --position-embedding-type rope --attention-dropout 0 --hidden-dropout 0
"""
