"""A trace is one rank of a world of any size, in which every peer sends this rank what this rank sends itself."""

import copy
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from reftrain.emulator import counting
from reftrain.emulator.collectives import Plan
from reftrain.emulator.device import MEMORY, unseen
from reftrain.emulator.hollow import is_hollow
from reftrain.emulator.nccl import ProcessGroupNCCL, Work
from reftrain.emulator.refusal import refusing
from reftrain.emulator.tensors import monkeypatch
from reftrain.record.allocations import LARGEST_NVLINK_DOMAIN, Communicator, EventLog, Use

# By the group's name, and the peer if it is a pair's own.
COMMUNICATORS: dict[tuple[str, int | None], Communicator] = {}
# NCCL gathers and scatters with a send or a receive for each peer, as it does an all-to-all.
_USES: dict[str, Use] = {
    "send": "point-to-point",
    "all-to-all": "all-to-all",
    "gather": "all-to-all",
    "scatter": "all-to-all",
}


def _repeat(output: Tensor, shard: Tensor, rank: int, size: int) -> None:
    output.view(size, shard.numel()).copy_(shard.flatten().clone())


def _repeat_own_rows(output: Tensor, source: Tensor, rank: int, size: int, counts: Sequence[int]) -> None:
    counts = list(counts) or [len(source) // size] * size
    own = source.narrow(0, int(sum(counts[:rank])), int(counts[rank]))
    if own.numel() * size == output.numel():
        _repeat(output, own, rank, size)


def _reduce(output: Tensor, source: Tensor, rank: int, size: int, operation: Any) -> None:
    """The source is the output itself, or has a part for each rank."""
    if source.numel() > output.numel():
        source = source.view(size, -1)[rank]
    name = operation.op.name
    result = source * size if name == "SUM" else source**size if name == "PRODUCT" else source.clone()
    output.copy_(result.reshape(output.shape))


class MirroredGroup(ProcessGroupNCCL):
    """What comes from one particular peer, as in a broadcast, never arrives."""

    is_batching = False

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, **settings: object) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._communicators = {}
        self._global_ranks = getattr(options, "global_ranks_in_group", None) or range(size)
        self.options = SimpleNamespace()

    def note(self, use: Use, peer: int | None = None) -> None:
        key = self._name, None if self.is_batching else peer
        if key not in COMMUNICATORS:
            own = self._global_ranks[self.rank()]
            ranks = self._global_ranks if key[1] is None else sorted([own, self._global_ranks[key[1]]])
            nearby = [rank for rank in ranks if abs(rank - own) < LARGEST_NVLINK_DOMAIN]
            COMMUNICATORS[key] = Communicator(self._description, len(ranks), nearby, [], [])
        used = COMMUNICATORS[key]
        if use not in used.uses:
            used.uses.append(use)
        if peer is not None and peer not in used.peers:
            used.peers.append(peer)

    def _issue(self, *plans: Plan, peer: int | None = None) -> Work:
        for plan in plans:
            self.note(_USES.get(plan.name, "collectives"), peer)
            own = plan.sends.get(self.rank())
            if own is None or any(map(is_hollow, (own, *plan.writes))):
                continue
            if all(like.numel() == own.numel() for like in plan.expects.values()):
                plan.finish([own] * len(plan.expects))
        return Work([])

    # These are frequent, and a plan for each of many peers takes long.
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        self.note("collectives")
        for tensor in tensors:
            self._compute(_reduce, tensor, tensor, opts.reduceOp)
        return Work([])

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        self.note("collectives")
        for output, whole in zip(outputs, inputs, strict=True):
            self._compute(_reduce, output, whole, opts.reduceOp)
        return Work([])

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        self.note("collectives")
        for output, shard in zip(outputs, inputs, strict=True):
            self._compute(_repeat, output, shard)
        return Work([])

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: Sequence[int], source_rows: Sequence[int], opts: Any = None
    ) -> Work:
        self.note("all-to-all")
        self._compute(_repeat_own_rows, output, source, source_rows)
        return Work([])

    def broadcast(self, *arguments: object, **options: object) -> Work:
        self.note("collectives")
        return Work([])

    def _compute(self, operation: Callable[..., None], output: Tensor, source: Tensor, *more: object) -> None:
        if not (is_hollow(output) or is_hollow(source)):
            unseen(lambda: operation(output.detach(), source.detach(), self.rank(), self.size(), *more))

    barrier = broadcast
    allreduce_coalesced = allreduce
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single


class _MirroredGloo(MirroredGroup):
    def note(self, use: Use, peer: int | None = None) -> None:
        """It takes nothing of the GPU."""


def _batch_isend_irecv(operations: list[Any], *, real: Any = dist.batch_isend_irecv) -> Any:
    """torch tells only its own kind of group of a batch."""
    MirroredGroup.is_batching = True
    try:
        return real(operations)
    finally:
        MirroredGroup.is_batching = False


def _meet_nobody(url: str, rank: int, world_size: int, **options: object) -> Iterator[tuple[Any, int, int]]:
    yield dist.HashStore(), rank, world_size


def _all_gather_object(object_list: list[Any], obj: Any, group: Any = None, **options: object) -> None:
    object_list[:] = [copy.copy(obj)] * len(object_list)


def _gather_object(obj: Any, object_gather_list: list[Any] | None = None, *args: object, **options: object) -> None:
    _all_gather_object(object_gather_list or [], obj)


def _mirror_peers() -> None:
    monkeypatch(
        distributed_c10d, ProcessGroupNCCL=MirroredGroup, ProcessGroupGloo=_MirroredGloo, rendezvous=_meet_nobody
    )
    monkeypatch(dist, ProcessGroupNCCL=MirroredGroup, batch_isend_irecv=_batch_isend_irecv)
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
    MEMORY.log = EventLog()
    _mirror_peers()
