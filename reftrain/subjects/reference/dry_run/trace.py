"""The real trainer on the meta device: every shape and lifetime, no values, and no memory."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from reftrain.config.spec import Spec
from reftrain.probe.meter import LiveBytesMeter
from reftrain.probe.recorder import PhaseMemory
from reftrain.record.model import Record
from reftrain.subjects.reference.adapter import Probing
from reftrain.subjects.reference.dry_run.jobs import shortened
from reftrain.subjects.reference.dry_run.peers import BalancedPeers, balanced_rows, world_of_one
from reftrain.trainer.checkpoint.resume import Progress, Resume
from reftrain.trainer.checkpoint.tensors import Reader
from reftrain.trainer.loop import Trainer


class _TracedTrainer(Trainer):
    def _fill_masters(self) -> None:
        pass  # on a GPU, copies from the host

    def _reader(self, resume: Resume) -> Reader:
        return lambda name, wanted: iter(())  # likewise


class _FlashAttention(torch.autograd.Function):
    """What it allocates and keeps. On the meta device, torch would choose one that keeps a length x length matrix."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed, log_sums = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(q, k, v, mixed, log_sums)
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(part) for part in ctx.saved_tensors[:3])


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: bool) -> Tensor:
    mixed: Tensor = _FlashAttention.apply(q, k, v)
    return mixed


def trace(spec: Spec, rank: int, *, resumed: bool) -> Record:
    """One rank's memory in build, load, a first step, a steady step and evaluation, with balanced routing."""
    spec = shortened(replace(spec, precision=replace(spec.precision, backend="torch")), steps=2)
    rows = balanced_rows(spec)
    world = world_of_one(spec, rank, torch.device("meta"), lambda place, size: BalancedPeers(None, place, size, rows))
    # With no values, a checkpoint from before the first step is as good as any.
    resume = Resume(Path(), Progress(), spec.schedule, moments=True, notes=[]) if resumed else None
    with patch("torch.nn.functional.scaled_dot_product_attention", _flash_attention), LiveBytesMeter() as meter:
        probing = Probing(PhaseMemory(meter))
        trainer = _TracedTrainer(spec, world, resume, [probing])
        trainer.run()
    return probing.record(trainer, figures="traced")
