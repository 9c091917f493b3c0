"""Matrix products, in cuBLAS's order: D = op(B) @ op(A).

They are summed in fp64 and rounded once, so the order of the sum does not matter. Workspaces, the split
accumulator and the number of multiprocessors choose only that order, and are ignored.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reftrain.emulator.device import MEMORY
from reftrain.emulator.kernels.base import as_matrix, float_type, kernel
from reftrain.emulator.kernels.quantization import Operand, is_quantized, operand, quantize, sum_rows
from reftrain.emulator.refusal import refuse_unless


class _Product:
    def __init__(self, a: Any, transpose_a: bool, b: Any, transpose_b: bool) -> None:
        self.a, self.transpose_a = operand(a), transpose_a
        self.b, self.transpose_b = operand(b), transpose_b
        if is_quantized(a) != is_quantized(b) or (not is_quantized(a) and a.dtype != b.dtype):
            raise RuntimeError("the operands of a GEMM must have the same type")
        a_shape, b_shape = self.a.data.shape, self.b.data.shape
        summed = a_shape[-1] if transpose_a else math.prod(a_shape[:-1])
        if is_quantized(a) and summed % 16 and b_shape.numel() and not MEMORY.tracing:
            raise RuntimeError(f"an FP8 GEMM sums over {summed} elements, and the caller must pad to a multiple of 16")
        columns = math.prod(a_shape[:-1]) if transpose_a else a_shape[-1]
        self.shape = (b_shape[-1], columns) if transpose_b else (*b_shape[:-1], columns)

    def write(
        self, out: Tensor, *, alpha: float = 1.0, beta: float = 0.0, bias: Tensor | None = None, grad: bool = False
    ) -> None:
        """With `grad`, the bias is an output: the gradient of a layer's bias, beside that of its weight."""
        refuse_unless(not is_quantized(out), "a GEMM into a quantized tensor")
        if out.numel() != math.prod(self.shape) or out.shape[-1] != self.shape[-1]:
            raise RuntimeError(f"GEMM output has invalid dims (expected {self.shape}, got {tuple(out.shape)})")
        if grad and bias is not None:
            refuse_unless(self.transpose_b, "a bias gradient outside the weight gradient's GEMM")
            sum_rows(self.b, bias, False)
            bias = None
        _multiply(self.a, self.transpose_a, self.b, self.transpose_b, out, alpha, beta, bias)


@kernel
def _multiply(
    a: Operand, transpose_a: bool, b: Operand, transpose_b: bool, out: Tensor, alpha: float, beta: float, bias: Any
) -> None:
    out = as_matrix(out)
    if not (a.data.numel() and b.data.numel()):
        if not beta:
            out.zero_()
        return
    # Blocks run along the summed axis, which decides the orientation that is read.
    right = a.read(transpose_a).double()
    left = b.read(not transpose_b).double()
    result = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    if alpha != 1:
        result *= alpha
    if bias is not None:
        result += bias
    if beta:
        result.add_(out, alpha=beta)
    out.copy_(result)


def generic_gemm(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: Any,
    output_dtype: Any,
    bias: Tensor | None,
    bias_type: Any,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> list[Any]:
    """`bias_type` and `gelu_in` are used only with `gelu`, and `comm_type` only with `comm_overlap`."""
    refuse_unless(not gelu, "a GEMM fused with GELU")
    refuse_unless(comm_overlap is None and extra_output is None and not bulk_overlap, "a GEMM with user buffers")
    refuse_unless(quantizer is None or out is None, "a GEMM into a quantized tensor")
    if beta is None:
        beta = float(accumulate)
    if beta and not accumulate:
        raise RuntimeError("a GEMM that does not accumulate has no use for beta")

    product = _Product(a, transpose_a, b, transpose_b)
    if out is None:
        refuse_unless(output_dtype is not None or not is_quantized(a), "a GEMM with an FP8 output")
        dtype = a.dtype if output_dtype is None else float_type(output_dtype)
        out = product.a.data.new_empty(product.shape, dtype=dtype)
    elif output_dtype is not None and float_type(output_dtype) != out.dtype:
        raise RuntimeError(f"GEMM output has invalid dtype (expected {output_dtype}, found {out.dtype})")
    if grad and bias is not None:
        bias = out.new_empty(product.b.data.shape[-1])
    elif bias is not None and not bias.numel():
        bias = None
    product.write(out, alpha=alpha, beta=beta, bias=bias, grad=grad)
    return [out if quantizer is None else quantize(out, quantizer), bias if grad else None, None, None]


def te_general_grouped_gemm(
    a_list: Sequence[Any],
    transpose_a: bool,
    b_list: Sequence[Any],
    transpose_b: bool,
    outputs: Sequence[Tensor] | None,
    output_dtype: Any,
    m_splits: Sequence[int],
    biases: Sequence[Tensor],
    bias_type: Any,
    single_output: bool,
    pre_gelu_outputs: Sequence[Tensor],
    grad: bool,
    workspaces: Sequence[Tensor],
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    math_sm_count: int,
) -> Sequence[Tensor]:
    """Like the real one, it takes the groups' sizes from the operands and never reads `m_splits`."""
    refuse_unless(not any(tensor.numel() for tensor in pre_gelu_outputs), "a grouped GEMM fused with GELU")
    refuse_unless(outputs is not None, "a grouped GEMM without outputs")
    assert outputs is not None
    products = [_Product(a, transpose_a, b, transpose_b) for a, b in zip(a_list, b_list, strict=True)]
    if single_output:
        refuse_unless(outputs[0].dtype == float_type(output_dtype), "a grouped GEMM into a tensor of another dtype")
        rows = [product.shape[0] for product in products]
        outputs = as_matrix(outputs[0].detach())[: sum(rows)].split(rows)
    for product, out, bias in zip(products, outputs, biases, strict=True):
        product.write(out, beta=float(accumulate), bias=bias if bias.numel() else None, grad=grad)
    return biases


def wgrad_gemm_accum_fp32(input: Tensor, output_gradient: Tensor, main_gradient: Tensor) -> None:
    """Apex's product that adds a weight's gradient to its buffer."""
    refuse_unless(main_gradient.dtype == torch.float32, f"wgrad_gemm_accum_fp32 into {main_gradient.dtype}")
    _Product(input, False, output_gradient, True).write(main_gradient, beta=1.0)


def wgrad_gemm_accum_fp16(input: Tensor, output_gradient: Tensor, main_gradient: Tensor) -> None:
    refuse_unless(
        main_gradient.dtype == input.dtype, f"wgrad_gemm_accum_fp16 from {input.dtype} into {main_gradient.dtype}"
    )
    _Product(input, False, output_gradient, True).write(main_gradient, beta=1.0)
