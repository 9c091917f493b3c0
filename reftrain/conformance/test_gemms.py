"""The three MXFP8 products against float64 products of independently quantized operands."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import Tensor

from reftrain.conformance.mxfp8_oracle import rounded, wide_range
from reftrain.conformance.trials import Batch
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer.kernels.choice import choose_backend
from reftrain.trainer.model.mxfp8_linear import MXFP8Linear
from reftrain.trainer.mxfp8 import E4M3, ELEMENTS, Quantized

CHECK = "Codec"
OUT, IN = 96, 160
GEMMS = ("forward", "input-grad", "weight-grad")
SIZES = {"dense": [128], "grouped": [64, 0, 32, 96]}
# Per element, of the sum of the products' magnitudes: what accumulating in fp32 may lose.
ACCUMULATION = 2.0**-19
BF16_ROUNDING = 2.0**-8


@dataclass
class _Weight:
    mxfp8: Quantized
    main_grad: Tensor
    has_grad: bool = False

    def values(self) -> Tensor:
        raise AssertionError("an MXFP8 layer must not ask for unquantized weights")

    def quantized(self) -> Quantized:
        return self.mxfp8

    def grad_done(self) -> None:
        pass


def _assert_right_orientations(gemm: str, sizes: list[int], grad_element: str, device: str) -> None:
    x = wide_range(sum(sizes), IN, seed=1).to(device).requires_grad_()
    w = wide_range(len(sizes) * OUT, IN, seed=2).to(device)
    dy = wide_range(sum(sizes), OUT, seed=3).to(device)
    backend = choose_backend("auto", device)
    weight = _Weight(backend.quantize(w, E4M3), torch.full(w.shape, torch.nan, device=device))
    y = MXFP8Linear(backend, ELEMENTS[grad_element])(x, weight, sizes)
    (dx,) = torch.autograd.grad(y, x, dy)

    xs, ws, dys = x.split(sizes), w.split(OUT), dy.split(sizes)
    # Each product as left @ right, so blocks must run along axis 1 of the left and axis 0 of the right.
    found, lefts, rights, left_element, rounding = {
        "forward": (y, xs, [one.T for one in ws], "e4m3", BF16_ROUNDING),
        "input-grad": (dx, dys, ws, grad_element, BF16_ROUNDING),
        "weight-grad": (weight.main_grad, [one.T for one in dys], xs, grad_element, 0.0),
    }[gemm]

    def matches(left_axis: int, right_axis: int) -> bool:
        pairs = [
            (rounded(left, left_element, left_axis), rounded(right, "e4m3", right_axis))
            for left, right in zip(lefts, rights, strict=True)
        ]
        expected = np.concatenate([left @ right for left, right in pairs])
        magnitude = np.concatenate([np.abs(left) @ np.abs(right) for left, right in pairs])
        error = np.abs(found.detach().cpu().double().numpy() - expected)
        return bool((error <= rounding * np.abs(expected) + ACCUMULATION * magnitude).all())

    assert [axes for axes in product((0, 1), repeat=2) if matches(*axes)] == [(1, 0)]


BATCH = Batch(
    "gemms",
    {
        f"{gemm}-{kind}-{grad_element}": partial(_assert_right_orientations, gemm, SIZES[kind], grad_element)
        for gemm, kind, grad_element in product(GEMMS, SIZES, ELEMENTS)
    },
)


@pytest.mark.parametrize("name", BATCH.trials)
def test_gemm_multiplies_the_right_orientations(subject: Reference, name: str) -> None:
    BATCH.check(name, subject)
