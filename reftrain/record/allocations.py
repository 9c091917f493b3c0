"""What a traced rank asked of torch's allocator and of NCCL."""

import struct
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from reftrain.config.terms import PhaseName

# Bytes, a stream, and one of the values below, or else which block is freed: of those alive with these bytes on
# this stream, 0 is the newest, 1 the one before it, and so on. No event names another, so events can be repeated.
Event = tuple[int, int, int]
ALLOCATE, EMPTY_CACHE = -1, -2
# The block that is freed next was used on a second stream. It cannot be used again until the GPU has caught up.
HOLD_BACK, CATCH_UP = -3, -4
_PACKED = struct.Struct("<qii")


def pack(events: Iterable[Event]) -> bytes:
    return zlib.compress(b"".join(_PACKED.pack(*event) for event in events), 1)


def unpack(packed: bytes) -> list[Event]:
    return list(_PACKED.iter_unpack(zlib.decompress(packed)))


class EventLog:
    """Makes events of allocations that are numbered in order."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.stream = 0
        self.settings: list[str] = []  # that the program gave the allocator by a call
        self._kinds: dict[int, tuple[int, int]] = {}
        self._alive: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._shared: set[int] = set()
        self._holds_back = False

    def allocated(self, number: int, size: int) -> None:
        if size:
            kind = self._kinds[number] = size, self.stream
            self._alive[kind].append(number)
            self.events.append((*kind, ALLOCATE))

    def freed(self, number: int) -> None:
        if kind := self._kinds.pop(number, None):
            alive = self._alive[kind]
            index = bisect_left(alive, number)
            del alive[index]
            if number in self._shared:
                self._holds_back = True
                self.events.append((0, 0, HOLD_BACK))
            self.events.append((*kind, len(alive) - index))

    def stream_of(self, number: int) -> int:
        return self._kinds.get(number, (0, 0))[1]

    def used_on(self, stream: int, number: int) -> None:
        if self.stream_of(number) != stream:
            self._shared.add(number)

    def caught_up(self) -> None:
        if self._holds_back:
            self._holds_back = False
            self.events.append((0, 0, CATCH_UP))

    def emptied_cache(self) -> None:
        self.events.append((0, 0, EMPTY_CACHE))


@dataclass(frozen=True)
class PhaseEvents:
    name: PhaseName
    packed: bytes
    # The real step has more microbatches than the traced one: it runs this slice of the events `repeats` more times.
    steady: tuple[int, int] = (0, 0)
    repeats: int = 0


@dataclass(frozen=True)
class History:
    phases: tuple[PhaseEvents, ...]
    settings: tuple[str, ...] = ()  # of the allocator, from PYTORCH_CUDA_ALLOC_CONF, PYTORCH_ALLOC_CONF and calls


Use = Literal["collectives", "all-to-all", "point-to-point"]
LARGEST_NVLINK_DOMAIN = 72


@dataclass
class Communicator:
    """NCCL makes one when a group is first used, and one of two ranks for a peer's sends outside a batch."""

    group: str  # Megatron's description of it
    size: int
    nearby: list[int]  # its global ranks that could share an NVLink domain with this one, which is among them
    uses: list[Use]
    peers: list[int]  # of its sends and receives, numbered within the group
