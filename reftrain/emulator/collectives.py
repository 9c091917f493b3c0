"""What each of NCCL's operations sends and computes.

Every collective is a set of messages between pairs of ranks. They are sent when the collective is issued, so
landing it needs only that the others have issued it too, whatever they are waiting for now.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from reftrain.emulator.refusal import refuse_unless


@dataclass(frozen=True)
class Plan:
    """A collective as one rank sees it. Ranks are numbered within the group."""

    name: str
    sends: Mapping[int, Tensor]
    # For each sender, in rank order, a tensor with the shape and dtype of its message.
    expects: Mapping[int, Tensor]
    writes: Sequence[Tensor]
    finish: Callable[[list[Tensor]], object]
    touches_its_buffers: bool = True


class Wire:
    """Messages between the ranks of one group, over the gloo connections that all groups share."""

    def __init__(self, gloo: Any, name: str, global_ranks: Sequence[int], timeout: timedelta) -> None:
        self.timeout = timeout
        self._gloo = gloo
        self._name = name
        self._global_ranks = global_ranks
        self._messages: Counter[tuple[str, int]] = Counter()

    def send(self, operation: str, tensor: Tensor, peer: int) -> Any:
        message = tensor.clone(memory_format=torch.contiguous_format)
        return self._post("send", operation, message, peer)

    def receive(self, operation: str, message: Tensor, peer: int) -> Any:
        return self._post("recv", operation, message, peer)

    def _post(self, direction: str, operation: str, message: Tensor, peer: int) -> Any:
        # Ranks that disagree on an operation or its size never meet, and time out as they would under NCCL.
        counter = (f"{direction} {operation}", peer)
        self._messages[counter] += 1
        label = f"{self._name} {operation} {self._messages[counter]} {message.nbytes}"
        tag = zlib.crc32(label.encode()) >> 1
        return getattr(self._gloo, direction)([message.view(-1).view(torch.uint8)], self._global_ranks[peer], tag)


class Exchange:
    """One collective on its way: what this rank has sent, what it expects, and what it will do on arrival."""

    def __init__(self, plan: Plan, wire: Wire, rank: int) -> None:
        self._plan = plan
        self._timeout = wire.timeout
        self._transfers = []
        self._messages = []
        for peer, like in plan.expects.items():
            if peer == rank:
                # NCCL may read its input at any time before the wait. The rank's own part is read last of all,
                # so that overwriting an input too early shows.
                self._messages.append(plan.sends[rank])
                continue
            message = torch.empty(like.shape, dtype=like.dtype)
            self._messages.append(message)
            if message.numel():
                self._transfers.append(wire.receive(plan.name, message, peer))
        for peer, tensor in plan.sends.items():
            if peer != rank and tensor.numel():
                self._transfers.append(wire.send(plan.name, tensor, peer))

    def feeds(self, later: Plan) -> bool:
        """Whether a later collective reads what this one writes."""
        return any(_overlap(written, read) for written in self._plan.writes for read in later.sends.values())

    def land(self) -> None:
        for transfer in self._transfers:
            transfer.wait(self._timeout)
        self._plan.finish(self._messages)


def _overlap(first: Tensor, second: Tensor) -> bool:
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)


_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


def _reducer(operation: ReduceOp, out: Tensor) -> Callable[[list[Tensor]], None]:
    """Element by element and in rank order, so that no bit depends on how a buffer is cut."""
    name = operation.op.name  # type: ignore[attr-defined]
    refuse_unless(name in _COMBINERS, f"the reduction {name}")
    refuse_unless(name != "AVG" or out.is_floating_point(), f"the reduction AVG on {out.dtype}")

    def finish(parts: list[Tensor]) -> None:
        if name == "AVG":
            parts = [part * (1 / len(parts)) for part in parts]
        out.copy_(reduce(_COMBINERS[name], parts).reshape(out.shape))

    return finish


def _copy_each(outputs: Sequence[Tensor], parts: list[Tensor]) -> None:
    # Cloned first, because the rank's own part may lie anywhere in the outputs.
    for output, part in zip(outputs, [part.clone() for part in parts], strict=True):
        output.copy_(part.reshape(output.shape))


def move(name: str, sends: dict[int, Tensor], outputs: dict[int, Tensor]) -> Plan:
    """Any operation that only copies: it sends some tensors, and fills others with what their peers send."""
    dtypes = {tensor.dtype for tensor in (*sends.values(), *outputs.values())}
    if len(dtypes) > 1:
        raise TypeError(f"{name}: the output tensors must have the same type as the input tensors")
    writes = list(outputs.values())
    return Plan(name, sends, outputs, writes, partial(_copy_each, writes))


def to_everyone(tensor: Tensor, size: int) -> dict[int, Tensor]:
    return dict.fromkeys(range(size), tensor)


def by_rank(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    return {rank: tensor.detach() for rank, tensor in enumerate(tensors)}


def shards(whole: Tensor, shard: Tensor, size: int) -> dict[int, Tensor]:
    if whole.numel() != shard.numel() * size:
        raise ValueError(f"a tensor of {whole.numel()} elements is not {size} shards of {shard.numel()}")
    if not whole.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return by_rank(whole.view(size, shard.numel()).unbind())


def rows(whole: Tensor, counts: Sequence[int], size: int) -> dict[int, Tensor]:
    if not whole.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return by_rank(whole.split([int(count) for count in counts] or [len(whole) // size] * size))


def combine(name: str, sends: dict[int, Tensor], out: Tensor, operation: ReduceOp, size: int) -> Plan:
    """Any operation that reduces one message from every rank into `out`."""
    if any(tensor.dtype != out.dtype for tensor in sends.values()):
        raise TypeError(f"{name}: the output tensor must have the same type as the input tensors")
    like = out.reshape(-1)
    flat_sends = {peer: tensor.reshape(-1) for peer, tensor in sends.items()}
    # For one rank's sum in place NCCL launches nothing. An average still multiplies by one.
    is_idle = size == 1 and operation.op.name == "SUM" and sends[0].data_ptr() == out.data_ptr()  # type: ignore[attr-defined]
    return Plan(name, flat_sends, to_everyone(like, size), [out], _reducer(operation, out), not is_idle)
