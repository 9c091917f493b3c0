"""Which of Megatron's flags the memory formulas follow, ignore or refuse. `explain` and `compare` both go by this."""

from collections.abc import Sequence

from reftrain.config import catalog
from reftrain.config.catalog import COUNT, SWITCH, TEXT, WORDS, choice, each
from reftrain.config.flags import Flags, group, without
from reftrain.config.launch_files.command import Launch

_MODELLED = {
    **each(
        COUNT,
        """tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size expert-tensor-parallel-size
        max-position-embeddings moe-shared-expert-intermediate-size decoder-first-pipeline-num-layers
        decoder-last-pipeline-num-layers num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank""",
    ),
    **each(
        SWITCH,
        """add-qkv-bias use-rotary-position-embeddings grad-reduce-in-bf16 account-for-embedding-in-pipeline-split
        account-for-loss-in-pipeline-split ddp-pad-buckets-for-high-nccl-busbw no-save-optim""",
    ),
    "moe-layer-freq": TEXT,
    "transformer-impl": choice("transformer_engine", "local"),
    "normalization": choice("LayerNorm", "RMSNorm"),
    "position-embedding-type": choice("learned_absolute", "rope", "none"),
    "fp8-recipe": choice("mxfp8", "blockwise"),
}

# These change activations at most, and the prediction does not cover activations.
_IRRELEVANT = {
    **each(
        WORDS,
        """attention-dropout hidden-dropout recompute-granularity recompute-method recompute-num-layers
        recompute-modules moe-router-load-balancing-type moe-aux-loss-coeff moe-router-dtype moe-z-loss-coeff
        moe-input-jitter-eps moe-expert-capacity-factor moe-token-drop-policy rope-scaling-factor rope-type
        cp-comm-type rampup-batch-size lr-wsd-decay-style lr-wsd-decay-iters lr-wsd-decay-samples decoupled-lr
        decoupled-min-lr start-weight-decay end-weight-decay exit-duration-in-mins save-retain-interval
        train-data-path valid-data-path test-data-path data-args-path dataloader-type step-batch-size-schedule
        check-weight-hash-across-dp-replicas-interval embedding-init-method-std weight-decay-incr-style local-rank
        one-logger-project one-logger-run-name tiktoken-special-tokens tiktoken-num-special-tokens""",
    ),
    **each(
        SWITCH,
        """recompute-activations moe-layer-recompute moe-pad-expert-input-to-capacity moe-shared-expert-overlap
        moe-router-force-load-balancing apply-query-key-layer-scaling apply-layernorm-1p squared-relu
        rotary-interleaved use-rope-scaling calculate-per-token-loss ddp-average-in-collective eod-mask-loss
        reset-position-ids reset-attention-mask
        exit-on-missing-checkpoint log-energy log-straggler no-log-loss-scale-to-tensorboard one-logger-async
        no-initialization init-method-xavier-uniform distribute-saved-activations no-overlap-p2p-communication""",
    ),
}

# These change Megatron's memory in ways that the formulas do not follow.
_UNMODELLED = each(
    WORDS,
    """multi-latent-attention is-hybrid-model hybrid-layer-pattern experimental-attention-variant spec
    attention-output-gate moe-latent-size heterogeneous-layers-config-path pipeline-model-parallel-layout
    use-precision-aware-optimizer optimizer-cpu-offload use-torch-fsdp2 use-megatron-fsdp use-legacy-models fp4 fp16
    first-last-layers-bf16 te-precision-config-file ddp-num-buckets freeze-all-layers record device""",
)
# These change only what a load holds.
UNMODELLED_LOADS = ("ckpt-fully-parallel-load", "no-ckpt-fully-parallel-save", "dist-ckpt-optim-fully-reshardable")
_MODELLED |= dict.fromkeys((*UNMODELLED_LOADS, "stream-ckpt-dequant", "no-stream-ckpt-dequant"), SWITCH)
_USER_BUFFERS = "The user buffers of --tp-comm-overlap lie outside torch's allocator, and are not included."
_MOST_NAMED = 12

_KINDS = {name: kind for name, kind in (catalog.KINDS | _MODELLED | _IRRELEVANT).items() if name not in _UNMODELLED}
# Accepted only with the value that turns their feature off.
MUST_BE_NEUTRAL = sorted(catalog.NEUTRAL.keys() - _MODELLED.keys() - _IRRELEVANT.keys())


def memory_flags(launch: Launch, command_line: Sequence[str] = ()) -> tuple[Flags, list[str]]:
    """The flags, and caveats about them.

    A flag that somebody typed is refused if it is not known. But a log lists hundreds of arguments that nobody set, and
    each release has new ones, so those are only named.
    """
    unknown = []
    if launch.is_from_a_log:
        names = dict.fromkeys(flag.name for flag in group(launch.flags, _KINDS))
        unknown = [name for name in names if name not in _KINDS and name not in _UNMODELLED]
    refusal = "not modelled, and could change Megatron's memory"
    flags = Flags([*launch.flags, *without(*unknown)], command_line, _KINDS, refusal)

    caveats = [_USER_BUFFERS] if flags.has("tp-comm-overlap") else []
    if unknown:
        named = ", ".join(f"--{name}" for name in unknown[:_MOST_NAMED])
        more = f" and {len(unknown) - _MOST_NAMED} more" if unknown[_MOST_NAMED:] else ""
        caveats.append(f"The formulas do not know these arguments, and take them to change nothing: {named}{more}.")
    return flags, caveats
