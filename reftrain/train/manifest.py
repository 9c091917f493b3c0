"""Finding a checkpoint, and the small JSON file that describes it. Imports no torch."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from reftrain.config.spec import ModelSpec, ScheduleSpec, Spec
from reftrain.errors import InputError
from reftrain.files import read_json_object, read_text, write_text
from reftrain.model.parameters import parameters

FORMAT = 1
TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "reftrain.json"


@dataclass
class Progress:
    iteration: int = 0
    optimizer_steps: int = 0
    scheduled_samples: int = 0  # the schedule's position, which starts again with the optimizer
    consumed_samples: int = 0
    consumed_validation_samples: int = 0


@dataclass(frozen=True)
class Resume:
    """What a run takes from a checkpoint besides its tensors."""

    folder: Path
    progress: Progress
    schedule: ScheduleSpec
    moments: bool
    notes: list[str]


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def _shapes(model: ModelSpec) -> dict[str, list[int]]:
    shapes = {parameter.name: list(parameter.shape) for parameter in parameters(model)}
    if model.moe and model.moe.bias_rate is not None:
        shapes["expert_bias"] = [model.layers, model.moe.experts]
    return shapes


def _attention(model: ModelSpec) -> dict[str, int]:
    """Sizes that change what the rows mean without always changing a shape."""
    return {
        "num-attention-heads": model.heads,
        "num-query-groups": model.kv_groups,
        "kv-channels": model.head_dim,
    }


def _sample_order(spec: Spec) -> dict[str, Any]:
    data = spec.data
    corpus = {"data-path": data.path and Path(data.path).name, "split": ",".join(f"{share:g}" for share in data.split)}
    return {"seed": spec.seed, "seq-length": data.seq_length, "train-samples": data.train_samples, **corpus}


def write_manifest(folder: Path, spec: Spec, progress: Progress, schedule: ScheduleSpec) -> None:
    manifest = {
        "format": FORMAT,
        "progress": asdict(progress),
        "schedule": asdict(schedule),
        "sample_order": _sample_order(spec),
        "attention": _attention(spec.model),
        "shapes": _shapes(spec.model),
    }
    write_text(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")


def check_save_folder(spec: Spec, resume: Resume | None) -> list[str]:
    """A launch script's --save may well be where Megatron keeps the real run. Returns notes."""
    if spec.checkpoint.save is None:
        return []
    root = Path(spec.checkpoint.save)
    folders = sorted([*root.glob("iter_" + "[0-9]" * 7), *root.glob("release")])
    for folder in folders:
        if not (folder / MANIFEST).exists():
            raise InputError(f"--save {root} holds {folder.name}, which reftrain did not write: choose another")
    if folders and read_json_object(folders[-1] / MANIFEST).get("shapes") != _shapes(spec.model):
        raise InputError(f"--save {root} holds another model's checkpoints: choose another")
    if not folders or (resume and resume.folder.resolve() == folders[-1].resolve() and resume.progress.iteration):
        return []
    return [f"{root} holds checkpoints up to {folders[-1].name}; this run's will replace those of the same name"]


def _find(spec: Spec) -> Path | None:
    settings = spec.checkpoint
    if settings.load is None:
        return None
    root = Path(settings.load)
    if settings.load_step:
        return iteration_folder(root, settings.load_step)
    if not (root / TRACKER).exists():
        if settings.save and root.resolve() == Path(settings.save).resolve():
            return None  # the first run of a job that resumes itself
        raise InputError(f"--load {root}: no checkpoint there ({TRACKER} is missing). --without load starts afresh")
    latest = read_text(root / TRACKER).strip()
    if not latest.isdecimal():
        raise InputError(f"{root / TRACKER} should hold an iteration number, not {latest[:40]!r}")
    return iteration_folder(root, int(latest))


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    names = (name for name in wanted | saved if saved.get(name) != wanted.get(name))
    return [f"{name} is {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here" for name in names]


def plan_resume(spec: Spec) -> Resume | None:
    """Check that the checkpoint fits this run. None means that the run starts from scratch."""
    if (folder := _find(spec)) is None:
        return None
    if not (folder / MANIFEST).exists():
        problem = f"has no {MANIFEST}, so reftrain did not write it" if folder.exists() else "does not exist"
        raise InputError(f"--load: {folder} {problem}")
    manifest = read_json_object(folder / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise InputError(f"{folder} has checkpoint format {manifest.get('format')}; this release reads {FORMAT}")
    try:
        progress, schedule = Progress(**manifest["progress"]), ScheduleSpec(**manifest["schedule"])
        saved_model = manifest["shapes"] | manifest["attention"]
        reordered = _differences(manifest["sample_order"], _sample_order(spec))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    if different := _differences(saved_model, _shapes(spec.model) | _attention(spec.model)):
        raise InputError(f"{folder} is another model's checkpoint: {different[0]}")

    settings = spec.checkpoint
    if settings.finetune:
        return Resume(folder, Progress(), spec.schedule, moments=False, notes=[])
    notes = [f"the sample order may differ from the checkpoint's: --{text}" for text in reordered]
    if not settings.load_optimizer:
        return Resume(folder, replace(progress, optimizer_steps=0, scheduled_samples=0), spec.schedule, False, notes)
    if settings.schedule_from == "both" and (different := _differences(asdict(schedule), asdict(spec.schedule))):
        raise InputError(
            f"{folder} has another learning-rate schedule: {'; '.join(different)}. "
            "Choose with --override-opt-param-scheduler or --use-checkpoint-opt-param-scheduler"
        )
    schedule = schedule if settings.schedule_from == "checkpoint" else spec.schedule
    return Resume(folder, progress, schedule, moments=True, notes=notes)
