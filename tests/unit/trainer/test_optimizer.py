from types import SimpleNamespace

import pytest
import torch

from reftrain.config.spec import OptimizerSpec
from reftrain.trainer.kernels import plain
from reftrain.trainer.optimizer import adamw, squared_norm


@pytest.mark.parametrize("is_vector", [False, True])
def test_several_steps_match_torch(is_vector):
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(8, 4))
    optimizer = torch.optim.AdamW([theirs], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0 if is_vector else 0.2)
    layout = SimpleNamespace(kind=SimpleNamespace(is_vector=is_vector))
    shard = plain.Shard(theirs.detach().clone(), *torch.zeros(3, 8, 4))
    ours = SimpleNamespace(layout=layout, grad_shard=shard.grad, update=lambda update: plain.adamw(shard, update))
    for step, size in enumerate([1.0, 0.01, 5.0, 0.1], 1):  # two are clipped, two are not
        theirs.grad = torch.randn(8, 4) * size
        shard.grad.copy_(theirs.grad)
        adamw(ours, OptimizerSpec(0.8, 0.9, 1e-3, 0.2, clip=1.0), 0.1, step, squared_norm([ours]).sqrt().item())
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        optimizer.step()
        torch.testing.assert_close(shard.master, theirs.detach(), rtol=1e-6, atol=1e-6)
