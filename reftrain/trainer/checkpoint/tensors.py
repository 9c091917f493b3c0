"""Saving through torch.distributed.checkpoint, and loading into the live shards.

Tensors are stored at their whole shapes, so any layout can read any other's. Only masters are stored, never
weights: every mode and recipe rebuilds its weights from them. Loading copies a small window at a time from
the host into the live shards, so the device never holds a second copy of anything.
"""

import copyreg
import os
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from traceback import FrameSummary
from typing import IO, Any, BinaryIO, cast

import torch
import torch.distributed.checkpoint as dcp
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from reftrain.config.spec import ScheduleSpec, Spec
from reftrain.errors import InputError, RunError
from reftrain.trainer.checkpoint.folders import iteration_folder, publish, tidy
from reftrain.trainer.checkpoint.index import Box, Chunk, read_regions
from reftrain.trainer.checkpoint.resume import Progress, write_manifest
from reftrain.trainer.parallel.buckets import Piece
from reftrain.trainer.parallel.group import Group

# torch tells the other ranks why a save failed by pickling the stack. From Python 3.13 a frame holds its code
# object, which cannot be pickled, and torch 2.8 does not drop it.
copyreg.pickle(FrameSummary, lambda frame: (FrameSummary, (frame.filename, frame.lineno, frame.name)))


def load(folder: Path, chunks: Mapping[str, Sequence[Chunk]], pieces: Sequence[Piece]) -> None:
    """Each rank reads, and so verifies, its own pieces alone."""
    by_tensor: dict[str, list[Piece]] = {}
    for piece in pieces:
        by_tensor.setdefault(piece.name, []).append(piece)
    for name, parts in by_tensor.items():
        wanted = [Box(part.offsets, tuple(part.values.shape)) for part in parts]
        try:
            for number, where, values in read_regions(chunks.get(name, ()), wanted):
                parts[number].values[where].copy_(torch.from_numpy(values))
        except ValueError as error:
            raise InputError(f"cannot load {name} from {folder}: {error}") from error


def _chunk_of(piece: Piece) -> ChunkStorageMetadata:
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
                tensor_data=TensorWriteData(_chunk_of(piece), properties, torch.Size(piece.shape)),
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


class _Checksummed:
    """Passes bytes on to a file, and sums them on the way."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.crc32 = file, 0
        self.failure: OSError | None = None

    def write(self, data: bytes) -> int:
        if self.failure is None:
            self.crc32 = zlib.crc32(data, self.crc32)
            try:
                self._file.write(data)
            except OSError as error:
                self.failure = error  # raised inside torch.save, a full disk would read "unexpected pos"
        return len(data)

    def flush(self) -> None:
        pass


class _Writer(dcp.FileSystemWriter):
    """Writes what torch's would, and leaves a checksum beside each piece's place in the index."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> "torch.futures.Future[list[WriteResult]]":
        name, results = f"{plan.storage_data.prefix}0.distcp", []
        with Path(self.path, name).open("wb") as file:
            for item in plan.items:
                offset, stream = file.tell(), _Checksummed(file)
                torch.save(planner.resolve_data(item), cast(IO[bytes], stream))
                if stream.failure:
                    raise stream.failure
                place = _StorageInfo(name, offset, file.tell() - offset)
                vars(place)["crc32"] = stream.crc32
                results.append(WriteResult(item.index, place.length, place))
            file.flush()
            os.fsync(file.fileno())
        written = torch.futures.Future[list[WriteResult]]()
        written.set_result(results)
        return written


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
        except OSError as error:
            raise RunError(f"cannot save to {self._spec.checkpoint.save}: {error}") from error

    def _write(self, root: Path, planner: _SavePlanner, progress: Progress, schedule: ScheduleSpec) -> int:
        partial, handle = iteration_folder(root, progress.iteration).with_suffix(".partial"), self._group.handle
        if leads := self._group.rank == 0:
            tidy(root)
        self._group.barrier()
        failure: BaseException | None = None
        try:
            dcp.save({}, storage_writer=_Writer(partial), planner=planner, process_group=handle, no_dist=handle is None)
        except dcp.CheckpointException as error:  # which all ranks get together
            failure = next(iter(error.failures.values()))[0]
        if leads:
            try:
                if not failure:
                    write_manifest(partial, self._spec, progress, schedule)
                    publish(partial, progress.iteration)
            except OSError as error:
                failure = error
            tidy(root)  # after a failure too, which gives a full disk its room back
        # No rank calls it saved, or stops the job, before the first has finished.
        if cause := self._group.gather_objects(failure and (str(failure) or repr(failure)))[0]:
            raise RunError(f"cannot save to {root}: {cause}") from failure
        return progress.iteration
