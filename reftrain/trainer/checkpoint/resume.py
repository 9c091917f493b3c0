"""What a run takes from a checkpoint, whoever wrote it, and the manifest in which ours say that. Imports no torch."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from reftrain.config.spec import ModelSpec, ScheduleSpec, Spec
from reftrain.errors import InputError
from reftrain.files import read_json_object, write_text
from reftrain.trainer.checkpoint.archive import MISMATCH
from reftrain.trainer.checkpoint.folders import RELEASE, TRACKER, checkpoint_folders
from reftrain.trainer.checkpoint.index import INDEX, Chunk, read_index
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
    # Under the names of `buckets.Piece`, and in their coordinates.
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


FORMAT = 1
MANIFEST = "reftrain.json"


def _checksum(manifest: dict[str, Any]) -> int:
    """Of the values and not of the text, which may have gained other line endings on its way."""
    values = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def write_manifest(folder: Path, spec: Spec, progress: Progress, schedule: ScheduleSpec) -> None:
    """It vouches for itself and for the index, and the index for every stored byte."""
    manifest = {
        "format": FORMAT,
        "progress": asdict(progress),
        "schedule": asdict(schedule),
        "sample_order": sample_order(spec),
        "attention": attention_sizes(spec.model),
        "shapes": tensor_shapes(spec.model),
        "metadata_crc32": zlib.crc32((folder / INDEX).read_bytes()),
    }
    write_text(folder / MANIFEST, json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1) + "\n")


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json_object(path)
    if manifest.get("format") != FORMAT:
        raise InputError(f"{path} has checkpoint format {manifest.get('format')!r}; this release reads {FORMAT}")
    # A manifest has both checksums or neither, so a damaged key cannot turn them off.
    if manifest.keys() & {"crc32", "metadata_crc32"} and manifest.get("crc32") != _checksum(manifest):
        raise InputError(f"cannot read {path}: {MISMATCH}")
    return manifest


def plan_resume(spec: Spec, folder: Path) -> Resume:
    """Check that the checkpoint fits this run."""
    manifest = _read_manifest(folder)
    try:
        progress, schedule = Progress(**manifest["progress"]), ScheduleSpec(**manifest["schedule"])
        saved_model, order = manifest["shapes"] | manifest["attention"], dict(manifest["sample_order"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    if different := differences(saved_model, tensor_shapes(spec.model) | attention_sizes(spec.model)):
        raise InputError(f"{folder} is another model's checkpoint: {different[0]}")
    chunks = {
        name: stored.chunks for name, stored in read_index(folder, manifest.get("metadata_crc32")).tensors.items()
    }
    notes, newest = [], max(checkpoint_folders(folder.parent), default=folder)
    if newest.name > folder.name and not spec.checkpoint.load_step:
        notes.append(f"{TRACKER} names {folder.name}, though there is also {newest.name}: --ckpt-step chooses")
    return apply_flags(spec, Resume(folder, progress, schedule, True, notes, chunks), order)


def check_save_folder(spec: Spec, resume: Resume | None) -> list[str]:
    """A launch script's --save may well be where Megatron keeps the real run. Returns notes."""
    if spec.checkpoint.save is None:
        return []
    root = Path(spec.checkpoint.save)
    folders = checkpoint_folders(root)
    for folder in folders:
        if not (folder / MANIFEST).exists():
            raise InputError(f"--save {root} holds {folder.name}, which reftrain did not write: choose another")
    # Resuming from this folder proves it, and is how to get past a newest checkpoint that is damaged.
    continued = resume and resume.folder.parent.resolve() == root.resolve()
    if (
        folders
        and not continued
        and read_json_object(folders[-1] / MANIFEST).get("shapes") != tensor_shapes(spec.model)
    ):
        raise InputError(f"--save {root} holds another model's checkpoints: choose another")
    if not folders or (resume and resume.folder.resolve() == folders[-1].resolve() and resume.progress.iteration):
        return []
    return [f"{root} holds checkpoints up to {folders[-1].name}; this run's will replace those of the same name"]
