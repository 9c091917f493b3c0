from functools import partial

import torch

from reftrain.probe.meter import LiveBytesMeter
from reftrain.trainer.model import gpt


def test_attention_that_needs_all_heads_gives_the_same_values_and_keeps_each_key_once(monkeypatch):
    monkeypatch.setattr(gpt, "_CPU_ATTENTION_NEEDS_ALL_HEADS", True)
    torch.manual_seed(0)
    inputs = [torch.randn(3, 64, heads, 16, requires_grad=True) for heads in (8, 2, 2)]

    def as_the_model_calls(attention):
        return attention(*(part.clone().transpose(1, 2) for part in inputs))

    grouped = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    expected = as_the_model_calls(grouped)
    with LiveBytesMeter() as meter:
        mixed = as_the_model_calls(gpt.causal_attention)
    log_sums = mixed[..., 0].nbytes
    assert meter.current() == sum(part.nbytes for part in inputs) + mixed.nbytes + log_sums
    torch.testing.assert_close(mixed, expected)
    gradient = torch.randn_like(mixed)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, gradient) for result in (mixed, expected)))
