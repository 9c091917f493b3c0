"""The quantizer in Triton, byte-equal to `torch_kernels`.

Conversions are done on the bits, not by FP8 instructions. So the kernels need no particular GPU, and
Triton's interpreter can check them on a CPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.mxfp8 import E5M2, ELEMENTS, Blocks

# Each program takes one band of 32 rows, this many columns wide.
WIDTH = 128


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _round_to_bf16(bits: tl.tensor) -> tl.tensor:
    """fp32 bits to the fp32 bits of the nearest bf16, ties to even."""
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC00000, rounded)


@triton.jit
def _power_of_two(scales: tl.tensor) -> tl.tensor:
    return _as_float(tl.where((scales == 0) | (scales == 255), (scales << 23) | (1 << 22), scales << 23))


@triton.jit
def _scale_of(amax_bits: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    # Adding 0x1FFFFF carries into the exponent exactly when the mantissa is above that of 1.75.
    scales = tl.maximum(((amax_bits + 0x1FFFFF) >> 23) - TOP, 0)
    return tl.where(amax_bits == 0x7F800000, 254, scales)


@triton.jit
def _encode(
    magnitude: tl.tensor, scales: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    """The seven low bits of the nearest FP8 value, ties to even, saturating."""
    scaled = tl.minimum(_as_float(magnitude) * _power_of_two(254 - scales), 1.75 * (1 << TOP))
    bits = scaled.to(tl.int32, bitcast=True)
    DROP: tl.constexpr = 23 - MANTISSA
    normal = ((bits + ((1 << (DROP - 1)) - 1) + ((bits >> DROP) & 1)) >> DROP) - ((127 - BIAS) << MANTISSA)
    # Adding a number whose last place is FP8's smallest step lets the adder round the subnormals.
    SHIFTER: tl.constexpr = 24 - BIAS - MANTISSA
    subnormal = (scaled + 1.0 * (1 << SHIFTER)).to(tl.int32, bitcast=True) - ((127 + SHIFTER) << 23)
    return tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)


@triton.jit
def _tile(columns: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets, as [row, block, column in block], their mask, and its column scales' offsets."""
    band = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * (WIDTH // 32) + tl.arange(0, WIDTH // 32)
    column = block[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
    row = band * 32 + tl.arange(0, 32)[:, None, None]
    return row * columns + column, column < columns, band * columns + column


@triton.jit
def _row_scale_offsets(columns: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    block = (tl.program_id(1) * (WIDTH // 32) + tl.arange(0, WIDTH // 32))[None, :, None]
    row = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)[:, None, None]
    return row * (columns // 32) + block, block < columns // 32


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    column_data: tl.tensor,
    column_scales: tl.tensor,
    columns: tl.tensor,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    offsets, inside, column_scale_offsets = _tile(columns, WIDTH)
    bits = tl.load(x + offsets, inside, other=0)
    bits = _round_to_bf16(bits) if bits.dtype == tl.int32 else bits.to(tl.int32) << 16
    magnitude = bits & 0x7FFFFFFF
    is_nan = magnitude > 0x7F800000
    magnitude = tl.where(is_nan, 0, magnitude)
    rest = tl.where(is_nan, 0x7F, (bits >> 24) & 0x80)  # the sign, or all of a NaN

    scales = _scale_of(tl.max(magnitude, 2, keep_dims=True), TOP)
    row_scale_offsets, block_inside = _row_scale_offsets(columns, WIDTH)
    tl.store(row_scales + row_scale_offsets, scales.to(tl.uint8), block_inside)
    tl.store(row_data + offsets, (_encode(magnitude, scales, MANTISSA, BIAS, TOP) | rest).to(tl.uint8), inside)

    scales = _scale_of(tl.max(magnitude, 0, keep_dims=True), TOP)
    tl.store(column_scales + column_scale_offsets, scales.to(tl.uint8), inside)
    codes = _encode(magnitude, scales, MANTISSA, BIAS, TOP) | rest
    tl.store(column_data + offsets, codes.to(tl.uint8), inside)


@triton.jit
def dequantize_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    ROWWISE: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    HAS_INFINITY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    offsets, inside, scale_offsets = _tile(columns, WIDTH)
    scale_inside = inside
    if ROWWISE:
        scale_offsets, scale_inside = _row_scale_offsets(columns, WIDTH)
    codes = tl.load(data + offsets, inside, other=0).to(tl.int32)
    magnitude = codes & 0x7F
    # With its fields moved into an fp32, a code is right but for the exponent's bias, subnormals included.
    rebias = _as_float(tl.full((1, 1, 1), (254 - BIAS) << 23, tl.int32))
    values = _as_float(magnitude << (23 - MANTISSA)) * rebias
    if HAS_INFINITY:
        values = tl.where(magnitude >= 0x7C, _as_float(0x7F800000 | ((magnitude & 3) << 21)), values)
    else:
        values = tl.where(magnitude == 0x7F, _as_float(0x7FC00000 | magnitude), values)
    values *= _power_of_two(tl.load(scales + scale_offsets, scale_inside, other=0).to(tl.int32))
    bits = _round_to_bf16(values.to(tl.int32, bitcast=True)) | ((codes & 0x80) << 24)
    tl.store(out + offsets, (bits >> 16).to(tl.int16), inside)


def _grid(matrix: Tensor) -> tuple[int, int]:
    return matrix.shape[0] // BLOCK, triton.cdiv(matrix.shape[1], WIDTH)


def quantize(x: Tensor, rows: Tensor, row_scales: Tensor, columns: Tensor, column_scales: Tensor) -> None:
    element = ELEMENTS[rows.dtype]
    bits = x.contiguous().view({torch.bfloat16: torch.int16, torch.float32: torch.int32}[x.dtype])
    outputs = rows.view(torch.uint8), row_scales, columns.view(torch.uint8), column_scales
    constants = element.mantissa_bits, element.bias, element.top_exponent, WIDTH
    quantize_kernel[_grid(x)](bits, *outputs, x.shape[1], *constants)


def dequantize(data: Tensor, scales: Tensor, out: Tensor) -> None:
    element = ELEMENTS[data.dtype]
    constants = Blocks(data, scales).rowwise, element.mantissa_bits, element.bias, element is E5M2, WIDTH
    dequantize_kernel[_grid(data)](data.view(torch.uint8), scales, out.view(torch.int16), data.shape[1], *constants)
