import torch

from reftrain.probe.meter import LiveBytesMeter
from reftrain.trainer.model import gpt


def test_attention_that_needs_all_heads_gives_the_same_values_and_keeps_no_copies(monkeypatch):
    monkeypatch.setattr(gpt, "_CPU_ATTENTION_NEEDS_ALL_HEADS", True)
    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(3, heads, 64, 16, requires_grad=True) for heads in (8, 2, 2)]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    with LiveBytesMeter() as meter:
        mixed = gpt.causal_attention(q, k, v)
    log_sums = q[..., 0].nbytes
    assert meter.current() == mixed.nbytes + log_sums
    torch.testing.assert_close(mixed, expected)
    gradient = torch.randn_like(q)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, gradient) for result in (mixed, expected)))
