"""MXFP8 as it is stored: one byte an element, and one power-of-two scale byte for every 32 of them.

Blocks must run along the axis that a GEMM sums over. A matrix that is used both as it is and transposed
therefore exists in two orientations, each made from the unquantized values.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK


@dataclass(frozen=True)
class Element:
    """An 8-bit float whose largest value is 1.75 x 2^top_exponent."""

    dtype: torch.dtype
    top_exponent: int

    @property
    def largest(self) -> float:
        return 1.75 * 2.0**self.top_exponent


E4M3 = Element(torch.float8_e4m3fn, top_exponent=8)
E5M2 = Element(torch.float8_e5m2, top_exponent=15)
ELEMENTS = {"e4m3": E4M3, "e5m2": E5M2}
ELEMENT_OF_DTYPE = {element.dtype: element for element in ELEMENTS.values()}


@dataclass(frozen=True)
class Blocks:
    """One orientation of an [R, C] matrix. `data` is never transposed; only the scales' shape differs.

    An emulated product multiplies the bf16 values that bytes and scales stand for. So an operand that is used
    at once can be made `dequantized`, with those values as its data, which spares a pass over it.
    """

    data: Tensor  # FP8 [R, C]
    scales: Tensor  # uint8, [R, C / 32] rowwise or [R / 32, C] columnwise

    @classmethod
    def empty(
        cls,
        rows: int,
        columns: int,
        element: Element,
        device: torch.device,
        *,
        rowwise: bool,
        dequantized: bool = False,
    ) -> Self:
        if rows % BLOCK or columns % BLOCK:
            raise ValueError(f"MXFP8 needs both sizes to be multiples of {BLOCK}, not {rows} x {columns}")
        scales = (rows, columns // BLOCK) if rowwise else (rows // BLOCK, columns)
        return cls(
            torch.empty(rows, columns, dtype=torch.bfloat16 if dequantized else element.dtype, device=device),
            torch.empty(scales, dtype=torch.uint8, device=device),
        )

    @property
    def rowwise(self) -> bool:
        return self.scales.shape[1] != self.data.shape[1]

    @property
    def dequantized(self) -> bool:
        return self.data.dtype == torch.bfloat16

    def __getitem__(self, rows: slice) -> "Blocks":
        """A view of whole bands."""
        step = 1 if self.rowwise else BLOCK
        return Blocks(self.data[rows], self.scales[rows.start // step : rows.stop // step])


@dataclass(frozen=True)
class Quantized:
    """Both orientations of a matrix."""

    rowwise: Blocks
    columnwise: Blocks

    @classmethod
    def empty(cls, rows: int, columns: int, element: Element, device: torch.device) -> Self:
        return cls(*(Blocks.empty(rows, columns, element, device, rowwise=way) for way in (True, False)))

    def __getitem__(self, rows: slice) -> "Quantized":
        return Quantized(self.rowwise[rows], self.columnwise[rows])

    def orientations(self) -> tuple[Blocks, Blocks]:
        return self.rowwise, self.columnwise

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.rowwise.data, self.rowwise.scales, self.columnwise.data, self.columnwise.scales
