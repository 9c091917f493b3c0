"""A linear layer's three products in Transformer Engine's layouts. `Backend` says what each computes.

They also take bf16 operands, which is how a GPU without MXFP8 can test them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.trainer.kernels.te.library import Library
from reftrain.trainer.kernels.te.operands import Padded, split_padded
from reftrain.trainer.mxfp8 import Blocks

Operand = Blocks | Tensor


def _split(operand: Operand, sizes: Sequence[int]) -> Sequence[Padded | Tensor]:
    return split_padded(operand, sizes) if isinstance(operand, Blocks) else operand.split(list(sizes))


def _unstacked(w: Operand, count: int) -> Sequence[Padded | Tensor]:
    return _split(w, [len(w.data) // count] * count)


def forward(library: Library, x: Operand, w: Operand, sizes: Sequence[int]) -> Tensor:
    y = x.data.new_empty(len(x.data), len(w.data) // len(sizes), dtype=torch.bfloat16)
    library.multiply("TN", _unstacked(w, len(sizes)), _split(x, sizes), y.split(list(sizes)), sizes)
    return y


def input_grad(library: Library, dy: Operand, w: Operand, sizes: Sequence[int]) -> Tensor:
    dx = dy.data.new_empty(len(dy.data), w.data.shape[1], dtype=torch.bfloat16)
    library.multiply("NN", _unstacked(w, len(sizes)), _split(dy, sizes), dx.split(list(sizes)), sizes)
    return dx


def weight_grad(library: Library, dy: Operand, x: Operand, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
    matrices = dw.chunk(len(sizes))
    for matrix, size in zip(matrices, sizes, strict=True):
        if not (size or add):
            matrix.zero_()  # the library is not asked about an expert without tokens
    library.multiply("NT", _split(x, sizes), _split(dy, sizes), matrices, sizes, add=add)
