"""Which tensors are on the emulated GPU, and how many bytes they take.

torch's C++ only ever sees CPU tensors. A tensor is on the GPU if its storage is marked so. A dispatch mode
passes the mark from each operator's inputs to its outputs, and counts the marked storages.
"""

import os
import struct
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, UntypedStorage

from reftrain.emulator import hollow
from reftrain.emulator.refusal import refuse_unless, refusing
from reftrain.probe.meter import LiveBytesMeter, Origin, Result, origin_of

_STATE = struct.Struct("<QQ")


class DeviceGenerator:
    """Its state is a seed and an offset, as CUDA's is, so that saved states are alike. The numbers differ."""

    def __init__(self) -> None:
        self._seed = 0
        self._offset = 0

    def manual_seed(self, seed: int) -> Self:
        self._seed = int(seed) % 2**64
        self._offset = 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state: Tensor) -> Self:
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    clone_state = graphsafe_get_state = graphsafe_set_state = refusing("random states for CUDA graphs")

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """One operator's draw. It borrows the host's generator and leaves that as it was."""
        host_state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(zlib.crc32(_STATE.pack(self._seed, self._offset)))
        self._offset += 4
        try:
            yield
        finally:
            torch.default_generator.set_state(host_state)


GENERATOR = DeviceGenerator()


aten = torch.ops.aten
HOST = torch.device("cpu")
GPU = torch.device("cuda", 0)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MARK = "on_emulated_gpu"
LENDER = "lender"  # of a storage that lives in another's memory
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HERE = f"{Path(__file__).parent}{os.sep}"
# The functions in which libraries allocate what they keep for the whole run. Their names stand in place of a line.
LIBRARY_CACHES = {
    "get_workspace",
    "get_cublas_workspace",
    "get_multi_stream_cublas_workspace",
    "get_dummy_wgrad",
    "cublas_workspace",
    "attention_workspace_at_most",  # lasts only for a kernel, but the verdict must find it
}
# Larger blocks are the libraries' workspaces, which cost nothing while nobody touches them.
_LARGEST_POISONED = 16 << 20

PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}
_ITEM = aten._local_scalar_dense.default  # the host waits for it
_TRANSFERS = {aten.copy_, aten._foreach_copy_, aten.set_}


class _Thread(threading.local):
    # Whether the call in progress named the GPU or the host. Otherwise outputs go where the inputs are.
    wants_gpu: bool | None = None
    # Inside a kernel, a collective or an observer's work, nothing is counted.
    hidden = False
    # An observer must not land the trainer's collectives.
    observing = False


THREAD = _Thread()


def storage_of(tensor: Tensor) -> UntypedStorage:
    if type(tensor) in _PLAIN_TYPES:
        return tensor.untyped_storage()
    with torch._C.DisableTorchFunctionSubclass():
        return torch._C.TensorBase.untyped_storage(tensor)  # a subclass may have its own idea


def storage_on_gpu(storage: UntypedStorage) -> bool:
    return _MARK in storage.__dict__


def on_gpu(tensor: Tensor) -> bool:
    try:
        return _MARK in storage_of(tensor).__dict__
    except NotImplementedError:  # a sparse tensor has no storage
        return False


def is_wrapper(kind: type[Tensor]) -> bool:
    """A wrapper subclass has no bytes of its own, only the tensors that it holds."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _any_on_gpu(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if on_gpu(value):
                return True
        elif isinstance(value, list | tuple) and _any_on_gpu(value):
            return True
    return False


class _Operator(NamedTuple):
    keeps_placement: bool
    is_random: bool
    is_product: bool
    leaves_uninitialized: bool
    is_composite: bool


def _is_composite(name: str) -> bool:
    """Made of other operators, and with no kernel of its own."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return torch._C._dispatch_has_kernel(name) and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


@cache
def _describe(operator: Any) -> _Operator:
    refuse_unless(operator.namespace != "_c10d_functional", f"the functional collective {operator}")
    family = operator.overloadpacket
    return _Operator(
        keeps_placement=operator.is_view or family in _TRANSFERS or operator.namespace == "c10d",
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_product=family in PRODUCTS,
        leaves_uninitialized=family in hollow.UNINITIALIZED,
        is_composite=operator.namespace == "aten" and _is_composite(operator.name()),
    )


def _draw(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A GPU draws in fp32 and rounds. On a CPU, older torch draws in bf16, and never beyond 3.3 deviations."""
    if operator is aten.normal_.default and args[0].dtype == torch.bfloat16:
        return args[0].copy_(operator(torch.empty_like(args[0], dtype=torch.float32), *args[1:], **kwargs))
    return operator(*args, **kwargs)


def _wide_product(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Sum in fp64 and round once. A CPU's own bf16 product is slow, and its bits depend on the processor."""
    operands = [value for value in args if isinstance(value, Tensor)]
    if len({operand.dtype for operand in operands[-2:]}) > 1:
        raise RuntimeError(f"{operator} expected both matrices to have the same dtype")
    dtype = next((value for value in args if isinstance(value, torch.dtype)), operands[0].dtype)
    factors = {name: value for name, value in kwargs.items() if name != "out"}
    in_place = operator.overloadpacket is aten.addmm_
    product = aten.addmm.default if in_place else operator.overloadpacket.default
    result: Tensor = product(*(operand.double() for operand in operands), **factors)
    out: Tensor | None = operands[0] if in_place else kwargs.get("out")
    if out is None:
        return result.to(dtype)
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


@cache
def _is_named_in_origins(file: str) -> bool:
    return bool(origin_of([(file, 0)])) and not file.startswith(_HERE)


@dataclass
class _FusedCall:
    made: list[weakref.ref[UntypedStorage]] = field(default_factory=list)
    # torch's compiler writes into an input by index only through a copy of it, which lasts for the call.
    copies: list[Tensor] = field(default_factory=list)


class DeviceMemory(LiveBytesMeter):
    description = "live tensor bytes on an emulated GPU"
    installed = False
    tracing = False
    _fused: _FusedCall | None = None

    def install(self) -> None:
        self.installed = True
        self.__enter__()

    def stop_computing(self, run_on_gpu: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self.tracing = True
        self._run_on_gpu = run_on_gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(is_wrapper, types)):
            return self._leave_to_subclass(func, types, args, kwargs)
        operator = _describe(func)
        if operator.is_composite:  # inside a subclass's dispatch, where `reshape` or `to` would pass for a view
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.namespace != "aten" and (self.tracing or not operator.keeps_placement) and _any_on_gpu(args):
            with self:  # a library's own operator is Python, whose allocations must come back here
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if self.tracing:
            return self._trace(func, operator, args, kwargs)
        if operator.keeps_placement or not self._runs_on_gpu(args, kwargs):
            return func(*args, **kwargs)
        if kwargs.get("device") == GPU:
            kwargs["device"] = HOST

        if operator.is_random and kwargs.get("generator") is None:
            with GENERATOR.drawing():
                result = _draw(func, args, kwargs)
        elif operator.is_product and args[0].is_floating_point():
            result = _wide_product(func, args, kwargs)
        else:
            result = func(*args, **kwargs)

        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor) and not output.is_meta:
                storage = output.untyped_storage()
                self.place(storage)
                if operator.leaves_uninitialized and storage.nbytes() <= _LARGEST_POISONED:
                    # NaN in every float type: reading it shows, and shows in every run.
                    storage.fill_(0xFF)  # type: ignore[attr-defined]
        return result

    def _trace(self, func: Any, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten":
            return func(*args, **kwargs)
        if operator.keeps_placement or not self._runs_on_gpu(args, kwargs):
            return hollow.run(func, args, kwargs)
        if kwargs.get("device") == GPU:
            kwargs["device"] = HOST
        if func is _ITEM and self.log:
            self.log.caught_up()
        if self._fused and func.overloadpacket is aten.index_put_ and self.counts(args[0].untyped_storage()):
            self._fused.copies.append(hollow.allocate(args[0].shape, args[0].dtype))
            self.place(self._fused.copies[-1].untyped_storage())
        result = self._run_on_gpu(func, args, kwargs)
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor) and not output.is_meta:
                self.place(output.untyped_storage())
        return result

    def _leave_to_subclass(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The subclass turns the operator into plain ones, which come back here."""
        if THREAD.wants_gpu and "device" in kwargs:
            kwargs = kwargs | {"device": GPU}  # it must hear of the device that the caller named
        with self:
            result = next(filter(is_wrapper, types)).__torch_dispatch__(func, types, args, kwargs)
        # All but one: Transformer Engine's last resort runs the operator on dequantized tensors, unseen by any mode.
        if not _describe(func).keeps_placement and self._runs_on_gpu(args, kwargs):
            for output in result if isinstance(result, tuple | list) else (result,):
                if type(output) in _PLAIN_TYPES:
                    self.place(output.untyped_storage())
        return result

    @staticmethod
    def _runs_on_gpu(args: Any, kwargs: dict[str, Any]) -> bool:
        if "device" in kwargs and THREAD.wants_gpu is not None:
            return THREAD.wants_gpu
        if _any_on_gpu(args) or _any_on_gpu(kwargs.values()):
            return True
        # Autograd makes its own zeros, on the device where C++ believes the gradients to be.
        is_factory = "device" in kwargs and not (args and isinstance(args[0], Tensor))
        return is_factory and torch._C._current_graph_task_id() != -1

    def place(self, storage: UntypedStorage, *, holds_bytes: bool = True) -> None:
        """Put a storage on the GPU, or take note of its new size."""
        storage.__dict__[_MARK] = True
        if not holds_bytes or THREAD.hidden or LENDER in storage.__dict__:
            return
        if self._fused is None:
            self._count(storage)
        else:
            self._fused.made.append(weakref.ref(storage))

    def as_one_kernel(self, work: Callable[[], Result]) -> Result:
        """Of the storages that `work` makes, only those that outlive it are counted."""
        outer, call = self._fused, _FusedCall()
        self._fused = call
        try:
            return work()
        finally:
            self._fused = outer
            for reference in call.made:
                storage = reference()
                if storage is not None:
                    self.place(storage)

    def record_stream(self, storage: UntypedStorage, stream: int) -> None:
        if self.log and (live := self._live.get(id(storage))):
            self.log.used_on(stream, live.number)

    def stream_of(self, storage: UntypedStorage) -> int:
        live = self._live.get(id(storage))
        return self.log.stream_of(live.number) if self.log and live else 0

    def storages(self) -> int:
        return len(self._live)

    def _origin(self) -> Origin:
        places: list[tuple[str, int]] = []
        frame: FrameType | None = sys._getframe(3)
        while frame and len(places) < 2:
            code = frame.f_code
            if code.co_name in LIBRARY_CACHES and self.tracing:
                return ((code.co_name, 0),)
            if _is_named_in_origins(code.co_filename):
                places.append((code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return tuple(places)

    def aside(self, work: Callable[[], Result]) -> Result:
        before = THREAD.hidden, THREAD.observing
        THREAD.hidden = THREAD.observing = True
        try:
            return super().aside(work)
        finally:
            THREAD.hidden, THREAD.observing = before


MEMORY = DeviceMemory()


def unseen(work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Run as compiled code does: neither the meter nor autograd sees it, and no version counter moves."""
    before = THREAD.hidden
    THREAD.hidden = True
    try:
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            return work(*args, **kwargs)
    finally:
        THREAD.hidden = before
