"""The kernels that keep FP8 weights between steps: the cast of a shard of masters, transposes, and amax histories."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reftrain.emulator.kernels.base import as_matrix, kernel
from reftrain.emulator.kernels.formats import element_type
from reftrain.probe import scaling

_TILE = (scaling.TILE, scaling.TILE)


@kernel
def _transpose(source: Tensor, out: Tensor) -> None:
    matrix = as_matrix(source)
    out.view(matrix.T.shape).copy_(matrix.T)


def fp8_transpose(input: Tensor, dtype: Any, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = input.new_empty((input.shape[-1], *input.shape[:-1]))
    _transpose(input, out)
    return out


@kernel
def _swap_first_dims(source: Tensor, out: Tensor) -> None:
    swapped = source.transpose(0, 1)
    out.view(swapped.shape).copy_(swapped)


def swap_first_dims(tensor: Tensor, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = tensor.new_empty((tensor.shape[1], tensor.shape[0], *tensor.shape[2:]))
    _swap_first_dims(tensor, out)
    return out


@kernel
def compute_amax(input: Tensor, amax: Tensor) -> None:
    if input.numel():
        amax.copy_(scaling.magnitudes(input).max())


@kernel
def multi_tensor_compute_scale_and_scale_inv(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    max_fp8: float,
    force_pow_2_scales: bool,
    epsilon: float,
) -> None:
    """Like the real one, it works whatever `noop_flag` holds."""
    for amax, scale, inverse in zip(*tensor_lists, strict=True):
        scale.copy_(scaling.scale_for(amax, max_fp8, power_of_two=force_pow_2_scales, epsilon=epsilon))
        inverse.copy_(scale.reciprocal())


def _require_tiles(block_len: int) -> None:
    if block_len != scaling.TILE:
        raise RuntimeError(f"Currently only block_len = {scaling.TILE} is supported")


@kernel
def fp8_block_scaling_compute_partial_amax(
    tensor: Tensor, amax: Tensor, h: int, w: int, start_offset: int, block_len: int
) -> None:
    """`tensor` is a flat shard of an h x w matrix. A tile that it does not reach gets zero."""
    _require_tiles(block_len)
    matrix = torch.nn.functional.pad(tensor.view(-1), (start_offset, h * w - start_offset - tensor.numel()))
    tiles = scaling.amax_of_tiles(matrix.view(h, w), _TILE)
    amax[: tiles.shape[0], : tiles.shape[1]] = tiles


@kernel
def fp8_block_scaling_partial_cast(
    inp: Tensor, out: Tensor, scale: Tensor, h: int, w: int, start_offset: int, block_len: int, out_dtype: Any
) -> None:
    """The real one also leaves rubbish in the rest of the tiles that it reaches, for the gather to overwrite."""
    _require_tiles(block_len)
    scales = scaling.for_each_element(scale, _TILE, (h, w)).flatten()[start_offset : start_offset + inp.numel()]
    out.view(-1)[: inp.numel()] = scaling.cast(inp.view(-1), scales, element_type(out_dtype)).view(torch.uint8)


@kernel
def fused_amax_and_scale_update_after_reduction(
    amax_reduction_buffer: Tensor,
    amax_histories: Sequence[Tensor],
    scales: Sequence[Tensor],
    amax_compute_algo: str,
    fp8_dtype: Any,
    margin: float,
) -> None:
    """A history has a column for each tensor. Row 0 collects the next amax, and the last row is the newest before it.

    A tensor that nobody has quantized since the last update keeps its history and its scale.
    """
    if amax_compute_algo not in ("max", "most_recent"):
        raise RuntimeError(f"Unsupported amax compute algorithm ({amax_compute_algo})")
    largest = torch.finfo(element_type(fp8_dtype)).max * 2.0**-margin
    all_reduced = amax_reduction_buffer.split([len(scale) for scale in scales])
    for history, scale, reduced in zip(amax_histories, scales, all_reduced, strict=True):
        newest = reduced.where(reduced != 0, history[0])
        rolled = torch.cat([history[1:], newest[None]])
        amax = scaling.magnitudes(rolled).amax(0) if amax_compute_algo == "max" else newest
        rolled[0] = 0
        history.copy_(rolled.where(newest != 0, history))
        is_usable = (newest != 0) & amax.isfinite() & (amax > 0)
        scale.copy_(scaling.scale_for(amax, largest).where(is_usable, scale))
