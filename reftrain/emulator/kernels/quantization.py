"""A kernel's operand is a plain tensor or a quantized one. Each FP8 recipe has one `Format` for the latter."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reftrain.emulator.device import MEMORY, is_wrapper
from reftrain.emulator.kernels.base import as_matrix, float_type, kernel, require_for_values
from reftrain.emulator.kernels.formats import Blockwise, Delayed, Format, Mxfp8, Nvfp4, Tensorwise
from reftrain.emulator.kernels.recipes import compute_amax
from reftrain.emulator.refusal import refuse_unless

# By the class of the quantizer.
FORMATS: dict[str, Format] = {
    "MXFP8Quantizer": Mxfp8(),
    "Float8Quantizer": Delayed(),
    "Float8CurrentScalingQuantizer": Tensorwise(),
    "Float8BlockQuantizer": Blockwise(),
    "NVFP4Quantizer": Nvfp4(),
}


def format_of_quantizer(quantizer: Any) -> Format:
    name = type(quantizer).__name__
    refuse_unless(name in FORMATS, f"the recipe of {name}")
    require_for_values(not isinstance(FORMATS[name], Nvfp4), f"the recipe of {name}")
    return FORMATS[name]


def _format_of(tensor: object) -> Format | None:
    kind: type = type(tensor)
    return _format_of_class(kind)


@cache
def _format_of_class(kind: type) -> Format | None:
    names = {base.__name__ for base in kind.__mro__}
    for candidate in FORMATS.values():
        if names.intersection(candidate.light_classes):
            return candidate
    refuse_unless(issubclass(kind, Tensor) and not is_wrapper(kind), f"a kernel on a {kind.__name__}")
    return None


def is_quantized(tensor: Any) -> bool:
    return _format_of(tensor) is not None


def create(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    if quantizer is None:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return format_of_quantizer(quantizer).create(quantizer, shape, dtype, device)


class Operand(NamedTuple):
    """Carries a plain or quantized tensor into a kernel, which checks where its `data` is."""

    data: Tensor
    read: Callable[[bool | None], Tensor]
    write: Callable[[Tensor], None]


def operand(tensor: Any, quantizer: Any = None, amax: Tensor | None = None) -> Operand:
    """To be written, a quantized tensor needs its quantizer."""
    form = _format_of(tensor)
    if form:
        writer = form if quantizer is None else format_of_quantizer(quantizer)
        return Operand(form.data(tensor), partial(form.read, tensor), partial(writer.write, tensor, quantizer, amax))
    refuse_unless(tensor.is_floating_point() and tensor.itemsize > 1, f"a kernel on a plain tensor of {tensor.dtype}")
    return Operand(tensor, partial(_read_plain, tensor), partial(_write_plain, tensor))


def _read_plain(tensor: Tensor, rowwise: bool | None) -> Tensor:
    return as_matrix(tensor).float()


def _write_plain(tensor: Tensor, values: Tensor) -> None:
    matrix = as_matrix(tensor)
    matrix.copy_(values.reshape(matrix.shape))


@kernel
def _convert(source: Operand, out: Operand, skip: Tensor | None = None) -> None:
    if source.data.numel() and (skip is None or skip.item() != 1):
        out.write(source.read(None))


def quantize_into(tensor: Tensor, quantizer: Any, output: Any, skip: Tensor | None = None) -> None:
    """An input is quantized as it is: fp32 is not rounded to bf16 first."""
    amax = None
    # The parts of a tensor that is to be gathered must have one scale.
    if getattr(quantizer, "with_amax_reduction", False) and tensor.numel() and not MEMORY.tracing:
        amax = tensor.new_empty(1, dtype=torch.float32)
        compute_amax(tensor, amax)
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    _convert(operand(tensor), operand(output, quantizer, amax), skip)


@kernel
def sum_rows(matrix: Operand, out: Tensor, rowwise: bool | None = None) -> None:
    out.copy_(matrix.read(rowwise).double().sum(0))


def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    refuse_unless(not is_quantized(tensor), "quantizing a tensor that is quantized already")
    tensor = tensor.detach().contiguous()
    if output is None:
        output = create(quantizer, tensor.shape, tensor.dtype, tensor.device)
    elif quantizer is not None:
        format_of_quantizer(quantizer).prepare(quantizer, output)
    shape = operand(output).data.shape
    if (shape.numel(), shape[-1]) != (tensor.numel(), tensor.shape[-1]):
        raise RuntimeError(f"cannot quantize {tuple(tensor.shape)} into {tuple(shape)}")
    quantize_into(tensor, quantizer, output, noop)
    return output


def dequantize(input: Any, otype: Any) -> Tensor:
    source = operand(input)
    out = source.data.new_empty(source.data.shape, dtype=float_type(otype))
    _convert(source, operand(out))
    return out


def split_quantize(
    tensor: Tensor, split_sections: Sequence[int], quantizer_list: Sequence[Any], disable_bulk_allocation: bool = False
) -> list[Any]:
    """With blocks, the real one cuts the parts from one allocation. Only a trace's allocator can tell."""
    parts = tensor.detach().contiguous()[: sum(split_sections)].split(list(split_sections))
    in_bulk = MEMORY.tracing and not disable_bulk_allocation and parts and None not in quantizer_list
    form = format_of_quantizer(quantizer_list[0]) if in_bulk else None
    if not isinstance(form, Blockwise | Mxfp8 | Nvfp4):
        return multi_tensor_quantize(parts, quantizer_list)
    lenders = form.allocate_together(quantizer_list[0], [part.shape for part in parts], tensor.device)
    return [
        form.create(quantizer, part.shape, tensor.dtype, tensor.device, **lenders)
        for part, quantizer in zip(parts, quantizer_list, strict=True)
    ]


def multi_tensor_quantize(tensor_list: Sequence[Tensor], quantizer_list: Sequence[Any]) -> list[Any]:
    return [quantize(tensor, quantizer) for tensor, quantizer in zip(tensor_list, quantizer_list, strict=True)]


def bgrad_quantize(input: Tensor, quantizer: Any) -> list[Any]:
    input = input.contiguous()
    in_one_kernel = quantizer is not None and isinstance(format_of_quantizer(quantizer), Delayed | Mxfp8)
    # Otherwise torch adds up the rows, in buffers that a trace counts.
    by_torch = MEMORY.tracing and not in_one_kernel
    bias_gradient = as_matrix(input.detach()).sum(0) if by_torch else input.new_empty(input.shape[-1])
    sum_rows(operand(input), bias_gradient)
    return [bias_gradient, input if quantizer is None else quantize(input, quantizer)]


def create_empty_quantized_tensor(
    quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, pin_memory: bool
) -> Any:
    return create(quantizer, shape, dtype, device)
