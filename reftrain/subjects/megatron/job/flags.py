"""Which of a job's flags a trace leaves out or replaces. All others go to Megatron's own parser."""

import re
from typing import NamedTuple

from reftrain.config.flags import Flags

# These cannot change the bytes on a GPU, or say where files are and when a run saves and stops.
_IGNORED = re.compile(
    r"""(no-)?(log|logging|tensorboard|wandb|mlflow|one-logger|app-tag|otel|timing-log|straggler|adlr|inprocess|ft|exit
        |eval|lr|min-lr|decoupled|profile|pytorch-profiler|nvtx|flight-recorder|fault-injector|rerun|error-injection
        |train|valid|test|data-path|data-args|data-cache|per-split|per-dataset|dataloader|tiktoken|fim|tokenizer
        |adam|weight-decay|start-weight-decay|end-weight-decay|non-persistent|ckpt-convert|distributed-timeout
        |save|async-ckpt)(-.*)?
    |load|ckpt-step|pretrained-checkpoint|auto-detect-ckpt-format|dist-ckpt-strictness|verify-integrity
    |(override|use-checkpoint)-opt-param-scheduler|use-(checkpoint-args|mp-args-from-.*)
    |no-use-tokenizer-model-from-checkpoint-args|vocab-file|merge-file|trust-remote-code|legacy-tokenizer|split
    |mock-data|no-mmap-bin-files|num-workers|num-dataset-builder-threads|multiple-validation-sets|full-validation
    |seed|init-method-std|embedding-init-method-std|norm-epsilon|rotary-base|rotary-scaling-factor|rope-scaling-factor
    |rampup-batch-size|step-batch-size-schedule|skip-train|use-mcore-models|enable-ft-package|calc-ft-timeouts
    |use-pytorch-profiler|record-memory-history|memory-snapshot-path|config-logger-dir|moe-per-layer-logging
    |check-weight-hash-across-dp-replicas-interval|result-rejected-tracker-filename|manual-gc(-.*)?|no-manual-gc-eval
    |distributed-backend|local-rank|nccl-communicator-config-path|reset-(position-ids|attention-mask)|eod-mask-loss
    |overlap-param-gather-with-optimizer-step|ranks""",
    re.VERBOSE,
)
# These only look like the flags above.
_COUNTED = ("log-params-norm", "log-num-zeros-in-grad", "log-max-attention-logit", "no-save-optim", "test-mode")
REFUSED = {"use-megatron-fsdp": "Megatron-FSDP", "use-custom-fsdp": "Megatron-FSDP", "use-torch-fsdp2": "torch's FSDP"}


def is_ignored(name: str) -> bool:
    return name not in _COUNTED and bool(_IGNORED.fullmatch(name))


class _Feature(NamedTuple):
    """It needs a library that the emulator does not have."""

    flags: str  # a pattern of the names that are left out
    caveat: str


_FEATURES = (
    _Feature(
        r"moe-(enable-deepep|flex-.*|.*deepep.*|.*hybridep.*|expert-rank-capacity-factor|paged-stash.*)",
        "the all-to-all dispatcher is traced in place of DeepEP or HybridEP, whose own buffers come on top",
    ),
    _Feature(
        r"(disable-)?tp-comm-.*",
        "tensor-parallel communication is traced without overlap, and its user buffers come on top",
    ),
    _Feature(
        r".*cuda-graph.*|te-rng-tracker",
        "layers are traced without CUDA graphs, which keep their activations in a pool of their own and need more",
    ),
    _Feature(r"use-nccl-ub|use-sharp|disable-symmetric-registration", "buffers are traced as ordinary tensors"),
    _Feature(r"fp8-(dot-product|multi-head)-attention", "attention is traced in 16 bits, which needs a little more"),
    _Feature(
        r"use-transformer-engine-op-fuser|moe-(use-grouped-tensor|single-grouped-.*|use-legacy-grouped-gemm)",
        "experts are traced as Transformer Engine's ordinary grouped layers",
    ),
    _Feature(r"sft(-.*)?", "sequences are traced at their full length, and not packed"),
)
# These only tune a feature that another flag turns on.
_TUNING = re.compile(
    r"""(disable-)?tp-comm-(?!overlap$).*|moe-flex-.*|moe-(deepep|hybridep)-.*|disable-symmetric-registration|sft-.*
    |cuda-graph-(?!impl$).*|te-rng-tracker""",
    re.VERBOSE,
)


def _turns_a_feature_on(name: str, flags: Flags) -> bool:
    return flags.get(name) != "none" if name == "cuda-graph-impl" else not _TUNING.fullmatch(name)


def nearest_form(flags: Flags) -> tuple[list[str], list[str]]:
    """The words that turn a job into one that can be traced, and a caveat for each feature that it loses."""
    words, caveats = [], []
    for feature in _FEATURES:
        named = [name for name in flags.names() if re.fullmatch(feature.flags, name)]
        words += [word for name in named for word in ("--without", name)]
        if feature is _FEATURES[0] and flags.get("moe-token-dispatcher-type") == "flex":
            named.insert(0, "moe-token-dispatcher-type flex")
            words += ["--moe-token-dispatcher-type", "alltoall"]
        if any(_turns_a_feature_on(name, flags) for name in named):
            caveats.append(f"For {', '.join(f'--{name}' for name in named)}, {feature.caveat}.")
    if flags.has("async-save") and not flags.has("use-persistent-ckpt-worker"):
        words.append("--use-persistent-ckpt-worker")
        caveats.append("--async-save is traced with --use-persistent-ckpt-worker, which recent releases insist on.")
    has_a_group_for_each_head = flags.get("num-query-groups") == flags.get("num-attention-heads")
    if flags.has("multi-latent-attention") and flags.has("group-query-attention") and has_a_group_for_each_head:
        words += ["--without", "group-query-attention"]
        caveats.append(
            "--group-query-attention is left out, since it groups no heads here. "
            "From 0.16 on, Megatron refuses it beside --multi-latent-attention, so remove it from the job too."
        )
    checkpoint_format = flags.get("ckpt-format", "torch_dist")
    if checkpoint_format != "torch_dist":
        words += ["--ckpt-format", "torch_dist"]
        caveats.append(f"For --ckpt-format {checkpoint_format}, the load and the save are traced as torch_dist's.")
    return words, caveats
