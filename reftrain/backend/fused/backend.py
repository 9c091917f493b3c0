"""The Triton backend."""

from reftrain.backend.base import Backend
from reftrain.backend.fused import quantizer


class TritonBackend(Backend):
    name = "triton"

    quantize_kernel = staticmethod(quantizer.quantize)
    dequantize_kernel = staticmethod(quantizer.dequantize)
