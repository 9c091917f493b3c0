"""Transformer Engine's FP8 tensors, read as plain bytes and scales. Nothing here calls that library."""

from typing import Any

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.probe.adapter import MXFP8, Recipe
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.mxfp8 import E4M3, Blocks, Quantized

_TILE = 128
_PARTS = ("_data", "_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv", "_transpose")


class Blockwise:
    """One fp32 scale, a power of two, for each tile of 128 x 128. Scales are given row by row, as MXFP8's are."""

    band = _TILE

    def quantize(self, values: Tensor) -> Quantized:
        rows, columns = values.shape
        padded = torch.nn.functional.pad(values.float(), (0, -columns % _TILE, 0, -rows % _TILE))
        largest = padded.unflatten(0, (-1, _TILE)).unflatten(2, (-1, _TILE)).abs().amax((1, 3))
        exponent_bits = (E4M3.largest / largest).view(torch.int32) & 0x7F800000
        scales = 1 / exponent_bits.view(torch.float32).masked_fill(largest == 0, 1.0)
        scales = scales.repeat_interleave(_TILE, 0)[:rows]
        data = (values.float() / scales.repeat_interleave(_TILE, 1)[:, :columns]).to(E4M3.dtype)
        return Quantized(Blocks(data, scales), Blocks(data, scales))

    def dequantize(self, blocks: Blocks) -> Tensor:
        return blocks.data.float() * blocks.scales.repeat_interleave(_TILE, 1)[:, : blocks.data.shape[1]]


# The scales of the other recipes depend on a whole tensor, or on its history.
RECIPES: dict[str, Recipe] = {"mxfp8": MXFP8(Backend()), "blockwise": Blockwise()}


def is_quantized(tensor: object) -> bool:
    return hasattr(tensor, "_rowwise_data") or hasattr(tensor, "_fp8_dtype")


def parts_of(quantized: object) -> list[Tensor]:
    parts = (getattr(quantized, name, None) for name in _PARTS)
    return [part for part in parts if part is not None]


def blocks_of(quantized: Any, way: str, shape: tuple[int, int], recipe: Recipe) -> Blocks | None:
    """The "rowwise" or "columnwise" orientation, without the padding of its scales. None if it is not held."""
    data, scales = getattr(quantized, f"_{way}_data"), getattr(quantized, f"_{way}_scale_inv")
    if data is None:
        return None
    rows, columns = shape
    if isinstance(recipe, Blockwise):
        if way == "columnwise":
            data, scales = data.T, scales.T
        scales = scales[:, : -(-columns // _TILE)].repeat_interleave(_TILE, 0)[:rows]
    else:
        if getattr(quantized, "_with_gemm_swizzled_scales", False):
            raise NotImplementedError("its scales are swizzled for the GEMM")
        scales = scales[:rows, : columns // BLOCK] if way == "rowwise" else scales[: rows // BLOCK, :columns]
    return Blocks(data.reshape(shape).contiguous().view(E4M3.dtype), scales.contiguous())
