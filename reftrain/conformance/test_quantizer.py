"""The quantizer on wide-range data, and the GPU's kernels against the torch ones."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import Tensor

from reftrain.conformance.mxfp8_oracle import rounded, wide_range
from reftrain.conformance.trials import Batch
from reftrain.runner.settings import Tier
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.choice import choose_backend
from reftrain.trainer.mxfp8 import ELEMENTS, Blocks, Element

CHECK = "Codec"
BACKENDS = ("triton", "torch")


def _assert_round_trip(name: str, device: str) -> None:
    backend, matrix = choose_backend("auto", device), wide_range(96, 160, seed=0).to(device)
    quantized = backend.quantize(matrix, ELEMENTS[name])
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


def _assert_byte_equal(backend: str, element: str, device: str) -> None:
    assert_byte_equal_to_torch(choose_backend(backend, device), device, ELEMENTS[element])


BATCH = Batch(
    "quantizer",
    {element: partial(_assert_round_trip, element) for element in ELEMENTS}
    | {"-".join(pair): partial(_assert_byte_equal, *pair) for pair in product(BACKENDS, ELEMENTS)},
)


@pytest.mark.parametrize("element", ELEMENTS)
def test_round_trip_matches_the_definition(subject: Reference, element: str) -> None:
    BATCH.check(element, subject)


@pytest.mark.gpu
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_gpu_kernels_are_byte_equal_to_torch_on_the_cpu(
    reference_on: Callable[[Tier], Reference], backend: str, element: str
) -> None:
    BATCH.check(f"{backend}-{element}", reference_on("gpu"))
