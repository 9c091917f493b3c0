"""One rank of a large job without the hardware: traced without values, or replayed on one device.

Its peers are stand-ins, which allocate what real collectives would, and send nothing.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK, CheckpointSpec, Spec
from reftrain.probe.meter import LiveBytesMeter
from reftrain.probe.recorder import PhaseMemory
from reftrain.record.model import Record
from reftrain.record.stored import read_record, write_record
from reftrain.runner.ranks import run_ranks
from reftrain.subjects.reference.adapter import Probing, measuring
from reftrain.subjects.reference.capacity import check_host_memory, reporting_no_memory
from reftrain.subjects.reference.start import find_resume
from reftrain.trainer.checkpoint.resume import Progress, Resume
from reftrain.trainer.loop import Trainer
from reftrain.trainer.parallel.group import Group, Transfer
from reftrain.trainer.parallel.world import World, device_type, set_numerics


def shortened(spec: Spec, steps: int) -> Spec:
    """A few steps on the built-in corpus, and an evaluation if the job has any.

    Every microbatch after the first needs the same memory, so two stand for any number.
    """
    global_batch = min(spec.data.global_batch, 2 * spec.data.micro_batch * spec.parallel.ranks)
    data = replace(
        spec.data,
        path=None,
        split=(0.9, 0.1, 0.0),
        global_batch=global_batch,
        train_samples=steps * global_batch,
        eval_interval=steps + 1,
        eval_iters=min(spec.data.eval_iters, 1),
    )
    return replace(spec, data=data, checkpoint=CheckpointSpec(), exit_interval=None)


@dataclass(frozen=True)
class MirrorPeers(Group):
    """Each peer sends back what it was sent, so traffic has this rank's real routing and finite values."""

    def reduce_scatter(self, buffer: Tensor, cuts: Sequence[int]) -> Transfer:
        return Transfer([])

    def all_gather(self, buffer: Tensor, cuts: Sequence[int]) -> Transfer:
        own = buffer[cuts[self.rank] : cuts[self.rank + 1]]
        for others in (buffer[: cuts[self.rank]], buffer[cuts[self.rank + 1] :]):
            if len(own):
                whole = len(others) // len(own) * len(own)
                others[:whole].view(whole // len(own), *own.shape).copy_(own)
                others[whole:] = own[: len(others) - whole]
            else:
                others.zero_()
        return Transfer([])

    def all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
        return rows if self.size == 1 else rows.clone()

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor.mul_(self.size)


@dataclass(frozen=True)
class BalancedPeers(MirrorPeers):
    """For meta tensors, which have no values: every expert gets an equal share, and every sum is zero."""

    rows_by_expert: tuple[int, ...]

    def exchange_counts(self, sent: Tensor) -> tuple[Tensor, list[list[int]], list[list[int]]]:
        each = sent.shape[1]
        counts = [list(self.rows_by_expert[peer * each :][:each]) for peer in range(self.size)]
        return torch.empty_like(sent), counts, counts

    def sum_on_host(self, values: Tensor) -> list[float]:
        return [0.0] * len(values)


def balanced_rows(spec: Spec) -> tuple[int, ...]:
    if (moe := spec.model.moe) is None:
        return ()
    each, extra = divmod(spec.data.micro_batch * spec.data.seq_length * moe.topk, moe.experts)
    counts = (each + (expert < extra) for expert in range(moe.experts))
    return tuple(count + -count % BLOCK if spec.precision.pad_routing else count for count in counts)


def world_of_one(spec: Spec, rank: int, device: torch.device, peers: Callable[[int, int], Group]) -> World:
    """`peers` makes a group from this rank's place in it and its size."""
    size, split = spec.parallel.ranks, spec.parallel.expert_parallel
    return World(
        device=device,
        everyone=peers(rank, size),
        expert_peers=peers(rank % split, split),
        expert_replicas=peers(rank // split, size // split),
        host=Group(None, 0, 1),
        checkpoint=Group(None, 0, 1),
        collectives="stand-in peers",
    )


# A trace is the real trainer on the meta device: every shape and lifetime, no values, and no memory.


class _TracedTrainer(Trainer):
    def _fill_masters(self) -> None:
        pass  # on a GPU, copies from the host

    def _read_state(self, resume: Resume) -> None:
        pass  # likewise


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


# A replay is one rank for real, with a real checkpoint of its own shard.


# A resumed arm loads the first step's checkpoint, and so still has a first step and a steady one.
_STEPS = 3


def _replay_rank(spec: Spec, rank: int, record: Path, rendezvous: str) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is")
    set_numerics(spec.deterministic)
    world = world_of_one(spec, rank, torch.device(device_type(spec.device)), partial(MirrorPeers, None))
    with reporting_no_memory(rank), measuring(spec, world) as memory:
        probing = Probing(memory)
        trainer = Trainer(spec, world, find_resume(spec), [probing])
        trainer.run()
    write_record(probing.record(trainer), record)


def replay(arms: Sequence[tuple[Spec, bool]], rank: int) -> Iterator[Record]:
    """Each (spec, resumed) in a fresh process. One short run first saves the checkpoint, in the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="reftrain-replay-") as folder:

        def run(spec: Spec) -> Record:
            record = Path(folder, "record.json")
            run_ranks(partial(_replay_rank, spec, rank, record), 1)
            return read_record(record)

        first = shortened(arms[0][0], _STEPS)
        check_host_memory(first, ranks=1)
        run(replace(first, checkpoint=CheckpointSpec(save=folder), exit_interval=1))
        for spec, resumed in arms:
            yield run(replace(shortened(spec, _STEPS), checkpoint=CheckpointSpec(load=folder if resumed else None)))
