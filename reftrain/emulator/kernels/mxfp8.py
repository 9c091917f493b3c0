"""Transformer Engine's MXFP8 tensors, as its extension makes, reads and writes them.

Scales are never swizzled for the GEMM, whatever the quantizer would prefer, and each tensor says so.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reftrain.emulator.kernels.base import as_matrix, require_for_values
from reftrain.emulator.kernels.formats import ORIENTATIONS, SWIZZLED, Buffer, Format
from reftrain.emulator.refusal import require
from reftrain.trainer.kernels.plain.quantizer import dequantize, quantize_blocks
from reftrain.trainer.mxfp8 import ELEMENTS, Blocks

BLOCK = 32
_ELEMENTS = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _buffer_shapes(shape: Sequence[int], orientation: str) -> dict[str, Sequence[int]]:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if rows % BLOCK or columns % BLOCK:
        raise RuntimeError(f"MXFP8 requires tensor dims that are divisible by {BLOCK} (got shape={tuple(shape)})")
    if orientation == "rowwise":
        scales = (_round_up(rows, 128), _round_up(columns // BLOCK, 4))
    else:
        scales = (_round_up(rows // BLOCK, 4), _round_up(columns, 128))
    return {f"{orientation}_data": shape, f"{orientation}_scale_inv": scales}


def _check(quantizer: Any) -> None:
    require(quantizer.dtype.name in _ELEMENTS, f"MXFP8 with elements of {quantizer.dtype.name}")
    require_for_values(not getattr(quantizer, "with_2d_quantization", False), "MXFP8 with two-dimensional blocks")


def _blocks(tensor: Any, orientation: str) -> Blocks | None:
    """A view of one orientation, without the scales' padding."""
    data = getattr(tensor, f"_{orientation}_data")
    if data is None:
        return None
    require(not getattr(tensor, SWIZZLED, False), "MXFP8 scales that are swizzled for the GEMM")
    data = as_matrix(data).view(_ELEMENTS[tensor._fp8_dtype.name])
    rows, columns = data.shape
    scales = getattr(tensor, f"_{orientation}_scale_inv")
    padded = _buffer_shapes(data.shape, orientation)[f"{orientation}_scale_inv"]
    if data.numel() and scales.shape != padded:
        raise RuntimeError(f"MXFP8 {orientation} scales have the shape {tuple(scales.shape)}, not {padded}")
    if orientation == "rowwise":
        return Blocks(data, scales[:rows, : columns // BLOCK])
    return Blocks(data, scales[: rows // BLOCK, :columns])


class Mxfp8(Format):
    module, tensor_class = "mxfp8_tensor", "MXFP8Tensor"

    def buffers(self, quantizer: Any, shape: Sequence[int]) -> dict[str, Buffer]:
        _check(quantizer)
        return {
            name: Buffer(size, wanted=getattr(quantizer, f"{orientation}_usage"))
            for orientation in ORIENTATIONS
            for name, size in _buffer_shapes(shape, orientation).items()
        }

    def data(self, tensor: Any) -> Tensor:
        data: Tensor | None = tensor._columnwise_data if tensor._rowwise_data is None else tensor._rowwise_data
        if data is None:
            raise RuntimeError("MXFP8Tensor has no data.")
        return data

    def read(self, tensor: Any, rowwise: bool | None) -> Tensor:
        if rowwise is None:
            rowwise = tensor._rowwise_data is not None
        orientation = "rowwise" if rowwise else "columnwise"
        blocks = _blocks(tensor, orientation)
        if blocks is None:
            raise RuntimeError(f"an MXFP8 operand is missing its {orientation} data")
        values = torch.empty(blocks.data.shape)
        dequantize(blocks.data, blocks.scales, values)
        return values

    def write(self, tensor: Any, values: Tensor) -> None:
        for orientation in ORIENTATIONS:
            blocks = _blocks(tensor, orientation)
            if blocks is not None and values.numel():
                quantize_blocks(values.float().reshape(blocks.data.shape), blocks, ELEMENTS[blocks.data.dtype])
