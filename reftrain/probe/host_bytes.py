"""The host memory that a load or a save keeps. No device's meter sees it."""

import gc
import io
from collections.abc import Sequence, Set
from itertools import compress, filterfalse
from types import BuiltinFunctionType, FunctionType, GenericAlias, GetSetDescriptorType
from weakref import ref

import numpy as np
from torch import Tensor

from reftrain.probe.meter import Meter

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
