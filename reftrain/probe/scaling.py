"""The arithmetic of FP8 with fp32 scales: blockwise, tensorwise and delayed. The emulator and the probe share it.

A value is multiplied by its scale and cast. What is stored beside the byte is the scale's inverse.
"""

import torch
from torch import Tensor

TILE = 128
LARGEST_SCALE = torch.finfo(torch.float32).max
_SIGN_AND_EXPONENT = -0x800000

Tile = tuple[int, int]  # the rows and columns that share a scale


def magnitudes(values: Tensor) -> Tensor:
    """A NaN is left out of every amax."""
    return values.float().abs().nan_to_num_(nan=0.0, posinf=torch.inf)


def amax_of_tiles(matrix: Tensor, tile: Tile) -> Tensor:
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(magnitudes(matrix), (0, -columns % tile[1], 0, -rows % tile[0]))
    return padded.reshape(-1, tile[0], padded.shape[1] // tile[1], tile[1]).amax((1, 3))


def for_each_element(scales: Tensor, tile: Tile, shape: tuple[int, ...]) -> Tensor:
    """The scales may be padded."""
    rows, columns = (torch.arange(size, device=scales.device) // step for size, step in zip(shape, tile, strict=True))
    return scales[:, columns][rows]


def scale_for(amax: Tensor, largest: float, *, power_of_two: bool = False, epsilon: float = 0.0) -> Tensor:
    """What takes `amax` to `largest`, or 1 if nothing can."""
    amax = amax.clamp(min=epsilon)
    # torch would divide a number by a tensor through the reciprocal, which rounds twice.
    scale = (torch.full_like(amax, largest) / amax).clamp_(max=LARGEST_SCALE)
    if power_of_two:
        scale = (scale.view(torch.int32) & _SIGN_AND_EXPONENT).view(torch.float32)
    return scale.where(amax.isfinite() & (amax != 0), 1.0)


def cast(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """It saturates, which torch's own cast does not in every release."""
    largest = torch.finfo(dtype).max
    return (values.float() * scale).clamp_(-largest, largest).nan_to_num_(nan=torch.nan).to(dtype)


def quantize_tiles(
    matrix: Tensor, tile: Tile, dtype: torch.dtype, *, power_of_two: bool, epsilon: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The elements, and each tile's inverse scale."""
    amax = amax_of_tiles(matrix, tile)
    scales = scale_for(amax, torch.finfo(dtype).max, power_of_two=power_of_two, epsilon=epsilon)
    return cast(matrix, for_each_element(scales, tile, matrix.shape), dtype), scales.reciprocal()
