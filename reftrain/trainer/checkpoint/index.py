"""A checkpoint's chunks: where its `.metadata` says that they lie, and reading from them the regions that we want."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reftrain.errors import InputError
from reftrain.trainer.checkpoint.archive import MISMATCH, Extent, open_archive, reading, unpickle


@dataclass(frozen=True)
class Box:
    """A block of a tensor. Where two boxes differ in rank, the shorter one counts as at index 0 of the first axes."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]

    def with_rank(self, rank: int) -> "Box":
        more = rank - len(self.shape)
        return Box((0,) * more + self.corner, (1,) * more + self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        rank = max(len(self.shape), len(other.shape))
        a, b = self.with_rank(rank), other.with_rank(rank)
        corner = tuple(map(max, a.corner, b.corner))
        shape = tuple(min(a.corner[i] + a.shape[i], b.corner[i] + b.shape[i]) - corner[i] for i in range(rank))
        return Box(corner, shape) if min(shape) > 0 else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """This box as an index into an array that holds `outer`."""
        axes = range(-len(outer.shape), 0)
        starts = (self.corner[i] - outer.corner[i] for i in axes)
        return tuple(slice(start, start + self.shape[i]) for i, start in zip(axes, starts, strict=True))

    def split(self, elements: range) -> Iterator["Box"]:
        """A run of this box's elements as boxes, in order. In a matrix: a row's end, whole rows, a row's start."""
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        first = elements.start
        while (left := elements.stop - first) > 0:
            at = [first // stride % size for stride, size in zip(strides, self.shape, strict=True)]
            axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= left)
            count = min(self.shape[axis] - at[axis], left // strides[axis])
            corner = tuple(origin + step for origin, step in zip(self.corner, at, strict=True))
            yield Box(corner, (1,) * axis + (count, *self.shape[axis + 1 :]))
            first += count * strides[axis]


@dataclass(frozen=True)
class Chunk:
    """One stored array: a run of a box's elements, which is all of them unless Megatron flattened it."""

    key: str
    extent: Extent | None  # None is zeros
    box: Box
    elements: range

    def shared_with(self, wanted: Box) -> int:
        if not self.box.overlap(wanted):
            return 0
        return sum(math.prod(both.shape) for part in self.box.split(self.elements) if (both := part.overlap(wanted)))

    def read(self) -> Iterator[tuple[Box, NDArray[np.float32]]]:
        if self.extent is None:
            yield self.box, np.zeros(self.box.shape, np.float32)
            return
        first = self.elements.start
        with open_archive(self.extent, self.key) as archive:
            for window in archive.elements(archive.value, len(self.elements)):
                rest = window
                for part in self.box.split(range(first, first + len(window))):
                    values, rest = np.split(rest, [math.prod(part.shape)])
                    yield part, values.reshape(part.shape)
                first += len(window)


def read_regions(
    chunks: Sequence[Chunk], wanted: Sequence[Box]
) -> Iterator[tuple[int, tuple[slice, ...], NDArray[np.float32]]]:
    """(which wanted box, where in it, values), until all are full. A chunk is read once, or not at all."""
    missing = [math.prod(box.shape) for box in wanted]
    for chunk in chunks:
        takers = {number: shared for number, box in enumerate(wanted) if (shared := chunk.shared_with(box))}
        if not takers:
            continue
        for part, values in chunk.read():
            for number in takers:
                if both := part.overlap(wanted[number]):
                    shape = both.shape[-len(wanted[number].shape) :]
                    yield number, both.within(wanted[number]), values[both.within(part)].reshape(shape)
        for number, shared in takers.items():
            missing[number] -= shared
    if any(missing):
        raise ValueError("its stored chunks do not fill it exactly")


INDEX = ".metadata"


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    chunks: list[Chunk]


@dataclass(frozen=True)
class Index:
    tensors: dict[str, StoredTensor]
    objects: dict[str, Extent]


def read_index(folder: Path, crc32: int | None = None) -> Index:
    """Also sees that every file is there, and long enough."""
    with reading(folder / INDEX):
        data = (folder / INDEX).read_bytes()
        if crc32 not in (None, zlib.crc32(data)):
            raise ValueError(MISMATCH)
        metadata = unpickle(data).state
        extents = _extents(folder, metadata["storage_data"])
        index = Index({}, {})
        for key, entry in metadata["state_dict_metadata"].items():
            if not (key and isinstance(key, str)):
                raise TypeError(key)
            if type(entry).__name__.endswith(".TensorStorageMetadata"):
                index.tensors[key] = _tensor(key, entry.state, extents)
            else:
                index.objects[key] = extents[key, ()]
    _check_lengths(list(extents.values()))
    return index


def _whole_numbers(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise TypeError(values)
    return tuple(values)


def _extents(folder: Path, storage_data: dict[Any, Any]) -> dict[tuple[str, tuple[int, ...]], Extent]:
    extents, paths = {}, dict[str, Path]()
    for item, place in storage_data.items():
        name = place.state["relative_path"]
        if name not in paths:
            if Path(name).name != name or not name.isprintable():
                raise ValueError(f"it points to {name!r}, which is not a file beside it")
            paths[name] = folder / name
        if transforms := place.state.get("transform_descriptors"):
            raise ValueError(f"its tensors are stored through {transforms}, which is not supported")
        offset, length = _whole_numbers([place.state["offset"], place.state["length"]])
        key = item.state["fqn"], item.state.get("offset") or ()
        extents[key] = Extent(paths[name], offset, length, place.state.get("crc32"))
    return extents


def _tensor(key: str, fields: dict[str, Any], extents: dict[tuple[str, tuple[int, ...]], Extent]) -> StoredTensor:
    shape, chunks = _whole_numbers(fields["size"]), []
    for chunk in fields["chunks"]:
        box = Box(_whole_numbers(chunk.state["offsets"]), _whole_numbers(chunk.state["sizes"]))
        if not len(box.corner) == len(box.shape) == len(shape):
            raise TypeError(box)
        if count := math.prod(box.shape):
            chunks.append(Chunk(key, extents[key, box.corner], box, range(count)))
    return StoredTensor(shape, fields["properties"].state[0].__name__.removeprefix("torch."), chunks)


def _check_lengths(extents: list[Extent]) -> None:
    ends: dict[Path, int] = {}
    for extent in extents:
        ends[extent.path] = max(ends.get(extent.path, 0), extent.offset + extent.length)
    for path, end in sorted(ends.items()):
        with reading(path):
            if (size := path.stat().st_size) < end:
                raise InputError(f"{path} is cut short: it has {size:,} bytes, and {INDEX} describes {end:,}")
