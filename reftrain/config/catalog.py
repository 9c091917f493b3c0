"""The one table of Megatron's flags: what follows each, its default, and what it is about. Readers select by tags."""

import enum
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Kind:
    """What follows a flag. `parse` raises ValueError for a value that is not `expected`, or OverflowError."""

    expected: str
    parse: Callable[[str], Any] = str
    most_values: float = 1


def number(expected: str, convert: Callable[[str], float], valid: Callable[[float], bool]) -> Kind:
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
    return number(f"{value:g}", float, lambda given: given == value)


SWITCH = Kind("no value", most_values=0)
TEXT = Kind("one value")
WORDS = Kind("one or more values", most_values=math.inf)
PATTERN = Kind("a period, or a list such as [0]*3+[1]*58")
AMOUNT = number("a number, 0 or more", float, lambda value: value >= 0)
_KIND_NAMED = {
    "-": None,
    "switch": SWITCH,
    "text": TEXT,
    "words": WORDS,
    "pattern": PATTERN,
    "amount": AMOUNT,
    "count": number("a whole number above 0", int, lambda value: value > 0),
    "whole": number("a whole number, 0 or more", int, lambda value: value >= 0),
    "positive": number("a number above 0", float, lambda value: value > 0),
    "fraction": number("a number from 0 to below 1", float, lambda value: 0 <= value < 1),
    "format": choice("e4m3", "hybrid"),
}


class Tag(enum.Flag):
    NONE = 0

    # These change no bytes on a GPU, unless the flag also ALLOCATES.
    MONITORING = enum.auto()  # what is logged or profiled
    FILES = enum.auto()  # where files go, and when a run saves and stops
    HOST = enum.auto()  # processes, data loaders and the handling of checkpoints
    DATA = enum.auto()
    VALUES = enum.auto()  # only the values in tensors, or the number of steps
    ALLOCATES = enum.auto()

    ACTIVATIONS = enum.auto()  # it changes activations at most
    KERNELS = enum.auto()
    BATCH = enum.auto()  # a batch size beside the micro and the global one
    REAL_DATA = enum.auto()  # it goes with the user's own corpus or tokenizer
    RANDOM_STATE = enum.auto()
    SAFEGUARD = enum.auto()  # what a run does on a NaN or a signal
    SIDE_EFFECTS = enum.auto()  # it writes somewhere, reads another checkpoint, or decides when a run saves and stops
    TUNING = enum.auto()  # a setting of a feature that another flag turns on
    IMPLIED = enum.auto()  # in a log, Megatron has worked it out, or it is on by default
    OTHER_MODELS = enum.auto()  # or for inference and reinforcement learning

    # What it needs, and the emulator lacks.
    DEEPEP = enum.auto()  # or HybridEP
    USER_BUFFERS = enum.auto()
    NCCL = enum.auto()  # its registered buffers, SHARP and symmetric memory
    CUDA_GRAPHS = enum.auto()
    FP8_ATTENTION = enum.auto()
    GROUPED_TENSORS = enum.auto()
    PACKING = enum.auto()
    GPU_HEALTH = enum.auto()
    FSDP = enum.auto()
    # What a trace without it misses. With neither tag, fit/replaced.py bounds its buffers, or it has none.
    UNBOUNDED = enum.auto()  # the real job may need any amount more
    SAVES_ACTIVATIONS = enum.auto()

    # What the reference trainer and the memory formulas make of it.
    HONOURED = enum.auto()
    REQUIRED = enum.auto()  # without it, Megatron would build a model that the trainer does not implement
    NEUTRAL = enum.auto()  # the trainer takes it only with the value that turns its feature off
    UNUSED = enum.auto()  # it matters only to parallelism, attention or FP8 recipes that the trainer lacks
    FORMULA = enum.auto()  # the formulas follow it, though the trainer does not
    NO_FORMULA = enum.auto()  # it changes memory in a way that the formulas do not follow


# Kind | tags | flags. `name=value` gives Megatron's default as its log prints it, where that is not off.
# A flag has the row that names it, or else the first with a glob for it, with or without its `no-` or `disable-`.
# One without a kind is only ever passed on to Megatron or left out.
_TABLE = """
# Features that need a library which the emulator lacks
-        | deepep tuning           | moe-flex-* moe-deepep-* moe-hybridep-* moe-paged-stash-*
-        | deepep unbounded        | moe-expert-rank-capacity-factor moe-paged-stash
-        | deepep                  | moe-*deepep* moe-*hybridep*
switch   | user_buffers unused     | tp-comm-overlap
-        | user_buffers tuning     | tp-comm-*
-        | nccl                    | use-nccl-ub
-        | nccl unbounded          | use-sharp symmetric-ar-type
-        | nccl tuning             | disable-symmetric-registration fsdp-manual-registration sharp-enabled-group
                                     nccl-communicator-config-path
text     | cuda_graphs unbounded   | cuda-graph-impl=none
-        | cuda_graphs tuning      | cuda-graph-* te-rng-tracker inference-*cuda-graph* rl-*cuda-graph* mhc-*cuda-graph*
-        | cuda_graphs unbounded   | *cuda-graph*
-        | fp8_attention saves_activations | fp8-dot-product-attention fp8-multi-head-attention
-        | grouped_tensors saves_activations | use-transformer-engine-op-fuser
-        | grouped_tensors unbounded | moe-use-legacy-grouped-gemm
-        | grouped_tensors         | moe-use-grouped-tensor moe-single-grouped-*
-        | packing real_data       | sft
-        | packing tuning          | sft-*
switch   | gpu_health monitoring   | log-energy log-straggler log-device-memory-used
switch   | gpu_health host         | inprocess-restart
-        | fsdp no_formula         | use-megatron-fsdp use-custom-fsdp use-torch-fsdp2
# The model
count    | honoured                | num-layers hidden-size ffn-hidden-size num-attention-heads num-query-groups=1
                                     kv-channels seq-length vocab-size make-vocab-size-divisible-by=128
switch   | honoured                | group-query-attention qk-layernorm
positive | honoured                | rotary-percent=1.0
positive | honoured values         | norm-epsilon=1e-05 rotary-base=10000 init-method-std=0.02
switch   | required                | swiglu disable-bias-linear untie-embeddings-and-output-weights
text     | required                | normalization=LayerNorm position-embedding-type=learned_absolute
amount   | required activations    | attention-dropout=0.1 hidden-dropout=0.1
whole    | neutral                 | mtp-num-layers vocab-extra-ids
count    | unused                  | max-position-embeddings
text     | unused                  | mscale=1.0 mscale-all-dim
switch   | unused                  | no-position-embedding
text     | unused values           | rotary-scaling-factor=1.0
switch   | formula                 | add-qkv-bias use-rotary-position-embeddings
text     | values                  | embedding-init-method-std
text     | values tuning           | rope-scaling-factor
text     | activations             | rope-type recompute-granularity recompute-method
count    | activations             | recompute-num-layers
words    | activations             | recompute-modules
switch   | activations             | recompute-activations distribute-saved-activations apply-query-key-layer-scaling
                                     apply-layernorm-1p squared-relu rotary-interleaved use-rope-scaling
                                     calculate-per-token-loss no-initialization init-method-xavier-uniform
text     | no_formula              | hybrid-layer-pattern hybrid-override-pattern
-        | no_formula              | multi-latent-attention is-hybrid-model
                                     experimental-attention-variant spec attention-output-gate
                                     heterogeneous-layers-config-path use-legacy-models freeze-all-layers
count    |                         | q-lora-rank kv-lora-rank=32 qk-head-dim=128 qk-pos-emb-head-dim=64 v-head-dim=128
whole    |                         | cpu-offloading-num-layers
text     |                         | window-size
pattern  |                         | no-rope-freq window-attn-skip-freq linear-attention-freq
-        |                         | softmax-type=vanilla mlp-chunks-for-training=1 export-model-type=GPTModel
                                     rmsnorm-impl=te
-        | tuning                  | mup-* qk-clip-* mtp-loss-scaling-factor mtp-ce-* mtp-kd-*
                                     original-max-position-embeddings activation-offload-fraction
whole    | tuning                  | min-offloaded-tensor-size
# Experts
count    | honoured                | num-experts moe-ffn-hidden-size moe-router-topk=2 moe-router-num-groups
                                     moe-router-group-topk
switch   | honoured                | moe-router-pre-softmax moe-router-enable-expert-bias moe-router-padding-for-fp8
positive | honoured                | moe-router-topk-scaling-factor
amount   | honoured                | moe-router-bias-update-rate=0.001
text     | honoured                | moe-router-score-function=softmax moe-router-dtype
words    | honoured                | moe-router-load-balancing-type=aux_loss moe-aux-loss-coeff
pattern  | neutral formula         | moe-layer-freq=1
amount   | neutral activations     | moe-z-loss-coeff moe-input-jitter-eps
count    | formula                 | moe-shared-expert-intermediate-size
count    | no_formula              | moe-latent-size
text     | activations             | moe-expert-capacity-factor
text     | activations tuning      | moe-token-drop-policy
switch   | activations             | moe-layer-recompute moe-pad-expert-input-to-capacity moe-shared-expert-overlap
                                     moe-router-force-load-balancing
-        | tuning                  | moe-upcycling-granularity moe-*-[fb]wd-dtype moe-router-qb-*
                                     moe-router-quantile-balancing-*
# Parallelism
count    | honoured host           | ranks
count    | honoured                | expert-model-parallel-size=1 ddp-bucket-size
switch   | honoured                | use-distributed-optimizer overlap-grad-reduce overlap-param-gather
count    | neutral formula         | tensor-model-parallel-size=1 pipeline-model-parallel-size=1 context-parallel-size=1
                                     expert-tensor-parallel-size
count    | neutral                 | num-distributed-optimizer-instances=1
switch   | unused                  | sequence-parallel no-async-tensor-model-parallel-allreduce
count    | formula                 | decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers
                                     num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank
switch   | formula                 | account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split
                                     ddp-pad-buckets-for-high-nccl-busbw
text     | no_formula              | pipeline-model-parallel-layout ddp-num-buckets
words    | activations             | cp-comm-type=p2p
switch   | activations             | ddp-average-in-collective no-overlap-p2p-communication
count    |                         | microbatch-group-size-per-virtual-pipeline-stage
-        |                         | attention-cp-layout=zigzag gtp-weight-remat-size=1 expert-gtp-weight-remat-size=1
                                     gtp-remat-num-sequence-shards=1
-        | tuning                  | megatron-fsdp-* torch-fsdp2-* strict-fsdp-dtensor-load
                                     data-parallel-sharding-strategy outer-dp-sharding-strategy
                                     min-dynamic-context-parallel-size
# Precision and kernels
switch   | honoured                | bf16 fp8-param-gather reuse-grad-buf-for-mxfp8-param-ag deterministic-mode
format   | honoured                | fp8-format
text     | honoured                | fp8-recipe=delayed mxfp8-backend
text     | honoured no_formula     | device record
text     | neutral                 | main-grads-dtype=fp32 main-params-dtype=fp32 exp-avg-dtype=fp32
                                     exp-avg-sq-dtype=fp32
switch   | neutral implied         | accumulate-allreduce-grads-in-fp32
text     | unused                  | fp8-margin fp8-amax-history-len=1 fp8-amax-compute-algo=most_recent
switch   | formula                 | grad-reduce-in-bf16
-        | no_formula              | fp4-format fp16 first-last-layers-bf16 te-precision-config-file
                                     use-precision-aware-optimizer optimizer-cpu-offload
whole    |                         | num-layers-at-start-in-bf16=1 num-layers-at-end-in-bf16=1
-        |                         | fp8-interval=1 check-optimizer-step-success=True
text     | kernels                 | transformer-impl=transformer_engine attention-backend=auto
                                     cross-entropy-fusion-impl=native moe-token-dispatcher-type
switch   | kernels                 | use-flash-attn moe-grouped-gemm moe-permute-fusion moe-router-fusion
                                     cross-entropy-loss-fusion attention-softmax-in-fp32 no-masked-softmax-fusion
                                     no-rope-fusion no-bias-swiglu-fusion no-bias-gelu-fusion no-bias-dropout-fusion
                                     no-persist-layer-norm no-gradient-accumulation-fusion
                                     disable-bf16-reduced-precision-matmul enable-experimental
-        | tuning                  | initial-loss-scale min-loss-scale loss-scale-window hysteresis fp4-recipe
                                     kitchen-attention-backend batch-invariant-backend batch-invariant-collective
                                     triton-autotune-*
# The optimizer and the schedule
count    | honoured                | micro-batch-size global-batch-size
amount   | honoured                | clip-grad=1.0
count    | honoured values         | train-iters train-samples lr-decay-iters lr-decay-samples eval-interval=1000
whole    | honoured values         | lr-warmup-iters lr-warmup-samples eval-iters=100 seed=1234
amount   | honoured values         | lr min-lr lr-warmup-init weight-decay=0.01
fraction | honoured values         | adam-beta1=0.9 adam-beta2=0.999 lr-warmup-fraction
positive | honoured values         | adam-eps=1e-08
text     | honoured values         | lr-decay-style=linear
switch   | honoured values         | override-opt-param-scheduler use-checkpoint-opt-param-scheduler
text     | neutral                 | optimizer=adam
text     | neutral values          | weight-decay-incr-style=constant
amount   | values                  | decoupled-lr decoupled-min-lr start-weight-decay end-weight-decay
                                     lr-wsd-decay-iters lr-wsd-decay-samples
text     | values tuning           | lr-wsd-decay-style
words    | batch                   | rampup-batch-size step-batch-size-schedule
count    | batch                   | eval-global-batch-size eval-micro-batch-size
-        | values side_effects     | skip-train overlap-param-gather-with-optimizer-step
-        | values                  | lr-* min-lr-* decoupled-* adam-* weight-decay-* train-* eval-*
-        | tuning                  | muon-* lion-* sgd-* optimizer-offload-fraction pin-cpu-*
                                     use-layer-wise-param-layout layer-wise-param-layout spiky-loss-factor
# Data
text     | honoured data           | split tokenizer-type
switch   | honoured data           | mock-data
words    | honoured data real_data | data-path
text     | honoured data real_data | tokenizer-model vocab-file
text     | neutral data            | dataloader-type=single
words    | data real_data          | train-data-path valid-data-path test-data-path data-args-path
text     | host real_data          | merge-file
-        | data real_data          | per-split-data-args-path per-dataset-sequences-path dataloader-fast-cache-load
                                     dataloader-defer-npy-index-mmap multiple-validation-sets full-validation fim-data
                                     tokenizer-metadata use-checkpoint-args
count    | real_data               | padded-vocab-size
-        | real_data               | no-pad-vocab-size null-tokenizer-eod-id object-storage-cache-path
switch   | data                    | eod-mask-loss reset-position-ids reset-attention-mask
text     | host tuning             | tiktoken-pattern
words    | data tuning             | tiktoken-special-tokens tiktoken-num-special-tokens
-        | data tuning             | fim-* tiktoken-* tokenizer-hf-* tokenizer-sentencepiece-*
-        | data                    | data-path-* data-args-* data-cache-* per-split-* per-dataset-* dataloader-* valid-*
                                     test-* tokenizer-* legacy-tokenizer trust-remote-code use-mp-args-from-*
                                     no-use-tokenizer-model-from-checkpoint-args
-        |                         | test-mode
-        | tuning                  | null-tokenizer-pad-id mid-level-dataset-surplus
# Checkpoints, other files, and when a run stops
text     | honoured files side_effects | save load tensorboard-dir memory-snapshot-path=snapshot.pickle
count    | honoured files side_effects | save-interval ckpt-step
count    | honoured files          | exit-interval distributed-timeout-minutes=10
switch   | honoured side_effects   | async-save finetune no-load-optim
switch   | formula side_effects    | no-save-optim
text     | neutral                 | ckpt-format=torch_dist
text     | files side_effects      | exit-duration-in-mins save-retain-interval
text     | files host side_effects | data-cache-path
switch   | files safeguard side_effects | exit-signal-handler
switch   | files                   | exit-on-missing-checkpoint
text     | files implied           | local-rank
-        | files side_effects      | config-logger-dir non-persistent-global-ckpt-dir non-persistent-local-ckpt-dir
-        | files tuning            | exit-signal
-        | files allocates         | yaml-cfg
-        | files                   | exit-* distributed-timeout-*
-        | host side_effects       | pretrained-checkpoint persistent-save-interval non-persistent-save-interval
                                     non-persistent-ckpt-type ckpt-convert-format ckpt-convert-save save-wgrads-interval
                                     save-dgrads-interval result-rejected-tracker-filename adlr-autoresume
                                     enable-ft-package
switch   | random_state            | no-load-rng
switch   | random_state host       | no-save-rng
switch   | safeguard               | no-check-for-nan-in-loss-and-grad
switch   | formula                 | no-stream-ckpt-dequant
switch   | formula implied         | stream-ckpt-dequant
switch   | host allocates          | ckpt-fully-parallel-load ckpt-fully-parallel-save no-ckpt-fully-parallel-save
                                     ckpt-assume-constant-structure use-persistent-ckpt-worker
                                     dist-ckpt-optim-fully-reshardable distrib-optim-fully-reshardable-mem-efficient
                                     dist-ckpt-save-pre-mcore-014 use-cpu-initialization disable-gloo-process-groups
                                     no-create-attention-mask-in-dataloader
text     | host allocates          | empty-unused-memory-level
text     | host allocates tuning   | async-strategy
-        | tuning                  | ckpt-fully-parallel-load-* ckpt-fully-parallel-save-* dist-ckpt-workers
                                     async-write-results-mp-mode replication-factor enable-msc
# Processes and monitoring
text     | host                    | distributed-backend=nccl num-dataset-builder-threads=1 manual-gc-interval
                                     dist-ckpt-strictness=assume_ok_unexpected rerun-mode=validate_results
                                     check-weight-hash-across-dp-replicas-interval
whole    | host                    | num-workers=2
switch   | host                    | use-mcore-models no-mmap-bin-files manual-gc auto-detect-ckpt-format
                                     verify-integrity
switch   | host tuning             | async-ckpt-use-cpu-shm
-        | host tuning             | async-ckpt-* inprocess-* ft-* adlr-autoresume-* error-injection-type
                                     non-persistent-local-ckpt-algo manual-gc-eval save-tokenizer-assets
-        | host                    | save-* non-persistent-* ckpt-convert-* manual-gc-* rerun-* error-injection-*
                                     fault-injector-* adlr-* calc-ft-timeouts
count    | honoured monitoring     | log-interval=100 tensorboard-log-interval=1
switch   | honoured monitoring     | log-throughput log-timers-to-tensorboard log-memory-to-tensorboard
                                     log-world-size-to-tensorboard log-validation-ppl-to-tensorboard
switch   | honoured monitoring side_effects | record-memory-history
text     | monitoring side_effects | wandb-project wandb-exp-name wandb-save-dir wandb-entity
switch   | monitoring side_effects | log-progress profile
switch   | monitoring allocates    | log-params-norm log-num-zeros-in-grad
-        | monitoring allocates    | log-max-attention-logit
text     | monitoring              | tensorboard-queue-size=1000 timing-log-level timing-log-option=minmax logging-level
switch   | monitoring              | moe-per-layer-logging no-one-logger use-pytorch-profiler
                                     no-log-loss-scale-to-tensorboard
words    | monitoring tuning       | profile-ranks profile-step-start profile-step-end one-logger-project
                                     one-logger-run-name
switch   | monitoring tuning       | one-logger-async
-        | monitoring tuning       | profile-* one-logger-* app-tag-* straggler-* flight-recorder-*
                                     log-loss-scale-to-tensorboard
-        | monitoring              | log-* logging-* tensorboard-* wandb-* mlflow-* otel-* timing-log-*
                                     pytorch-profiler-* nvtx-*
# What else a log lists
-        | implied                 | -* world-size data-parallel-size params-dtype use-dist-ckpt batch-parallel-size
                                     transformer-pipeline-model-parallel-size virtual-pipeline-model-parallel-size
                                     tensor-parallel-num-sequence-shards bias-*-fusion apply-rope-fusion
                                     gradient-reduce-div-fusion align-grad-reduce align-param-gather overlap-p2p-comm
                                     async-tensor-model-parallel-allreduce clone-scatter-output-in-embedding
                                     scatter-gather-tensors-in-pipeline barrier-with-L1-time persistent-workers
                                     pin-memory ckpt-load-validate-sharding-integrity
                                     use-tokenizer-model-from-checkpoint-args
-        | other_models            | bert-* dino-* indexer-* retro-* retriever-* mask-* img-* swin-* vision-*-type
                                     relative-attention-* mamba-* gdp-* dsa-* linear-* mhc-* csa-* gdn-* inference-*
                                     rl-* grpo-* langrl-* logits-* disagg-* kv-cache-* output-projection-*
                                     wide-residual-* classes-fraction data-per-class-fraction num-channels num-classes
                                     data-sharding head-lr-mult iter-per-epoch patch-dim query-in-block-prob sample-rate
                                     short-seq-prob max-tokens-to-oom mlp-chunks-for-prefill refit-method
                                     offset-sampling-seed-by-dp-rank use-mamba-mem-eff-path disable-chunked-prefill
                                     finetune-data-split export-kv-cache-quant
"""


@dataclass(frozen=True)
class Row:
    kind: Kind | None = None
    tags: Tag = Tag.NONE
    default: str | None = None


def _rows() -> Iterator[tuple[str, Row]]:
    for line in re.sub(r"\n +", " ", _TABLE).strip().splitlines():
        if not line.startswith("#"):
            kind, tag_names, flags = line.split("|")
            tags = Tag(sum(Tag[name.upper()].value for name in tag_names.split()))
            for name, _, default in (flag.partition("=") for flag in flags.split()):
                yield name, Row(_KIND_NAMED[kind.strip()], tags, default or None)


_ROWS = dict(_rows())
_GLOBS = [name for name in _ROWS if "*" in name]
KINDS = {name: row.kind for name, row in _ROWS.items() if row.kind}
# The value of each may be a list in Python's syntax, which stays one word.
PYTHON_LISTS = [name for name, kind in KINDS.items() if kind is PATTERN]


@cache
def row_of(name: str) -> Row:
    """Empty for a flag that the table does not know."""
    stem = re.sub("^(no|disable)-", "", name)
    return _ROWS.get(name) or next((_ROWS[glob] for glob in _GLOBS if fnmatchcase(stem, glob)), Row())


def has(name: str, tags: Tag) -> bool:
    """Whether the flag has any of these tags."""
    return bool(row_of(name).tags & tags)


def tagged(tags: Tag, names: Iterable[str] = KINDS) -> list[str]:
    return [name for name in names if has(name, tags)]


# Far above any real job. Beyond them, even working out that a run cannot fit would not fit.
LIMITS = {
    "num-layers": 1024,
    "num-experts": 4096,
    **dict.fromkeys(("seq-length", "hidden-size", "ffn-hidden-size", "moe-ffn-hidden-size"), 2**20),
    **dict.fromkeys(("num-attention-heads", "kv-channels", "micro-batch-size"), 2**14),
    **dict.fromkeys(("vocab-size", "make-vocab-size-divisible-by"), 2**24),
    "distributed-timeout-minutes": 10**8,  # torch counts nanoseconds in 64 bits
}

# A log lists the settings of every feature. These can change the memory of a job that has any of the first flags.
SETTINGS_OF_FEATURES = {
    "optimizer": "muon-* lion-* sgd-* layer-wise-param-layout",
    "optimizer-cpu-offload": "optimizer-offload-fraction",
    "fine-grained-activation-offloading": "activation-offload-fraction min-offloaded-tensor-size",
    "is-hybrid-model hybrid-layer-pattern hybrid-override-pattern spec": "mamba-* disable-mamba-*",
    "experimental-attention-variant hybrid-layer-pattern spec": "linear-* gdn-* gdp-* dsa-* csa-* output-projection-*",
    "enable-mhc-connections": "mhc-*",
    "moe-token-dispatcher-type": "moe-flex-dispatcher-* moe-deepep-num-sms",
    "tp-comm-overlap": "tp-comm-overlap-cfg",
    "wide-residual": "wide-residual-*",
    "ckpt-fully-parallel-load": "ckpt-fully-parallel-load-*",
}

# Either gives HybridModel its layers. The second is the older spelling.
HYBRID_PATTERNS = ("hybrid-layer-pattern", "hybrid-override-pattern")

ALIASES = {"moe-router-padding-for-quantization": "moe-router-padding-for-fp8"}

# Each group says one thing in several ways. The command line's way replaces the launch file's.
ALTERNATIVES = [
    ("train-iters", "train-samples"),
    ("lr-decay-iters", "lr-decay-samples"),
    ("lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction"),
    ("data-path", "mock-data"),
    ("override-opt-param-scheduler", "use-checkpoint-opt-param-scheduler"),
]
