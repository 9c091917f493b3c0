"""SwiGLU with the router's weight. The bf16 kernels take a row a program, and the MXFP8 ones a tile of one band."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from reftrain.trainer.kernels.fused.layers import load_fp32, row_piece
from reftrain.trainer.kernels.fused.quantizer import (
    as_stored,
    from_bf16,
    has_fp8_instructions,
    store_blocks,
    tile_offsets,
    tiles,
    to_bf16,
)
from reftrain.trainer.mxfp8 import Blocks

FORWARD_TILE = {"WIDTH": 128, "num_warps": 4}
BACKWARD_TILE = {"WIDTH": 64, "num_warps": 2}


@triton.jit
def _forward(gate: tl.tensor, up: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up * weight


@triton.jit
def _backward(
    grads: tl.tensor, gate: tl.tensor, up: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the gate, for the other half, and each element's share for the weight."""
    opened = tl.sigmoid(gate)
    through_silu = gate * opened * grads
    return up * grads * weight * opened * (1 + gate * (1 - opened)), through_silu * weight, through_silu * up


@triton.jit
def swiglu_kernel(
    x: tl.tensor, row_weights: tl.tensor, y: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(row_weights + row).to(tl.float32)
    for start in range(0, COLUMNS, WIDTH):
        column = start + tl.arange(0, WIDTH)
        gates, inside = row * 2 * COLUMNS + column, column < COLUMNS
        gate, up = load_fp32(x + gates, inside), load_fp32(x + gates + COLUMNS, inside)
        tl.store(y + row * COLUMNS + column, _forward(gate, up, weight), inside)


def swiglu(x: Tensor, row_weights: Tensor, y: Tensor) -> None:
    swiglu_kernel[(len(x),)](x, row_weights, y, **row_piece(y.shape[1]))


@triton.jit
def swiglu_grad_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    row_weights: tl.tensor,
    dx: tl.tensor,
    d_weights: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight, d_weight = tl.load(row_weights + row).to(tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, COLUMNS, WIDTH):
        column = start + tl.arange(0, WIDTH)
        gates, inside = row * 2 * COLUMNS + column, column < COLUMNS
        gate, up = load_fp32(x + gates, inside), load_fp32(x + gates + COLUMNS, inside)
        d_gate, d_up, shares = _backward(load_fp32(dy + row * COLUMNS + column, inside), gate, up, weight)
        d_weight += shares
        tl.store(dx + gates, d_gate, inside)
        tl.store(dx + gates + COLUMNS, d_up, inside)
    tl.store(d_weights + row, tl.sum(d_weight))


def swiglu_grad(dy: Tensor, x: Tensor, row_weights: Tensor, dx: Tensor, d_weights: Tensor) -> None:
    swiglu_grad_kernel[(len(x),)](dy, x, row_weights, dx, d_weights, **row_piece(dy.shape[1]))


@triton.jit
def _rows(columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) // tl.cdiv(columns, WIDTH) * 32 + tl.arange(0, 32)[:, None]


@triton.jit
def _inputs(
    x: tl.tensor, row_weights: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    gates, inside = tile_offsets(columns, WIDTH, 0, 2)
    weight = tl.load(row_weights + _rows(columns, WIDTH)).to(tl.float32)
    return load_fp32(x + gates, inside), load_fp32(x + gates + columns, inside), weight


@triton.jit
def mxfp8_swiglu_kernel(
    x: tl.tensor,
    row_weights: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    columns: tl.constexpr,
    ROWWISE: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    gate, up, weight = _inputs(x, row_weights, columns, WIDTH)
    values = from_bf16(to_bf16(_forward(gate, up, weight), NATIVE))
    store_blocks(values, data, scales, columns, ROWWISE, False, NATIVE, WIDTH)


def mxfp8_swiglu(x: Tensor, row_weights: Tensor, data: Tensor, scales: Tensor) -> None:
    formats = Blocks(data, scales).rowwise, has_fp8_instructions(x.device)
    launch = mxfp8_swiglu_kernel[tiles(data, FORWARD_TILE["WIDTH"])]
    launch(x, row_weights, *as_stored(data, scales), data.shape[1], *formats, **FORWARD_TILE)


@triton.jit
def mxfp8_swiglu_grad_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    row_weights: tl.tensor,
    dx: tl.tuple,
    partial_sums: tl.tensor,
    columns: tl.constexpr,
    E5M2: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    offsets, inside = tile_offsets(columns, WIDTH)
    gate, up, weight = _inputs(x, row_weights, columns, WIDTH)
    d_gate, d_up, shares = _backward(load_fp32(dy + offsets, inside), gate, up, weight)
    across = tl.cdiv(columns, WIDTH)
    tl.store(
        partial_sums + _rows(columns, WIDTH) * across + tl.program_id(0) % across, tl.sum(shares, 1, keep_dims=True)
    )
    tl.debug_barrier()  # dx may overwrite x, and the thread that writes an element need not be the one that read it
    for HALF in tl.static_range(2):
        values = from_bf16(to_bf16(d_up if HALF else d_gate, NATIVE))
        store_blocks(values, dx[0], dx[1], columns, True, E5M2, NATIVE, WIDTH, HALF, 2)
        store_blocks(values, dx[2], dx[3], columns, False, E5M2, NATIVE, WIDTH, HALF, 2)


def mxfp8_swiglu_grad(
    dy: Tensor, x: Tensor, row_weights: Tensor, dx: list[Tensor], d_weights: Tensor, e5m2: bool
) -> None:
    columns, width = dy.shape[1], BACKWARD_TILE["WIDTH"]
    partial_sums = dy.new_empty(len(dy), triton.cdiv(columns, width), dtype=torch.float32)
    formats = e5m2, has_fp8_instructions(x.device)
    launch = mxfp8_swiglu_grad_kernel[tiles(dy, width)]
    launch(dy, x, row_weights, as_stored(*dx), partial_sums, columns, *formats, **BACKWARD_TILE)
    d_weights.copy_(partial_sums.sum(1, keepdim=True))
