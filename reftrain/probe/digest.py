"""Fingerprints that do not depend on how a tensor is cut between ranks.

Each row is reduced to a checksum of its bits and a random projection of its values. Both are mixed with the
row's index and added up. Sums can be taken in any order, so each rank reads only what it owns, and it does so
on the device: a state of tens of gigabytes can be fingerprinted after every step.

A row's checksum is linear in its bits. So where a flat shard ends inside a row, each rank fills the rest of that row
with zeros, and the parts are added up before they are mixed.
"""

import hashlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reftrain.trainer.kernels.plain import row_sections

_ELEMENTS_AT_ONCE = 1 << 22
_PROJECTIONS = 8
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Rows(NamedTuple):
    """Consecutive rows of the matrix `name`."""

    name: str
    first: int
    values: Tensor
    cut_at: int | None = None  # for a part of one row, with zeros around it: the column at which that part begins


class Shard(NamedTuple):
    """Consecutive elements of the matrix `name`. A vector counts as one column."""

    name: str
    shape: tuple[int, int]
    start: int
    values: Tensor  # flat

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()

    def between(self, start: int, stop: int) -> "Shard":
        return self._replace(start=start, values=self.values[start - self.start : stop - self.start])

    def split(self, rows: int) -> tuple["Shard", list["Shard"]]:
        """The whole bands of so many rows, and what is left before and after them."""
        band = rows * self.shape[1]
        first = min(self.start + -self.start % band, self.stop)
        last = self.stop if self.stop == self.shape[0] * self.shape[1] else max(self.stop // band * band, first)
        ends = ((self.start, first), (last, self.stop))
        return self.between(first, last), [self.between(start, stop) for start, stop in ends if start < stop]

    def as_rows(self) -> Iterator[Rows]:
        width = self.shape[1]
        whole, ends = self.split(rows=1)
        if len(whole.values):
            yield Rows(self.name, whole.start // width, whole.values.view(-1, width))
        for end in ends:
            row, column = divmod(end.start, width)
            padded = torch.nn.functional.pad(end.values, (column, width - column - len(end.values)))
            yield Rows(self.name, row, padded[None], cut_at=column)


@dataclass(frozen=True)
class Fingerprint:
    of_whole_rows: int = 0
    sketch: tuple[float, ...] = (0.0,) * _PROJECTIONS
    cut_rows: Mapping[int, int] = field(default_factory=dict)  # checksums that are not yet mixed, by row

    def __add__(self, other: "Fingerprint") -> "Fingerprint":
        sketch = tuple(map(operator.add, self.sketch, other.sketch))
        cut_rows = dict(self.cut_rows)
        for row, checksum in other.cut_rows.items():
            cut_rows[row] = cut_rows.get(row, 0) + checksum
        return Fingerprint((self.of_whole_rows + other.of_whole_rows) % 2**64, sketch, cut_rows)

    @property
    def checksum(self) -> int:
        if not self.cut_rows:
            return self.of_whole_rows
        sums = np.array([total % 2**64 for total in self.cut_rows.values()], dtype=np.uint64)
        indices = _mixed(np.array(list(self.cut_rows), dtype=np.uint64))
        return (self.of_whole_rows + int(_mixed(sums ^ indices).sum())) % 2**64

    @property
    def digest(self) -> str:
        return f"{self.checksum:016x}"


# One rank's fingerprints, by the name, the first row and the cut of each piece.
Share = dict[tuple[str, int, int | None], Fingerprint]


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64: every bit of a word changes about half of the result's."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


@cache
def _column_factors(width: int) -> tuple[Tensor, Tensor]:
    """Odd integers, so that no change to a single element can cancel, and numbers of either sign near one."""
    random = _mixed(np.arange(width, dtype=np.uint64) + np.uint64(2**63))
    numbers = (0.5 + (random >> np.uint64(40)) / 2**24) * np.where(random & np.uint64(2), 1, -1)
    return torch.from_numpy((random | np.uint64(1)).view(np.int64)), torch.from_numpy(numbers.astype(np.float32))


def _kind(piece: Rows) -> tuple[int, str]:
    return piece.values.shape[1], str(piece.values.dtype)


def _sections(pieces: Sequence[Rows]) -> Iterator[Tensor]:
    """Their rows, in order. Large pieces are cut, to bound the temporaries, and small ones stacked, to save time."""
    for _, alike in groupby(pieces, _kind):
        matrices = [piece.values for piece in alike]
        if sum(matrix.numel() for matrix in matrices) <= _ELEMENTS_AT_ONCE:
            yield torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        else:
            yield from (matrix[rows] for matrix in matrices for rows in row_sections(matrix, _ELEMENTS_AT_ONCE))


def share_of(pieces: Sequence[Rows]) -> Share:
    if not pieces:
        return {}
    pieces = sorted(pieces, key=_kind)
    sums, projections = [], []
    for values in _sections(pieces):
        integers, numbers = (
            factors.to(values.device, non_blocking=True) for factors in _column_factors(values.shape[1])
        )
        sums.append((values.view(_WORDS[values.element_size()]) * integers).sum(1))
        projections.append((values * numbers).sum(1).float())
    # Both are queued before either is fetched. On a GPU that ranks share, each wait takes a turn of every rank.
    all_sums, all_projections = torch.cat(sums), torch.cat(projections)
    row_sums, row_projections = all_sums.numpy(force=True).view(np.uint64), all_projections.numpy(force=True)
    lengths = [piece.values.shape[0] for piece in pieces]
    row_numbers = [
        np.arange(piece.first, piece.first + length, dtype=np.uint64)
        for piece, length in zip(pieces, lengths, strict=True)
    ]
    indices = _mixed(np.concatenate(row_numbers))
    starts = np.cumsum([0, *lengths[:-1]])
    checksums = np.add.reduceat(_mixed(row_sums ^ indices), starts)
    signs = np.where(indices[:, None] >> np.arange(_PROJECTIONS, dtype=np.uint64) & np.uint64(1), 1.0, -1.0)
    with np.errstate(invalid="ignore"):
        sketches = np.add.reduceat(signs * row_projections[:, None], starts)

    share: Share = {}
    for piece, start, checksum, sketch in zip(pieces, starts, checksums.tolist(), sketches.tolist(), strict=True):
        fingerprint = Fingerprint(checksum, tuple(sketch))
        if piece.cut_at is not None:
            fingerprint = Fingerprint(0, fingerprint.sketch, {piece.first: int(row_sums[start])})
        share[piece.name, piece.first, piece.cut_at] = fingerprint
    return share


def combine(shares: Iterable[Share]) -> dict[str, Fingerprint]:
    """By name. A piece that several ranks hold counts once, as the first of them has it."""
    pieces: Share = {}
    for share in shares:
        for place, fingerprint in share.items():
            pieces.setdefault(place, fingerprint)
    total: dict[str, Fingerprint] = {}
    for (name, _, _), fingerprint in pieces.items():
        total[name] = total[name] + fingerprint if name in total else fingerprint
    return total


def fingerprints(pieces: Sequence[Rows]) -> dict[str, Fingerprint]:
    return combine([share_of(pieces)])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
