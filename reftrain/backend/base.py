"""The plain torch backend. The others override what they can do faster."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.backend.plain import matmul, quantizer
from reftrain.mxfp8 import Blocks, Element, Quantized


class Backend:
    name = "torch"
    mxfp8 = "emulated"

    quantize_kernel = staticmethod(quantizer.quantize)
    dequantize_kernel = staticmethod(quantizer.dequantize)

    def quantize_into(self, x: Tensor, out: Quantized) -> None:
        """fp32 input is rounded to bf16 first, so a master and its bf16 weight give the same bytes."""
        if x.numel():
            self.quantize_kernel(x, *out.tensors())

    def quantize(self, x: Tensor, element: Element) -> Quantized:
        out = Quantized.empty(x.shape[0], x.shape[1], element, x.device)
        self.quantize_into(x, out)
        return out

    def dequantize(self, blocks: Blocks) -> Tensor:
        """To bf16, which holds every MXFP8 value exactly, away from the ends of its exponent's range."""
        out = torch.empty_like(blocks.data, dtype=torch.bfloat16)
        if out.numel():
            self.dequantize_kernel(blocks.data, blocks.scales, out)
        return out

    def mxfp8_forward(self, x: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        """x @ w.T in bf16, from rowwise operands. The i-th stacked matrix of w takes the next sizes[i] rows of x."""
        y = x.data.new_empty(len(x.data), len(w.data) // len(sizes), dtype=torch.bfloat16)
        matmul.forward(self.dequantize(x), self.dequantize(w), sizes, y)
        return y

    def mxfp8_input_grad(self, dy: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        """dy @ w in bf16, from a rowwise dy and a columnwise w."""
        dx = dy.data.new_empty(len(dy.data), w.data.shape[1], dtype=torch.bfloat16)
        matmul.input_grad(self.dequantize(dy), self.dequantize(w), sizes, dx)
        return dx

    def mxfp8_add_weight_grad(self, dy: Blocks, x: Blocks, sizes: Sequence[int], dw: Tensor) -> None:
        """dw += dy.T @ x in fp32, from columnwise operands."""
        matmul.add_weight_grad(self.dequantize(dy), self.dequantize(x), sizes, dw)
