"""The plain torch backend. The others override what they can do faster.

Kernels take contiguous tensors and write into their last arguments. In a product, `sizes` says how many rows of
the activations each stacked matrix of the weight takes; dense is the one-matrix case.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.trainer.kernels.plain import adamw, layers, matmul, quantizer, rows, swiglu
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Element, Quantized


class Backend:
    name = "torch"
    mxfp8 = "emulated"

    quantize_kernel = staticmethod(quantizer.quantize)
    dequantize_kernel = staticmethod(quantizer.dequantize)
    rms_norm = staticmethod(layers.rms_norm)
    rms_norm_grad = staticmethod(layers.rms_norm_grad)
    rope = staticmethod(layers.rope)
    mxfp8_swiglu_kernel = staticmethod(swiglu.mxfp8_swiglu)
    mxfp8_swiglu_grad_kernel = staticmethod(swiglu.mxfp8_swiglu_grad)
    swiglu_grad = staticmethod(swiglu.swiglu_grad)
    swiglu = staticmethod(swiglu.swiglu)
    cross_entropy = staticmethod(layers.cross_entropy)
    cross_entropy_grad = staticmethod(layers.cross_entropy_grad)
    take_rows = staticmethod(rows.take_rows)
    sum_rows = staticmethod(rows.sum_rows)
    sort_choices = staticmethod(rows.sort_choices)

    def quantize_into(self, x: Tensor, out: Quantized) -> None:
        """fp32 input is rounded to bf16 first, so a master and its bf16 weight give the same bytes."""
        if x.numel():
            self.quantize_kernel(x, *out.tensors(), out.rowwise.data.dtype == E5M2.dtype)

    def quantize(self, x: Tensor, element: Element) -> Quantized:
        out = Quantized.empty(x.shape[0], x.shape[1], element, x.device)
        self.quantize_into(x, out)
        return out

    def _operand(self, like: Tensor, element: Element, *, rowwise: bool, kept: bool = False) -> Blocks:
        """Room for what a product reads. Unless it is `kept` for the backward pass, speed counts more than size."""
        dequantized = self.mxfp8 == "emulated" and not kept
        return Blocks.empty(len(like), like.shape[1], element, like.device, rowwise=rowwise, dequantized=dequantized)

    def operands(self, x: Tensor, element: Element, *, keep_columnwise: bool) -> Quantized:
        """An activation or a gradient, quantized for the products that read it."""
        rowwise = self._operand(x, element, rowwise=True)
        out = Quantized(rowwise, self._operand(x, element, rowwise=False, kept=keep_columnwise))
        if x.numel():
            self.quantize_kernel(x, *out.tensors(), element == E5M2)
        return out

    def mxfp8_swiglu(self, x: Tensor, row_weights: Tensor, *, rowwise: bool) -> Blocks:
        """One operand from SwiGLU's output, which is never stored."""
        out = self._operand(x.chunk(2, dim=1)[0], E4M3, rowwise=rowwise)
        if x.numel():
            self.mxfp8_swiglu_kernel(x, row_weights, out.data, out.scales)
        return out

    def mxfp8_swiglu_grad(
        self, dy: Tensor, x: Tensor, row_weights: Tensor, element: Element
    ) -> tuple[Quantized, Tensor]:
        """The gradients of `x`, as operands, and of the weights. It may overwrite `x`."""
        rowwise = self._operand(x, element, rowwise=True)
        if rowwise.dequantized:
            rowwise = Blocks(x, rowwise.scales)
        dx, d_weights = Quantized(rowwise, self._operand(x, element, rowwise=False)), torch.empty_like(row_weights)
        if x.numel():
            self.mxfp8_swiglu_grad_kernel(dy, x, row_weights, [*dx.tensors()], d_weights, element == E5M2)
        return dx, d_weights

    def dequantize(self, blocks: Blocks) -> Tensor:
        """To bf16, which holds every MXFP8 value exactly, away from the ends of its exponent's range."""
        if blocks.dequantized:
            return blocks.data
        out = torch.empty_like(blocks.data, dtype=torch.bfloat16)
        if out.numel():
            self.dequantize_kernel(blocks.data, blocks.scales, out)
        return out

    def cast_into(self, master: Tensor, weights: Tensor | Quantized) -> None:
        if isinstance(weights, Quantized):
            self.quantize_into(master, weights)
        else:
            weights.copy_(master)

    def adamw(self, shard: adamw.Shard, update: adamw.Update, weights: Tensor | Quantized | None) -> None:
        """Uses up the gradients, and casts the new masters into `weights`.

        Those may be staged in the gradients' own buffer, starting no later than the shard does.
        """
        adamw.adamw(shard, update)
        if weights is not None:
            self.cast_into(shard.master, weights)

    def forward(self, x: Tensor, w: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """x @ w.T"""
        y = x.new_empty(len(x), len(w) // len(sizes), dtype=dtype)
        matmul.forward(x, w, [*sizes], y)
        return y

    def input_grad(self, dy: Tensor, w: Tensor, sizes: Sequence[int]) -> Tensor:
        """dy @ w, in w's dtype."""
        dx = w.new_empty(len(dy), w.shape[1])
        matmul.input_grad(dy, w, [*sizes], dx)
        return dx

    def weight_grad(self, dy: Tensor, x: Tensor, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        """dy.T @ x in fp32, added to `dw` or written over it."""
        matmul.weight_grad(dy, x, [*sizes], dw, add)

    def mxfp8_forward(self, x: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        """From rowwise operands, to bf16."""
        return self.forward(self.dequantize(x), self.dequantize(w), sizes, torch.bfloat16)

    def mxfp8_input_grad(self, dy: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        """From a rowwise dy and a columnwise w, to bf16."""
        return self.input_grad(self.dequantize(dy), self.dequantize(w), sizes)

    def mxfp8_weight_grad(self, dy: Blocks, x: Blocks, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        """From columnwise operands."""
        self.weight_grad(self.dequantize(dy), self.dequantize(x), sizes, dw, add=add)
