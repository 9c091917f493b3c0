"""What the probe needs to know of a subject. Supporting another trainer means writing one of these."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.config.terms import Owner
from reftrain.probe.digest import Rows, Shard
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.mxfp8 import E4M3, Blocks, Quantized


class Recipe(Protocol):
    """How a weight becomes FP8."""

    @property
    def band(self) -> int:
        """So many rows can be quantized without seeing any others."""

    def quantize(self, values: Tensor) -> Quantized: ...

    def dequantize(self, blocks: Blocks) -> Tensor: ...


@dataclass(frozen=True)
class MXFP8:
    backend: Backend
    band: int = BLOCK

    def quantize(self, values: Tensor) -> Quantized:
        return self.backend.quantize(values, E4M3)

    def dequantize(self, blocks: Blocks) -> Tensor:
        return self.backend.dequantize(blocks)


@dataclass(frozen=True)
class WeightFormat:
    dtype: torch.dtype  # a master is rounded to this first
    recipe: Recipe | None = None


class Adapter(Protocol):
    """A tensor has the same name on every rank that holds a part of it, and in every mode."""

    @property
    def rank(self) -> int: ...

    def exchange(self, value: object) -> list[Any]:
        """Every rank's value, by rank. It must not finish any of the trainer's own collectives."""

    def progress(self) -> dict[str, int]:
        """The counters that a checkpoint must keep. "iteration" is one."""

    def held(self) -> dict[Owner, list[Tensor]]:
        """What this rank keeps on its device between phases."""

    def state(self) -> list[Shard]:
        """This rank's part of all that a checkpoint must keep: masters, moments and the expert bias."""

    def masters(self) -> list[Shard]:
        """This rank's part, named as the weights are."""

    def replicated(self) -> list[Rows]:
        """What has no master, and must be the same on every rank that holds it."""

    def format_of(self, weight: str) -> WeightFormat | None:
        """None if this rank's model has no such weight."""
