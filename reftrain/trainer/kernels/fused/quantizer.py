"""The quantizer, byte-equal to its twin. Each program takes a tile that is one band of 32 rows high."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.trainer.mxfp8 import Blocks

# Conversions between fp32 and the narrow formats, to nearest and ties to even. With NATIVE they are the GPU's own
# instructions. Without, they work on the bits and give the same bytes: GPUs before Ada have no FP8 instructions,
# and Triton's interpreter does not round as the hardware does.


@cache
def has_fp8_instructions(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(scales: tl.tensor) -> tl.tensor:
    """2^(s - 127) from scale bytes: 0 is 2^-127, not zero, and 255 is NaN."""
    return _as_float(tl.where((scales == 0) | (scales == 255), (scales << 23) | (1 << 22), scales << 23))


@triton.jit
def to_bf16(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        rounded = x.to(tl.bfloat16)
    else:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        rounded = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return rounded


@triton.jit
def from_bf16(x: tl.tensor) -> tl.tensor:
    return _as_float(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)


@triton.jit
def to_fp8(x: tl.tensor, E5M2: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """As bytes. Saturates, and keeps NaN."""
    if NATIVE:
        codes = x.to(tl.float8e5 if E5M2 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        MANTISSA: tl.constexpr = 2 if E5M2 else 3
        BIAS: tl.constexpr = 15 if E5M2 else 7
        DROP: tl.constexpr = 23 - MANTISSA
        size = tl.minimum(tl.abs(x), 57344.0 if E5M2 else 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + ((1 << (DROP - 1)) - 1) + ((bits >> DROP) & 1)) >> DROP) - ((127 - BIAS) << MANTISSA)
        # Adding a number whose last place is FP8's smallest step lets the adder round the subnormals.
        SHIFTER: tl.constexpr = 24 - BIAS - MANTISSA
        subnormal = (size + 1.0 * (1 << SHIFTER)).to(tl.int32, bitcast=True) - ((127 + SHIFTER) << 23)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(x != x, 0x7F, tl.where(bits < ((128 - BIAS) << 23), subnormal, normal) | sign).to(tl.uint8)
    return codes


@triton.jit
def from_fp8(codes: tl.tensor, E5M2: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        values = codes.to(tl.float8e5 if E5M2 else tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        size, sign = codes.to(tl.int32) & 0x7F, (codes.to(tl.int32) & 0x80) << 24
        # With its fields moved into an fp32, a code is right but for the exponent's bias, subnormals included.
        rebias = _as_float(tl.full(codes.shape, (254 - (15 if E5M2 else 7)) << 23, tl.int32))
        values = _as_float(sign | (size << (21 if E5M2 else 20))) * rebias
        special = _as_float(sign | 0x7F800000 | ((size & 3) << 21))
        values = tl.where(size >= (0x7C if E5M2 else 0x7F), special, values)
    return values


QUANTIZE_TILE = {"WIDTH": 128, "num_warps": 2}
DEQUANTIZE_TILE = {"WIDTH": 128, "num_warps": 8}


def tiles(matrix: Tensor, width: int) -> tuple[int]:
    return (len(matrix) // BLOCK * triton.cdiv(matrix.shape[1], width),)


@triton.jit
def _offsets(
    columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of a matrix, and which of it lies inside. Scales are such a matrix, with smaller tiles.

    The matrix may be one of several `PARTS` that lie side by side, as the halves of fc1's output do.
    """
    across = tl.cdiv(columns, WIDTH)
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    return (row * PARTS + PART) * columns + column, column < columns


@triton.jit
def tile_offsets(
    columns: tl.tensor, WIDTH: tl.constexpr, PART: tl.constexpr = 0, PARTS: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    offsets, inside = _offsets(columns, 32, WIDTH, PART, PARTS)
    return offsets, inside


@triton.jit
def _scale_offsets(
    columns: tl.tensor, ROWWISE: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr = 0, PARTS: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    if ROWWISE:
        offsets, inside = _offsets(columns // 32, 32, WIDTH // 32, PART, PARTS)
    else:
        offsets, inside = _offsets(columns, 1, WIDTH, PART, PARTS)
    return offsets, inside


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor, ROWWISE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if ROWWISE:
        scaled = (values.reshape(32, WIDTH // 32, 32) * power_of_two(scales)[:, :, None]).reshape(32, WIDTH)
    else:
        scaled = values * power_of_two(scales)
    return scaled


@triton.jit
def store_blocks(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    ROWWISE: tl.constexpr,
    E5M2: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    PART: tl.constexpr = 0,
    PARTS: tl.constexpr = 1,
) -> None:
    """One orientation of this program's tile."""
    # NaNs are left out. The GPU's maximum does that by itself, unless it meets nothing else.
    sizes = tl.abs(values) if NATIVE else tl.where(values == values, tl.abs(values), 0.0)
    amax = tl.max(sizes.reshape(32, WIDTH // 32, 32), 2) if ROWWISE else tl.max(sizes, 0, keep_dims=True)
    bits = tl.maximum(amax, 0.0).to(tl.int32, bitcast=True)
    # Adding 0x1FFFFF carries into the exponent exactly when the mantissa is above that of 1.75.
    scale = tl.maximum(((bits + 0x1FFFFF) >> 23) - (15 if E5M2 else 8), 0)
    scale = tl.where(bits == 0x7F800000, 254, scale)
    stored = to_fp8(_scaled(values, 254 - scale, ROWWISE, WIDTH), E5M2, NATIVE)
    if data.dtype.element_ty == tl.bfloat16:
        stored = to_bf16(_scaled(from_fp8(stored, E5M2, NATIVE), scale, ROWWISE, WIDTH), NATIVE)
    offsets, inside = tile_offsets(columns, WIDTH, PART, PARTS)
    tl.store(data + offsets, stored, inside)
    offsets, inside = _scale_offsets(columns, ROWWISE, WIDTH, PART, PARTS)
    tl.store(scales + offsets, scale.to(tl.uint8), inside)


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    column_data: tl.tensor,
    column_scales: tl.tensor,
    columns: tl.tensor,
    E5M2: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    offsets, inside = tile_offsets(columns, WIDTH)
    values = tl.load(x + offsets, inside)
    values = from_bf16(to_bf16(values, NATIVE) if values.dtype == tl.float32 else values)
    store_blocks(values, row_data, row_scales, columns, True, E5M2, NATIVE, WIDTH)
    store_blocks(values, column_data, column_scales, columns, False, E5M2, NATIVE, WIDTH)


@triton.jit
def dequantize_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    ROWWISE: tl.constexpr,
    E5M2: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    offsets, inside = _scale_offsets(columns, ROWWISE, WIDTH)
    scale = tl.load(scales + offsets, inside).to(tl.int32)
    offsets, inside = tile_offsets(columns, WIDTH)
    values = _scaled(from_fp8(tl.load(data + offsets, inside), E5M2, NATIVE), scale, ROWWISE, WIDTH)
    tl.store(out + offsets, to_bf16(values, NATIVE), inside)


def as_stored(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The kernels take FP8 as bytes."""
    return tuple(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in tensors)


def quantize(x: Tensor, rows: Tensor, row_scales: Tensor, columns: Tensor, column_scales: Tensor, e5m2: bool) -> None:
    outputs, formats = as_stored(rows, row_scales, columns, column_scales), (e5m2, has_fp8_instructions(x.device))
    quantize_kernel[tiles(x, QUANTIZE_TILE["WIDTH"])](x.contiguous(), *outputs, x.shape[1], *formats, **QUANTIZE_TILE)


def dequantize(data: Tensor, scales: Tensor, out: Tensor) -> None:
    formats = Blocks(data, scales).rowwise, data.dtype == torch.float8_e5m2, has_fp8_instructions(data.device)
    launch = dequantize_kernel[tiles(data, DEQUANTIZE_TILE["WIDTH"])]
    launch(data.view(torch.uint8), scales, out, data.shape[1], *formats, **DEQUANTIZE_TILE)
