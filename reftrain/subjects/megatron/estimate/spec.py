"""The settings that decide Megatron's own memory. This covers more models than the reference trainer runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reftrain.config import catalog
from reftrain.config.catalog import Tag, choice, has, tagged
from reftrain.config.flags import Flags, group, without
from reftrain.config.launch_files.command import Launch
from reftrain.config.resolve import KINDS, require, require_multiple, vocabulary
from reftrain.subjects.megatron.job.launch import layer_pattern
from reftrain.subjects.megatron.releases.known import Release

# The formulas follow these, or these change nothing that the formulas cover.
_ANY_VALUE = Tag.FORMULA | Tag.ACTIVATIONS | Tag.VALUES | Tag.BATCH | Tag.DATA | Tag.FILES
_MUST_BE_NEUTRAL = sorted(name for name in tagged(Tag.NEUTRAL) if not has(name, _ANY_VALUE))
_KINDS = {
    **{name: catalog.KINDS[name] for name in (*KINDS, *tagged(_ANY_VALUE)) if not has(name, Tag.NO_FORMULA)},
    **{name: KINDS[name] for name in _MUST_BE_NEUTRAL},
    "transformer-impl": choice("transformer_engine", "local"),
    "normalization": choice("LayerNorm", "RMSNorm"),
    "position-embedding-type": choice("learned_absolute", "rope", "none"),
    "fp8-recipe": choice("mxfp8", "blockwise"),
}
# These change only what a load holds.
_UNMODELLED_LOADS = ("ckpt-fully-parallel-load", "no-ckpt-fully-parallel-save", "dist-ckpt-optim-fully-reshardable")
_USER_BUFFERS = "The user buffers of --tp-comm-overlap lie outside torch's allocator, and are not included."
_MOST_NAMED = 12


@dataclass(frozen=True)
class MegatronSpec:
    release: Release
    # The model
    hidden: int
    query_size: int
    kv_size: int
    qk_norm_size: int  # 0 without
    vocab: int
    positions: int  # 0 unless they are learned
    tied_head: bool
    norm_bias: bool
    linear_bias: bool
    qkv_bias: bool
    gated: bool
    ffn: int
    moe_layers: tuple[bool, ...]
    experts: int
    expert_ffn: int
    shared_expert_ffn: int
    grouped_gemm: bool
    # The layout
    ranks: int
    tensor_parallel: int
    expert_parallel: int
    expert_tensor_parallel: int
    stages: tuple[Sequence[int], ...]  # each pipeline stage's layers
    sharded_optimizer: bool
    bucket_elements: int | None
    bucket_multiple: int
    # Precision and loading
    grad_bytes: int
    recipe: Literal["mxfp8", "blockwise"] | None
    dummy_gradients: bool
    load_optimizer: bool
    streams_its_load: bool
    unknown_load: str | None  # why the load's peak cannot be predicted


def memory_flags(launch: Launch, command_line: Sequence[str] = ()) -> tuple[Flags, list[str]]:
    """The flags, and caveats about them.

    A flag that somebody typed is refused if it is not known. But a log lists hundreds of arguments that nobody set, and
    each release has new ones, so those are only named.
    """
    unknown = []
    if launch.is_from_a_log:
        names = dict.fromkeys(flag.name for flag in group(launch.flags, _KINDS))
        unknown = [name for name in names if name not in _KINDS and not has(name, Tag.NO_FORMULA)]
    refusal = "not modelled, and could change Megatron's memory"
    flags = Flags([*launch.flags, *without(*unknown)], command_line, _KINDS, refusal)

    caveats = [_USER_BUFFERS] if flags.has("tp-comm-overlap") else []
    if unknown:
        named = ", ".join(f"--{name}" for name in unknown[:_MOST_NAMED])
        more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
        caveats.append(f"The formulas do not know these arguments, and take them to change nothing: {named}{more}.")
    return flags, caveats


def resolve_megatron(flags: Flags, release: Release, ranks: int) -> MegatronSpec:
    for name in _MUST_BE_NEUTRAL:
        flags.get(name)
    flags.need("bf16", "only bf16 training, with or without FP8, is modelled")
    recipe = flags.need("fp8-recipe", "delayed scaling is not modelled") if flags.get("fp8-format") else None
    require(recipe or not flags.has("fp8-param-gather"), "--fp8-param-gather needs --fp8-format")
    require(
        recipe == "mxfp8" or not flags.has("reuse-grad-buf-for-mxfp8-param-ag"),
        "--reuse-grad-buf-for-mxfp8-param-ag is modelled only with --fp8-recipe mxfp8; --without removes it",
    )

    require(flags.get("transformer-impl") != "local" or not recipe, "--transformer-impl local cannot do FP8")

    tensor, pipeline, expert, expert_tensor = map(
        flags.parallel_size, ("tensor-model", "pipeline-model", "expert-model", "expert-tensor")
    )
    require_multiple("--ranks", ranks, "the tensor x pipeline x context parallel size", flags.dense_ranks)
    require_multiple("--ranks", ranks, "the expert x pipeline parallel size", flags.expert_ranks)
    layers, hidden, heads = flags.need("num-layers"), flags.need("hidden-size"), flags.need("num-attention-heads")
    kv_groups = flags.value("num-query-groups") if flags.on("group-query-attention") else heads
    require_multiple("--num-attention-heads", heads, "--num-query-groups", kv_groups)
    require_multiple("--num-query-groups", kv_groups, "--tensor-model-parallel-size", tensor)
    head_dim, experts = flags.get("kv-channels", hidden // heads), flags.get("num-experts", 0)
    require_multiple("--num-experts", experts, "--expert-model-parallel-size", expert)

    gated, linear_bias = flags.on("swiglu"), not flags.on("disable-bias-linear")
    ffn = flags.get("ffn-hidden-size", hidden * 8 // 3 // 64 * 64 if gated else 4 * hidden)
    tokens = vocabulary(flags, null_tokenizer_adds=release.null_tokenizer_adds)
    learned = flags.value("position-embedding-type") == "learned_absolute"
    learned = learned and not flags.on("use-rotary-position-embeddings")
    bucket_elements = flags.get("ddp-bucket-size", max(40, ranks // flags.dense_ranks) * 1_000_000)
    expert_ffn, shared_ffn = flags.get("moe-ffn-hidden-size", ffn), flags.get("moe-shared-expert-intermediate-size", 0)
    require_multiple("--ffn-hidden-size", ffn, "--tensor-model-parallel-size", tensor)
    require_multiple("--moe-shared-expert-intermediate-size", shared_ffn, "--tensor-model-parallel-size", tensor)
    require_multiple("--moe-ffn-hidden-size", expert_ffn, "--expert-tensor-parallel-size", expert_tensor)
    require(head_dim and ffn, f"--hidden-size ({hidden}) is too small to give --kv-channels and --ffn-hidden-size")
    require(
        release.grouped_experts_take_bias or not (experts and linear_bias and flags.on("moe-grouped-gemm")),
        f"in Megatron {release.name}, --moe-grouped-gemm needs --disable-bias-linear",
    )
    return MegatronSpec(
        release=release,
        hidden=hidden,
        query_size=heads * head_dim,
        kv_size=kv_groups * head_dim,
        qk_norm_size=head_dim if flags.on("qk-layernorm") else 0,
        vocab=tokens + -tokens % (flags.value("make-vocab-size-divisible-by") * tensor),
        positions=(flags.get("max-position-embeddings") or flags.need("seq-length")) if learned else 0,
        tied_head=not flags.on("untie-embeddings-and-output-weights"),
        norm_bias=flags.value("normalization") == "LayerNorm",
        linear_bias=linear_bias,
        qkv_bias=linear_bias or flags.on("add-qkv-bias"),
        gated=gated,
        ffn=ffn,
        moe_layers=_moe_layers(flags.value("moe-layer-freq"), layers) if experts else (False,) * layers,
        experts=experts,
        expert_ffn=expert_ffn,
        shared_expert_ffn=shared_ffn,
        grouped_gemm=flags.on("moe-grouped-gemm"),
        ranks=ranks,
        tensor_parallel=tensor,
        expert_parallel=expert,
        expert_tensor_parallel=expert_tensor,
        stages=_stages(flags, layers, pipeline),
        sharded_optimizer=flags.on("use-distributed-optimizer"),
        bucket_elements=bucket_elements if flags.on("overlap-grad-reduce") else None,
        bucket_multiple=2**16 if flags.on("ddp-pad-buckets-for-high-nccl-busbw") else 128,
        grad_bytes=2 if flags.on("grad-reduce-in-bf16") else 4,
        recipe=recipe,
        dummy_gradients=not flags.on("no-gradient-accumulation-fusion"),
        # The job is taken to resume its own checkpoint, so one that saves no optimizer loads none.
        load_optimizer=not any(map(flags.on, ("no-load-optim", "no-save-optim", "finetune"))),
        streams_its_load=release.streams_its_load and not flags.on("no-stream-ckpt-dequant"),
        unknown_load=_unknown_load(flags, is_split=max(tensor, expert_tensor, pipeline) > 1),
    )


def _unknown_load(flags: Flags, *, is_split: bool) -> str | None:
    if is_split:
        return "under tensor or pipeline parallelism"
    return next((f"with --{name}" for name in _UNMODELLED_LOADS if flags.on(name)), None)


def _moe_layers(text: str, layers: int) -> tuple[bool, ...]:
    pattern = layer_pattern("moe-layer-freq", text)
    if isinstance(pattern, int):
        require(pattern, "--moe-layer-freq 0 is not a pattern: a period must be above 0")
        return tuple(layer % pattern == 0 for layer in range(layers))
    require(
        len(pattern) == layers and {*pattern} <= {0, 1}, f"--moe-layer-freq {text} is not a pattern of {layers} layers"
    )
    return tuple(map(bool, pattern))


def _stages(flags: Flags, layers: int, pipeline: int) -> tuple[Sequence[int], ...]:
    if pipeline == 1:
        return (range(layers),)
    ends = [flags.get(f"decoder-{end}-pipeline-num-layers") for end in ("first", "last")]
    extras = [int(flags.on(f"account-for-{what}-in-pipeline-split")) for what in ("embedding", "loss")]
    chunk, chunks = (
        flags.get("num-layers-per-virtual-pipeline-stage"),
        flags.get("num-virtual-stages-per-pipeline-rank"),
    )
    if chunk or chunks:
        require(not any(ends + extras), "virtual pipeline stages are modelled only when all have the same layer count")
        require_multiple(
            "--num-layers", layers, "the virtual stages on all pipeline ranks", pipeline * (chunk or chunks)
        )
        chunk = chunk or layers // (pipeline * chunks)
        return tuple(
            [layer for layer in range(layers) if layer // chunk % pipeline == stage] for stage in range(pipeline)
        )
    rest, sharing = layers + sum(extras) - sum(filter(None, ends)), pipeline - sum(map(bool, ends))
    require(
        rest >= 0 and (rest % sharing if sharing else rest) == 0,
        f"--num-layers ({layers}) does not divide among {pipeline} pipeline stages",
    )
    each_stage = rest // max(sharing, 1)
    first, last = (end or each_stage - extra for end, extra in zip(ends, extras, strict=True))
    starts = [0, *(first + stage * each_stage for stage in range(pipeline - 1))]
    return tuple(range(start, stop) for start, stop in zip(starts, [*starts[1:], starts[-1] + last], strict=True))
