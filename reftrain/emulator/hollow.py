"""Tensors with sizes and no values, so that a job of any size can be traced.

A hollow storage is read-only address space, which reads as zeros and takes no memory. An operator that meets one is
skipped: its outputs are hollow too, with the shapes that torch's meta kernels give. What can decide a shape is still
computed: small tensors, and integers and booleans such as a routing map.
"""

import ctypes
import mmap
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from reftrain.emulator.refusal import refuse, refuse_unless

aten = torch.ops.aten

_empty = torch.empty  # before the emulator wraps it
_MARK = "is_hollow"
_ADDRESS_SPACE = 1 << 44
_SMALL = 1 << 14
_MOST_INTEGERS = 1 << 26
_SHORTEST_LONG_SEQUENCE = 2048  # no model has as many experts
_INTEGERS = (torch.bool, torch.int32, torch.int64)

_LISTS = {list, tuple, torch.Size}
_NEVER_SHAPING = {float, torch.Generator}
_HOST, _META = torch.device("cpu"), torch.device("meta")

_ALIASING = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.is_same_size, aten.is_pinned}
_IGNORING_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
_WITHOUT_TRUE_META_KERNEL = {aten.__lshift__}  # it refuses the booleans that the real one takes
UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class _Addresses:
    """Libraries tell tensors apart by their pointers, so each storage gets its own."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_ssize_t
        size, offset = ctypes.c_size_t(_ADDRESS_SPACE), ctypes.c_long(0)
        self._start: int = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, offset)
        refuse_unless(self._start != -1, "a trace where address space is limited (see ulimit -v)")
        self._used = 0

    def take(self, size: int) -> int:
        refuse_unless(size < _ADDRESS_SPACE // 2, f"a tensor of {size:,} bytes")
        if self._used + size > _ADDRESS_SPACE:
            self._used = _ADDRESS_SPACE // 2  # the first half has the weights, which are still alive
        address = self._start + self._used
        self._used += size + 512 - size % 512
        return address


_addresses = cache(_Addresses)


def is_hollow(tensor: Tensor) -> bool:
    return _MARK in tensor.untyped_storage().__dict__


def resize(storage: UntypedStorage, size: int) -> bool:
    """False if the storage is not hollow. C++ keeps the old size, so views stay valid while it is said to be freed."""
    if _MARK not in storage.__dict__:
        return False
    storage.__dict__["nbytes"] = storage.__dict__["size"] = lambda: size
    return True


class _Output(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int

    @property
    def keeps_values(self) -> bool:
        is_attention_mask = len(self.shape) > 1 and min(self.shape[-2:]) >= _SHORTEST_LONG_SEQUENCE
        return self.shape.numel() <= (_MOST_INTEGERS if self.dtype in _INTEGERS and not is_attention_mask else _SMALL)

    def hollow(self) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(_addresses().take(self.size), _HOST, self.size)
        storage.__dict__[_MARK] = True
        return _empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _contiguous(tuple(shape), dtype).hollow()


@cache
def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> _Output:
    return _as_output(_empty(shape, dtype=dtype, device=_META))


def _as_output(tensor: Tensor) -> _Output:
    return _Output(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())


def _as_meta(tensor: Tensor) -> Tensor:
    meta: Tensor = aten.empty_strided.default(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return meta


def _signature(values: Any, hollow: list[Tensor]) -> tuple[Hashable, ...]:
    """All that a meta kernel goes by. It also collects the hollow tensors."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _LISTS:
            parts.append(tuple(value) if value and type(value[0]) is int else _signature(value, hollow))
        elif issubclass(kind, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
            if is_hollow(value):
                hollow.append(value)
        else:
            parts.append((kind, None if kind in _NEVER_SHAPING else value))
    return tuple(parts)


_known_outputs: dict[Hashable, Any] = {}


def _outputs(operator: Any, args: Any, kwargs: dict[str, Any], signature: Hashable) -> Any:
    """Meta kernels are slow, and layers repeat."""
    # A float is left out of the signature, which would be wrong only here.
    key = (operator, signature, args if operator.overloadpacket is aten.arange else None)
    if key not in _known_outputs:
        args, kwargs = tree_map_only(Tensor, _as_meta, (args, kwargs))
        if any(argument.name == "device" for argument in operator._schema.arguments):
            kwargs["device"] = "meta"
        result = operator(*args, **kwargs)
        many = isinstance(result, tuple | list)
        outputs = [None if tensor is None else _as_output(tensor) for tensor in (result if many else [result])]
        _known_outputs[key] = (type(result) if many else None, outputs)
    return _known_outputs[key]


@cache
def _treatment(operator: Any) -> str:
    family, tags = operator.overloadpacket, operator.tags
    if operator.is_view or family in _ALIASING or torch.Tag.inplace_view in tags or family is aten._local_scalar_dense:
        return "run"
    if operator._schema.is_mutable:
        return "overwrite"
    if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        return "read"
    return "allocate"


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    treatment = _treatment(operator)
    if treatment == "run" or kwargs.get("device") == _META:
        return operator(*args, **kwargs)
    hollow: list[Tensor] = []
    signature = (_signature(args, hollow), *kwargs, _signature(kwargs.values(), hollow))
    if treatment == "overwrite":
        return _untouched(operator, args, kwargs) if hollow else operator(*args, **kwargs)
    if treatment == "read":
        return _by_values(operator, args, kwargs) if hollow else operator(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and args[0].is_meta and "device" not in kwargs:
        return operator(*args, **kwargs)

    family = operator.overloadpacket
    if family in _WITHOUT_TRUE_META_KERNEL and not hollow:
        return operator(*args, **kwargs)
    container, outputs = _outputs(operator, args, kwargs, signature)
    has_values = not hollow or family in _IGNORING_VALUES
    # An order only ever indexes activations, and sorting takes longer than all the rest of a layer.
    if has_values and family is not aten.sort and all(output is None or output.keeps_values for output in outputs):
        result = operator(*args, **kwargs)
        return result.zero_() if family in UNINITIALIZED and result.numel() <= _SMALL else result
    tensors = [output and output.hollow() for output in outputs]
    return container(tensors) if container else tensors[0]


def _untouched(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an operator that writes into its arguments returns."""
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in schema.arguments if argument.is_write]
    refuse_unless(all(result.alias_info for result in schema.returns), f"{operator} without values")
    returned = written[: len(schema.returns)]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _by_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The size of these operators' result depends on values, which a mask must then have."""
    family = operator.overloadpacket
    if family in (aten.equal, aten.allclose):
        return True
    masks = [mask for mask in tree_leaves(args[1:]) if isinstance(mask, Tensor) and mask.dtype == torch.bool]
    if family not in (aten.index, aten.masked_select) or any(map(is_hollow, masks)):
        refuse(f"{operator} in a trace, where the values that decide its size are not known")
    if family is aten.masked_select:
        count = int(masks[0].expand(torch.broadcast_shapes(args[0].shape, masks[0].shape)).count_nonzero())
        return allocate([count], args[0].dtype)
    indices: list[Tensor | None] = []
    for index in args[1]:
        indices += index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else [index]
    _, (output,) = _outputs(operator, (args[0], indices), kwargs, _signature((args[0], indices), []))
    return output.hollow()
