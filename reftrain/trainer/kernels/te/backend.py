"""The Transformer Engine backend. Only the GEMMs are the library's: the quantizer and the bytes stay ours."""

from collections.abc import Sequence

from torch import Tensor

from reftrain.trainer.kernels.fused.backend import TritonBackend
from reftrain.trainer.kernels.te import products
from reftrain.trainer.kernels.te.self_check import checked_library
from reftrain.trainer.mxfp8 import Blocks


class TransformerEngineBackend(TritonBackend):
    """Making one loads nothing and touches no GPU, and no product runs on a library that has not been checked."""

    name = "te"
    mxfp8 = "native"

    def mxfp8_forward(self, x: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        return products.forward(checked_library(w.data.device.type), x, w, sizes)

    def mxfp8_input_grad(self, dy: Blocks, w: Blocks, sizes: Sequence[int]) -> Tensor:
        return products.input_grad(checked_library(w.data.device.type), dy, w, sizes)

    def mxfp8_weight_grad(self, dy: Blocks, x: Blocks, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
        products.weight_grad(checked_library(dw.device.type), dy, x, sizes, dw, add=add)
