"""A trace is one rank of a world of any size, in which every peer sends this rank what this rank sends itself."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from reftrain.emulator import counting
from reftrain.emulator.collectives import Plan
from reftrain.emulator.device import unseen
from reftrain.emulator.hollow import is_hollow
from reftrain.emulator.nccl import ProcessGroupNCCL, Work
from reftrain.emulator.refusal import refusing
from reftrain.emulator.tensors import monkeypatch


def _repeat(shard: Tensor, output: Tensor, times: int) -> None:
    output.detach().view(times, shard.numel()).copy_(shard.detach().flatten().clone())


class MirroredGroup(ProcessGroupNCCL):
    """It stands in for gloo too. What comes from one particular peer, as in a broadcast, never arrives."""

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, **settings: object) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._communicators = {}
        self.options = SimpleNamespace()

    def _issue(self, *plans: Plan, peer: int | None = None) -> Work:
        for plan in plans:
            own = plan.sends.get(self.rank())
            if own is None or any(map(is_hollow, (own, *plan.writes))):
                continue
            if all(like.numel() == own.numel() for like in plan.expects.values()):
                plan.finish([own] * len(plan.expects))
        return Work([])

    # Every layer makes these two, and a plan for each of many peers takes long.
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        for output, shard in zip(outputs, inputs, strict=True):
            if not (is_hollow(output) or is_hollow(shard)):
                unseen(_repeat, shard, output, self.size())
        return Work([])

    def all_to_all_single(self, output: Tensor, *args: Any, **kwargs: Any) -> Work:  # type: ignore[override]
        return Work([]) if is_hollow(output) else super().all_to_all_single(output, *args, **kwargs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single


def _meet_nobody(url: str, rank: int, world_size: int, **options: object) -> Iterator[tuple[Any, int, int]]:
    yield dist.HashStore(), rank, world_size


def _all_gather_object(object_list: list[Any], obj: Any, group: Any = None, **options: object) -> None:
    object_list[:] = [copy.copy(obj)] * len(object_list)


def _gather_object(obj: Any, object_gather_list: list[Any] | None = None, *args: object, **options: object) -> None:
    _all_gather_object(object_gather_list or [], obj)


def _mirror_peers() -> None:
    monkeypatch(
        distributed_c10d, ProcessGroupNCCL=MirroredGroup, ProcessGroupGloo=MirroredGroup, rendezvous=_meet_nobody
    )
    monkeypatch(dist, ProcessGroupNCCL=MirroredGroup)
    # Pickles would travel in hollow tensors.
    for module in (dist, distributed_c10d):
        monkeypatch(
            module,
            all_gather_object=_all_gather_object,
            gather_object=_gather_object,
            broadcast_object_list=lambda *args, **options: None,
            scatter_object_list=refusing("a scatter of objects in a trace"),
        )


def install() -> None:
    counting.install()
    _mirror_peers()
