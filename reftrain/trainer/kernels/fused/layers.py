"""The steps between a model's products. Each reads its inputs once, and sums in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # elements that a program holds at once
_NORM_TILES_A_PROGRAM = 8  # in the backward pass, where each program leaves a partial sum of the gain's gradient


@triton.jit
def load_fp32(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


def _whole_rows(columns: int) -> dict[str, int]:
    width = triton.next_power_of_2(columns)
    return {"COLUMNS": columns, "HEIGHT": max(1, _TILE // width), "WIDTH": width, "num_warps": 8}


def row_piece(columns: int) -> dict[str, int]:
    return {"COLUMNS": columns, "WIDTH": min(triton.next_power_of_2(columns), _TILE), "num_warps": 8}


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    inverse_rms: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None], tl.arange(0, WIDTH)[None, :]
    offsets, inside = row * COLUMNS + column, (row < rows) & (column < COLUMNS)
    values = load_fp32(x + offsets, inside)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / COLUMNS + eps)
    tl.store(inverse_rms + row, inverse, row < rows)
    tl.store(y + offsets, values * inverse * load_fp32(gain + column, column < COLUMNS), inside)


def rms_norm(x: Tensor, gain: Tensor, eps: float, y: Tensor, inverse_rms: Tensor) -> None:
    tile = _whole_rows(len(gain))
    rms_norm_kernel[(triton.cdiv(len(x), tile["HEIGHT"]),)](x, gain, y, inverse_rms, eps, len(x), **tile)


@triton.jit
def rms_norm_grad_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    inverse_rms: tl.tensor,
    dx: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.tensor,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    gains, d_gain = load_fp32(gain + column, column < COLUMNS), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for tile in range(TILES):
        row = ((program * TILES + tile) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
        offsets, inside = row * COLUMNS + column, (row < rows) & (column < COLUMNS)
        inverse, grads = load_fp32(inverse_rms + row, row < rows), load_fp32(dy + offsets, inside)
        normed = load_fp32(x + offsets, inside) * inverse
        d_gain += normed * grads
        along = tl.sum(grads * gains * normed, 1, keep_dims=True) / COLUMNS
        tl.store(dx + offsets, (grads * gains - normed * along) * inverse, inside)
    tl.store(partial_sums + program * COLUMNS + column, tl.sum(d_gain, 0, keep_dims=True), column < COLUMNS)


def rms_norm_grad(
    dy: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, dx: Tensor, d_gain: Tensor, add: bool
) -> None:
    tile = _whole_rows(len(gain))
    programs = triton.cdiv(len(x), tile["HEIGHT"] * _NORM_TILES_A_PROGRAM)
    partial_sums = x.new_empty(programs, len(gain), dtype=torch.float32)
    rms_norm_grad_kernel[(programs,)](dy, x, gain, inverse_rms, dx, partial_sums, len(x), _NORM_TILES_A_PROGRAM, **tile)
    if add:
        d_gain.add_(partial_sums.sum(0))
    else:
        torch.sum(partial_sums, 0, out=d_gain)


@triton.jit
def rope_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    y: tl.tensor,
    direction: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program a token."""
    token, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets, inside = (token * HEADS + head) * HEAD_DIM + column, (head < HEADS) & (column < HALF)
    angles = token % length * HALF + column
    cosines, sines = load_fp32(cos + angles, column < HALF), load_fp32(sin + angles, column < HALF) * direction
    first, second = load_fp32(x + offsets, inside), load_fp32(x + offsets + HALF, inside)
    tl.store(y + offsets, first * cosines - second * sines, inside)
    tl.store(y + offsets + HALF, second * cosines + first * sines, inside)
    for start in range(2 * HALF, HEAD_DIM, WIDTH):
        unturned = (head < HEADS) & (start + column < HEAD_DIM)
        tl.store(y + offsets + start, tl.load(x + offsets + start, unturned), unturned)


def rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float, y: Tensor) -> None:
    (batch, length, heads, head_dim), half = x.shape, cos.shape[-1]
    tile = triton.next_power_of_2(heads), triton.next_power_of_2(max(half, 1))
    rope_kernel[(batch * length,)](x, cos, sin, y, direction, length, heads, head_dim, half, *tile)


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    log_sums: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest, total = tl.full((), -3e38, tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, COLUMNS, WIDTH):
        column = start + tl.arange(0, WIDTH)
        values = tl.load(logits + row * COLUMNS + column, column < COLUMNS, other=-float("inf")).to(tl.float32)
        larger = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - larger) + tl.exp(values - larger)
        largest = larger
    log_sum = largest + tl.log(tl.sum(total))
    tl.store(log_sums + row, log_sum)
    tl.store(losses + row, log_sum - tl.load(logits + row * COLUMNS + tl.load(labels + row)).to(tl.float32))


def cross_entropy(logits: Tensor, labels: Tensor, losses: Tensor, log_sums: Tensor) -> None:
    cross_entropy_kernel[(len(logits),)](logits, labels, losses, log_sums, **row_piece(logits.shape[1]))


@triton.jit
def cross_entropy_grad_kernel(
    d_losses: tl.tensor,
    labels: tl.tensor,
    log_sums: tl.tensor,
    logits: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pieces = tl.cdiv(COLUMNS, WIDTH)
    row, column = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * WIDTH + tl.arange(0, WIDTH)
    odds = tl.exp(load_fp32(logits + row * COLUMNS + column, column < COLUMNS) - tl.load(log_sums + row))
    odds = tl.where(column == tl.load(labels + row), odds - 1, odds)
    tl.store(logits + row * COLUMNS + column, odds * tl.load(d_losses + row), column < COLUMNS)


def cross_entropy_grad(d_losses: Tensor, labels: Tensor, log_sums: Tensor, logits: Tensor) -> None:
    tile = row_piece(logits.shape[1])
    programs = len(logits) * triton.cdiv(logits.shape[1], tile["WIDTH"])
    cross_entropy_grad_kernel[(programs,)](d_losses, labels, log_sums, logits, **tile)
