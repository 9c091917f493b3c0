"""A trace counts as a GPU would, where the emulator with values does what is simplest on a CPU."""

import os
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from reftrain.emulator.device import GPU, MEMORY, on_gpu
from reftrain.emulator.tensors import monkeypatch
from reftrain.probe.hooks import after_import

_cublas_workspaces: dict[bool, Tensor] = {}


def _as_one_kernel(function: Any = None, **options: object) -> Any:
    """`torch.compile`. What the function returns or saves for the backward pass is counted, and nothing else."""
    if function is None:
        return _as_one_kernel
    if isinstance(function, torch.nn.Module):
        return function

    @wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return MEMORY.as_one_kernel(lambda: function(*args, **kwargs))

    return fused


def _dropout(real: Callable[..., Tensor], values: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps a mask of one byte an element, and a CPU keeps noise in the input's dtype."""
    if train and 0 < p < 1 and values.numel() and on_gpu(values):
        return torch.native_dropout(values, p, train)[0]
    return real(values, p, train)


def cublas_workspace() -> None:
    """torch keeps one for each thread that multiplies matrices: the program's, and autograd's."""
    in_backward = torch._C._current_graph_task_id() != -1
    if in_backward in _cublas_workspaces:
        return
    default = ":4096:8" if torch.cuda.get_device_capability() >= (9, 0) else ":4096:2:16:8"
    blocks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG") or default)
    size = 1024 * sum(int(kibibytes) * int(count) for kibibytes, count in blocks)
    with MEMORY:
        _cublas_workspaces[in_backward] = torch.empty(size, dtype=torch.uint8, device=GPU)


class _SeenByTheMeter(Tensor):
    """Transformer Engine's last resort is its base class's dispatch. torch's own would hide the operator from us."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*args, **(kwargs or {}))


def _see_quantized_tensors(transformer_engine: Any) -> None:
    transformer_engine.tensor.QuantizedTensor.__bases__ = (_SeenByTheMeter,)


def install() -> None:
    MEMORY.stop_computing(before_product=cublas_workspace)
    monkeypatch(torch, compile=_as_one_kernel)
    monkeypatch(torch._VF, dropout=partial(_dropout, torch._VF.dropout))
    after_import("transformer_engine.pytorch", _see_quantized_tensors)
