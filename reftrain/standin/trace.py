"""The real trainer on fake tensors: every shape and lifetime, no values, and no memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata

from reftrain.config.spec import Spec
from reftrain.measure.live_bytes import LiveBytesMeter
from reftrain.measure.phases import PhaseMemory
from reftrain.measure.recorder import memory_record
from reftrain.record import Record
from reftrain.standin.arms import shortened
from reftrain.standin.peers import BalancedPeers, balanced_rows, world_of_one
from reftrain.train.checkpoint import chunk_of
from reftrain.train.manifest import Progress, Resume
from reftrain.train.state import Piece
from reftrain.train.trainer import Trainer


class _NoFiles(dcp.FileSystemReader):
    """Holds exactly the pieces that are wanted. Reading one is a copy from the host, which takes no device memory."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__(".")
        self._tensors: dict[str, Any] = {}
        for piece in pieces:
            empty = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(piece.shape), [])
            self._tensors.setdefault(piece.name, empty).chunks.append(chunk_of(piece))

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata(self._tensors, storage_data={})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> "torch.futures.Future[None]":
        for item in plan.items:
            planner.commit_tensor(item, planner.resolve_tensor(item))
        return super().read_data(replace(plan, items=[]), planner)


class _TracedTrainer(Trainer):
    """Fake tensors say that they are on the CPU, but stand for a GPU's."""

    def _fp32_attention(self) -> bool:
        return False

    def _fill_masters(self) -> None:
        pass  # on a GPU, copies from the host

    def _reader(self, folder: Path, pieces: Sequence[Piece]) -> dcp.StorageReader:
        return _NoFiles(pieces)


def trace(spec: Spec, rank: int, *, resumed: bool) -> Record:
    """One rank's memory in build, load, a first step, a steady step and evaluation, with balanced routing."""
    spec = shortened(replace(spec, precision=replace(spec.precision, backend="torch")), steps=2)
    rows = balanced_rows(spec)
    world = world_of_one(spec, rank, torch.device("cpu"), lambda place, size: BalancedPeers(None, place, size, rows))
    # With no values, a checkpoint from before the first step is as good as any.
    resume = Resume(Path(), Progress(), spec.schedule, moments=True, notes=[]) if resumed else None
    with FakeTensorMode(), LiveBytesMeter() as meter:
        memory = PhaseMemory(meter)
        trainer = _TracedTrainer(spec, world, resume, [memory])
        trainer.run()
    return memory_record(trainer, memory, "traced")
