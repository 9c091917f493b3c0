"""What all stand-ins share: hidden arithmetic, dtypes, and arguments that may not go unread."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from reftrain.emulator.device import MEMORY, THREAD, is_wrapper, on_gpu, unseen
from reftrain.emulator.refusal import refuse, refuse_unless

Parameters = ParamSpec("Parameters")

_FLOATS = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def check_tensors(name: str, values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            check_tensors(name, value)
        elif isinstance(value, Tensor):
            if is_wrapper(type(value)):
                refuse(f"{name} on a {type(value).__name__}")
            if MEMORY.installed and not THREAD.hidden and not on_gpu(value) and value.numel():
                refuse(f"{name} on a tensor in host memory")


def kernel(arithmetic: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Marks a function that only writes into its arguments. The meter sees none of its temporaries."""
    name = f"the kernel {arithmetic.__name__.strip('_')}"

    @wraps(arithmetic)
    def launch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        if not MEMORY.tracing:
            check_tensors(name, args)
            unseen(arithmetic, *args, **kwargs)

    return launch


def require_for_values(condition: object, what: str) -> None:
    """For what changes only a kernel's arithmetic, which a trace skips."""
    refuse_unless(condition or MEMORY.tracing, what)


def float_type(te_dtype: Any) -> torch.dtype:
    refuse_unless(te_dtype.name in _FLOATS, f"the dtype {te_dtype.name} for a tensor without scales")
    return _FLOATS[te_dtype.name]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def as_matrix(tensor: Tensor) -> Tensor:
    """Compiled kernels take a pointer, and read it as contiguous rows whatever the strides are."""
    refuse_unless(tensor.is_contiguous(), "a tensor that is not contiguous, in a kernel that ignores strides")
    return tensor.view(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class Arguments:
    """A long list of arguments, by name. `finish` refuses any that the stand-in has not looked at."""

    def __init__(self, function: str, values: Mapping[str, Any]) -> None:
        self.function = function
        self.values = values
        self._unread = set(values)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        refuse_unless(name in self.values, f"{self.function} without the argument {name}")
        self._unread.discard(name)
        return self.values[name]

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self.values.get(name, default)

    def ignore(self, *names: str) -> None:
        """For arguments that can change neither values nor bytes."""
        self._unread.difference_update(names)

    def require_off(self, *names: str) -> None:
        """These may be None or False, or absent from this release."""
        for name in names:
            if name in self.values and self[name] is not None and self[name] is not False:
                refuse(f"{self.function} with {name}")

    def finish(self) -> None:
        unread = ", ".join(sorted(self._unread))
        refuse_unless(not unread, f"{self.function} with this release's arguments ({unread})")


class Launch(dict[str, Any]):
    """The arguments of a Triton kernel, where a tensor is only a pointer and its strides come apart."""

    def __init__(self, values: Mapping[str, Any], grid: Any) -> None:
        super().__init__(values)
        # The first axis runs over rows. The second, and the block size, only divide a row among programs.
        self.programs: int = (grid({"BLOCK_SIZE": 1, "BLOCK_H": 1, **values}) if callable(grid) else grid)[0]

    def view(self, pointer: str, shape: tuple[int, ...], *strides: str | int) -> Tensor:
        steps = [self[stride] if isinstance(stride, str) else stride for stride in strides]
        tensor: Tensor = self[pointer]
        return tensor.as_strided(shape, steps)
