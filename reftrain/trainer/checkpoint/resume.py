"""What a run takes from a checkpoint, whoever wrote it. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from reftrain.config.spec import ModelSpec, ScheduleSpec, Spec
from reftrain.errors import InputError
from reftrain.trainer.checkpoint.folders import RELEASE
from reftrain.trainer.checkpoint.index import Chunk
from reftrain.trainer.model.parameters import parameters


@dataclass
class Progress:
    iteration: int = 0
    optimizer_steps: int = 0
    scheduled_samples: int = 0  # the schedule's position, which starts again with the optimizer
    consumed_samples: int = 0
    consumed_validation_samples: int = 0


@dataclass(frozen=True)
class Resume:
    folder: Path
    progress: Progress
    schedule: ScheduleSpec
    moments: bool
    notes: list[str]
    # Under the names of `state.Piece`, and in their coordinates.
    chunks: Mapping[str, Sequence[Chunk]] = field(default_factory=dict, repr=False)


def tensor_shapes(model: ModelSpec) -> dict[str, list[int]]:
    shapes = {parameter.name: list(parameter.shape) for parameter in parameters(model)}
    if model.moe and model.moe.bias_rate is not None:
        shapes["expert_bias"] = [model.layers, model.moe.experts]
    return shapes


def attention_sizes(model: ModelSpec) -> dict[str, int]:
    """Sizes that change what the rows mean without always changing a shape."""
    return {
        "num-attention-heads": model.heads,
        "num-query-groups": model.kv_groups,
        "kv-channels": model.head_dim,
    }


def sample_order(spec: Spec) -> dict[str, Any]:
    data = spec.data
    corpus = {"data-path": data.path and Path(data.path).name, "split": ",".join(f"{share:g}" for share in data.split)}
    return {"seed": spec.seed, "seq-length": data.seq_length, "train-samples": data.train_samples, **corpus}


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    names = (name for name in {**wanted, **saved} if saved.get(name) != wanted.get(name))
    return [f"{name} is {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here" for name in names]


def takes_optimizer(spec: Spec, folder: Path) -> bool:
    return spec.checkpoint.load_optimizer and not spec.checkpoint.finetune and folder.name != RELEASE


def apply_flags(spec: Spec, saved: Resume, saved_order: Mapping[str, Any]) -> Resume:
    """Leave out of `saved` what the flags say to leave, by Megatron's rules."""
    settings, folder = spec.checkpoint, saved.folder
    if settings.finetune:
        return replace(saved, progress=Progress(), schedule=spec.schedule, moments=False)
    order = {name: value for name, value in sample_order(spec).items() if name in saved_order}
    reordered = [f"the sample order may differ from the checkpoint's: --{d}" for d in differences(saved_order, order)]
    saved = replace(saved, notes=saved.notes + reordered)
    if not takes_optimizer(spec, folder):
        iteration = 0 if folder.name == RELEASE else saved.progress.iteration
        progress = replace(saved.progress, iteration=iteration, optimizer_steps=0, scheduled_samples=0)
        return replace(saved, progress=progress, schedule=spec.schedule, moments=False)
    if settings.schedule_from == "both" and (different := differences(asdict(saved.schedule), asdict(spec.schedule))):
        raise InputError(
            f"{folder} has another learning-rate schedule: {'; '.join(different)}. "
            "Choose with --override-opt-param-scheduler or --use-checkpoint-opt-param-scheduler"
        )
    return saved if settings.schedule_from == "checkpoint" else replace(saved, schedule=spec.schedule)
