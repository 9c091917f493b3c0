"""Listeners that the tests put inside the ranks, and the readers of what they leave behind."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reftrain import matmul
from reftrain.record import PhaseName, Step
from reftrain.train.events import Listener
from reftrain.train.state import pieces_of
from reftrain.train.trainer import Trainer

_COLLECTIVES = {
    "reduce": ("reduce_scatter_single", "reduce_scatter_tensor", "reduce"),
    "gather": ("all_gather_single", "all_gather_into_tensor", "broadcast"),
}


@dataclass
class Collective:
    kind: str
    dtype: str
    gemms_before_wait: int | None = None  # None if it was never awaited


class Timeline(Listener):
    """Watches torch.distributed itself, and counts the GEMMs that run while each collective is in flight."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._gemms = folder, 0
        self._collectives: list[Collective] = []
        for name in ("forward", "input_grad"):
            setattr(matmul, name, self._counted(getattr(matmul, name)))
        for kind, names in _COLLECTIVES.items():
            for name in filter(lambda name: hasattr(dist, name), names):
                setattr(dist, name, self._watched(kind, getattr(dist, name)))

    def _counted(self, gemm: Callable[..., None]) -> Callable[..., None]:
        def counted(*arguments: Any) -> None:
            self._gemms += 1
            gemm(*arguments)

        return counted

    def _watched(self, kind: str, start: Callable[..., Any]) -> Callable[..., Any]:
        def watched(tensor: Tensor, *arguments: Any, **options: Any) -> "_WatchedWork":
            collective, started = Collective(kind, str(tensor.dtype).removeprefix("torch.")), self._gemms
            self._collectives.append(collective)

            def awaited() -> None:
                collective.gemms_before_wait = self._gemms - started

            return _WatchedWork(start(tensor, *arguments, **options), awaited)

        return watched

    def finished(self, trainer: Trainer) -> None:
        path = self._folder / f"collectives{trainer.world.rank}.json"
        path.write_text(json.dumps([vars(collective) for collective in self._collectives]))


@dataclass(frozen=True)
class _WatchedWork:
    work: Any
    awaited: Callable[[], None]

    def wait(self) -> None:
        self.awaited()
        self.work.wait()


def read_collectives(folder: Path, rank: int) -> list[Collective]:
    return [Collective(**fields) for fields in json.loads((folder / f"collectives{rank}.json").read_text())]


class FirstStep(Listener):
    """Keeps the first step's gradients, and the masters before and after it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._done = folder, False
        self._pieces: list[tuple[str, tuple[int, ...], tuple[int, ...], Tensor]] = []

    def _keep(self, trainer: Trainer, prefix: str, attribute: str) -> None:
        for bucket in [] if self._done else trainer.buckets:
            for piece in pieces_of(prefix, bucket.layout, getattr(bucket, attribute)):
                self._pieces.append((piece.name, piece.shape, piece.offsets, piece.values.to("cpu", copy=True)))

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        if name == "step":
            self._keep(trainer, "before", "master")

    def gradients_ready(self, trainer: Trainer) -> None:
        self._keep(trainer, "grad", "grad_shard")

    def stepped(self, trainer: Trainer, step: Step) -> None:
        self._keep(trainer, "after", "master")
        self._done = True

    def finished(self, trainer: Trainer) -> None:
        torch.save(self._pieces, self._folder / f"first-step{trainer.world.rank}.pt")


def read_first_step(folder: Path) -> dict[str, dict[str, Tensor]]:
    """Whole tensors by name, under "before", "grad" and "after". What no rank owned is NaN."""
    found: dict[str, dict[str, Tensor]] = {"before": {}, "grad": {}, "after": {}}
    for path in folder.glob("first-step*.pt"):
        for name, shape, offsets, values in torch.load(path, weights_only=True):
            prefix, _, parameter = name.partition(".")
            whole = found[prefix].setdefault(parameter, torch.full(shape, torch.nan))
            whole[tuple(slice(at, at + size) for at, size in zip(offsets, values.shape, strict=True))] = values
    return found
