"""The experts' products, each in one launch. A cuBLAS call an expert would cost the host more than the GPU."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from reftrain.trainer.kernels.base import row_ends

WEIGHT_GRAD_TILE = {"HEIGHT": 128, "WIDTH": 256, "DEPTH": 64, "num_warps": 8, "num_stages": 4}
_MOST_GROUPS = 1023  # of torch's grouped GEMM


@cache
def _has_grouped_gemm(device: torch.device) -> bool:
    """Elsewhere torch either refuses, or loops over the groups after waiting for the device."""
    majors = (9, 10) if torch.__version__ >= "2.9" else (9,)
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in majors


def suits_grouping(x: Tensor, stack: Tensor, sizes: Sequence[int]) -> bool:
    if not (1 < len(sizes) <= _MOST_GROUPS and len(x) and x.dtype == torch.bfloat16):
        return False
    return stack.shape[1] % 8 == 0 and len(stack) // len(sizes) % 8 == 0 and _has_grouped_gemm(x.device)


def grouped_product(x: Tensor, matrices: Tensor, sizes: Sequence[int]) -> Tensor:
    return torch._grouped_mm(x, matrices, row_ends(sizes, x.device))


@triton.jit
def weight_grad_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    dw: tl.tensor,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program sums one tile of one expert's gradient over all its rows, so the order never varies."""
    expert, across = tl.program_id(1), tl.cdiv(INPUTS, WIDTH)
    first = tl.load(ends + expert - 1, expert > 0, other=0)
    count = tl.load(ends + expert) - first
    output = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    row = tl.arange(0, DEPTH)[:, None]
    # Beyond an edge, a tile reads from the other one, and its sums are dropped.
    grads = dy + first.to(tl.int64) * OUTPUTS + (row * OUTPUTS + output[None, :] % OUTPUTS)
    inputs = x + first.to(tl.int64) * INPUTS + (row * INPUTS + column[None, :] % INPUTS)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for done in range(0, count, DEPTH):
        left = row < count - done
        total = tl.dot(tl.load(grads, left, other=0.0).T, tl.load(inputs, left, other=0.0), total)
        grads += DEPTH * OUTPUTS
        inputs += DEPTH * INPUTS
    tile = dw + expert.to(tl.int64) * OUTPUTS * INPUTS + (output[:, None] * INPUTS + column[None, :])
    inside = (output[:, None] < OUTPUTS) & (column[None, :] < INPUTS)
    if ADD:
        # Nobody else writes this tile. The atomic only spares the wait for a read.
        tl.atomic_add(tile, total, inside, sem="relaxed")
    else:
        tl.store(tile, total, inside)


def weight_grad(dy: Tensor, x: Tensor, sizes: Sequence[int], dw: Tensor, add: bool) -> None:
    tile, (outputs, inputs) = WEIGHT_GRAD_TILE, (dy.shape[1], x.shape[1])
    tiles = triton.cdiv(outputs, tile["HEIGHT"]) * triton.cdiv(inputs, tile["WIDTH"])
    weight_grad_kernel[tiles, len(sizes)](dy, x, row_ends(sizes, x.device), dw, add, outputs, inputs, **tile)
