"""NCCL's process group. An operation lands as late as NCCL allows, so that a missing wait shows.

NCCL runs the operations of one communicator in order. So one has landed once it, or a later one on the same
communicator, has been awaited, or the device has been synchronized. Nothing else lands it. A group has one
communicator for its collectives, and one for each peer of its sends and receives.
"""

import os
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from reftrain.emulator.collectives import Exchange, Plan, Wire, by_rank, combine, move, rows, shards, to_everyone
from reftrain.emulator.device import HOST, THREAD, is_wrapper, unseen
from reftrain.emulator.refusal import refuse_unless, refusing
from reftrain.emulator.tensors import monkeypatch

NCCL_VERSION = (2, 27, 7)


@dataclass
class Flight:
    """What became of one watched operation."""

    operation: str
    position: int  # on its communicator
    # On its own handle, or on that of a later operation of its kind. Whatever else lands it does so by luck.
    awaited: bool = False
    disturbed: bool = False  # its inputs or outputs changed before it landed


_watchers: list[list[Flight]] = []


@contextmanager
def watching() -> Iterator[list[Flight]]:
    """The operations that are issued meanwhile. Each is kept up to date afterwards."""
    _watchers.append([])
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


class _WatchedExchange(Exchange):
    def __init__(self, plan: Plan, wire: Wire, rank: int, flight: Flight) -> None:
        super().__init__(plan, wire, rank)
        self._flight, self._at_issue = flight, self._checksums()

    def _checksums(self) -> list[int]:
        buffers = (*self._plan.sends.values(), *self._plan.writes)
        return [zlib.crc32(buffer.reshape(-1).view(torch.uint8).numpy().tobytes()) for buffer in buffers]

    def land(self) -> None:
        self._flight.disturbed = self._plan.touches_its_buffers and self._checksums() != self._at_issue
        super().land()


class _Communicator:
    everyone: ClassVar[weakref.WeakSet["_Communicator"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.issued, self.last_operation = 0, ""
        self._unawaited: list[Flight] = []
        self._pending: deque[Exchange] = deque()
        self.everyone.add(self)

    def issue(self, plan: Plan, wire: Wire, rank: int) -> None:
        while any(earlier.feeds(plan) for earlier in self._pending):
            self._pending.popleft().land()
        if _watchers:
            flight = Flight(plan.name, self.issued)
            _watchers[-1].append(flight)
            self._unawaited.append(flight)
            self._pending.append(_WatchedExchange(plan, wire, rank, flight))
        else:
            self._pending.append(Exchange(plan, wire, rank))
        self.issued, self.last_operation = self.issued + 1, plan.name

    def await_first(self, count: int, operation: str) -> None:
        for flight in self._unawaited:
            flight.awaited = flight.position < count and flight.operation == operation
        self._unawaited = [flight for flight in self._unawaited if not flight.awaited]
        self.land_first(count)

    def land_first(self, count: int) -> None:
        while self.issued - len(self._pending) < count:
            unseen(self._pending.popleft().land)


class Work(dist.Work):
    """Stands for all that its communicators had been given when it was made."""

    def __init__(self, communicators: Sequence[_Communicator]) -> None:
        super().__init__()
        self._positions = [(used, used.issued, used.last_operation) for used in communicators]

    def wait(self, timeout: timedelta | None = None) -> bool:
        for communicator, count, operation in self._positions:
            communicator.await_first(count, operation)
        return True

    def is_completed(self) -> bool:
        return self.wait()  # or a loop that polls would never end

    get_future = refusing("the future of a collective")


def land_everything() -> None:
    if not THREAD.observing:
        for communicator in list(_Communicator.everyone):
            communicator.land_first(communicator.issued)


def _plain(value: Any) -> Any:
    """Tensors that keep these bytes, whatever the caller does to its own before the wait."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Tensor):
        refuse_unless(not is_wrapper(type(value)), f"a collective on a {type(value).__name__}")
        return value.detach()
    return value


def _operation(method: Callable[..., Work]) -> Callable[..., Work]:
    @wraps(method)
    def issue(self: "ProcessGroupNCCL", *args: Any, **kwargs: Any) -> Work:
        return unseen(lambda: method(self, *map(_plain, args), **kwargs))

    return issue


class ProcessGroupNCCL(dist.ProcessGroup):
    """torch.distributed makes one of these for the backend "nccl", and calls the methods below."""

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            # Priorities and NCCL's tuning change only the speed.
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()

    _gloo: ClassVar[Any] = None
    supports_splitting = False

    def __init__(self, store: Any, rank: int, size: int, options: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        if not options.global_ranks_in_group:  # the default group
            ProcessGroupNCCL._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        global_ranks = options.global_ranks_in_group or range(size)
        self._name: str = options.group_name
        self._description = ""
        # An observer has its own wire and communicators, so that it neither lands nor reorders anything.
        self._wires = {
            observing: Wire(self._gloo, f"{self._name} {observing}", global_ranks, options._timeout)
            for observing in (False, True)
        }
        self._communicators: dict[tuple[bool, int | None], _Communicator] = defaultdict(_Communicator)

    def _issue(self, *plans: Plan, peer: int | None = None) -> Work:
        communicator = self._communicators[THREAD.observing, peer]
        for plan in plans:
            communicator.issue(plan, self._wires[THREAD.observing], self.rank())
        return Work([communicator])

    @_operation
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        size = self.size()
        return self._issue(
            *(combine("all-reduce", to_everyone(tensor, size), tensor, opts.reduceOp, size) for tensor in tensors)
        )

    @_operation
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,) = tensors
        if self.rank() != opts.rootRank:
            return self._issue(move("reduce", {opts.rootRank: tensor}, {}))
        return self._issue(combine("reduce", {opts.rootRank: tensor}, tensor, opts.reduceOp, self.size()))

    @_operation
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,) = tensors
        sends = to_everyone(tensor, self.size()) if self.rank() == opts.rootRank else {}
        return self._issue(move("broadcast", sends, {opts.rootRank: tensor}))

    @_operation
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._issue(move("all-gather", to_everyone(inputs[0], self.size()), by_rank(outputs[0])))

    @_operation
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        size = self.size()
        pairs = zip(outputs, inputs, strict=True)
        return self._issue(
            *(move("all-gather", to_everyone(shard, size), shards(whole, shard, size)) for whole, shard in pairs)
        )

    def all_gather_single(self, output: Tensor, shard: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [shard], opts)

    @_operation
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        return self._issue(combine("reduce-scatter", by_rank(inputs[0]), outputs[0], opts.reduceOp, self.size()))

    @_operation
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        size = self.size()
        pairs = zip(outputs, inputs, strict=True)
        return self._issue(
            *(combine("reduce-scatter", shards(whole, out, size), out, opts.reduceOp, size) for out, whole in pairs)
        )

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    @_operation
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        return self._issue(move("gather", {opts.rootRank: inputs[0]}, by_rank(outputs[0] if outputs else [])))

    @_operation
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        return self._issue(move("scatter", by_rank(inputs[0] if inputs else []), {opts.rootRank: outputs[0]}))

    @_operation
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._issue(move("all-to-all", by_rank(inputs), by_rank(outputs)))

    @_operation
    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: Sequence[int], source_rows: Sequence[int], opts: Any = None
    ) -> Work:
        size = self.size()
        return self._issue(move("all-to-all", rows(source, source_rows, size), rows(output, output_rows, size)))

    @_operation
    def barrier(self, opts: Any = None) -> Work:
        size = self.size()
        return self._issue(move("barrier", to_everyone(torch.zeros(1), size), by_rank(torch.zeros(size, 1).unbind())))

    @_operation
    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        """NCCL has no tags."""
        refuse_unless(peer != self.rank(), "a send to the sender")
        return self._issue(move("send", {peer: tensors[0]}, {}), peer=peer)

    @_operation
    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        refuse_unless(peer != self.rank(), "a receive from the receiver")
        return self._issue(move("send", {}, {peer: tensors[0]}), peer=peer)

    def _start_coalescing(self, device: torch.device) -> None:
        self._issued_before = {key: communicator.issued for key, communicator in self._communicators.items()}

    def _end_coalescing(self, device: torch.device) -> Work:
        communicators = self._communicators.items()
        return Work([used for key, used in communicators if used.issued != self._issued_before.get(key)])

    # Older torch knows these operations by other names.
    allreduce_coalesced = allreduce
    _allgather_base: Any = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base: Any = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    recv_anysource = refusing("a receive from any rank")
    register_mem_pool = refusing("NCCL's registered memory")
    _comm_ptr = refusing("a pointer to NCCL's communicator")

    def shutdown(self) -> None:
        for communicator in self._communicators.values():
            communicator.land_first(communicator.issued)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _set_sequence_number_for_group(self) -> None:
        pass

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def name(self) -> str:
        return "nccl"

    # Tells torch to keep pickled objects on the host.
    _device_types = property(lambda self: [HOST])
    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)


def install() -> None:
    os.register_at_fork(after_in_child=_Communicator.everyone.clear)  # a worker must not land its parent's collectives
    monkeypatch(distributed_c10d, _NCCL_AVAILABLE=True, ProcessGroupNCCL=ProcessGroupNCCL)
    monkeypatch(dist, ProcessGroupNCCL=ProcessGroupNCCL)
    monkeypatch(torch.cuda.nccl, version=lambda: NCCL_VERSION)
