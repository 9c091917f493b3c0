"""The flags that the reference trainer takes, and the spec that they give, by Megatron 0.14's rules.

Each flag is read only where it matters, because reading is what marks a flag as honoured.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from reftrain.config import catalog
from reftrain.config.catalog import Kind, Tag, choice, number, only, tagged
from reftrain.config.flags import Flags
from reftrain.config.spec import (
    BLOCK,
    CheckpointSpec,
    DataSpec,
    LogSpec,
    ModelSpec,
    MoESpec,
    OptimizerSpec,
    ParallelSpec,
    PrecisionSpec,
    ScheduleSpec,
    Spec,
)
from reftrain.config.tokenizer import load_tokenizer
from reftrain.errors import InputError
from reftrain.files import read_json_object

# Why a flag has no effect. The first that fits is given.
NO_EFFECT = {
    Tag.HONOURED: "not used with these settings",
    Tag.KERNELS: "reftrain chooses its own kernels",
    Tag.UNUSED: "for parallelism, attention or FP8 recipes that this run does not use",
    Tag.RANDOM_STATE: "training draws no random numbers",
    Tag.SAFEGUARD: "a non-finite loss or gradient always stops the run, and SIGTERM always saves and exits",
    Tag.HOST: "reftrain manages its own processes, loading and checkpoint files",
    Tag.MONITORING: "reftrain does not log or profile this",
}


def _turned_off(name: str) -> Kind:
    row = catalog.row_of(name)
    if row.kind is catalog.SWITCH:
        return row.kind
    return choice(row.default) if row.default and row.kind is catalog.TEXT else only(float(row.default or 0))


# Any other flag is refused by name, and so is a value that is not implemented.
KINDS = {
    **{name: catalog.KINDS[name] for tag in (Tag.REQUIRED, *NO_EFFECT) for name in tagged(tag)},
    **{name: _turned_off(name) for name in tagged(Tag.NEUTRAL)},
    "expert-tensor-parallel-size": only(1),
    "attention-dropout": only(0),
    "hidden-dropout": only(0),
    "normalization": choice("RMSNorm"),
    "position-embedding-type": choice("rope"),
    "seed": number("a whole number from 0 to 2^32 - 1", int, lambda value: 0 <= value < 2**32),
    "rotary-percent": number("a number above 0, at most 1", float, lambda value: 0 < value <= 1),
    "moe-aux-loss-coeff": catalog.AMOUNT,
    "moe-router-score-function": choice("softmax", "sigmoid"),
    "moe-router-load-balancing-type": choice("aux_loss", "seq_aux_loss", "none"),
    "moe-router-dtype": choice("fp32"),
    "lr-decay-style": choice("constant", "linear", "cosine", "inverse-square-root"),
    "fp8-recipe": choice("mxfp8"),
    "mxfp8-backend": choice("auto", "torch", "triton", "te"),
    "device": choice("auto", "cpu", "cuda"),
}


def trainer_flags(launch: Sequence[str], command_line: Sequence[str] = ()) -> Flags:
    return Flags(launch, command_line, KINDS, refusal="not supported")


def resolve(flags: Flags, ranks: int) -> Spec:
    for name in tagged(Tag.NEUTRAL):
        flags.get(name)
    missing = [name for name in tagged(Tag.REQUIRED) if flags.get(name) is None]
    needed = (f"--{name} {KINDS[name].expected}".removesuffix(" no value") for name in missing)
    require(not missing, f"Megatron's default is not supported for these, so give: {' '.join(needed)}")

    data = _data(flags, ranks)
    model = _model(flags, data.tokens)
    precision = _precision(flags, model)
    if precision.fp8:
        _check_blocks(model, data)
    return Spec(
        model=model,
        precision=precision,
        parallel=_parallel(flags, ranks, model),
        optimizer=OptimizerSpec(
            beta1=flags.value("adam-beta1"),
            beta2=flags.value("adam-beta2"),
            eps=flags.value("adam-eps"),
            weight_decay=flags.value("weight-decay"),
            clip=flags.value("clip-grad"),
        ),
        schedule=_schedule(flags, data),
        data=data,
        checkpoint=_checkpoint(flags),
        log=_log(flags),
        seed=flags.value("seed"),
        exit_interval=flags.get("exit-interval"),
        deterministic=flags.on("deterministic-mode"),
        device=flags.get("device", "auto"),
    )


def require(holds: object, message: str) -> None:
    if not holds:
        raise InputError(message)


def require_multiple(name: str, value: int, of_name: str, of: int) -> None:
    require(value % of == 0, f"{name} ({value}) must be a multiple of {of_name} ({of})")


def _needs(flags: Flags, name: str, other: str) -> bool:
    """Whether the switch `name` is on; it may only be if `other` is given too."""
    if on := flags.on(name):
        require(flags.on(other), f"--{name} needs --{other}")
    return on


def _model(flags: Flags, tokens: int) -> ModelSpec:
    hidden, heads = flags.need("hidden-size"), flags.need("num-attention-heads")
    kv_groups = flags.value("num-query-groups") if flags.on("group-query-attention") else heads
    require_multiple("--num-attention-heads", heads, "--num-query-groups", kv_groups)
    if not (head_dim := flags.get("kv-channels")):
        require_multiple("--hidden-size", hidden, "--num-attention-heads", heads)
        head_dim = hidden // heads
    rope_dim = int(head_dim * flags.value("rotary-percent"))
    require(
        rope_dim > 0 and rope_dim % 2 == 0,
        f"RoPE turns pairs, so --kv-channels x --rotary-percent ({rope_dim}) must be even and above 0",
    )
    moe = _moe(flags) if flags.get("num-experts") else None
    ffn = (moe and flags.get("moe-ffn-hidden-size")) or flags.get("ffn-hidden-size", hidden * 8 // 3 // 64 * 64)
    require(ffn, "--ffn-hidden-size is required for so small a --hidden-size")
    return ModelSpec(
        layers=flags.need("num-layers"),
        hidden=hidden,
        heads=heads,
        kv_groups=kv_groups,
        head_dim=head_dim,
        ffn=ffn,
        vocab=tokens + -tokens % flags.value("make-vocab-size-divisible-by"),
        qk_norm=flags.on("qk-layernorm"),
        norm_eps=flags.value("norm-epsilon"),
        rope_base=flags.value("rotary-base"),
        rope_dim=rope_dim,
        init_std=flags.value("init-method-std"),
        moe=moe,
    )


def _moe(flags: Flags) -> MoESpec:
    experts, topk = flags.need("num-experts"), flags.value("moe-router-topk")
    require(topk <= experts, f"--moe-router-topk ({topk}) exceeds --num-experts ({experts})")
    groups = 1
    if group_topk := flags.get("moe-router-group-topk"):
        groups = flags.need("moe-router-num-groups", "--moe-router-group-topk chooses among them")
        require_multiple("--num-experts", experts, "--moe-router-num-groups", groups)
        require(
            group_topk <= min(groups, topk),
            f"--moe-router-group-topk ({group_topk}) exceeds --moe-router-num-groups ({groups}) "
            f"or --moe-router-topk ({topk})",
        )
        require(
            topk <= group_topk * experts // groups,
            f"--moe-router-topk ({topk}) exceeds the {group_topk * experts // groups} experts "
            "in --moe-router-group-topk groups",
        )
    score = flags.value("moe-router-score-function")
    pre_softmax = score == "softmax" and flags.on("moe-router-pre-softmax")
    require(
        topk > 1 or score == "sigmoid" or pre_softmax,
        "--moe-router-topk 1 needs --moe-router-pre-softmax: a softmax over one score has no gradient",
    )
    biased = flags.on("moe-router-enable-expert-bias")
    require(
        score == "sigmoid" or not biased,
        "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid",
    )
    balance = flags.value("moe-router-load-balancing-type")
    coeff = 0.0 if balance == "none" else flags.get("moe-aux-loss-coeff", 0.0)
    return MoESpec(
        experts=experts,
        topk=topk,
        score=score,
        pre_softmax=pre_softmax,
        groups=groups,
        group_topk=group_topk or 1,
        scaling=flags.get("moe-router-topk-scaling-factor", 1.0),
        bias_rate=flags.value("moe-router-bias-update-rate") if biased else None,
        balance=balance if coeff else "none",
        balance_coeff=coeff,
        fp32_router=flags.on("moe-router-dtype"),
    )


def _precision(flags: Flags, model: ModelSpec) -> PrecisionSpec:
    if fp8 := flags.get("fp8-format"):
        flags.need("fp8-recipe", "Megatron's default is delayed scaling, and only mxfp8 is supported")
        flags.need("bf16", "--fp8-format quantizes bf16 weights and activations")
    gather = _needs(flags, "fp8-param-gather", "fp8-format")
    _needs(flags, "fp8-param-gather", "use-distributed-optimizer")
    reuse = _needs(flags, "reuse-grad-buf-for-mxfp8-param-ag", "fp8-param-gather")
    # Without FP8, only the choice of plain torch means anything.
    chooses_kernels = fp8 or flags.check("mxfp8-backend") == "torch"
    return PrecisionSpec(
        dtype="bf16" if flags.on("bf16") else "fp32",
        fp8=fp8,
        gather="reuse" if reuse else "on" if gather else "off",
        pad_routing=bool(fp8 and model.moe and flags.on("moe-router-padding-for-fp8")),
        backend=flags.get("mxfp8-backend", "auto") if chooses_kernels else "auto",
    )


def _check_blocks(model: ModelSpec, data: DataSpec) -> None:
    qkv_rows = (model.heads + 2 * model.kv_groups) * model.head_dim
    sizes = {
        "--hidden-size": model.hidden,
        "--moe-ffn-hidden-size, or else --ffn-hidden-size" if model.moe else "--ffn-hidden-size": model.ffn,
        "--num-attention-heads x --kv-channels": model.heads * model.head_dim,
        "(--num-attention-heads + 2 x --num-query-groups) x --kv-channels": qkv_rows,
        "--micro-batch-size x --seq-length": data.micro_batch * data.seq_length,
    }
    for name, size in sizes.items():
        require_multiple(name, size, "the MXFP8 block", BLOCK)


def _parallel(flags: Flags, ranks: int, model: ModelSpec) -> ParallelSpec:
    expert_parallel = flags.value("expert-model-parallel-size")
    require_multiple("--ranks", ranks, "--expert-model-parallel-size", expert_parallel)
    if model.moe:
        require_multiple("--num-experts", model.moe.experts, "--expert-model-parallel-size", expert_parallel)
    else:
        require(expert_parallel == 1, "--expert-model-parallel-size needs --num-experts")
    return ParallelSpec(
        ranks=ranks,
        expert_parallel=expert_parallel,
        bucket_elements=flags.get("ddp-bucket-size", max(40, ranks) * 1_000_000),
        overlap_reduce=flags.on("overlap-grad-reduce"),
        overlap_gather=_needs(flags, "overlap-param-gather", "overlap-grad-reduce"),
        timeout_minutes=flags.value("distributed-timeout-minutes"),
    )


def _samples(flags: Flags, prefix: str, global_batch: int) -> int | None:
    """A length given either as --PREFIX-iters or as --PREFIX-samples."""
    iterations = flags.get(f"{prefix}-iters")
    samples: int | None = flags.get(f"{prefix}-samples") if iterations is None else iterations * global_batch
    return samples


def _data(flags: Flags, ranks: int) -> DataSpec:
    micro_batch = flags.need("micro-batch-size")
    global_batch = flags.get("global-batch-size", micro_batch * ranks)
    require_multiple("--global-batch-size", global_batch, "--micro-batch-size x --ranks", micro_batch * ranks)
    train_samples = _samples(flags, "train", global_batch)
    if train_samples is None:
        raise InputError("--train-iters or --train-samples is required")
    require(train_samples >= global_batch, f"--train-samples ({train_samples}) is less than one global batch")
    path = None if flags.on("mock-data") else _data_path(flags.need("data-path", "or give --mock-data"))
    eval_iters = flags.value("eval-iters")
    return DataSpec(
        path=path,
        tokens=vocabulary(flags),
        split=_split(flags.need("split") if path else flags.get("split", "1,1,1")),
        seq_length=flags.need("seq-length"),
        micro_batch=micro_batch,
        global_batch=global_batch,
        train_samples=train_samples,
        eval_interval=flags.value("eval-interval") if eval_iters else 1000,
        eval_iters=eval_iters,
    )


def _data_path(words: list[str]) -> str:
    require(len(words) == 1, "--data-path takes one dataset: blends and weights are not supported")
    return words[0]


def _split(text: str) -> tuple[float, float, float]:
    parts = re.split(r"\s*[,/]\s*|\s+", text.strip())
    valid = len(parts) <= 3 and all(re.fullmatch(r"\d+\.?\d*|\.\d+", part) for part in parts)
    require(valid and float(parts[0]), f"--split {text!r} must be shares like 949,50,1, the first above 0")
    train, validation, test = [*map(float, parts), 0.0, 0.0][:3]
    total = train + validation + test
    return train / total, validation / total, test / total


def vocabulary(flags: Flags, null_tokenizer_adds: int = 1) -> int:
    """In Megatron 0.14 the null tokenizer adds an end-of-document token to --vocab-size."""
    kind = flags.get("tokenizer-type")
    size: int | None = flags.get("vocab-size")
    if size:
        return size + null_tokenizer_adds if kind == "NullTokenizer" else size
    if kind == "HuggingFaceTokenizer":
        name = flags.need("tokenizer-model")
        try:
            return load_tokenizer(name, "--tokenizer-model").size
        except InputError as error:
            raise InputError(f"{error}. Only its size is needed, and --vocab-size can give that") from error
    if kind == "GPT2BPETokenizer":
        return len(read_json_object(Path(flags.need("vocab-file"))))
    raise InputError(f"--vocab-size is required with {f'--tokenizer-type {kind}' if kind else 'no tokenizer'}")


def _schedule(flags: Flags, data: DataSpec) -> ScheduleSpec:
    decay = _samples(flags, "lr-decay", data.global_batch) or data.train_samples
    warmup = _samples(flags, "lr-warmup", data.global_batch) or flags.get("lr-warmup-fraction", 0) * decay
    require(
        warmup < decay,
        f"the warm-up ({warmup:.0f} samples) must be shorter than the decay ({decay}): "
        "change --lr-warmup-samples or --lr-warmup-iters",
    )
    lr, min_lr, warmup_init = flags.need("lr"), flags.get("min-lr", 0.0), flags.get("lr-warmup-init", 0.0)
    require(max(min_lr, warmup_init) <= lr, f"--min-lr and --lr-warmup-init must not exceed --lr ({lr:g})")
    return ScheduleSpec(lr, min_lr, warmup_init, warmup, decay, flags.value("lr-decay-style"))


def _checkpoint(flags: Flags) -> CheckpointSpec:
    save, load = flags.get("save") or None, flags.get("load") or None
    override = load and flags.on("override-opt-param-scheduler")
    keep = load and flags.on("use-checkpoint-opt-param-scheduler")
    return CheckpointSpec(
        save=save,
        interval=save and flags.get("save-interval"),
        asynchronous=bool(save and flags.on("async-save")),
        load=load,
        load_step=load and flags.get("ckpt-step"),
        load_optimizer=not (load and flags.on("no-load-optim")),
        finetune=bool(load and flags.on("finetune")),
        schedule_from="flags" if override else "checkpoint" if keep else "both",
    )


def _log(flags: Flags) -> LogSpec:
    folder = flags.get("tensorboard-dir") or None
    history = flags.on("record-memory-history")
    extras = ("timers", "memory", "world-size", "validation-ppl") if folder else ()
    return LogSpec(
        interval=flags.value("log-interval"),
        throughput=flags.on("log-throughput"),
        tensorboard=folder,
        tensorboard_interval=flags.value("tensorboard-log-interval") if folder else 1,
        tensorboard_extras=tuple(name for name in extras if flags.on(f"log-{name}-to-tensorboard")),
        memory_snapshot=flags.get("memory-snapshot-path", "snapshot.pickle") if history else None,
    )
