"""Clipping, AdamW, clearing the gradients, and rounding or quantizing the new weights, in one pass over a shard.

Both kernels must give the same masters, or the gather modes would differ. So they share `_step`, and the
compiler may neither fuse its operations nor approximate them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from reftrain.backend.fused.floats import from_bf16, has_fp8_instructions, to_bf16
from reftrain.backend.fused.quantizer import store_blocks, tile_offsets, tiles
from reftrain.backend.plain.adamw import Shard, Update
from reftrain.mxfp8 import Quantized

FLAT_TILE = {"WIDTH": 1024, "num_warps": 4}
BAND_TILE = {"WIDTH": 128, "num_warps": 4}


@triton.jit
def _step(shard: tl.tuple, update: tl.tuple, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Gives the new masters."""
    master, grad, exp_avg, exp_avg_sq = shard
    shrink, mean_rate, square_rate, spread_correction, eps, keep, step_size = update
    clipped = tl.load(grad + offsets, inside) * shrink
    mean = tl.load(exp_avg + offsets, inside)
    square = tl.load(exp_avg_sq + offsets, inside)
    values = tl.load(master + offsets, inside)
    mean += (clipped - mean) * mean_rate
    square += (clipped * clipped - square) * square_rate
    spread = tl.div_rn(tl.sqrt_rn(square), spread_correction) + eps
    values = values * keep - tl.div_rn(mean, spread) * step_size
    tl.store(master + offsets, values, inside)
    tl.store(exp_avg + offsets, mean, inside)
    tl.store(exp_avg_sq + offsets, square, inside)
    tl.debug_barrier()  # the thread that clears a gradient need not be the one that read it
    tl.store(grad + offsets, tl.zeros_like(values), inside)
    return values


@triton.jit
def adamw_kernel(
    shard: tl.tuple, update: tl.tuple, weights: tl.tensor, count: tl.tensor, NATIVE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    values = _step(shard, update, offsets, offsets < count)
    if weights is not None:
        rounded = to_bf16(values, NATIVE) if weights.dtype.element_ty == tl.bfloat16 else values
        tl.store(weights + offsets, rounded, offsets < count)


@triton.jit
def adamw_mxfp8_kernel(
    shard: tl.tuple, update: tl.tuple, weights: tl.tuple, columns: tl.tensor, NATIVE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    offsets, inside = tile_offsets(columns, WIDTH)
    values = from_bf16(to_bf16(_step(shard, update, offsets, inside), NATIVE))
    store_blocks(values, weights[0], weights[1], columns, True, False, NATIVE, WIDTH)
    store_blocks(values, weights[2], weights[3], columns, False, False, NATIVE, WIDTH)


def adamw(shard: Shard, update: Update, weights: Tensor | Quantized | None) -> None:
    master, inputs = shard.master, (tuple(shard), tuple(map(float, update)))
    options = {"NATIVE": has_fp8_instructions(master.device), "enable_fp_fusion": False}
    if isinstance(weights, Quantized):
        outputs = tuple(tensor.view(torch.uint8) for tensor in weights.tensors())
        launch = adamw_mxfp8_kernel[tiles(master, BAND_TILE["WIDTH"])]
        launch(*inputs, outputs, master.shape[1], **options, **BAND_TILE)
    else:
        launch = adamw_kernel[(triton.cdiv(master.numel(), FLAT_TILE["WIDTH"]),)]
        launch(*inputs, weights, master.numel(), **options, **FLAT_TILE)
