"""A trace counts as a GPU would, where the emulator with values does what is simplest on a CPU."""

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from reftrain.emulator import hollow
from reftrain.emulator.device import GPU, MEMORY, PRODUCTS, aten, on_gpu
from reftrain.emulator.kernels.formats import Buffer
from reftrain.emulator.tensors import monkeypatch
from reftrain.probe.hooks import after_import

_cublas_workspaces: dict[bool, Tensor] = {}


def _dropout(real: Callable[..., Tensor], values: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps a mask of one byte an element, and a CPU keeps noise in the input's dtype."""
    if train and 0 < p < 1 and values.numel() and on_gpu(values):
        return torch.native_dropout(values, p, train)[0]
    return real(values, p, train)


def _allocate(size: int) -> Tensor:
    return Buffer((size,)).allocate(GPU)


def cublas_workspace(*operands: object, **options: object) -> None:
    """torch keeps one for each thread that multiplies matrices: the program's, and autograd's."""
    in_backward = torch._C._current_graph_task_id() != -1
    if in_backward in _cublas_workspaces:
        return
    default = ":4096:8" if torch.cuda.get_device_capability() >= (9, 0) else ":4096:2:16:8"
    blocks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG") or default)
    size = 1024 * sum(int(kibibytes) * int(count) for kibibytes, count in blocks)
    _cublas_workspaces[in_backward] = _allocate(size)


_incoming_gradients: list[Any] = []


def _holding_gradients(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Up to torch 2.11, a node's incoming gradients live until the engine has summed its results to their shapes."""

    def backward(node: Any, *incoming: Any) -> Any:
        results = apply(node, *incoming)
        # Megatron's activations return one gradient for both their input and their bias.
        if isinstance(results, tuple) and len(results) > 1 and results[0] is not None and results[0] is results[1]:
            _incoming_gradients[:] = incoming
        return results

    return backward


def _sum_buffers(result: Tensor, terms: Tensor, axes: Sequence[int] | None = None, *_: object, **__: object) -> None:
    """By torch's Reduce.cuh. Blocks share a sum over rows, such as a bias's gradient, and each stores its part."""
    is_widened = terms.dtype != result.dtype and not (terms.is_floating_point() and result.dtype == torch.float32)
    _widened = _allocate(terms.numel() * result.itemsize if is_widened else 0)
    outputs, last = result.numel(), terms.dim() - 1
    if outputs < 2 or not axes or last in (axis % terms.dim() for axis in axes) or not terms.is_contiguous():
        return
    vector = math.gcd(terms.shape[-1], 4)
    width = min(1 << (outputs // vector).bit_length() - 1, 32)  # of a block of 512 / vector threads
    rows = math.ceil(terms.numel() / outputs / (512 // vector // width))  # for each thread
    blocks = math.ceil(outputs / vector / width)
    room = torch.cuda.get_device_properties(0).multi_processor_count * 4 * vector
    if rows >= 256 and blocks <= room:
        shares = max(min(math.ceil(room / blocks), math.ceil(rows / 16)), math.ceil(rows / 256))
        _allocate(max(4, result.itemsize) * outputs * shares * width * vector if shares > 1 else 0)


def _embedding_sums(result: Tensor, gradient: Tensor, tokens: Tensor, *_: object) -> None:
    """By torch's EmbeddingBackwardKernel.cu: an fp32 row for each different token, and one more for every ten."""
    if tokens.numel() > 3072:
        _allocate(4 * result.shape[1] * (min(tokens.numel(), len(result)) + tokens.numel() // 10))


def _softmax_product(result: Tensor, *_: object) -> None:
    """By torch's SoftMax.cu, whose backward pass first multiplies the gradient by the output."""
    _allocate(result.nbytes)


# What an operator allocates on a GPU beside its result.
_TEMPORARIES: dict[Any, Callable[..., None]] = {
    **dict.fromkeys(PRODUCTS, cublas_workspace),
    aten.sum: _sum_buffers,
    aten.embedding_dense_backward: _embedding_sums,
    aten._softmax_backward_data: _softmax_product,
}
# The gradients of these nodes are scattered into new zeros.
_SCATTERING = re.compile("(Index|IndexSelect|Gather|MaskedSelect|Topk|Sort|Max)Backward")
_SCATTERS = {aten.index_put, aten.index_add, aten.scatter_add, aten.scatter, aten.masked_scatter}


def _is_in_place_on_a_gpu(family: Any, args: Any) -> bool:
    """Autograd avoids writing in place while a dispatch mode is on, and so would seem to need more."""
    node = torch._C._current_autograd_node()
    if node is None or torch.is_grad_enabled() or not hollow.is_hollow(args[0]):
        return False
    if family in _SCATTERS:
        return bool(_SCATTERING.match(node.name()))
    # The engine adds a gradient to the one that came first, unless that is a view.
    first, second = args[:2]
    caller = sys._getframe(4)
    is_alike = isinstance(second, Tensor) and (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and "run_backward" in caller.f_code.co_names and not first._is_view()


def _run_on_gpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    family = operator.overloadpacket
    if (family is aten.add or family in _SCATTERS) and _is_in_place_on_a_gpu(family, args):
        return args[0]
    result = hollow.run(operator, args, kwargs)
    if family in _TEMPORARIES and not result.is_meta:
        MEMORY.place(result.untyped_storage())
        _TEMPORARIES[family](result, *args, **kwargs)
    _incoming_gradients.clear()
    return result


class _SeenByTheMeter(Tensor):
    """Transformer Engine's last resort is its base class's dispatch. torch's own would hide the operator from us."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*args, **(kwargs or {}))


def _see_quantized_tensors(transformer_engine: Any) -> None:
    transformer_engine.tensor.QuantizedTensor.__bases__ = (_SeenByTheMeter,)


def install() -> None:
    from reftrain.emulator import compiling  # torch's compiler takes a second to import

    MEMORY.stop_computing(_run_on_gpu)
    compiling.install()
    monkeypatch(BackwardCFunction, apply=_holding_gradients(BackwardCFunction.apply))
    monkeypatch(torch._VF, dropout=partial(_dropout, torch._VF.dropout))
    after_import("transformer_engine.pytorch", _see_quantized_tensors)
