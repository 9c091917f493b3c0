"""The plain torch backend. The others override what they can do faster.

Kernels take contiguous tensors and write into their last arguments. In a product, `sizes` says how many rows of
the activations each stacked matrix of the weight takes; dense is the one-matrix case.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from reftrain.trainer.kernels import plain
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Element, Quantized


class Sizes(Sequence[int]):
    """How many rows each expert has. Some kernels read that on the device, and others need it on the host.

    `fetch` is called only when the host first asks for a size, because it may wait for the device.
    """

    def __init__(self, experts: int, fetch: Callable[[], Sequence[int]], ends: Tensor | None = None) -> None:
        self._experts, self._fetch, self.ends = experts, fetch, ends

    @cached_property
    def _on_host(self) -> Sequence[int]:
        return self._fetch()

    def __len__(self) -> int:
        return self._experts

    def __getitem__(self, index: Any) -> Any:
        return self._on_host[index]


def row_ends(sizes: Sequence[int], device: torch.device) -> Tensor:
    """The running sum, in int32. A `Sizes` keeps it, so that a layer's six products share one copy."""
    if isinstance(sizes, Sizes) and sizes.ends is not None:
        return sizes.ends
    ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, pin_memory=device.type == "cuda")
    ends = ends.to(device, non_blocking=True)
    if isinstance(sizes, Sizes):
        sizes.ends = ends
    return ends


class Backend:
    name = "torch"
    mxfp8 = "emulated"

    quantize_kernel = staticmethod(plain.quantize)
    dequantize_kernel = staticmethod(plain.dequantize)
    rms_norm = staticmethod(plain.rms_norm)
    rms_norm_grad = staticmethod(plain.rms_norm_grad)
    rope = staticmethod(plain.rope)
    mxfp8_swiglu_kernel = staticmethod(plain.mxfp8_swiglu)
    mxfp8_swiglu_grad_kernel = staticmethod(plain.mxfp8_swiglu_grad)
    swiglu_grad = staticmethod(plain.swiglu_grad)
    swiglu = staticmethod(plain.swiglu)
    cross_entropy = staticmethod(plain.cross_entropy)
    cross_entropy_grad = staticmethod(plain.cross_entropy_grad)
    take_rows = staticmethod(plain.take_rows)
    sum_rows = staticmethod(plain.sum_rows)
    sort_choices = staticmethod(plain.sort_choices)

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

    def adamw(self, shard: plain.Shard, update: plain.Update, weights: Tensor | Quantized | None) -> None:
        """Uses up the gradients, and casts the new masters into `weights`.

        Those may be staged in the gradients' own buffer, starting no later than the shard does.
        """
        plain.adamw(shard, update)
        if weights is not None:
            self.cast_into(shard.master, weights)

    def forward(self, x: Tensor, w: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """x @ w.T"""
        y = x.new_empty(len(x), len(w) // len(sizes), dtype=dtype)
        plain.forward(x, w, [*sizes], y)
        return y

    def input_grad(self, dy: Tensor, w: Tensor, sizes: Sequence[int]) -> Tensor:
        """dy @ w, in w's dtype."""
        dx = w.new_empty(len(dy), w.shape[1])
        plain.input_grad(dy, w, [*sizes], dx)
        return dx

    def weight_grad(self, dy: Tensor, x: Tensor, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        """dy.T @ x in fp32, added to `dw` or written over it."""
        plain.weight_grad(dy, x, [*sizes], dw, add)

    def mxfp8_forward(self, x: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        """From rowwise operands, to bf16."""
        return self.forward(self.dequantize(x), self.dequantize(w), sizes, torch.bfloat16)

    def mxfp8_input_grad(self, dy: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        """From a rowwise dy and a columnwise w, to bf16."""
        return self.input_grad(self.dequantize(dy), self.dequantize(w), sizes)

    def mxfp8_weight_grad(self, dy: Blocks, x: Blocks, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        """From columnwise operands."""
        self.weight_grad(self.dequantize(dy), self.dequantize(x), sizes, dw, add=add)
