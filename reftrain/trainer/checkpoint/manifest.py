"""The small JSON file that describes one of our checkpoints. Imports no torch."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reftrain.config.spec import ScheduleSpec, Spec
from reftrain.errors import InputError
from reftrain.files import read_json_object, write_text
from reftrain.trainer.checkpoint.archive import MISMATCH
from reftrain.trainer.checkpoint.folders import TRACKER, checkpoint_folders
from reftrain.trainer.checkpoint.index import INDEX, read_index
from reftrain.trainer.checkpoint.resume import (
    Progress,
    Resume,
    apply_flags,
    attention_sizes,
    differences,
    sample_order,
    tensor_shapes,
)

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
