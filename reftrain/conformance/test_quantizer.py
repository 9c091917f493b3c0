"""The quantizer on known vectors and wide-range data, and the GPU's kernels against the torch ones."""

import math

import numpy as np
import pytest
import torch
from torch import Tensor

from reftrain.conformance.mxfp8_oracle import rounded, wide_range
from reftrain.mxfp8.backend import Backend, choose_backend
from reftrain.mxfp8.format import E4M3, E5M2, Blocks, Element

# A block's first values (the rest are zero), and the scale and bytes that Transformer Engine makes of them.
VECTORS = [
    (E4M3, [0.0, -0.0], 0x00, "00 80"),
    (E4M3, [1, -1, 0.5], 0x77, "78 f8 70"),
    (E4M3, [448, 1], 0x7F, "7e 38"),
    (E4M3, [450, 1], 0x80, "76 30"),
    (E4M3, [510, 1], 0x80, "78 30"),
    (E4M3, [448, 17, 19, -17], 0x7F, "7e 58 5a d8"),
    (E4M3, [448, 2**-9, 2**-10, 3 * 2**-10], 0x7F, "7e 01 00 02"),
    (E4M3, [1.75 * 2**-119, 2**-127], 0x00, "7e 38"),
    (E4M3, [math.inf, 1, 2.0**127], 0xFE, "7e 00 38"),
    (E4M3, [math.nan, 448], 0x7F, "7f 7e"),
    (E5M2, [57600, 1], 0x80, "77 38"),
]


@pytest.mark.parametrize(("element", "values", "scale", "codes"), VECTORS, ids=[vector[3] for vector in VECTORS])
def test_known_vector(device: str, element: Element, values: list[float], scale: int, codes: str) -> None:
    backend = choose_backend("auto", device)
    matrix = torch.zeros(32, 32, dtype=torch.bfloat16, device=device)
    matrix[0, : len(values)] = torch.tensor(values)
    rowwise, columnwise = (
        backend.quantize(matrix, element).rowwise,
        backend.quantize(matrix.T, element).columnwise,
    )
    for data, scales in ((rowwise.data[0], rowwise.scales), (columnwise.data[:, 0], columnwise.scales)):
        assert scales[0, 0].item() == scale
        assert bytes(data.view(torch.uint8).tolist()) == bytes.fromhex(codes).ljust(32, b"\0")


def test_extreme_scales_dequantize(device: str) -> None:
    ones = torch.ones(32, 32, device=device).to(E4M3.dtype)
    scales = torch.tensor([0, 127, 254, 255] * 8, dtype=torch.uint8, device=device)[:, None]
    found = choose_backend("auto", device).dequantize(Blocks(ones, scales))[:4, 0].tolist()
    assert found[:3] == [2.0**-127, 1.0, 2.0**127]
    assert math.isnan(found[3])


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_round_trip_matches_the_definition(device: str, name: str) -> None:
    backend, matrix = choose_backend("auto", device), wide_range(96, 160, seed=0).to(device)
    quantized = backend.quantize(matrix, E4M3 if name == "e4m3" else E5M2)
    for axis, blocks in enumerate((quantized.columnwise, quantized.rowwise)):
        np.testing.assert_array_equal(backend.dequantize(blocks).cpu().double(), rounded(matrix, name, axis))


def _bits(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().nan_to_num(math.nan, math.inf, -math.inf).view(torch.int16)
    return tensor.cpu().view(torch.uint8)


def assert_byte_equal_to_torch(backend: Backend, device: str, element: Element) -> None:
    """On every bf16 value among near and far neighbours, on fp32 masters, and on every code at every scale."""
    reference, random = choose_backend("torch", "cpu"), torch.Generator().manual_seed(0)
    every_bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    shuffled = every_bf16[torch.randperm(2**16, generator=random)]
    masters = wide_range(64, 160, seed=4).float() * (1 + torch.rand(64, 160, generator=random))
    for matrix in (every_bf16.view(256, 256), shuffled.view(256, 256), masters):
        expected, found = reference.quantize(matrix, element), backend.quantize(matrix.to(device), element)
        for ours, theirs in zip(found.tensors(), expected.tensors(), strict=True):
            assert torch.equal(_bits(ours), _bits(theirs))

    codes = torch.arange(256).byte().repeat(256, 1)
    scales = torch.arange(256).byte()[:, None].repeat(1, 8)
    for data, blocks in ((codes, scales), (codes.T.contiguous(), scales.T.contiguous())):
        data = data.view(element.dtype)
        ours = backend.dequantize(Blocks(data.to(device), blocks.to(device)))
        assert torch.equal(_bits(ours), _bits(reference.dequantize(Blocks(data, blocks))))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_gpu_kernels_are_byte_equal_to_torch_on_the_cpu(name: str, element: Element) -> None:
    assert_byte_equal_to_torch(choose_backend(name, "cuda"), "cuda", element)
