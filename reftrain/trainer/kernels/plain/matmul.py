"""A linear layer's three products, one matrix of the stack at a time, with fp32 accumulation."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from reftrain.trainer.kernels.plain.operator import kernel

# Early builds of torch 2.8 lack it. fp32 operands then give the same products, more slowly and with two copies.
ADDMM_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads()


def _product(a: Tensor, b: Tensor, out: Tensor, *, add: bool = False) -> None:
    if not (a.numel() and b.numel()):  # an expert without tokens
        if not add:
            out.zero_()
        return
    # A CPU's bf16 GEMM is slow and differs between processors, so compute in fp32 and round.
    needs_fp32_output = a.dtype != out.dtype == torch.float32
    if not a.is_cuda or a.dtype != b.dtype or (needs_fp32_output and not ADDMM_HAS_OUT_DTYPE):
        a, b = a.float(), b.float()
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.dtype == torch.float32:
        torch.addmm(out, a, b, torch.float32, beta=int(add), out=out)
    else:
        out.copy_(a @ b)


def _pieces(tensors: Sequence[Tensor], sizes: Sequence[int], stack: Tensor) -> Iterable[Sequence[Tensor]]:
    """Each matrix of the stack, after the rows of `tensors` that it takes."""
    if len(sizes) == 1:
        return [(*tensors, stack)]
    return zip(*(tensor.split(sizes) for tensor in tensors), stack.chunk(len(sizes)), strict=True)


@kernel(writes=("y",))
def forward(x: Tensor, w: Tensor, sizes: Sequence[int], y: Tensor) -> None:
    for rows, out, matrix in _pieces((x, y), sizes, w):
        _product(rows, matrix.T, out)


@kernel(writes=("dx",))
def input_grad(dy: Tensor, w: Tensor, sizes: Sequence[int], dx: Tensor) -> None:
    for rows, out, matrix in _pieces((dy, dx), sizes, w):
        _product(rows, matrix, out)


@kernel(writes=("dw",))
def weight_grad(dy: Tensor, x: Tensor, sizes: Sequence[int], dw: Tensor, add: bool) -> None:
    for grads, rows, out in _pieces((dy, x), sizes, dw):
        _product(grads.T, rows, out, add=add)
