"""What the gather modes rely on, for any finite weights."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from reftrain.conformance.mxfp8_oracle import rounded
from reftrain.trainer.kernels.choice import choose_backend
from reftrain.trainer.mxfp8 import E4M3, E5M2
from tests.unit.seeds import seeded

BACKEND = choose_backend("torch", "cpu")
ELEMENTS = {"e4m3": E4M3, "e5m2": E5M2}
NAMES = st.sampled_from(list(ELEMENTS))


@st.composite
def masters(draw):
    """fp32, with few enough mantissa bits for ties and block maxima on the boundary to be common."""
    shape = draw(st.integers(1, 3)) * 32, draw(st.integers(1, 3)) * 32
    random, bits = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([2, 4, 8, 23]))
    exponents = draw(st.integers(-60, 60)) + random.integers(0, draw(st.integers(1, 40)), shape)
    values = (1 + random.integers(0, 2**bits, shape) / 2**bits) * 2.0**exponents * random.choice([-1, 1], shape)
    return torch.from_numpy(values * (random.random(shape) < draw(st.sampled_from([1, 0.5, 0.02])))).float()


def stored(quantized):
    return [tensor.view(torch.uint8).tolist() for tensor in quantized.tensors()]


@seeded(60)
@given(masters(), NAMES)
def test_a_master_is_quantized_as_the_definition_rounds_its_bf16(master, name):
    quantized = BACKEND.quantize(master, ELEMENTS[name])
    for axis, blocks in enumerate((quantized.columnwise, quantized.rowwise)):
        np.testing.assert_array_equal(BACKEND.dequantize(blocks).double(), rounded(master.bfloat16(), name, axis))


@seeded(30)
@given(masters(), NAMES)
def test_a_bands_owner_can_quantize_it_alone(master, name):
    whole = BACKEND.quantize(master, ELEMENTS[name])
    for band in (slice(start, start + 32) for start in range(0, len(master), 32)):
        assert stored(BACKEND.quantize(master[band], ELEMENTS[name])) == stored(whole[band])


@seeded(30)
@given(masters(), NAMES)
def test_quantizing_again_keeps_the_values(master, name):
    once = BACKEND.dequantize(BACKEND.quantize(master, ELEMENTS[name]).rowwise)
    assert torch.equal(BACKEND.dequantize(BACKEND.quantize(once, ELEMENTS[name]).rowwise), once)
