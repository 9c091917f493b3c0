"""What the probe needs to know of a subject. Supporting another trainer means writing one of these."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.config.terms import Owner
from reftrain.probe import scaling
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
class Blockwise:
    """One fp32 scale for each square tile. Scales are given row by row, as MXFP8's are."""

    power_of_two: bool
    band: int = scaling.TILE

    def quantize(self, values: Tensor) -> Quantized:
        tile = (self.band, self.band)
        data, scales = scaling.quantize_tiles(values, tile, E4M3.dtype, power_of_two=self.power_of_two)
        blocks = Blocks(data, scales.repeat_interleave(self.band, 0)[: len(data)])
        return Quantized(blocks, blocks)

    def dequantize(self, blocks: Blocks) -> Tensor:
        return blocks.data.float() * scaling.for_each_element(blocks.scales, (1, self.band), blocks.data.shape)


@dataclass(frozen=True)
class PerTensor:
    """One scale for a whole weight, so no rank can quantize its own masters without the others."""

    delayed: bool
    power_of_two: bool = False

    def quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The elements and the inverse scale, by the values' own amax."""
        scale = scaling.scale_for(scaling.magnitudes(values).max(), E4M3.largest, power_of_two=self.power_of_two)
        return scaling.cast(values, scale, E4M3.dtype), scale.reciprocal().view(1)

    def scales(self, amax: float, inverse: Tensor) -> Tensor:
        """Those that a weight may have been cast with, if its masters have this amax and it holds this inverse scale.

        A delayed scale comes from earlier steps, so the weight's own is taken. Two scales can have one inverse.
        """
        if not self.delayed:
            return scaling.scale_for(torch.tensor([amax]), E4M3.largest, power_of_two=self.power_of_two)
        near = (inverse.reciprocal().view(torch.int32) + torch.tensor([0, -1, 1], dtype=torch.int32)).view(
            torch.float32
        )
        exact = near[near.reciprocal() == inverse]
        return exact if len(exact) else near[:1]


@dataclass(frozen=True)
class WeightFormat:
    dtype: torch.dtype  # a master is rounded to this first
    recipe: Recipe | None = None
    per_tensor: PerTensor | None = None  # in place of a recipe that works band by band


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
