"""Saving and loading through torch.distributed.checkpoint.

Tensors are stored at their whole shapes, so any layout can read any other's. Only masters are stored, never
weights: every mode and recipe rebuilds its weights from them. Loading copies one stored piece at a time
from the host into the live shards, so the device never holds a second copy of anything.
"""

import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from reftrain.config.spec import ScheduleSpec, Spec
from reftrain.errors import InputError, RunError
from reftrain.files import write_text
from reftrain.parallel.group import Group
from reftrain.train.manifest import TRACKER, Progress, iteration_folder, write_manifest
from reftrain.train.state import Piece


def chunk_of(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Sequence[Piece], on_host: Sequence[NDArray[Any]]) -> None:
        super().__init__()
        self._pieces = pieces
        self._arrays = {(piece.name, piece.offsets): array for piece, array in zip(pieces, on_host, strict=True)}

    def create_local_plan(self) -> dcp.SavePlan:
        properties = TensorProperties(torch.float32)
        items = [
            dcp.WriteItem(
                MetadataIndex(piece.name, piece.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk_of(piece), properties, torch.Size(piece.shape)),
            )
            for piece in self._pieces
        ]
        return replace(super().create_local_plan(), items=items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        # An array's storage is exactly its own bytes. Handed a view of a shard, the writer would clone it.
        return torch.from_numpy(self._arrays[write_item.index.fqn, tuple(write_item.index.offset or ())])


class _OwnShardSavePlanner(_SavePlanner):
    """For a rank whose peers are stand-ins. It skips torch's check that the pieces fill each tensor."""

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return create_default_global_save_plan(all_plans)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self._pieces = {(piece.name, piece.offsets): piece for piece in pieces}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for piece in self._pieces.values():
            stored = self.metadata.state_dict_metadata.get(piece.name)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != piece.shape:
                raise ValueError(f"it has no tensor {piece.name} of shape {list(piece.shape)}")
            reads = create_read_items_for_chunk_list(piece.name, stored, [chunk_of(piece)])
            if sum(read.lengths.numel() for read in reads) != piece.values.numel():
                raise ValueError(f"part of {piece.name} is missing")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn, tuple(index.offset or ())].values


class _OneAtATimeReader(dcp.FileSystemReader):
    """torch's reader keeps each piece until it has read the next, which doubles the load's peak."""

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> "torch.futures.Future[None]":
        for item in plan.items:
            try:
                super().read_data(replace(plan, items=[item]), planner).wait()
            except Exception as error:
                file = self.storage_data[item.storage_index].relative_path
                raise ValueError(f"cannot read {item.storage_index.fqn} from {file}: {error}") from error
        return super().read_data(replace(plan, items=[]), planner)


def _first_cause(error: BaseException) -> BaseException:
    if isinstance(error, dcp.CheckpointException):
        return next(iter(error.failures.values()))[0]
    return error


def open_reader(folder: Path) -> dcp.StorageReader:
    reader = _OneAtATimeReader(folder)
    try:
        reader.read_metadata()
    except Exception as error:
        raise InputError(f"cannot read {folder / '.metadata'}: {error}") from error
    return reader


def load(folder: Path, reader: dcp.StorageReader, pieces: Sequence[Piece]) -> None:
    """Each rank reads alone. Planning together would leave pickled plans with gloo's thread, to die when it pleases."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load({}, storage_reader=reader, planner=_LoadPlanner(pieces), no_dist=True)
    except dcp.CheckpointException as error:
        raise InputError(f"cannot load {folder}: {_first_cause(error)}") from error


class Saver:
    """Writes checkpoints from a thread, one at a time. A checkpoint gets its name only once it is whole."""

    def __init__(self, spec: Spec, group: Group) -> None:
        self._spec, self._group = spec, group
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[int] | None = None

    def start(self, root: Path, pieces: Sequence[Piece], progress: Progress, schedule: ScheduleSpec) -> None:
        assert self._writing is None, "the previous save was not finished"
        # On a GPU this is already a copy. On a CPU it is a view, which training must not be able to change.
        on_host = [piece.values.numpy(force=True) for piece in pieces]
        if self._spec.checkpoint.asynchronous and all(piece.values.is_cpu for piece in pieces):
            on_host = [array.copy() for array in on_host]
        planner = (_OwnShardSavePlanner if self._group.handle is None else _SavePlanner)(pieces, on_host)
        self._writing = self._thread.submit(self._write, root, planner, replace(progress), schedule)

    def finish(self, *, wait: bool) -> int | None:
        """The iteration whose checkpoint has just become complete, if there is one."""
        if self._writing is None or not (wait or self._writing.done()):
            return None
        writing, self._writing = self._writing, None
        try:
            return writing.result()
        except (OSError, dcp.CheckpointException) as error:
            raise RunError(f"cannot save to {self._spec.checkpoint.save}: {_first_cause(error)}") from error

    def _write(self, root: Path, planner: _SavePlanner, progress: Progress, schedule: ScheduleSpec) -> int:
        folder = iteration_folder(root, progress.iteration)
        partial, replaced = folder.with_suffix(".partial"), folder.with_suffix(".replaced")
        if self._group.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        self._group.barrier()
        # Without copy-ahead the writer leaves CUDA alone; everything is on the host already.
        writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
        handle = self._group.handle
        dcp.save({}, storage_writer=writer, planner=planner, process_group=handle, no_dist=handle is None)
        if self._group.rank == 0:
            write_manifest(partial, self._spec, progress, schedule)
            if folder.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                folder.rename(replaced)
            partial.rename(folder)
            write_text(root / TRACKER, str(progress.iteration))
            shutil.rmtree(replaced, ignore_errors=True)
        self._group.barrier()  # so that no rank calls it saved, or stops the job, before it is
        return progress.iteration
