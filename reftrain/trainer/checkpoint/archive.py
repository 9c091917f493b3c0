"""What `torch.save` writes, read without torch: an uncompressed zip of one pickle, and an entry for each tensor.

Unpickling runs no code: nothing that a file names is ever imported or called. A name on the allow-list becomes a plain
container, or an `Inert` that only keeps what it is given. Any other name refuses the file.
"""

import io
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reftrain.errors import InputError

_CONTAINERS = {"torch.Size": tuple, "collections.OrderedDict": OrderedDict}
_INERT = re.compile(
    r"""
      torch\.( b?float\d\w* | u?int\d+ | bool | device | [A-Z]\w+Storage | storage\.UntypedStorage )
    | torch\.( serialization\._get_layout | _utils\._rebuild_tensor_v[23] )
    | torch\.distributed\.checkpoint\.( metadata | planner | filesystem )\.\w+
    # What Megatron keeps among its arguments. Its own classes differ from release to release, and in forks.
    | ( megatron | transformer_engine | nvidia_resiliency_ext )\.[\w.]+
    | argparse\.Namespace | types\.SimpleNamespace | signal\.Signals | datetime\.\w+ | pathlib\.(_local\.)?\w*Path
    | torch\.nn\.functional\.\w+ | collections\.defaultdict
    | ( builtins | __builtin__ )\.( set | frozenset | slice | x?range | bytearray | complex | list | dict | int | long )
    | ( builtins | __builtin__ )\.getattr  # how some Python releases pickle an enum
    | numpy\.( dtype | ndarray | _?core\.multiarray\.( scalar | _reconstruct ) ) | _codecs\.encode
    """,
    re.VERBOSE,
)


class Inert:
    """Stands for an object, or for a call's result. Its class's `__name__` is the full name that the file gave."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """For a kind of dict. Nothing that a resume needs is inside one."""


class _Reader(pickle._Unpickler):
    """The one written in Python. In the C one, a flipped bit can make a memo table of many gigabytes."""

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in _CONTAINERS:
            return _CONTAINERS[full_name]
        if not _INERT.fullmatch(full_name):
            raise pickle.UnpicklingError(f"its pickle names {full_name[:200]!r}, which is not on the allow-list")
        return type(full_name, (Inert,), {})  # a class of its own, since a pickle can set a class's attributes

    def persistent_load(self, reference: Any) -> Any:
        return reference


def unpickle(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()


# All that a load holds of a file at once. It stays in the cache from the read to the checksum and the copy.
_WINDOW_BYTES = 1 << 23  # each is one copy to the device, which waits for it
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow it
# NumPy has no bfloat16, so that is read as the upper halves of fp32 numbers.
_ELEMENTS = {"torch.FloatStorage": "<f4", "torch.HalfStorage": "<f2", "torch.BFloat16Storage": "<u2"}
MISMATCH = "its checksum does not match, so the file is damaged"


@dataclass(frozen=True)
class Extent:
    """Where an archive lies in a file."""

    path: Path
    offset: int
    length: int
    crc32: int | None = None  # of all its bytes. Without it, the zip's own checksums cover the entries.


@contextmanager
def reading(what: object) -> Iterator[None]:
    """A damaged pickle or zip can fail in any way at all."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError):
            cause = error.strerror
        elif isinstance(error, LookupError | AttributeError | TypeError):
            cause = f"it is damaged, or in a form that reftrain does not know ({error!r:.200})"
        else:
            cause = str(error)
        raise InputError(f"cannot read {what}: {cause or repr(error):.400}") from error


class _Slice(io.RawIOBase):
    """An extent as a file of its own."""

    def __init__(self, file: io.BufferedReader, extent: Extent) -> None:
        self._file, self._extent, self._position = file, extent, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._extent.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._extent.offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._extent.length - self._position)])
        self._position += count
        return count


class Archive:
    def __init__(self, file: io.BufferedReader, extent: Extent) -> None:
        self._bytes, self._extent = _Slice(file, extent), extent
        try:
            entries = zipfile.ZipFile(self._bytes).infolist()
        except zipfile.BadZipFile as error:
            raise ValueError("it is damaged, or torch.save did not write it") from error
        self._entries = {entry.filename.partition("/")[2]: entry for entry in entries}
        self.value = unpickle(self._entry("data.pkl"))

    def _span(self, entry: zipfile.ZipInfo) -> range:
        self._bytes.seek(entry.header_offset)
        header = self._bytes.read(_LOCAL_HEADER.size)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header))
        return range(start, start + entry.file_size)

    def _windows(self, start: int, stop: int) -> Iterator[memoryview]:
        """Each is overwritten by the next."""
        buffer = memoryview(bytearray(min(_WINDOW_BYTES, stop - start)))
        for first in range(start, stop, _WINDOW_BYTES):
            self._bytes.seek(first)
            if self._bytes.readinto(window := buffer[: stop - first]) != len(window):
                raise ValueError("it is cut short or damaged")
            yield window

    def _entry(self, name: str) -> bytes:
        entry = self._entries[name]
        span = self._span(entry)
        data = b"".join(map(bytes, self._windows(span.start, span.stop)))
        if entry.CRC not in (0, zlib.crc32(data)):  # torch can be told to leave it 0
            raise ValueError(MISMATCH)
        return data

    def elements(self, tensor: Any, count: int) -> Iterator[NDArray[np.float32]]:
        """Stream a tensor of `value`, flattened. Use each part at once; trust none until the end."""
        (_, kind, key, *_), skipped, shape, strides = tensor.arguments[:4]
        in_order = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
        if math.prod(shape) != count or not in_order:
            raise ValueError(f"it holds shape {list(shape)} with strides {list(strides)}, not {count} in a row")
        element, entry = np.dtype(_ELEMENTS[kind.__name__]), self._entries[f"data/{key}"]
        span = self._span(entry)
        start = span.start + skipped * element.itemsize
        stop = start + count * element.itemsize
        if not span.start <= start <= stop <= span.stop:
            raise ValueError("it is cut short or damaged")

        expected, checked = self._extent.crc32, range(self._extent.length)
        if expected is None:
            expected, checked = entry.CRC or None, span
        found = 0
        for data in self._windows(checked.start, start):
            found = zlib.crc32(data, found)
        for data in self._windows(start, stop):
            found = zlib.crc32(data, found)
            values = np.frombuffer(data, element)
            if element.kind == "u":
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield values.astype(np.float32, copy=False)
        for data in self._windows(stop, checked.stop):
            found = zlib.crc32(data, found)
        if expected not in (None, found):
            raise ValueError(MISMATCH)

    def number(self, value: Any) -> float:
        """A number in `value`, which torch's optimizers keep as a tensor."""
        return float(np.concatenate(list(self.elements(value, 1)))[0]) if isinstance(value, Inert) else float(value)


@contextmanager
def open_archive(extent: Extent, holds: str) -> Iterator[Archive]:
    with reading(f"{holds} from {extent.path}"), extent.path.open("rb") as file:
        yield Archive(file, extent)
