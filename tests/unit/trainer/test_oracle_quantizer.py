"""The quantizer against bytes that Transformer Engine 2.20.2 made on an H100, and against torchao."""

import numpy as np
import pytest
import torch

from reftrain.conformance.mxfp8_oracle import wide_range
from reftrain.trainer.kernels.choice import choose_backend
from reftrain.trainer.mxfp8 import E4M3, E5M2
from tests.helpers import DATA

TORCH = choose_backend("torch", "cpu")


def as_bytes(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def test_transformer_engine_recording():
    recorded = np.load(DATA / "te-quantize.npz")
    matrix = torch.from_numpy(recorded["input_bf16_bits"].view(np.int16)).view(torch.bfloat16)
    ours = TORCH.quantize(matrix, E4M3)
    for name, tensor in zip(("row_data", "row_scales", "col_data", "col_scales"), ours.tensors(), strict=True):
        np.testing.assert_array_equal(as_bytes(tensor), recorded[name], name)


@pytest.mark.parametrize("element", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_torchao_rounding_up(element):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    # Large enough to be quantized in several sections.
    matrix = wide_range(1120, 1024, seed=5)
    ours = TORCH.quantize(matrix, element)
    for blocks, turn in ((ours.rowwise, torch.clone), (ours.columnwise, torch.t)):
        scales, data = to_mx(turn(matrix).contiguous(), element.dtype, 32, ScaleCalculationMode.RCEIL)
        np.testing.assert_array_equal(as_bytes(turn(blocks.data)), as_bytes(data))
        np.testing.assert_array_equal(as_bytes(turn(blocks.scales)), as_bytes(scales))


def test_masters_are_rounded_to_bf16_first():
    # Just above the tie between 16 and 18, until bf16 makes it the tie, which goes to the even 16.
    master = torch.zeros(32, 32)
    master[0, :2] = torch.tensor([448, 17.01])
    assert TORCH.dequantize(TORCH.quantize(master, E4M3).rowwise)[0, 1] == 16


def test_sizes_must_be_whole_blocks():
    with pytest.raises(ValueError, match="48 x 32"):
        TORCH.quantize(torch.zeros(48, 32), E4M3)
