"""SiLU(first half) x second half x one weight a row, computed in fp32. The MXFP8 forms quantize the bf16 result."""

import torch
from torch import Tensor

from reftrain.trainer.kernels.plain.layers import ELEMENTS_AT_ONCE
from reftrain.trainer.kernels.plain.operator import kernel, row_sections
from reftrain.trainer.kernels.plain.quantizer import quantize, quantize_sections
from reftrain.trainer.mxfp8 import E4M3, Blocks


@kernel(writes=("y",))
def swiglu(x: Tensor, row_weights: Tensor, y: Tensor) -> None:
    for rows in row_sections(x, ELEMENTS_AT_ONCE):
        gate, up = x[rows].float().chunk(2, dim=1)
        y[rows] = torch.nn.functional.silu(gate).mul_(up).mul_(row_weights[rows])


@kernel(writes=("dx", "d_weights"))
def swiglu_grad(dy: Tensor, x: Tensor, row_weights: Tensor, dx: Tensor, d_weights: Tensor) -> None:
    d_gate, d_up = dx.chunk(2, dim=1)
    for rows in row_sections(x, ELEMENTS_AT_ONCE):
        gate, up = x[rows].float().chunk(2, dim=1)
        through_silu = torch.nn.functional.silu(gate).mul_(dy[rows])
        d_weights[rows] = (through_silu * up).sum(1, keepdim=True)
        d_up[rows] = through_silu.mul_(row_weights[rows])
        d_gate[rows] = torch.ops.aten.silu_backward((up * dy[rows]).mul_(row_weights[rows]), gate)


@kernel(writes=("data", "scales"))
def mxfp8_swiglu(x: Tensor, row_weights: Tensor, data: Tensor, scales: Tensor) -> None:
    """In one orientation."""
    y = x.new_empty(data.shape)
    swiglu(x, row_weights, y)
    quantize_sections(y, [Blocks(data, scales)], E4M3)


@kernel(writes=("dx", "d_weights"))
def mxfp8_swiglu_grad(
    dy: Tensor, x: Tensor, row_weights: Tensor, dx: list[Tensor], d_weights: Tensor, e5m2: bool
) -> None:
    """`dx` is the four tensors of a quantized matrix. The first may be `x` itself."""
    unquantized = torch.empty_like(x)
    swiglu_grad(dy, x, row_weights, unquantized, d_weights)
    rows, row_scales, columns, column_scales = dx
    quantize(unquantized, rows, row_scales, columns, column_scales, e5m2)
