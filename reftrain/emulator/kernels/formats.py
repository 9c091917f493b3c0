"""How Transformer Engine's extension lays out quantized tensors, recipe by recipe.

NVFP4 can be traced, but not computed.
"""

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from reftrain.emulator import enums, hollow
from reftrain.emulator.device import LENDER, MEMORY
from reftrain.emulator.kernels.base import as_matrix, require_for_values, round_up
from reftrain.emulator.refusal import refuse, refuse_unless
from reftrain.probe import scaling
from reftrain.trainer.kernels.plain import dequantize, quantize_blocks
from reftrain.trainer.mxfp8 import ELEMENT_OF_DTYPE, Blocks

Held = TypeVar("Held")

ORIENTATIONS = ("rowwise", "columnwise")
SWIZZLED = "_with_gemm_swizzled_scales"
_ELEMENTS = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def element_type(te_dtype: Any) -> torch.dtype:
    refuse_unless(te_dtype.name in _ELEMENTS, f"FP8 with elements of {te_dtype.name}")
    return _ELEMENTS[te_dtype.name]


class Buffer(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype = torch.uint8
    wanted: bool = True

    def allocate(self, device: torch.device, lender: Tensor | None = None) -> Tensor:
        """In a trace, it may lie in a `lender`'s memory."""
        if not (MEMORY.tracing and device.type == "cuda"):
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        # The same, without the detour through torch's dispatcher. A trace spends much of its time here.
        with torch._C._DisableTorchDispatch():
            tensor = hollow.allocate(self.shape, self.dtype)
        if lender is not None:
            tensor.untyped_storage().__dict__[LENDER] = lender.untyped_storage()
        MEMORY.place(tensor.untyped_storage())
        return tensor


def _transposed(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[-1], *shape[:-1])


def _untransposed(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[1:], shape[0])


class Format:
    """`read` and `write` are arithmetic, and are called inside a kernel. The rest allocates."""

    module: ClassVar[str]
    tensor_class: ClassVar[str]
    # Where a buffer's attribute is not its keyword after an underscore.
    attributes: ClassVar[dict[str, str]] = {}

    def buffers(self, quantizer: Any, shape: Sequence[int]) -> dict[str, Buffer]:
        """By the keywords of the tensor's class."""
        raise NotImplementedError

    def settings(self, quantizer: Any) -> dict[str, Any]:
        """The other keywords. Those that a release does not have are left out."""
        return {"fp8_dtype": quantizer.dtype, "with_gemm_swizzled_scales": False}

    def data(self, tensor: Any) -> Tensor:
        """A plain tensor with the operand's shape and device."""
        raise NotImplementedError

    def read(self, tensor: Any, rowwise: bool | None) -> Tensor:
        """An fp32 matrix, from the orientation that is asked for or from any."""
        refuse(f"the arithmetic of {self.tensor_class}")

    def write(self, tensor: Any, quantizer: Any, amax: Tensor | None, values: Tensor) -> None:
        """`amax` is given if ranks have agreed on one."""
        refuse(f"the arithmetic of {self.tensor_class}")

    @property
    def light_classes(self) -> tuple[str, str]:
        """What a module uses within itself, by its newer and its older name. The tensor subclass derives from it."""
        return f"{self.tensor_class}Storage", f"{self.tensor_class}Base"

    @cached_property
    def _classes(self) -> tuple[Any, Any, frozenset[str]]:
        names = vars(import_module(f"transformer_engine.pytorch.tensor.{self.module}"))
        light = next(names[name] for name in self.light_classes if name in names)
        return names[self.tensor_class], light, frozenset(inspect.signature(light.__new__).parameters)

    def allocate_together(self, quantizer: Any, shapes: list[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
        """One allocation for each orientation of all these tensors, by the names of the buffers that lie in it."""
        lenders: dict[str, Tensor] = {}
        counts = Counter(map(tuple, shapes))
        parts = [(*item, count) for shape, count in counts.items() for item in self.buffers(quantizer, shape).items()]
        for orientation in ORIENTATIONS:
            own = [(name, buffer, count) for name, buffer, count in parts if orientation in name and buffer.wanted]
            size = sum(count * math.prod(buffer.shape) * buffer.dtype.itemsize for _, buffer, count in own)
            if size:
                lenders |= dict.fromkeys((name for name, _, _ in own), Buffer((size,)).allocate(device))
        return lenders

    def create(
        self, quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **lenders: Tensor
    ) -> Any:
        tensor_class, light_class, keywords = self._classes
        fields = {name: value for name, value in self.settings(quantizer).items() if name in keywords}
        fields["quantizer"] = quantizer
        for name, buffer in self.buffers(quantizer, shape).items():
            fields[name] = buffer.allocate(device, lenders.get(name)) if buffer.wanted else None
        if not quantizer.internal:
            if device.type != "cuda":  # early releases know no other device, and take no such argument
                fields["device"] = device
            return tensor_class(shape=tuple(shape), dtype=dtype, **fields)
        if "fake_dtype" in keywords:
            fields["fake_dtype"] = dtype
        return light_class(**fields)

    def prepare(self, quantizer: Any, tensor: Any) -> None:
        """Before a tensor is overwritten, it gains and loses orientations to suit the quantizer."""
        data = self.data(tensor)
        shape, device = data.shape, data.device
        del data
        for name, buffer in self.buffers(quantizer, shape).items():
            attribute = self.attributes.get(name, f"_{name}")
            if not buffer.wanted:
                setattr(tensor, attribute, None)
            elif getattr(tensor, attribute) is None:
                setattr(tensor, attribute, buffer.allocate(device))
        for name, value in self.settings(quantizer).items():
            if hasattr(tensor, f"_{name}"):
                setattr(tensor, f"_{name}", value)


def _shaped(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    return buffer.as_strided(shape, [0] * len(shape))


def _elements(tensor: Any, data: Tensor, *, transposed: bool) -> Tensor:
    """A view of the bytes as FP8, in the operand's own rows and columns."""
    matrix = data.view(len(data), math.prod(data.shape[1:])).T if transposed and data.dim() > 1 else as_matrix(data)
    return matrix.view(element_type(tensor._fp8_dtype))


def _chosen(held: dict[str, Held], rowwise: bool | None) -> Held:
    orientation = "rowwise" if rowwise or (rowwise is None and "rowwise" in held) else "columnwise"
    if orientation not in held:
        raise RuntimeError(f"an FP8 operand is missing its {orientation} data")
    return held[orientation]


class PerTensor(Format):
    """Delayed and tensorwise scaling. Blackwell multiplies FP8 in any layout, so there it keeps no transpose."""

    module, tensor_class = "float8_tensor", "Float8Tensor"
    attributes: ClassVar[dict[str, str]] = {"data_transpose": "_transpose", "fp8_scale_inv": "_scale_inv"}

    def buffers(self, quantizer: Any, shape: Sequence[int]) -> dict[str, Buffer]:
        any_layout = torch.cuda.get_device_capability() >= (10, 0)
        return {
            "data": Buffer(shape, wanted=quantizer.rowwise_usage or any_layout),
            "data_transpose": Buffer(_transposed(shape), wanted=quantizer.columnwise_usage and not any_layout),
            "fp8_scale_inv": Buffer((1,), torch.float32),
        }

    def prepare(self, quantizer: Any, tensor: Any) -> None:
        super().prepare(quantizer, tensor)
        tensor._transpose_invalid = tensor._transpose is None

    def data(self, tensor: Any) -> Tensor:
        data: Tensor | None = tensor._data
        return _shaped(tensor._transpose, _untransposed(tensor._transpose.shape)) if data is None else data

    def _held(self, tensor: Any) -> dict[str, Tensor]:
        held = {"rowwise": tensor._data, "columnwise": None if tensor._transpose_invalid else tensor._transpose}
        return {
            orientation: _elements(tensor, data, transposed=orientation == "columnwise")
            for orientation, data in held.items()
            if data is not None
        }

    def read(self, tensor: Any, rowwise: bool | None) -> Tensor:
        any_layout = torch.cuda.get_device_capability() >= (10, 0)
        values: Tensor = _chosen(self._held(tensor), None if any_layout else rowwise).float() * tensor._scale_inv
        return values

    def scale(self, quantizer: Any, amax: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, tensor: Any, quantizer: Any, amax: Tensor | None, values: Tensor) -> None:
        scale = self.scale(quantizer, scaling.magnitudes(values).max() if amax is None else amax)
        elements = scaling.cast(values, scale, element_type(tensor._fp8_dtype))
        for out in self._held(tensor).values():
            out.copy_(elements.reshape(out.shape))
        tensor._scale_inv.copy_(scale.reciprocal().view(()))


class Tensorwise(PerTensor):
    def scale(self, quantizer: Any, amax: Tensor) -> Tensor:
        refuse_unless(not getattr(quantizer, "use_existing_amax", False), "tensorwise scaling with use_existing_amax")
        largest = torch.finfo(element_type(quantizer.dtype)).max
        return scaling.scale_for(
            amax, largest, power_of_two=quantizer.force_pow_2_scales, epsilon=quantizer.amax_epsilon
        )


class Delayed(PerTensor):
    def scale(self, quantizer: Any, amax: Tensor) -> Tensor:
        """The one that the history gave. This amax is noted for the next."""
        if quantizer.amax.numel():
            quantizer.amax.copy_(quantizer.amax.fmax(amax))
        scale: Tensor = quantizer.scale
        return scale


class _Tiles(NamedTuple):
    """Views of one orientation, in the operand's own rows and columns."""

    elements: Tensor
    inverse_scales: Tensor  # padded
    tile: scaling.Tile


def _is_compact(tensor: Any) -> bool:
    return hasattr(tensor, "_data_format") and tensor._data_format.name == "COMPACT"


class Blockwise(Format):
    """Up to release 2.11, a tensor that is to be gathered is "compact": its second orientation is not transposed."""

    module, tensor_class = "float8_blockwise_tensor", "Float8BlockwiseQTensor"

    def buffers(self, quantizer: Any, shape: Sequence[int]) -> dict[str, Buffer]:
        compact = getattr(quantizer, "all_gather_usage", False)
        rowwise, columnwise = quantizer.rowwise_usage, quantizer.columnwise_usage
        return {
            "rowwise_data": Buffer(shape, wanted=rowwise),
            "rowwise_scale_inv": Buffer(quantizer.get_scale_shape(shape, False), torch.float32, rowwise),
            "columnwise_data": Buffer(shape if compact else _transposed(shape), wanted=columnwise),
            "columnwise_scale_inv": Buffer(quantizer.get_scale_shape(shape, True), torch.float32, columnwise),
        }

    def settings(self, quantizer: Any) -> dict[str, Any]:
        layout = "COMPACT" if getattr(quantizer, "all_gather_usage", False) else "GEMM_READY"
        data_format = getattr(enums.named("Float8BlockScaleTensorFormat"), layout)
        return super().settings(quantizer) | {
            "is_2D_scaled": quantizer.block_scaling_dim == 2,
            "data_format": data_format,
        }

    def data(self, tensor: Any) -> Tensor:
        rowwise: Tensor | None = tensor._rowwise_data
        if rowwise is not None:
            return rowwise
        columnwise: Tensor = tensor._columnwise_data
        return columnwise if _is_compact(tensor) else _shaped(columnwise, _untransposed(columnwise.shape))

    def _held(self, tensor: Any) -> dict[str, _Tiles]:
        """Weights have square tiles. Otherwise a tile is one run along the axis that a GEMM sums over."""
        square, compact = tensor._is_2D_scaled, _is_compact(tensor)
        across = scaling.TILE if square else 1
        held = {}
        if tensor._rowwise_data is not None:
            elements, scales = _elements(tensor, tensor._rowwise_data, transposed=False), tensor._rowwise_scale_inv
            held["rowwise"] = _Tiles(elements, scales if square or compact else scales.T, (across, scaling.TILE))
        if tensor._columnwise_data is not None:
            elements = _elements(tensor, tensor._columnwise_data, transposed=not compact)
            scales = tensor._columnwise_scale_inv
            held["columnwise"] = _Tiles(elements, scales.T if square else scales, (scaling.TILE, across))
        return held

    def read(self, tensor: Any, rowwise: bool | None) -> Tensor:
        elements, inverse_scales, tile = _chosen(self._held(tensor), rowwise)
        return elements.float() * scaling.for_each_element(inverse_scales, tile, elements.shape)

    def write(self, tensor: Any, quantizer: Any, amax: Tensor | None, values: Tensor) -> None:
        settings = {"power_of_two": quantizer.force_pow_2_scales, "epsilon": quantizer.amax_epsilon}
        for out, inverse_scales, tile in self._held(tensor).values():
            elements, inverses = scaling.quantize_tiles(values.reshape(out.shape), tile, out.dtype, **settings)
            out.copy_(elements)
            inverse_scales[: inverses.shape[0], : inverses.shape[1]] = inverses


class Nvfp4(Format):
    """Two elements share a byte."""

    module, tensor_class = "nvfp4_tensor", "NVFP4Tensor"

    def buffers(self, quantizer: Any, shape: Sequence[int]) -> dict[str, Buffer]:
        rowwise, columnwise = quantizer.rowwise_usage, quantizer.columnwise_usage
        return {
            "rowwise_data": Buffer((*shape[:-1], shape[-1] // 2), wanted=rowwise),
            "rowwise_scale_inv": Buffer(quantizer.get_scale_shape(shape, False), wanted=rowwise),
            "amax_rowwise": Buffer((1,), torch.float32, rowwise),
            "columnwise_data": Buffer((shape[-1], math.prod(shape[:-1]) // 2), wanted=columnwise),
            "columnwise_scale_inv": Buffer(quantizer.get_scale_shape(shape, True), wanted=columnwise),
            "amax_columnwise": Buffer((1,), torch.float32, columnwise),
        }

    def settings(self, quantizer: Any) -> dict[str, Any]:
        scale_dtype = getattr(quantizer, "scale_dtype", None)
        return {"fp4_dtype": quantizer.dtype, "scale_dtype": scale_dtype, "with_gemm_swizzled_scales": False}

    def data(self, tensor: Any) -> Tensor:
        rowwise, columnwise = tensor._rowwise_data, tensor._columnwise_data
        if rowwise is not None:
            return _shaped(rowwise, (*rowwise.shape[:-1], 2 * rowwise.shape[-1]))
        return _shaped(columnwise, (2 * math.prod(columnwise.shape[1:]), columnwise.shape[0]))


# MXFP8's scales are never swizzled for the GEMM, whatever the quantizer would prefer, and each tensor says so.

BLOCK = 32


def _buffer_shapes(shape: Sequence[int], orientation: str) -> dict[str, Sequence[int]]:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if rows % BLOCK or columns % BLOCK:
        raise RuntimeError(f"MXFP8 requires tensor dims that are divisible by {BLOCK} (got shape={tuple(shape)})")
    if orientation == "rowwise":
        scales = (round_up(rows, 128), round_up(columns // BLOCK, 4))
    else:
        scales = (round_up(rows // BLOCK, 4), round_up(columns, 128))
    return {f"{orientation}_data": shape, f"{orientation}_scale_inv": scales}


def _check(quantizer: Any) -> None:
    element_type(quantizer.dtype)
    require_for_values(not getattr(quantizer, "with_2d_quantization", False), "MXFP8 with two-dimensional blocks")


def _blocks(tensor: Any, orientation: str) -> Blocks | None:
    """A view of one orientation, without the scales' padding."""
    data = getattr(tensor, f"_{orientation}_data")
    if data is None:
        return None
    refuse_unless(not getattr(tensor, SWIZZLED, False), "MXFP8 scales that are swizzled for the GEMM")
    data = _elements(tensor, data, transposed=False)
    rows, columns = data.shape
    scales = getattr(tensor, f"_{orientation}_scale_inv")
    padded = _buffer_shapes(data.shape, orientation)[f"{orientation}_scale_inv"]
    if data.numel() and scales.shape != padded:
        raise RuntimeError(f"MXFP8 {orientation} scales have the shape {tuple(scales.shape)}, not {padded}")
    if orientation == "rowwise":
        return Blocks(data, scales[:rows, : columns // BLOCK])
    return Blocks(data, scales[: rows // BLOCK, :columns])


class Mxfp8(Format):
    module, tensor_class = "mxfp8_tensor", "MXFP8Tensor"

    def buffers(self, quantizer: Any, shape: Sequence[int]) -> dict[str, Buffer]:
        _check(quantizer)
        return {
            name: Buffer(size, wanted=getattr(quantizer, f"{orientation}_usage"))
            for orientation in ORIENTATIONS
            for name, size in _buffer_shapes(shape, orientation).items()
        }

    def data(self, tensor: Any) -> Tensor:
        data: Tensor | None = tensor._columnwise_data if tensor._rowwise_data is None else tensor._rowwise_data
        if data is None:
            raise RuntimeError("MXFP8Tensor has no data.")
        return data

    def read(self, tensor: Any, rowwise: bool | None) -> Tensor:
        if rowwise is None:
            rowwise = tensor._rowwise_data is not None
        orientation = "rowwise" if rowwise else "columnwise"
        blocks = _blocks(tensor, orientation)
        if blocks is None:
            raise RuntimeError(f"an MXFP8 operand is missing its {orientation} data")
        values = torch.empty(blocks.data.shape)
        dequantize(blocks.data, blocks.scales, values)
        return values

    def write(self, tensor: Any, quantizer: Any, amax: Tensor | None, values: Tensor) -> None:
        for orientation in ORIENTATIONS:
            blocks = _blocks(tensor, orientation)
            if blocks is not None:
                quantize_blocks(values.float().reshape(blocks.data.shape), blocks, ELEMENT_OF_DTYPE[blocks.data.dtype])
