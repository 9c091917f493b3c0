"""Replays a trace's allocations by the rules of torch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp).

torch takes segments from CUDA and cuts them into blocks. A freed block stays in its pool and merges with free
neighbours. Only when CUDA has no more does torch give back the segments that are wholly free, and try again.
An expandable segment is one long range of addresses, whose pages are mapped when they are needed.
"""

import math
import re
import sys
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from reftrain.config.terms import PhaseName
from reftrain.record.allocations import ALLOCATE, CATCH_UP, EMPTY_CACHE, HOLD_BACK, Event, History, PhaseEvents, unpack

_MIB = 1 << 20
_SMALLEST_BLOCK = 512
_LARGEST_SMALL = _MIB
_SMALL_SEGMENT = _ROUNDING = 2 * _MIB
_LARGE_SEGMENT = 20 * _MIB
_OWN_SEGMENT_FROM = 10 * _MIB
_ADDRESSES = 1 << 48
_INTERVALS = 16  # of roundup_power2_divisions: one for each power of two from 1 MiB on
_WITHOUT_EFFECT = re.compile(r"pinned_\w+:.*|(release_lock_on_cudamalloc|graph_capture_\w+):.*|backend:native")

# Microbatches, and then steps, are repeated until so many in a row have reserved nothing new.
_CALM_MICROBATCHES, _CALM_STEPS = 8, 4
_MOST_STEPS = 16
# Or until they have taken so many events. Long ones have shuffled their blocks well after a few repeats.
_MOST_STEADY_EVENTS, _MOST_STEP_EVENTS = 50_000, 200_000
_POINTS = 40  # of a phase's timeline


@dataclass(frozen=True)
class Settings:
    expandable: bool = False
    max_split: float = math.inf
    max_rounding: int = _LARGE_SEGMENT
    divisions: tuple[int, ...] = (0,) * _INTERVALS
    garbage_threshold: float = 0.0
    not_replayed: tuple[str, ...] = ()


def read_settings(values: Sequence[str]) -> Settings:
    options = re.findall(r"(?:\[.*?\]|[^,])+", "".join(values[0].split())) if values else []
    settings = Settings()
    for option in options:
        try:
            settings = _with_option(settings, option)
        except ValueError:
            settings = replace(settings, not_replayed=(*settings.not_replayed, option))
    if len(set(values)) > 1:  # which of them counts depends on torch's release
        return replace(settings, not_replayed=(f"both {' and '.join(values)}",))
    return settings


def _with_option(settings: Settings, option: str) -> Settings:
    name, _, value = option.partition(":")
    if name == "expandable_segments" and value in ("True", "False"):
        return replace(settings, expandable=value == "True")
    if name == "max_split_size_mb" and int(value) * _MIB >= _LARGE_SEGMENT:
        return replace(settings, max_split=int(value) * _MIB)
    if name == "max_non_split_rounding_mb" and int(value) * _MIB >= _LARGE_SEGMENT:
        return replace(settings, max_rounding=int(value) * _MIB)
    if name == "garbage_collection_threshold" and 0 < float(value) < 1:
        return replace(settings, garbage_threshold=float(value))
    if name == "roundup_power2_divisions":
        return replace(settings, divisions=_divisions(value))
    if _WITHOUT_EFFECT.fullmatch(option):
        return settings
    raise ValueError(option)


def _divisions(value: str) -> tuple[int, ...]:
    """One number, or a list like [256:1,512:2,>:4], whose first entry also holds for all smaller sizes."""
    divisions = [0] * _INTERVALS
    last = 0
    for number, entry in enumerate(value.strip("[]").split(",") if value.startswith("[") else [f">:{value}"]):
        size, count = entry.split(":")
        if int(count).bit_count() > 1 or (size != ">" and int(size).bit_count() != 1):
            raise ValueError(entry)
        if size == ">":
            start, end = last + 1 if number else 0, _INTERVALS
        else:
            last = min(int(size).bit_length() - 1, _INTERVALS - 1)
            start, end = last if number else 0, last + 1
        divisions[start:end] = [int(count)] * (end - start)
    return tuple(divisions)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _OutOfMemoryError(Exception):
    pass


_USED, _FREE, _UNMAPPED = range(3)


@dataclass(slots=True, eq=False)
class _Block:
    address: int
    size: int
    state: int
    before: "_Block | None" = None
    after: "_Block | None" = None
    freed_at: int = 0  # by the count of requests for large blocks

    def split(self, size: int) -> "_Block":
        """Keeps `size` bytes, and returns the rest."""
        rest = _Block(self.address + size, self.size - size, self.state, self, self.after)
        if self.after:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb(self, following: "_Block") -> None:
        self.size += following.size
        self.after = following.after
        if self.after:
            self.after.before = self

    @property
    def is_whole_segment(self) -> bool:
        return not (self.before or self.after)

    @property
    def size_if_grown(self) -> int:
        return self.size + self.after.size if self.after and self.after.state == _UNMAPPED else self.size

    def has_room_for(self, size: int) -> bool:
        """Together with the free and unmapped blocks that follow it."""
        block: _Block | None = self
        while size > 0 and block and block.state != _USED:
            size, block = size - block.size, block.after
        return size <= 0


@dataclass(slots=True)
class _Pool:
    """A stream has one for small blocks and one for large ones."""

    page: int
    free: list[tuple[int, int, _Block]] = field(default_factory=list)  # by size and address
    unmapped: list[_Block] = field(default_factory=lambda: [_Block(0, _ADDRESSES, _UNMAPPED)])  # by address

    def remove(self, block: _Block) -> None:
        del self.free[bisect_left(self.free, (block.size, block.address))]

    def add(self, block: _Block, now: int) -> _Block:
        """Returns the block that it has merged into."""
        before, after = block.before, block.after
        if after and after.state == _FREE:
            self.remove(after)
            block.absorb(after)
        if before and before.state == _FREE:
            self.remove(before)
            before.absorb(block)
            block = before
        block.state, block.freed_at = _FREE, now
        insort(self.free, (block.size, block.address, block))
        return block


class Allocator:
    """`as_fraction` says that set_per_process_memory_fraction sets the budget, and not the GPU's free memory."""

    def __init__(self, settings: Settings, budget: float = math.inf, *, as_fraction: bool = False) -> None:
        self._settings, self._budget, self._as_fraction = settings, budget, as_fraction
        self.reserved = self.peak = 0
        self.reservations = 0
        self._pools: dict[tuple[int, int], _Pool] = {}
        # By the bytes asked for and the stream: the rounded bytes, the pool, and the blocks alive from old to new.
        self._kinds: dict[tuple[int, int], tuple[int, _Pool, list[_Block]]] = {}
        self._lowest_address = _ADDRESSES
        self._large_requests = 0
        self._held_back: list[tuple[_Block, _Pool]] = []
        self._holds_next = False

    def run(self, events: Iterable[Event]) -> None:
        for asked, stream, action in events:
            if asked:
                size, pool, alive = self._kinds.get((asked, stream)) or self._new_kind(asked, stream)
                if action == ALLOCATE:
                    alive.append(self._allocate(size, pool))
                elif alive:
                    block = alive.pop(-1 - action if action < len(alive) else 0)
                    if self._holds_next:
                        self._held_back.append((block, pool))
                    else:
                        pool.add(block, self._large_requests)
            elif action == CATCH_UP:
                self._catch_up()
            elif action == EMPTY_CACHE:
                self._empty_cache()
            self._holds_next = action == HOLD_BACK

    def _catch_up(self) -> None:
        while self._held_back:
            block, pool = self._held_back.pop()
            pool.add(block, self._large_requests)

    def _new_kind(self, asked: int, stream: int) -> tuple[int, _Pool, list[_Block]]:
        power = asked.bit_length() - 1
        divisions = self._settings.divisions[min(max(power - 20, 0), _INTERVALS - 1)]
        is_divided = divisions > 1 and asked > _SMALLEST_BLOCK * divisions
        size = _round_up(asked, (1 << power) // divisions if is_divided else _SMALLEST_BLOCK)
        page = _SMALL_SEGMENT if size <= _LARGEST_SMALL else _LARGE_SEGMENT
        kind = self._kinds[asked, stream] = size, self._pools.setdefault((stream, page), _Pool(page)), []
        return kind

    def _allocate(self, size: int, pool: _Pool) -> _Block:
        is_large = size > _LARGEST_SMALL
        self._large_requests += is_large
        block = self._best_fit(size, pool) or self._reserve(size, pool)
        block.state = _USED
        if is_large and not self._settings.expandable:
            splits = block.size - size > _LARGEST_SMALL and size < self._settings.max_split
        else:
            splits = block.size - size >= _SMALLEST_BLOCK
        if splits:
            rest = block.split(size)
            rest.state, rest.freed_at = _FREE, self._large_requests
            insort(pool.free, (rest.size, rest.address, rest))
        return block

    def _best_fit(self, size: int, pool: _Pool) -> _Block | None:
        free, settings = pool.free, self._settings
        index = bisect_left(free, (size,))
        if index == len(free):
            return None
        if settings.expandable:
            while index + 1 < len(free) and free[index + 1][2].size_if_grown < free[index][2].size_if_grown:
                index += 1
        too_large = settings.max_split if size < settings.max_split else size + settings.max_rounding
        return free.pop(index)[2] if free[index][0] < too_large else None

    def _reserve(self, size: int, pool: _Pool) -> _Block:
        if self._as_fraction and self._settings.garbage_threshold:  # torch heeds the threshold only with a fraction
            self._collect_garbage()
        block = self._from_cuda(size, pool)
        if not block and self._release_oversized(size, pool):
            block = self._from_cuda(size, pool)
        if not block:
            self._empty_cache()
            block = self._from_cuda(size, pool)
        if not block:
            raise _OutOfMemoryError
        return block

    def _take(self, size: int) -> bool:
        if self.reserved + size > self._budget:
            return False
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        self.reservations += 1
        return True

    def _from_cuda(self, size: int, pool: _Pool) -> _Block | None:
        segment = pool.page if size < _OWN_SEGMENT_FROM else _round_up(size, _ROUNDING)
        if self._settings.expandable:
            # A fraction is checked against a whole new segment, although fewer pages may do.
            return None if self._as_fraction and self.reserved + segment > self._budget else self._expand(size, pool)
        if not self._take(segment):
            return None
        self._lowest_address -= segment  # as cudaMalloc's addresses mostly fall. They decide between equal blocks
        return _Block(self._lowest_address, segment, _FREE)

    def _expand(self, size: int, pool: _Pool) -> _Block | None:
        starts = (gap.before if gap.before and gap.before.state == _FREE else gap for gap in pool.unmapped)
        block = next(start for start in starts if start.has_room_for(size))
        while block.state == _UNMAPPED or block.size < size:
            gap, missing = (block, size) if block.state == _UNMAPPED else (block.after, size - block.size)
            assert gap
            mapped = min(gap.size, _round_up(missing, pool.page))
            if not self._take(mapped):
                return None
            index = pool.unmapped.index(gap)
            pool.unmapped[index : index + 1] = [gap.split(mapped)] if mapped < gap.size else []
            block = pool.add(gap, self._large_requests)
        pool.remove(block)
        return block

    def _release(self, block: _Block, pool: _Pool) -> None:
        pool.remove(block)
        self.reserved -= block.size

    def _empty_cache(self) -> None:
        self._catch_up()
        for pool in self._pools.values():
            for _, _, block in list(pool.free):
                if self._settings.expandable:
                    self._unmap(block, pool)
                elif block.is_whole_segment:
                    self._release(block, pool)

    def _unmap(self, block: _Block, pool: _Pool) -> None:
        """The pages that lie wholly inside it."""
        start, end = _round_up(block.address, pool.page), (block.address + block.size) // pool.page * pool.page
        if start >= end:
            return
        pool.remove(block)
        self.reserved -= end - start
        block.state = _UNMAPPED
        if start > block.address:
            head, block = block, block.split(start - block.address)
            pool.add(head, self._large_requests)
        if block.size > end - start:
            pool.add(block.split(end - start), self._large_requests)
        if block.after and block.after.state == _UNMAPPED:
            pool.unmapped.remove(block.after)
            block.absorb(block.after)
        if block.before and block.before.state == _UNMAPPED:
            block.before.absorb(block)
        else:
            insort(pool.unmapped, block, key=lambda gap: gap.address)

    def _release_oversized(self, size: int, pool: _Pool) -> bool:
        """The smallest that is enough, or else the largest ones. Returns whether they were enough."""
        wanted = max(size, self._settings.max_split)
        oversized = [block for _, _, block in pool.free if block.size >= self._settings.max_split]
        oversized = [block for block in oversized if block.is_whole_segment]
        for block in [block for block in oversized if block.size >= wanted][:1] or reversed(oversized):
            if wanted > 0:
                wanted -= block.size
                self._release(block, pool)
        return wanted <= 0

    def _collect_garbage(self) -> None:
        """Large free segments that are older than their average go, until the threshold is kept."""
        pools = [pool for pool in self._pools.values() if pool.page == _LARGE_SEGMENT]
        while self.reserved > self._settings.garbage_threshold * self._budget:
            idle = [(block, pool) for pool in pools for _, _, block in pool.free if block.is_whole_segment]
            if not idle:
                return
            average = sum(block.freed_at for block, _ in idle) / len(idle)
            for block, pool in idle:
                if block.freed_at <= average:
                    self._release(block, pool)


@dataclass(frozen=True)
class Replay:
    reserved_bytes: int  # what max_memory_reserved() would show. If the job fails, up to there
    timeline: list[list[int]]  # for each traced phase that was reached, the reserved bytes over time
    fails_in: PhaseName | None = None

    @property
    def runs(self) -> bool:
        return self.fails_in is None


def _undoing(events: Iterable[Event]) -> list[Event]:
    """What brings the blocks that are alive after `events` back to those before, so that repeats add no bytes."""
    surplus: dict[tuple[int, int], int] = defaultdict(int)
    for (size, stream, action), count in Counter(events).items():
        if size:
            surplus[size, stream] += count if action == ALLOCATE else -count
    frees = [(*kind, 0) for kind, count in surplus.items() for _ in range(count)]
    return frees + [(*kind, ALLOCATE) for kind, count in surplus.items() for _ in range(-count)]


class _Phase:
    def __init__(self, traced: PhaseEvents) -> None:
        self.name = traced.name
        events = unpack(traced.packed)
        start, end = traced.steady
        self._first, self._rest = events[:start], events[start:]
        self._steady = events[start:end] + _undoing(events[start:end])
        self._repeats = min(traced.repeats, max(1, _MOST_STEADY_EVENTS // (len(self._steady) + 1)))
        self._undoing = _undoing(events)
        self._length = len(events) + self._repeats * len(self._steady)

    def run(self, allocator: Allocator, timeline: list[int]) -> None:
        points = -(-(len(self._first) + len(self._rest) + 1) // _POINTS)
        self._draw(allocator, self._first, points, timeline)
        _until_calm(allocator, partial(allocator.run, self._steady), self._repeats, _CALM_MICROBATCHES)
        self._draw(allocator, self._rest, points, timeline)

    def repeat(self, allocator: Allocator, calm: int) -> None:
        def run_and_undo() -> None:
            self.run(allocator, [])
            allocator.run(self._undoing)

        _until_calm(allocator, run_and_undo, min(_MOST_STEPS, _MOST_STEP_EVENTS // (self._length + 1)), calm)

    @staticmethod
    def _draw(allocator: Allocator, events: list[Event], in_a_point: int, timeline: list[int]) -> None:
        for start in range(0, len(events), in_a_point):
            earlier, allocator.peak = allocator.peak, allocator.reserved
            try:
                allocator.run(events[start : start + in_a_point])
            finally:
                timeline.append(allocator.peak)
                allocator.peak = max(allocator.peak, earlier)


def _until_calm(allocator: Allocator, work: Callable[[], None], most: int, enough: int) -> None:
    calm = 0
    for _ in range(most):
        before = allocator.reservations
        work()
        calm = calm + 1 if allocator.reservations == before else 0
        if calm == enough:
            return


@lru_cache(maxsize=1)
def _phases(traced: tuple[PhaseEvents, ...]) -> list[_Phase]:
    return [_Phase(phase) for phase in traced]


def not_replayed(history: History) -> tuple[str, ...]:
    """The allocator's settings that a replay leaves out. With any, it says nothing sure about the job."""
    return read_settings(history.settings).not_replayed


@lru_cache(maxsize=256)
def _replay(history: History, budget: float, *, as_fraction: bool) -> Replay:
    allocator = Allocator(read_settings(history.settings), budget, as_fraction=as_fraction)
    phases = _phases(history.phases)
    steps = [phase for phase in phases if phase.name == "step"]
    later_step = steps[-1] if len(steps) > 1 else None
    timeline: list[list[int]] = []
    try:
        for phase in phases:
            timeline.append([])
            if phase is later_step:
                phase.repeat(allocator, _CALM_STEPS)
            phase.run(allocator, timeline[-1])
            timeline[-1].append(allocator.reserved)
        if later_step and later_step is not phases[-1]:  # training goes on in what an evaluation or a save leaves
            phase = later_step
            phase.repeat(allocator, calm=1)
    except _OutOfMemoryError:
        return Replay(allocator.peak, timeline, phase.name)
    return Replay(allocator.peak, timeline)


def replay(history: History, budget: float = math.inf, *, as_fraction: bool = False) -> Replay:
    """The job in `budget` bytes: what CUDA has left for torch, or else what set_per_process_memory_fraction allows."""
    if not as_fraction and (unlimited := _replay(history, math.inf, as_fraction=False)).reserved_bytes <= budget:
        return unlimited
    return _replay(history, budget, as_fraction=as_fraction)


def least_budget(history: History, *, as_fraction: bool = False, known_to_run: int | None = None) -> int:
    """To a thousandth, by bisection. Near it, a job that runs in one budget may yet fail in a slightly larger one."""
    high = min(replay(history).reserved_bytes, known_to_run or sys.maxsize)
    while not replay(history, high, as_fraction=as_fraction).runs:
        high += high // 16
    low = _allocated_peak(history) - 1
    while high - low > max(_ROUNDING, high // 1000):
        middle = (low + high) // 2
        low, high = (low, middle) if replay(history, middle, as_fraction=as_fraction).runs else (middle, high)
    return high


def _allocated_peak(history: History) -> int:
    total = peak = 0
    for phase in history.phases:
        for size, _, action in unpack(phase.packed):
            total += size if action == ALLOCATE else -size
            peak = max(peak, total)
    return peak
