"""What a memory meter tells, and how allocations are traced to the lines that made them."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache
from itertools import islice
from typing import Protocol

import torch

from reftrain.record import Allocation

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MEASURING = os.path.dirname(__file__) + os.sep
_LINES_KEPT = 12

# A file and a line, innermost first.
Origin = tuple[tuple[str, int], ...]


class Meter(Protocol):
    description: str

    def current(self) -> int: ...

    def peak(self) -> int: ...

    def reset_peak(self) -> None: ...

    def alive_at_peak(self) -> list[Allocation]: ...

    def aside(self) -> AbstractContextManager[object]:
        """For whoever watches the run: the temporaries made in this block are not the trainer's."""

    def reserved(self) -> int | None:
        """The most that the allocator has held, if it keeps a cache."""

    def process_bytes(self) -> int | None:
        """What nvidia-smi shows for this process, where that can be known."""

    def release_workspaces(self) -> int:
        """Free the libraries' workspaces, and say how large they were."""


@cache
def _is_ours(file: str) -> bool:
    return not file.startswith((_TORCH, _MEASURING))


def origin_of(stack: Iterable[tuple[str, int]]) -> Origin:
    """Two lines outside torch: the first is often only a helper, and the second says who wanted the tensor."""
    return tuple(islice((place for place in stack if _is_ours(place[0])), 2))


def largest_by_line(tensors: Iterable[tuple[Origin, int]]) -> list[Allocation]:
    counts: Counter[Origin] = Counter()
    sizes: Counter[Origin] = Counter()
    for origin, size in tensors:
        counts[origin] += 1
        sizes[origin] += size
    return [Allocation(_name(origin), counts[origin], size) for origin, size in sizes.most_common(_LINES_KEPT)]


def _name(origin: Origin) -> str:
    places = (f"{'/'.join(file.split(os.sep)[-2:])}:{line}" for file, line in origin)
    return " from ".join(places) or "torch's own backward pass"
