"""MXFP8 rounding from its definition, in float64. It shares no code or bit tricks with the kernels."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Largest value, mantissa bits, smallest normal exponent.
_FORMATS = {"e4m3": (448.0, 3, -6), "e5m2": (57344.0, 2, -14)}


def rounded(matrix: Tensor, element: str, axis: int) -> NDArray[np.float64]:
    """The values that quantizing `matrix` in blocks along `axis` should give."""
    largest, mantissa_bits, smallest_exponent = _FORMATS[element]
    values = np.moveaxis(matrix.detach().cpu().double().numpy(), axis, -1)
    blocks = values.reshape(len(values), values.shape[1] // 32, 32)
    with np.errstate(divide="ignore"):
        scale = 2.0 ** np.maximum(np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / largest)), -127)
        exponent = np.maximum(np.floor(np.log2(np.abs(blocks / scale))), smallest_exponent)
    step = scale * 2.0 ** (exponent - mantissa_bits)
    nearest: NDArray[np.float64] = np.rint(blocks / step) * step
    return np.moveaxis(nearest.reshape(values.shape), -1, axis)


def wide_range(rows: int, columns: int, seed: int) -> Tensor:
    """bf16 values whose rows and columns differ by orders of magnitude.

    On plain Gaussian data the two orientations round almost alike, and a swap would go unseen.
    """
    random = np.random.default_rng(seed)
    gains = random.lognormal(0, 6, (rows, 1)) * random.lognormal(0, 6, (1, columns))
    return torch.from_numpy(random.standard_normal((rows, columns)) * gains).bfloat16()
