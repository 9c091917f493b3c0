"""The quantizer in plain torch. This is the definition that every other backend must match byte for byte."""

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.trainer.kernels.plain.operator import kernel, row_sections
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Element

# Bounds the fp32 temporaries, which are real memory on a GPU.
_ELEMENTS_AT_ONCE = 1 << 20


def _power_of_two(scales: Tensor) -> Tensor:
    """2^(s - 127) from scale bytes: 0 is 2^-127, not zero, and 255 is NaN."""
    return scales.view(torch.float8_e8m0fnu).float()


def _in_blocks(matrix: Tensor, rowwise: bool) -> tuple[Tensor, int]:
    """A view with one more axis, and which axis the blocks run along."""
    return (matrix.unflatten(1, (-1, BLOCK)), 2) if rowwise else (matrix.unflatten(0, (-1, BLOCK)), 1)


def quantize_blocks(values: Tensor, out: Blocks, element: Element) -> None:
    blocks, axis = _in_blocks(values, out.rowwise)
    amax = blocks.abs().nan_to_num_(nan=0.0, posinf=torch.inf).amax(axis, keepdim=True)
    # Transformer Engine rounds amax / largest up to a power of two. 0x600000 is the mantissa of 1.75.
    bits = amax.view(torch.int32)
    scales = ((bits >> 23) - element.top_exponent + ((bits & 0x7FFFFF) > 0x600000)).clamp_(min=0)
    scales = scales.masked_fill_(amax.isinf(), 254).byte()
    # Older torch turns an overflow into NaN rather than saturating, hence the clamp.
    scaled = (blocks * _power_of_two(254 - scales)).clamp_(-element.largest, element.largest)
    codes = scaled.nan_to_num_(nan=torch.nan).to(element.dtype)
    out.data.copy_((codes.float().mul_(_power_of_two(scales)) if out.dequantized else codes).view_as(values))
    out.scales.copy_(scales.squeeze(axis))


def quantize_sections(x: Tensor, outs: list[Blocks], element: Element) -> None:
    for section in row_sections(x, _ELEMENTS_AT_ONCE, BLOCK):
        values = x[section].bfloat16().float()
        for out in outs:
            quantize_blocks(values, out[section], element)


@kernel(writes=("rows", "row_scales", "columns", "column_scales"))
def quantize(x: Tensor, rows: Tensor, row_scales: Tensor, columns: Tensor, column_scales: Tensor, e5m2: bool) -> None:
    quantize_sections(x, [Blocks(rows, row_scales), Blocks(columns, column_scales)], E5M2 if e5m2 else E4M3)


@kernel(writes=("out",))
def dequantize(data: Tensor, scales: Tensor, out: Tensor) -> None:
    for section in row_sections(data, _ELEMENTS_AT_ONCE, BLOCK):
        part = Blocks(data, scales)[section]
        blocks, axis = _in_blocks(part.data.float(), part.rowwise)
        out[section] = blocks.mul_(_power_of_two(part.scales).unsqueeze(axis)).view(part.data.shape)
