"""Clipping, AdamW, and rounding or quantizing the new weights, in one pass over a shard.

Both kernels must give the same masters, or the gather modes would differ. So they share `_step`, and the
compiler may neither fuse its operations nor approximate them.
"""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from reftrain.trainer.kernels.fused.quantizer import (
    as_stored,
    from_bf16,
    has_fp8_instructions,
    store_blocks,
    tile_offsets,
    tiles,
    to_bf16,
)
from reftrain.trainer.kernels.plain import Shard, Update
from reftrain.trainer.mxfp8 import Quantized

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


def _launch(shard: Shard, update: Update, weights: Tensor | Quantized | None) -> None:
    master, inputs = shard.master, (tuple(shard), tuple(map(float, update)))
    options = {"NATIVE": has_fp8_instructions(master.device), "enable_fp_fusion": False}
    if isinstance(weights, Quantized):
        outputs = as_stored(*weights.tensors())
        launch = adamw_mxfp8_kernel[tiles(master, BAND_TILE["WIDTH"])]
        launch(*inputs, outputs, master.shape[1], **options, **BAND_TILE)
    else:
        launch = adamw_kernel[(triton.cdiv(master.numel(), FLAT_TILE["WIDTH"]),)]
        launch(*inputs, weights, master.numel(), **options, **FLAT_TILE)


def staging_turns(rows: int, head_start: int) -> Iterator[tuple[slice, bool]]:
    """A shard's rows in turns, and whether each turn may write its bf16 weights as it goes.

    They land on gradients, which an earlier launch must have used up. `head_start` rows fit before the shard's
    own, and each row that is done makes room for two more. Where that is too little, an eighth is cast afterwards.
    """
    done = 0
    while done < rows:
        room = head_start + 2 * done
        end = min(rows, max(room, done + triton.cdiv(rows, 8)))
        yield slice(done, end), end <= room
        done = end


def _buffer(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def adamw(shard: Shard, update: Update, weights: Tensor | Quantized | None) -> None:
    if not isinstance(weights, Tensor) or _buffer(weights) != _buffer(shard.grad):
        _launch(shard, update, weights)
        return
    head_start = (shard.grad.data_ptr() - weights.data_ptr()) // weights[0].nbytes
    for rows, at_once in staging_turns(len(weights), head_start):
        _launch(Shard(*(tensor[rows] for tensor in shard)), update, weights[rows] if at_once else None)
        if not at_once:
            weights[rows].copy_(shard.master[rows])
