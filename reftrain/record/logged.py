"""The part of a record that logs can give: rounded figures, from some steps and some ranks."""

import math
import os
import re
import shutil
import struct
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from tempfile import NamedTemporaryFile, SpooledTemporaryFile
from typing import Any, Self

_POINT = struct.Struct("qd")
_BUFFER_BYTES = 4096 * _POINT.size


class Series:
    """A value for each step, in constant memory however long the run.

    Steps only rise. A point that breaks that rule is dropped, and the first such is remembered.
    """

    def __init__(self, points: Iterable[tuple[int, float]] = ()) -> None:
        self.count, self.first_step, self.last_step, self.last_value = 0, 0, 0, math.nan
        self.stride = 0  # divides every step but the first, which Megatron may log out of turn
        self.out_of_order: int | None = None
        self.first_not_finite: int | None = None
        self._file = SpooledTemporaryFile(_BUFFER_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._unwritten = bytearray()
        for step, value in points:
            self.add(step, value)

    @classmethod
    def from_stored(cls, points: Any) -> Self:
        """The inverse of `list`."""
        try:
            return cls((step, value) for step, value in points)
        except struct.error as error:
            raise ValueError("a point must be a step and a number") from error

    def add(self, step: int, value: float) -> None:
        if self.count and step <= self.last_step:
            said_twice = step == self.last_step and repr(value) == repr(self.last_value)
            if not said_twice and self.out_of_order is None:
                self.out_of_order = step
            return
        if self.count:
            self.stride = math.gcd(self.stride, step)
        else:
            self.first_step = step
        if self.first_not_finite is None and not math.isfinite(value):
            self.first_not_finite = step
        self.count, self.last_step, self.last_value = self.count + 1, step, value
        self._unwritten += _POINT.pack(step, value)
        if len(self._unwritten) == _BUFFER_BYTES:
            self._file.seek(0, 2)
            self._file.write(self._unwritten)
            self._unwritten.clear()

    def __getstate__(self) -> dict[str, Any]:
        """For handing it to one other process, which takes the file over."""
        self._file.seek(0)
        with NamedTemporaryFile(delete=False) as handed:
            shutil.copyfileobj(self._file, handed)
        return vars(self) | {"_file": handed.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Series.__init__(self)
        with open(state.pop("_file"), "rb") as handed:
            os.unlink(handed.name)
            shutil.copyfileobj(handed, self._file)
        vars(self).update(state)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[int, float]]:
        for offset in range(0, self.count * _POINT.size - len(self._unwritten), _BUFFER_BYTES):
            self._file.seek(offset)
            yield from _POINT.iter_unpack(self._file.read(_BUFFER_BYTES))
        yield from _POINT.iter_unpack(bytes(self._unwritten))


def side_by_side(one: Series, other: Series) -> Iterator[tuple[int, float, float]]:
    """The steps that both have, with both values."""
    others = iter(other)
    ahead = next(others, None)
    for step, value in one:
        while ahead and ahead[0] < step:
            ahead = next(others, None)
        if ahead and ahead[0] == step:
            yield step, value, ahead[1]


def last_in_common(one: Series, other: Series) -> tuple[int, float, float] | None:
    return next(iter(deque(side_by_side(one, other), maxlen=1)), None)


@dataclass
class Losses:
    source: str  # the kind of file
    values: Series = field(default_factory=Series)
    rounding: float = 0.0  # the most that writing them can have changed them by
    interval: int | None = None  # the steps from one to the next
    averaged: bool = False  # each is the mean since the one before
    first_counted_twice: bool = False  # from 0.16 on, the first step's line does not reset that mean
    skipped: list[int] = field(default_factory=list)  # steps without a loss, at which fp16's loss scale was too high
    digest: str = ""  # of the file's content

    @property
    def first_step(self) -> int:
        return min([self.values.first_step, *self.skipped[:1]])

    def steps_apart(self) -> int:
        return self.interval or self.values.stride or 1

    def covers_from(self, step: int, start: int) -> int:
        """The first step that went into the value at `step`, in a run that began after `start`."""
        if not self.averaged:
            return step
        if self.first_counted_twice:  # such a log begins with the run's first step
            start = self.first_step - 1
        reset = (step - 1) // self.steps_apart() * self.steps_apart()
        return start + 1 if reset <= start + self.first_counted_twice else reset + 1


@dataclass
class Peaks:
    """One rank's most allocated bytes since its process began, as read after each step or after each save."""

    source: str
    rank: int | None  # None is the last, whatever its number
    after_save: bool = False
    values: Series = field(default_factory=Series)
    rounding: float = 0.0
    resting: Series = field(default_factory=Series)  # allocated at the same moments
    reserved_bytes: int | None = None

    @property
    def rank_name(self) -> str:
        return "the last rank" if self.rank is None else f"rank {self.rank}"

    def moment(self, step: int) -> str:
        return f"after {'the save at ' if self.after_save else ''}step {step}"


@dataclass(frozen=True)
class OutOfMemory:
    """What torch's error says, in bytes."""

    wanted: int | None = None
    capacity: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None

    @property
    def outside(self) -> int | None:
        """What torch's allocator did not hold, which includes other processes."""
        if self.capacity is None or self.free is None or self.reserved is None:
            return None
        return max(self.capacity - self.free - self.reserved, 0)


@dataclass
class Logged:
    """None and empty mean that the files do not say."""

    losses: list[Losses] = field(default_factory=list)
    peaks: list[Peaks] = field(default_factory=list)
    resumed: bool | None = None
    loaded_step: int | None = None
    finished: bool | None = None
    crash: str | None = None
    out_of_memory: OutOfMemory | None = None  # the first, which need not be the first crash
    not_finite: str | None = None  # the first sign of that outside the main loss
    load_fix: bool = False
    versions: dict[str, str] = field(default_factory=dict)  # of "megatron" and "transformer_engine"
    notes: list[str] = field(default_factory=list)

    @property
    def ran_out_of_memory(self) -> bool:
        return bool(self.crash and re.search("OutOfMemoryError|CUDA (error: )?out of memory", self.crash))
