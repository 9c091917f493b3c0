"""The parts of torch's tensor API that name a device, taught to accept and to report "cuda"."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch._dynamo  # it lists torch's functions when imported, and must find the real ones
import torch.utils._device
from torch import Tensor, UntypedStorage
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from reftrain.emulator import hollow
from reftrain.emulator.device import (
    GPU,
    HOST,
    LENDER,
    MEMORY,
    THREAD,
    is_wrapper,
    on_gpu,
    storage_of,
    storage_on_gpu,
    unseen,
)

_Device = torch.device
_Base: Any = torch._C.TensorBase

# These make a host tensor unless told otherwise.
_FACTORIES = """
    arange empty empty_strided eye full linspace logspace ones rand randint randn randperm scalar_tensor tensor
    tril_indices triu_indices zeros _efficientzerotensor
"""
# These follow their argument unless told otherwise.
_FOLLOWERS = "empty_like full_like normal ones_like rand_like randint_like randn_like zeros_like"
_FOLLOWING_METHODS = "new_empty new_empty_strided new_full new_ones new_zeros"


def names_gpu(device: object) -> bool:
    if isinstance(device, _Device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _default_device() -> torch.device | None:
    """That of the innermost `with torch.device(...)`."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)


def _call_placed(wants_gpu: bool | None, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    before = THREAD.wants_gpu
    THREAD.wants_gpu = wants_gpu
    try:
        # A subclass's __torch_function__ would come back to our wrapper with "cuda" already turned into "cpu".
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
    finally:
        THREAD.wants_gpu = before
    if wants_gpu and not on_gpu(result):
        MEMORY.place(storage_of(result), holds_bytes=not is_wrapper(type(result)))
    return result


def _accepting_gpu(function: Callable[..., Tensor], *, follows_argument: bool) -> Callable[..., Tensor]:
    @wraps(function)
    def factory(*args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("pin_memory", None)  # pinning changes neither values nor the GPU's bytes
        device = kwargs.get("device")
        if device is None and (follows_argument or "out" in kwargs):
            return _call_placed(None, function, args, kwargs)
        wants_gpu = names_gpu(_default_device() if device is None else device)
        if wants_gpu:
            kwargs["device"] = HOST
        return _call_placed(wants_gpu, function, args, kwargs)

    return factory


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int | str | _Device):
        kwargs.update(zip(("device", "dtype", "non_blocking", "copy"), args, strict=False))
        args = ()
    device = kwargs.get("device")
    if device is None:
        unmoved: Tensor = _Base.to(self, *args, **kwargs)
        return unmoved
    wants_gpu = names_gpu(device)
    if wants_gpu:
        kwargs["device"] = HOST
    if wants_gpu != on_gpu(self):
        kwargs["copy"] = True
    return _call_placed(wants_gpu, _Base.to, (self, *args), kwargs)


def _cuda(self: Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return _to(self, GPU, **kwargs)


def _cpu(self: Tensor, **kwargs: Any) -> Tensor:
    return _to(self, HOST, **kwargs)


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        with torch._C.DisableTorchFunctionSubclass():
            name = _Base.type(self)
        return name.replace("torch.", "torch.cuda.") if on_gpu(self) else name
    if isinstance(dtype, torch.dtype):
        return self.to(dtype)
    # A legacy type such as torch.cuda.FloatTensor, or its name.
    legacy: Any = getattr(torch, dtype.rpartition(".")[2]) if isinstance(dtype, str) else dtype
    wants_gpu = ".cuda." in dtype if isinstance(dtype, str) else legacy.is_cuda
    return self.to(GPU if wants_gpu else HOST, legacy.dtype)


def _type_as(self: Tensor, other: Tensor) -> Tensor:
    return self.to(other)


def _device(self: Tensor) -> torch.device:
    if on_gpu(self):
        return GPU
    with torch._C.DisableTorchFunctionSubclass():
        device: torch.device = _Base.device.__get__(self)
    return device


def _sharded_device(self: ShardedTensor) -> torch.device:
    shards = self.local_shards()
    return shards[0].tensor.device if shards else GPU


def _new_tensor(self: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
    return torch.tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device, **kwargs)


def _as_tensor(data: Any, dtype: Any = None, device: Any = None, *, real: Any = torch.as_tensor) -> Tensor:
    tensor: Tensor = real(data, dtype=dtype)
    return tensor if device is None else tensor.to(device)


def _deepcopy(self: Tensor, memo: dict[int, Any], *, real: Any = Tensor.__deepcopy__) -> Tensor:
    return _call_placed(on_gpu(self), real, (self, memo), {})


def share_storage(emptied: Tensor, recomputed: Tensor) -> None:
    """Every view of the first tensor comes to see the second's memory, which is kept alive and counted once."""
    storage: Any = storage_of(emptied)
    lender = storage_of(recomputed)
    storage.resize_(0)
    storage.__dict__[LENDER] = lender
    if hollow.resize(storage, lender.nbytes()):
        return
    if hasattr(storage, "_swap_data_ptr_") and not MEMORY.tracing:  # a trace's lender may be hollow, and so read-only
        storage._swap_data_ptr_(torch._C._construct_storage_from_data_pointer(lender.data_ptr(), HOST, lender.nbytes()))
    else:  # in an older torch, only a later write to either tensor would tell
        torch._C.StorageBase.resize_(storage, lender.nbytes())  # type: ignore[attr-defined]
        unseen(storage.copy_, lender)


def _resize(self: Any, size: int, *, real: Any = UntypedStorage.resize_) -> Any:
    lender = self.__dict__.pop(LENDER, None)
    if not hollow.resize(self, size):
        if lender is not None and not self.resizable():
            self._swap_data_ptr_(unseen(lender.clone))
        real(self, size)
    if storage_on_gpu(self):
        MEMORY.place(self)
    return self


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    wants_gpu = names_gpu(kwargs.get("device"))
    if wants_gpu:
        del kwargs["device"]
    base: Any = torch._C.StorageBase
    storage: UntypedStorage = base.__new__(cls, *args, **kwargs)
    if wants_gpu:
        MEMORY.place(storage)
    return storage


def _saved_location(storage: Any) -> str | None:
    return str(GPU) if storage_on_gpu(storage) else None


def _load_onto_gpu(storage: Any, location: str) -> Any:
    if not names_gpu(location):
        return None
    MEMORY.place(storage)
    return storage


class _DeviceFront(type):
    """`torch.device(0)` asks C++ which accelerator there is, so the constructor needs a front."""

    def __instancecheck__(cls, instance: object) -> bool:
        return type(instance) is _Device

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is int:
            return _Device("cuda", args[0])
        return _Device(*args, **kwargs)


def monkeypatch(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def install() -> None:
    torch.utils._device._device_constructors()  # `with torch.device(...)` caches the functions that it applies to
    for name in _FACTORIES.split():
        setattr(torch, name, _accepting_gpu(getattr(torch, name), follows_argument=False))
    for owner, names in ((torch, _FOLLOWERS), (Tensor, _FOLLOWING_METHODS)):
        for name in names.split():
            setattr(owner, name, _accepting_gpu(getattr(owner, name), follows_argument=True))
    monkeypatch(torch, as_tensor=_as_tensor, device=_DeviceFront("device", (), {"__module__": "torch"}))
    monkeypatch(
        Tensor,
        to=_to,
        cuda=_cuda,
        cpu=_cpu,
        type=_type,
        type_as=_type_as,
        new_tensor=_new_tensor,
        device=property(_device),
        is_cuda=property(on_gpu),
        is_cpu=property(lambda self: _device(self).type == "cpu"),
        get_device=lambda self: 0 if on_gpu(self) else -1,
        pin_memory=lambda self: self.clone(),
        record_stream=lambda self, stream: MEMORY.record_stream(storage_of(self), stream.number),
        __deepcopy__=_deepcopy,
        _make_wrapper_subclass=staticmethod(_accepting_gpu(Tensor._make_wrapper_subclass, follows_argument=False)),
    )
    monkeypatch(ShardedTensor, device=property(_sharded_device))
    monkeypatch(UntypedStorage, __new__=_new_storage, resize_=_resize)
    torch.serialization.register_package(0, _saved_location, _load_onto_gpu)
