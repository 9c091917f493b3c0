"""Everything that decides a run, as frozen values."""

from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, get_type_hints

# MXFP8 blocks are 32 long in either orientation, so a band of 32 rows holds whole blocks of both.
BLOCK = 32

Gather = Literal["off", "on", "reuse"]


@dataclass(frozen=True)
class MoESpec:
    experts: int
    topk: int
    score: Literal["softmax", "sigmoid"]
    pre_softmax: bool
    groups: int  # 1 without group-limited routing
    group_topk: int
    scaling: float
    bias_rate: float | None  # None without an expert bias
    balance: Literal["aux_loss", "seq_aux_loss", "none"]
    balance_coeff: float
    fp32_router: bool


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    heads: int
    kv_groups: int
    head_dim: int
    ffn: int  # of one expert, in an MoE
    vocab: int  # padded
    qk_norm: bool
    norm_eps: float
    rope_base: float
    rope_dim: int
    init_std: float
    moe: MoESpec | None


@dataclass(frozen=True)
class PrecisionSpec:
    dtype: Literal["fp32", "bf16"]
    fp8: Literal["e4m3", "hybrid"] | None
    gather: Gather
    pad_routing: bool
    backend: Literal["auto", "torch", "triton", "te"]


@dataclass(frozen=True)
class ParallelSpec:
    ranks: int
    expert_parallel: int
    bucket_elements: int
    overlap_reduce: bool
    overlap_gather: bool
    timeout_minutes: int


@dataclass(frozen=True)
class OptimizerSpec:
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip: float  # 0 turns clipping off


@dataclass(frozen=True)
class ScheduleSpec:
    """Lengths are in samples, whichever unit the flags used."""

    lr: float
    min_lr: float
    warmup_init: float
    warmup_samples: float
    decay_samples: int
    style: Literal["constant", "linear", "cosine", "inverse-square-root"]


@dataclass(frozen=True)
class DataSpec:
    path: str | None  # None is the built-in corpus
    tokens: int  # the vocabulary before padding
    split: tuple[float, float, float]
    seq_length: int
    micro_batch: int
    global_batch: int
    train_samples: int
    eval_interval: int
    eval_iters: int


@dataclass(frozen=True)
class CheckpointSpec:
    save: str | None = None
    interval: int | None = None
    asynchronous: bool = False
    load: str | None = None
    load_step: int | None = None
    load_optimizer: bool = True
    finetune: bool = False
    schedule_from: Literal["both", "flags", "checkpoint"] = "both"


@dataclass(frozen=True)
class LogSpec:
    interval: int
    throughput: bool
    tensorboard: str | None
    tensorboard_interval: int
    tensorboard_extras: tuple[str, ...]  # the X of each --log-X-to-tensorboard
    memory_snapshot: str | None


@dataclass(frozen=True)
class Spec:
    model: ModelSpec
    precision: PrecisionSpec
    parallel: ParallelSpec
    optimizer: OptimizerSpec
    schedule: ScheduleSpec
    data: DataSpec
    checkpoint: CheckpointSpec
    log: LogSpec
    seed: int
    exit_interval: int | None
    deterministic: bool
    device: Literal["auto", "cpu", "cuda"]

    @property
    def iterations(self) -> int:
        return self.data.train_samples // self.data.global_batch


def spec_from_dict(fields: dict[str, Any]) -> Spec:
    """The inverse of `asdict`, from JSON. `read_as` would turn 0 into 0.0, and so change a baseline's digest."""
    moe = fields["model"]["moe"]
    parts = {**fields, "model": {**fields["model"], "moe": moe and MoESpec(**moe)}}
    for name, kind in get_type_hints(Spec).items():
        if is_dataclass(kind) and isinstance(kind, type):
            values = {key: tuple(value) if isinstance(value, list) else value for key, value in parts[name].items()}
            parts[name] = kind(**values)
    return Spec(**parts)
