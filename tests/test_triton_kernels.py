"""Without a GPU, the Triton kernels can still be interpreted and compiled."""

import os
import subprocess
import sys

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from reftrain.backend.fused import quantizer as triton_kernels
from reftrain.mxfp8 import E4M3, E5M2


@pytest.mark.parametrize("element", ["E4M3", "E5M2"])
def test_interpreted_kernels_are_byte_equal_to_torch(element):
    # Triton decides whether to interpret when the kernels are imported, hence the fresh process.
    program = (
        "from reftrain.conformance.test_quantizer import *\n"
        f"assert_byte_equal_to_torch(choose_backend('triton', 'cpu'), 'cpu', {element})"
    )
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


def compile_for(capability, kernel, pointers, **constants):
    constants["WIDTH"] = triton_kernels.WIDTH
    signature = dict(zip(kernel.arg_names, [*pointers, "i32", *["constexpr"] * len(constants)], strict=True))
    return triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(("element", "source"), [(E4M3, "*i32"), (E5M2, "*i16")], ids=["e4m3", "e5m2"])
def test_kernels_compile_and_keep_subnormals(capability, element, source):
    shared = {"MANTISSA": element.mantissa_bits, "BIAS": element.bias}
    quantize, dequantize = triton_kernels.quantize_kernel, triton_kernels.dequantize_kernel
    compiled = [compile_for(capability, quantize, [source, *["*u8"] * 4], **shared, TOP=element.top_exponent)]
    for rowwise in (True, False):
        constants = {"ROWWISE": rowwise, **shared, "HAS_INFINITY": element is E5M2}
        compiled.append(compile_for(capability, dequantize, ["*u8", "*u8", "*i16"], **constants))
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert ".ftz" not in kernel.asm["ptx"]
