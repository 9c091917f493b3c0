"""A corpus: Megatron's .bin and .idx token files, or the built-in one."""

import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reftrain.errors import InputError
from reftrain.files import replacing

Tokens = NDArray[np.integer[Any]]

_MAGIC = b"MMIDIDX\0\0"
# Magic, version, token type, sequences, document entries.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class Corpus:
    """Documents lying back to back in `tokens`."""

    name: str
    tokens: Tokens
    lengths: Tokens
    byte_offsets: Tokens

    def document(self, index: int) -> Tokens:
        start, askew = divmod(int(self.byte_offsets[index]), self.tokens.itemsize)
        stop = start + int(self.lengths[index])
        if askew or not 0 <= start <= stop <= len(self.tokens):
            raise InputError(f"the index of {self.name} is damaged: document {index:,} does not lie on its tokens")
        return self.tokens[start:stop]

    def count_tokens(self, documents: range) -> int:
        """From the index alone."""
        lengths = self.lengths[documents.start : documents.stop]
        if lengths.min(initial=0) < 0 or (count := int(lengths.sum(dtype=np.int64))) > len(self.tokens):
            raise InputError(f"the index of {self.name} is damaged: its documents' lengths do not add up")
        return count


def _paths(prefix: str) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def open_corpus(prefix: str) -> Corpus:
    """Map both files; neither is read."""
    if prefix.endswith((".bin", ".idx")) and not os.path.exists(_paths(prefix)[1]):
        prefix = prefix[:-4]
    data, index = _paths(prefix)
    try:
        with index.open("rb") as file:
            header = file.read(_HEADER.size)
        data_bytes = data.stat().st_size
    except OSError as error:
        raise InputError(f"--data-path: cannot read {error.filename}: {error.strerror}") from error
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise InputError(f"{index} is not a Megatron index file")
    _, version, code, count, entries = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise InputError(f"{index} has version {version} and token type {code}; expected version 1 and integers")
    if index.stat().st_size < _HEADER.size + 12 * count + 8 * entries:
        raise InputError(f"{index} is cut short: it should list {count:,} sequences")
    if not (count and data_bytes):
        raise InputError(f"{data} holds no tokens")
    dtype = np.dtype(_TYPES[code])
    lengths = np.memmap(index, "<i4", "r", _HEADER.size, (count,))
    offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * count, (count,))
    if (expected := int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize) != data_bytes:
        raise InputError(f"{data} has {data_bytes:,} bytes, but {index} describes {expected:,}")
    if data_bytes % dtype.itemsize:
        raise InputError(f"{data} has {data_bytes:,} bytes, which is not a whole number of tokens")
    try:
        return Corpus(str(data), np.memmap(data, dtype, "r"), lengths, offsets)
    except OSError as error:
        raise InputError(f"--data-path: cannot map {data}: {error.strerror}") from error


def write_corpus(prefix: str, documents: Iterable[Sequence[int] | Tokens], vocabulary: int) -> Corpus:
    """Stream documents to disk. Files of the same name are replaced only once the new ones are whole."""
    code = 8 if vocabulary <= 2**16 else 4
    dtype, lengths = np.dtype(_TYPES[code]), array("i")
    data_path, index_path = _paths(prefix)
    with replacing(index_path) as index, replacing(data_path) as data:
        for document in documents:
            data.write(np.asarray(document, dtype).tobytes())
            lengths.append(len(document))
        if not sum(lengths):
            raise InputError("the input holds no text")
        sizes = np.asarray(lengths, "<i8")
        index.write(_HEADER.pack(_MAGIC, 1, code, len(sizes), len(sizes) + 1))
        index.write(sizes.astype("<i4").tobytes())
        index.write(((sizes.cumsum() - sizes) * dtype.itemsize).astype("<i8").tobytes())
        index.write(np.arange(len(sizes) + 1, dtype="<i8").tobytes())
    return open_corpus(prefix)


# The built-in corpus needs no download, and a small model can learn it. Each token has four possible successors, so
# the loss can fall from the logarithm of the vocabulary to about 1.2, well below what token frequencies would give.

_ODDS = (0.5, 0.25, 0.125, 0.125)
_MOST_WORDS = 1024
_MOST_TOKENS = 2**26


@lru_cache(maxsize=1)  # drawing it takes as long as a whole trace
def builtin_corpus(vocabulary: int, mean_length: int, seed: int, documents: int = 2048) -> Corpus:
    """The last token of the vocabulary ends each document."""
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    random = np.random.RandomState(seed)
    documents = min(documents, _MOST_TOKENS // mean_length)
    words = max(1, min(vocabulary - 1, _MOST_WORDS))
    successors = random.randint(words, size=(words, len(_ODDS)))
    lengths = random.randint(mean_length // 2 + 1, mean_length * 3 // 2 + 2, documents, np.int32)
    walks = np.empty((documents, lengths.max()), np.int32)
    current = random.randint(words, size=documents)
    for position in range(walks.shape[1]):
        walks[:, position] = current = successors[current, random.choice(len(_ODDS), documents, p=_ODDS)]
    walks[np.arange(documents), lengths - 1] = vocabulary - 1
    tokens = walks[np.arange(walks.shape[1]) < lengths[:, None]]
    return Corpus("the built-in corpus", tokens, lengths, (lengths.cumsum() - lengths) * tokens.itemsize)
