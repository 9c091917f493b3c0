"""Without a GPU, the Triton kernels can still be interpreted and compiled."""

import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from reftrain.conformance.twins import CALLS, Inputs
from reftrain.probe.meter import LiveBytesMeter, host_bytes
from reftrain.trainer.kernels.fused import TritonBackend, adamw, layers, matmul, quantizer, rows, swiglu
from reftrain.trainer.mxfp8 import E4M3, E5M2

INTERPRETED = """
import torch
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.fused import matmul
from reftrain.trainer.kernels.fused import TritonBackend
from reftrain.conformance import test_quantizer, twins
from reftrain.trainer.mxfp8 import E4M3, E5M2

for element in (E4M3, E5M2):
    test_quantizer.assert_byte_equal_to_torch(TritonBackend(), "cpu", element)
for name in twins.CALLS:
    twins.assert_close_to_twin(TritonBackend(), "cpu", name)
for backend in (Backend(), TritonBackend()):
    twins.assert_fused_operands_equal_the_quantizers(backend, "cpu")
twins.assert_adamw_ignores_its_destination(TritonBackend(), "cpu")
twins.assert_adamw_stages_in_its_gradients(TritonBackend(), "cpu", rows=96, columns=32)

# The interpreter has no bf16 products, and a CPU is never sent to this kernel.
dy, x, sizes = torch.randn(200, 136), torch.randn(200, 264), [0, 70, 0, 129, 1]
for add in (False, True):
    found = torch.randn(5 * 136, 264)
    Backend().weight_grad(dy, x, sizes, expected := found.clone(), add=add)
    matmul.weight_grad(dy, x, sizes, found, add)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
"""


def test_interpreted_kernels_match_their_twins():
    # Triton decides whether to interpret when the kernels are imported, hence the fresh process.
    subprocess.run([sys.executable, "-c", INTERPRETED], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("head_start", [0, 1, 32, 95, 5000])
@pytest.mark.parametrize("rows", [1, 32, 96, 4097])
def test_no_launch_stages_weights_on_gradients_that_it_reads(rows, head_start):
    """The interpreter runs one program at a time, so it would never meet that race."""
    turns = list(adamw.staging_turns(rows, head_start))
    assert [row for turn, _ in turns for row in range(rows)[turn]] == list(range(rows))
    for turn, at_once in turns:
        last_byte_written, first_byte_read = 2 * (head_start + turn.stop) - 1, 4 * (head_start + turn.start)
        assert last_byte_written < first_byte_read or not at_once
    assert len(turns) <= 4
    assert sum(turn.stop - turn.start for turn, at_once in turns if not at_once) <= 2 * -(-rows // 8)


def compile_instead_of_launching(monkeypatch, capability):
    """Launches take their usual way through Triton, as far as the machine code."""
    compiled = []
    device = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def launcher(kernel, grid):
        return lambda *arguments, **options: compiled.append(kernel.run(*arguments, grid=grid, warmup=True, **options))

    driver = triton.runtime.driver  # `active` became a property after Triton 3.4
    monkeypatch.setattr(type(driver) if hasattr(type(driver), "active") else driver, "active", device)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    for module in (adamw, quantizer, swiglu):
        monkeypatch.setattr(module, "has_fp8_instructions", lambda _: True)
    return compiled


@pytest.mark.parametrize("capability", [90, 100])
def test_every_kernel_compiles_and_the_quantizer_keeps_subnormals(monkeypatch, capability):
    compiled, backend = compile_instead_of_launching(monkeypatch, capability), TritonBackend()
    for call in CALLS.values():
        call(backend, Inputs("cpu", torch.bfloat16))
    dy, x = torch.zeros(2, 64, 256, dtype=torch.bfloat16)
    for add in (False, True):
        matmul.weight_grad(dy, x, [32, 32], torch.zeros(512, 256), add)
    backend.mxfp8_swiglu(x, torch.ones(64, 1), rowwise=True)
    backend.mxfp8_swiglu_grad(dy[:, :128].contiguous(), x, torch.ones(64, 1), E5M2)
    for element, dtype in ((E4M3, torch.float32), (E5M2, torch.bfloat16)):
        for blocks in vars(backend.quantize(torch.zeros(32, 32, dtype=dtype), element)).values():
            backend.dequantize(blocks)

    defined = {
        name
        for module in (adamw, layers, matmul, quantizer, rows, swiglu)
        for name in vars(module)
        if name.endswith("_kernel")
    }
    assert {kernel.name for kernel in compiled if kernel.asm["cubin"]} == defined
    assert not [kernel.name for kernel in compiled if "quantize" in kernel.name and ".ftz" in kernel.asm["ptx"]]
    assert not [kernel.name for kernel in compiled if "adamw" in kernel.name and "fma." in kernel.asm["ptx"]]


def test_a_kernels_binary_is_not_counted_as_host_memory(monkeypatch):
    compiled, meter = compile_instead_of_launching(monkeypatch, 90), LiveBytesMeter()
    TritonBackend().quantize(torch.zeros(32, 32), E4M3)
    binary = compiled[0].asm["cubin"]
    gc.collect()
    before = host_bytes(meter)
    kept = [binary * 1000]
    assert host_bytes(meter) - before < len(kept[0]) / 2
    kept.append(kept[0][::-1])
    assert host_bytes(meter) - before > len(kept[0]) / 2
