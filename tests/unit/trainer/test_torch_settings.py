"""What the trainer asks of torch and NCCL."""

import os
from unittest.mock import MagicMock

import pytest
import torch

from reftrain.trainer.kernels import plain
from reftrain.trainer.parallel import world


@pytest.mark.parametrize(("before", "after"), [("NVLS", "Ring"), ("Tree", "Tree"), ("", "Ring")])
def test_deterministic_mode_pins_nccls_algorithm(monkeypatch, before, after):
    monkeypatch.setattr(world, "torch", MagicMock())
    monkeypatch.setattr(os, "environ", {"NCCL_ALGO": before})
    world.set_numerics(deterministic=True)
    assert os.environ["NCCL_ALGO"] == after


@pytest.mark.parametrize("has_out_dtype", [True, False])
def test_a_torch_without_addmms_out_dtype_is_never_asked_for_it(monkeypatch, has_out_dtype):
    monkeypatch.setattr(plain, "ADDMM_HAS_OUT_DTYPE", has_out_dtype)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch, "addmm", addmm := MagicMock(side_effect=None if has_out_dtype else torch.addmm))
    a, out = torch.full((2, 2), 3, dtype=torch.bfloat16), torch.ones(2, 2)
    plain._product(a, a, out, add=True)
    assert any(call.args[3:] == (torch.float32,) for call in addmm.call_args_list) == has_out_dtype
    assert has_out_dtype or out.tolist() == [[19, 19], [19, 19]]
