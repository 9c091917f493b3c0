"""A kernel's operand is a plain tensor or a quantized one. Each FP8 recipe has one `Format` for the latter."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reftrain.emulator.device import is_wrapper
from reftrain.emulator.kernels.base import as_matrix, float_type, kernel, require_for_values
from reftrain.emulator.kernels.formats import Blockwise, Format, Mxfp8, Nvfp4, PerTensor
from reftrain.emulator.refusal import refuse_unless

# By the class of the quantizer.
FORMATS: dict[str, Format] = {
    "MXFP8Quantizer": Mxfp8(),
    "Float8Quantizer": PerTensor(),
    "Float8CurrentScalingQuantizer": PerTensor(),
    "Float8BlockQuantizer": Blockwise(),
    "NVFP4Quantizer": Nvfp4(),
}


def format_of_quantizer(quantizer: Any) -> Format:
    name = type(quantizer).__name__
    refuse_unless(name in FORMATS, f"the recipe of {name}")
    require_for_values(isinstance(FORMATS[name], Mxfp8), f"the recipe of {name}")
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


def operand(tensor: Any) -> Operand:
    form = _format_of(tensor)
    if form:
        return Operand(form.data(tensor), partial(form.read, tensor), partial(form.write, tensor))
    refuse_unless(tensor.is_floating_point() and tensor.itemsize > 1, f"a kernel on a plain tensor of {tensor.dtype}")
    return Operand(tensor, partial(_read_plain, tensor), partial(_write_plain, tensor))


def _read_plain(tensor: Tensor, rowwise: bool | None) -> Tensor:
    return as_matrix(tensor).float()


def _write_plain(tensor: Tensor, values: Tensor) -> None:
    matrix = as_matrix(tensor)
    matrix.copy_(values.reshape(matrix.shape))


@kernel
def convert(source: Operand, destination: Operand) -> None:
    destination.write(source.read(None))


# An input is quantized as it is: fp32 is not rounded to bf16 first.


@kernel
def _quantize(source: Operand, out: Operand, skip: Tensor | None) -> None:
    if skip is None or skip.item() != 1:
        out.write(source.read(None))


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
    destination = operand(output)
    if (destination.data.numel(), destination.data.shape[-1]) != (tensor.numel(), tensor.shape[-1]):
        raise RuntimeError(f"cannot quantize {tuple(tensor.shape)} into {tuple(destination.data.shape)}")
    _quantize(operand(tensor), destination, noop)
    return output


def dequantize(input: Any, otype: Any) -> Tensor:
    source = operand(input)
    out = source.data.new_empty(source.data.shape, dtype=float_type(otype))
    convert(source, operand(out))
    return out


def split_quantize(
    tensor: Tensor, split_sections: Sequence[int], quantizer_list: Sequence[Any], disable_bulk_allocation: bool = False
) -> list[Any]:
    """The real one may cut the parts from one allocation, which differs only by their alignment."""
    parts = tensor.detach().contiguous()[: sum(split_sections)].split(list(split_sections))
    return [quantize(part, quantizer) for part, quantizer in zip(parts, quantizer_list, strict=True)]


def bgrad_quantize(input: Tensor, quantizer: Any) -> list[Any]:
    input = input.contiguous()
    bias_gradient = input.new_empty(input.shape[-1])
    sum_rows(operand(input), bias_gradient)
    return [bias_gradient, input if quantizer is None else quantize(input, quantizer)]


def create_empty_quantized_tensor(
    quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, pin_memory: bool
) -> Any:
    return create(quantizer, shape, dtype, device)
