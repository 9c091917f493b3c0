"""The memory meters, and how allocations are traced to the lines that made them."""

import gc
import io
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cache
from itertools import compress, filterfalse, islice
from pathlib import Path
from types import BuiltinFunctionType, FrameType, FunctionType, GenericAlias, GetSetDescriptorType
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from reftrain.record.allocations import EventLog
from reftrain.record.model import Allocation
from reftrain.trainer.kernels import te

_PACKAGE = Path(__file__).parents[1]
_WATCHERS = (_PACKAGE / "probe", _PACKAGE / "emulator", _PACKAGE / "subjects")
_NOT_THE_TRAINER = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, *_WATCHERS))
_LINES_KEPT = 32

Result = TypeVar("Result")
# A file and a line, innermost first.
Origin = tuple[tuple[str, int], ...]


class Meter(Protocol):
    description: str

    def current(self) -> int: ...

    def peak(self) -> int: ...

    def reset_peak(self) -> None: ...

    def alive_at_peak(self) -> list[Allocation]: ...

    def counts(self, storage: torch.UntypedStorage) -> bool:
        """Whether it is the device's."""

    def aside(self, work: Callable[[], Result]) -> Result:
        """For whoever watches the run: the temporaries that `work` makes are not the trainer's."""

    def reserved(self) -> int | None:
        """The most that the allocator has held, if it keeps a cache."""

    def process_bytes(self) -> int | None:
        """What nvidia-smi shows for this process, where that can be known."""

    def release_workspaces(self) -> int:
        """Free the libraries' workspaces, and say how large they were."""


@cache
def is_the_trainers(file: str) -> bool:
    return not file.startswith(_NOT_THE_TRAINER) and f"{os.sep}transformer_engine{os.sep}" not in file


def origin_of(stack: Iterable[tuple[str, int]]) -> Origin:
    """Two lines outside the libraries: the first is often only a helper, and the second says who wanted the tensor."""
    return tuple(islice((place for place in stack if is_the_trainers(place[0])), 2))


def largest_by_line(tensors: Iterable[tuple[Origin, int]]) -> list[Allocation]:
    counts: Counter[Origin] = Counter()
    sizes: Counter[Origin] = Counter()
    for origin, size in tensors:
        counts[origin] += 1
        sizes[origin] += size
    return [Allocation(_name(origin), counts[origin], size) for origin, size in sizes.most_common(_LINES_KEPT)]


def _name(origin: Origin) -> str:
    places = (f"{'/'.join(file.split(os.sep)[-2:])}:{line}" if line else file for file, line in origin)
    return " from ".join(places) or "torch's own backward pass"


class Live(NamedTuple):
    origin: Origin
    size: int
    storage: weakref.ref[torch.UntypedStorage]
    number: int  # allocations are numbered in order


def _stack(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame:
        if is_the_trainers(frame.f_code.co_filename):  # working out a line takes time
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


class LiveBytesMeter(TorchDispatchMode):
    """For CPUs and meta tensors. Counts each storage from the operator that first returns it until it is freed.

    It sees what an allocator would see of fused kernels: not the temporaries inside a single operator.
    """

    description = "live tensor bytes"

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, Live] = {}
        self._current = self._peak = 0
        # Copying all that is alive at each new peak would take quadratic time.
        self._allocations = self._allocations_at_peak = 0
        self._freed_since_peak: list[Live] = []
        self.log: EventLog | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard against it would slow every operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A view allocates nothing. Gloo takes views of its own scratch space, which dies when its thread pleases.
        if func.is_view and func is not torch.ops.aten.lift_fresh.default:
            return result
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, torch.Tensor):
                self._count(output.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if (known := self._live.get(key)) and known.size == size:
            return
        if known:
            self._freed(key)
        watcher = known.storage if known else weakref.ref(storage, lambda _: self._freed(key))
        self._allocations += 1
        self._live[key] = Live(self._origin(), size, watcher, self._allocations)
        self._current += size
        if self.log:
            self.log.allocated(self._allocations, size)
        if self._current > self._peak:
            self.reset_peak()

    def _origin(self) -> Origin:
        return origin_of(_stack(sys._getframe()))

    def _freed(self, key: int) -> None:
        live = self._live.pop(key)
        self._current -= live.size
        if self.log:
            self.log.freed(live.number)
        if live.number <= self._allocations_at_peak:
            self._freed_since_peak.append(live)

    def current(self) -> int:
        return self._current

    def peak(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak, self._allocations_at_peak = self._current, self._allocations
        self._freed_since_peak = []

    def alive(self) -> list[Live]:
        return list(self._live.copy().values())

    def at_peak(self) -> list[Live]:
        still_alive = [live for live in self.alive() if live.number <= self._allocations_at_peak]
        by_number = {live.number: live for live in (*still_alive, *self._freed_since_peak)}
        return [by_number[number] for number in sorted(by_number)]

    def alive_at_peak(self) -> list[Allocation]:
        return largest_by_line((live.origin, live.size) for live in self.at_peak())

    def counts(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._live

    def aside(self, work: Callable[[], Result]) -> Result:
        # torch's `_disable_current_modes` takes longer than most work here.
        modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        try:
            return work()
        finally:
            for mode in reversed(modes):
                _push_mode(mode)

    def reserved(self) -> None:
        return None

    def process_bytes(self) -> None:
        return None

    def release_workspaces(self) -> int:
        return 0


Event = Mapping[str, Any]


class CudaMeter:
    """Requested bytes, not allocated ones: the allocator's rounding depends on its history."""

    description = "CUDA requested bytes"

    def __init__(self, *, history: bool, asks_nvml: bool = True) -> None:
        self._history, self._asks_nvml = history, asks_nvml
        self._events_seen = self._earlier_peak = 0
        self._alive: list[Event] = []

    def _statistic(self, name: str, which: str) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict()[name]["all"][which])

    def _events(self) -> list[Event]:
        events: list[Event] = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        return events

    def current(self) -> int:
        return self._statistic("requested_bytes", "current")

    def peak(self) -> int:
        return max(self._earlier_peak, self._statistic("requested_bytes", "peak"))

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self._earlier_peak = 0

    def counts(self, storage: torch.UntypedStorage) -> bool:
        return storage.device.type == "cuda"

    def aside(self, work: Callable[[], Result]) -> Result:
        """`work` must leave nothing on the device."""
        peak = self.peak()
        result = work()
        self.reset_peak()
        self._earlier_peak = peak
        return result

    def alive_at_peak(self) -> list[Allocation]:
        """Since the last call. Needs the allocator's history."""
        if not self._history:
            return []
        events = self._events()
        alive, self._alive = replay(self._alive, events[self._events_seen :])
        self._events_seen = len(events)
        stacks = ((((frame["filename"], frame["line"]) for frame in event["frames"]), event["size"]) for event in alive)
        return largest_by_line((origin_of(stack), size) for stack, size in stacks)

    def reserved(self) -> int:
        return self._statistic("reserved_bytes", "peak")

    def process_bytes(self) -> int | None:
        """None in containers whose process ids are not the driver's."""
        if not self._asks_nvml:
            return None
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")):
                if process.pid == os.getpid() and process.usedGpuMemory is not None:
                    return int(process.usedGpuMemory)
        return None

    def release_workspaces(self) -> int:
        before = self.current()
        torch._C._cuda_clearCublasWorkspaces()
        te.release_workspaces()
        return before - self.current()


def replay(before: Iterable[Event], events: Iterable[Event]) -> tuple[list[Event], list[Event]]:
    """The allocations alive at the highest point of `events` and at their end, without those made aside."""
    alive = {event["addr"]: event for event in before}
    at_peak, above_peak = list(alive.values()), 0
    for event in events:
        if event["action"] == "alloc" and all(frame["name"] != "aside" for frame in event["frames"]):
            alive[event["addr"]] = event
            above_peak += event["size"]
            if above_peak > 0:
                at_peak, above_peak = list(alive.values()), 0
        elif event["action"] == "free_completed" and event["addr"] in alive:
            above_peak -= alive.pop(event["addr"])["size"]
    return at_peak, list(alive.values())


@contextmanager
def recording_history(snapshot: Path | None) -> Iterator[None]:
    """A `snapshot` is a file for pytorch.org/memory_viz. It is left also when the run breaks."""
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=1_000_000)
    try:
        yield
    finally:
        if snapshot:
            torch.cuda.memory._dump_snapshot(str(snapshot))


# The host memory that a load or a save keeps. No device's meter sees it.


_SMALLEST = 1024  # smaller buffers are more likely the interpreter's own than a tensor's values
_COMPILED = b"\x7fELF"  # Triton keeps each kernel's binary, and a load may be the first to launch one
_HOLDERS_AT_ONCE = 1000
_CONTAINERS: set[type] = {dict, tuple}
_BUFFERS = (bytes, bytearray, io.BytesIO, np.ndarray, Tensor)
# These never come to hold anything new, so they are looked into only once. They are most of what imports leave.
_FIXED: set[type] = {tuple, property, ref, BuiltinFunctionType, FunctionType, GenericAlias, GetSetDescriptorType}
_frozen: list[object] = []


def freeze_imports() -> None:
    """Keeps the collector off all that exists now. It then no longer lists those objects, so they are listed here."""
    gc.collect()
    for function in _of_kinds(gc.get_objects(), {FunctionType}):
        vars(function)  # makes the dictionary in which an attribute would be kept
    tracked = [thing for thing in gc.get_objects() if thing is not _frozen]
    in_fixed = _untracked(_of_kinds(tracked, _FIXED), {*_BUFFERS, *_CONTAINERS})
    _frozen.extend(thing for thing in (*tracked, *in_fixed) if type(thing) not in _FIXED)
    gc.freeze()


def _of_kinds(things: Sequence[object], kinds: Set[type]) -> list[object]:
    """There are a million things, so the loop is left to C."""
    return list(compress(things, map(kinds.__contains__, map(type, things))))


def _untracked(holders: Sequence[object], kinds: Set[type]) -> list[object]:
    """The collector tracks neither arrays and bytes, nor a container that holds nothing else."""
    found: list[object] = []
    # A piece is still in the processor's cache when it is filtered.
    for start in range(0, len(holders), _HOLDERS_AT_ONCE):
        held = gc.get_referents(*holders[start : start + _HOLDERS_AT_ONCE])
        found += filterfalse(gc.is_tracked, _of_kinds(held, kinds))
    return found + _untracked(_of_kinds(found, _CONTAINERS), kinds) if found else found


def _buffers() -> list[object]:
    """All that Python can reach, and all that is garbage in a cycle."""
    holders = gc.get_objects() + _frozen
    kinds = {kind for kind in set(map(type, holders)) if issubclass(kind, _BUFFERS)} | {*_BUFFERS}
    return _of_kinds(holders + _untracked(holders, kinds | _CONTAINERS), kinds)


def _extent(buffer: object, meter: Meter) -> tuple[int, int]:
    """The address and the size of the memory behind it. The size is 0 for a device's or a mapped file's."""
    while isinstance(buffer, np.ndarray) and buffer.base is not None:
        buffer = buffer.base
    if isinstance(buffer, np.ndarray):
        return buffer.ctypes.data, buffer.nbytes
    if isinstance(buffer, bytes | bytearray | io.BytesIO):
        return id(buffer), buffer.__sizeof__()
    if isinstance(buffer, Tensor) and type(buffer).__torch_dispatch__ is Tensor.__torch_dispatch__:
        storage = buffer.untyped_storage()
        if storage.device.type == "cpu" and not meter.counts(storage):
            return storage.data_ptr(), storage.nbytes()
    return 0, 0


def host_bytes(meter: Meter) -> int:
    """In tensors, arrays and byte strings."""
    sizes: dict[int, int] = {}
    for buffer in _buffers():
        if type(buffer) is bytes and (len(buffer) < _SMALLEST or buffer.startswith(_COMPILED)):
            continue
        address, size = _extent(buffer, meter)
        sizes[address] = max(size, sizes.get(address, 0))
    return sum(sizes.values())
