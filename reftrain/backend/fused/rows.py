"""Moving rows, one program for each piece of an output row."""

import triton
import triton.language as tl
from torch import Tensor

_WIDEST = 2048


@triton.jit
def take_rows_kernel(
    source: tl.tensor, index: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    taken = tl.load(index + row + tl.zeros((1,), tl.int64))
    values = tl.load(source + taken * COLUMNS + column, (column < COLUMNS) & (taken >= 0), other=0.0)
    tl.store(out + row * COLUMNS + column, values, column < COLUMNS)


@triton.jit
def sum_rows_kernel(
    source: tl.tensor, index: tl.tensor, out: tl.tensor, TERMS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(source + tl.load(index + row * TERMS + term) * COLUMNS + column, column < COLUMNS)
    tl.store(out + row * COLUMNS + column, total, column < COLUMNS)


def _pieces(out: Tensor) -> tuple[tuple[int, int], int]:
    width = min(triton.next_power_of_2(out.shape[1]), _WIDEST)
    return (len(out), triton.cdiv(out.shape[1], width)), width


def take_rows(source: Tensor, index: Tensor, out: Tensor) -> None:
    grid, width = _pieces(out)
    take_rows_kernel[grid](source, index, out, out.shape[1], width)


def sum_rows(source: Tensor, index: Tensor, out: Tensor) -> None:
    grid, width = _pieces(out)
    sum_rows_kernel[grid](source, index, out, index.shape[1], out.shape[1], width)
