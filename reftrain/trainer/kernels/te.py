"""Native MXFP8 products: Transformer Engine's GEMMs on our own bytes.

This is the one place that imports the library, and that knows how its releases differ.

    from 2.10   the GEMMs keep their own workspaces; before, the caller passes them
    from 2.11   the grouped GEMM takes a quantizer, or None, for each output
    from 2.12   a tensor says whether its scales are already in the GEMM's order

These are told from signatures, because containers carry builds from between releases.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from inspect import signature
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from reftrain.config.spec import BLOCK
from reftrain.errors import InputError, RunError
from reftrain.trainer.hardware import installed_release
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.mxfp8 import E4M3, ELEMENTS, Blocks, Element

# The library takes one matrix at a time, and its scales in whole tiles: 128 x 4 rowwise, and 4 x 128 columnwise.


@dataclass(frozen=True)
class Padded:
    data: Tensor  # a view of our FP8 bytes
    scales: Tensor  # ours, then zeros: a stray 0xFF would be NaN
    rowwise: bool


def split_padded(blocks: Blocks, sizes: Sequence[int]) -> list[Padded]:
    """The i-th matrix is the next sizes[i] rows. Elements are never copied, and scales only if they need padding."""
    tile_rows, tile_columns = (128, 4) if blocks.rowwise else (4, 128)
    heights = [size if blocks.rowwise else size // BLOCK for size in sizes]
    gaps = [-height % tile_rows for height in heights]
    scales = blocks.scales
    if margin := -scales.shape[1] % tile_columns:
        scales = pad(scales, (0, margin))
    if any(gaps):
        # One copy for all the experts: a kernel for each would cost more than the bytes do.
        zeros = scales.new_zeros(tile_rows, scales.shape[1])
        pairs = zip(scales.split(heights), gaps, strict=True)
        scales = torch.cat([piece for own, gap in pairs for piece in (own, zeros[:gap])])
    tiled = scales.split([height + gap for height, gap in zip(heights, gaps, strict=True)])
    return [Padded(data, own, blocks.rowwise) for data, own in zip(blocks.data.split([*sizes]), tiled, strict=True)]


# cuBLAS is column-major, so out = op(b) @ op(a). The letters say whether a, then b, is transposed.
Layout = Literal["TN", "NN", "NT"]

_WORKSPACE_BYTES = 32 * 2**20
_ALIGNMENT = 16


class Library:
    def __init__(self) -> None:
        self._gemms = import_module("transformer_engine.pytorch.cpp_extensions.gemm")
        self.tensors = import_module("transformer_engine.pytorch.tensor.mxfp8_tensor")
        self.kernels = import_module("transformer_engine_torch")  # importable only after the others
        self.elements = {
            torch.float8_e4m3fn: self.kernels.DType.kFloat8E4M3,
            torch.float8_e5m2: self.kernels.DType.kFloat8E5M2,
        }
        grouped = signature(self._gemms.general_grouped_gemm).parameters
        self._takes_workspaces, self._takes_quantizers = "workspaces" in grouped, "quantization_params" in grouped
        self._takes_order = "with_gemm_swizzled_scales" in signature(self.tensors.MXFP8Tensor.__new__).parameters
        self._workspaces: dict[bool, list[Tensor]] = {}  # by whether they are the grouped GEMM's

    def tensor(self, matrix: Padded | Tensor) -> Any:
        """Shares our bytes. A GEMM reorders the scales into a temporary of its own, and leaves ours alone."""
        if isinstance(matrix, Tensor):
            return _addressable(matrix)
        used, unused = ("rowwise", "columnwise") if matrix.rowwise else ("columnwise", "rowwise")
        fields: dict[str, Any] = {
            f"{used}_data": _addressable(matrix.data).view(torch.uint8),
            f"{used}_scale_inv": _addressable(matrix.scales),
            f"{unused}_data": None,
            f"{unused}_scale_inv": None,
        }
        if self._takes_order:
            fields["with_gemm_swizzled_scales"] = False
        element = self.elements[matrix.data.dtype]
        return self.tensors.MXFP8Tensor(
            shape=matrix.data.shape, dtype=torch.bfloat16, fp8_dtype=element, quantizer=None, **fields
        )

    def multiply(
        self,
        layout: Layout,
        a: Sequence[Padded | Tensor],
        b: Sequence[Padded | Tensor],
        outs: Sequence[Tensor],
        sizes: Sequence[int],
        *,
        add: bool = False,
    ) -> None:
        """One product for each size. The library's streams wait for the current one, which then waits for them."""
        grouped = len(sizes) > 1
        # Even if no expert has a token, so that a run's first step makes all that stays.
        workspaces = self._workspaces_for(outs[0].device, grouped)
        if not (busy := [index for index, size in enumerate(sizes) if size]):
            return
        a, b = [self.tensor(a[index]) for index in busy], [self.tensor(b[index]) for index in busy]
        outs = [_addressable(outs[index]) for index in busy]
        options: dict[str, Any] = {"layout": layout, "out_dtype": outs[0].dtype, "accumulate": add}
        options["use_split_accumulator"] = True  # or cuBLAS may add in less than fp32
        if self._takes_workspaces:
            options |= {"workspaces": workspaces} if grouped else {"workspace": workspaces[0]}
        if not grouped:
            self._gemms.general_gemm(a[0], b[0], out=outs[0], **options)
            return
        if self._takes_quantizers:
            options["quantization_params"] = [None] * len(busy)
        self._gemms.general_grouped_gemm(a, b, outs, m_splits=[sizes[index] for index in busy], **options)

    def _workspaces_for(self, device: torch.device, grouped: bool) -> list[Tensor]:
        if not self._takes_workspaces:
            held = self._gemms.get_cublas_workspace(device.index, False, grouped)  # the GEMM's own key in that cache
            return list(held) if grouped else [held]
        if grouped not in self._workspaces:
            count = self.kernels.get_num_cublas_streams() if grouped else 1
            self._workspaces[grouped] = [
                torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device) for _ in range(count)
            ]
        return self._workspaces[grouped]

    def release_workspaces(self) -> None:
        self._workspaces.clear()
        if not self._takes_workspaces:
            self._gemms.get_cublas_workspace.cache_clear()


def _addressable(tensor: Tensor) -> Tensor:
    """The library takes a pointer and a shape on trust. Whole bands of a contiguous matrix always pass."""
    if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
        raise ValueError(f"Transformer Engine needs contiguous tensors that start on a multiple of {_ALIGNMENT} bytes")
    return tensor


@cache
def load_library() -> Library:
    try:
        return Library()
    except Exception as error:  # a build that does not fit torch or CUDA fails in many ways
        raise InputError(
            f"Transformer Engine is installed, but cannot be loaded: {error!r}. --mxfp8-backend triton runs without it"
        ) from error


def release_workspaces() -> None:
    """Frees all that the library keeps on the device, if it was loaded. The next product makes it again."""
    if load_library.cache_info().currsize:
        load_library().release_workspaces()


# A linear layer's three products. `Backend` says what each computes.
# They also take bf16 operands, which is how a GPU without MXFP8 can test them.

Operand = Blocks | Tensor


def _split(operand: Operand, sizes: Sequence[int]) -> Sequence[Padded | Tensor]:
    return split_padded(operand, sizes) if isinstance(operand, Blocks) else operand.split(list(sizes))


def _unstacked(w: Operand, count: int) -> Sequence[Padded | Tensor]:
    return _split(w, [len(w.data) // count] * count)


def forward(library: Library, x: Operand, w: Operand, sizes: Sequence[int]) -> Tensor:
    y = x.data.new_empty(len(x.data), len(w.data) // len(sizes), dtype=torch.bfloat16)
    library.multiply("TN", _unstacked(w, len(sizes)), _split(x, sizes), y.split(list(sizes)), sizes)
    return y


def input_grad(library: Library, dy: Operand, w: Operand, sizes: Sequence[int]) -> Tensor:
    dx = dy.data.new_empty(len(dy.data), w.data.shape[1], dtype=torch.bfloat16)
    library.multiply("NN", _unstacked(w, len(sizes)), _split(dy, sizes), dx.split(list(sizes)), sizes)
    return dx


def weight_grad(library: Library, dy: Operand, x: Operand, sizes: Sequence[int], dw: Tensor, *, add: bool) -> None:
    matrices = dw.chunk(len(sizes))
    for matrix, size in zip(matrices, sizes, strict=True):
        if not (size or add):
            matrix.zero_()  # the library is not asked about an expert without tokens
    library.multiply("NT", _split(x, sizes), _split(dy, sizes), matrices, sizes, add=add)


# Small products in each layout, against the emulation, before the library is trusted with a run.
# Operands are -1, 0 or 1 times a scale of 1 or 2, so every partial sum is a small integer, exact in bf16.
# However the hardware orders or rounds its sums, a right answer is therefore equal to the emulation's.

# Scales need padding along both axes, one expert is idle, and the others outnumber the library's four streams.
_OUT, _IN = 96, 160
_SIZES = {"dense": [160], "grouped": [64, 0, 32, 160, 128, 32]}

# Its name, how to compute it natively, and what the emulation gives.
Trial = tuple[str, Callable[[], Tensor], Tensor]


@cache
def checked_library(device_type: str) -> Library:
    """Checks once in a process, on its current device, and leaves nothing there."""
    library, random = load_library(), torch.Generator().manual_seed(0)
    for (kind, sizes), (name, element) in product(_SIZES.items(), ELEMENTS.items()):
        for which, native, due in trials(library, sizes, element, random, torch.device(device_type)):
            if fault := _fault(native, due):
                raise RunError(
                    f"Transformer Engine {installed_release()} failed its start-up check: the {kind} {which}, with "
                    f"{name.upper()} gradients, {fault}. --mxfp8-backend triton runs without it"
                )
    library.release_workspaces()
    torch.cuda.empty_cache()
    return library


def _fault(native: Callable[[], Tensor], due: Tensor) -> str | None:
    try:
        wrong = int((native().cpu() != due).sum())
    except Exception as error:
        return f"raised {error!r}"
    return f"differs from the emulation in {wrong:,} of {due.numel():,} values" if wrong else None


def trials(
    library: Library, sizes: Sequence[int], gradients: Element, random: torch.Generator, device: torch.device
) -> Iterator[Trial]:
    """The emulation runs on the CPU, where it shares no kernel with the library and makes no cuBLAS workspace."""
    emulation, tokens, stacked = Backend(), sum(sizes), len(sizes) * _OUT

    def draw(rows: int, columns: int, element: Element, *, rowwise: bool) -> Blocks:
        blocks = Blocks.empty(rows, columns, element, torch.device("cpu"), rowwise=rowwise)
        blocks.data.copy_(torch.randint(-1, 2, (rows, columns), generator=random).float())
        blocks.scales.random_(127, 129, generator=random)
        return blocks

    def moved(blocks: Blocks) -> Blocks:
        return Blocks(blocks.data.to(device), blocks.scales.to(device))

    x, w = draw(tokens, _IN, E4M3, rowwise=True), draw(stacked, _IN, E4M3, rowwise=True)
    native = partial(forward, library, moved(x), moved(w), sizes)
    yield "forward product", native, emulation.mxfp8_forward(x, w, sizes)

    dy, w = draw(tokens, _OUT, gradients, rowwise=True), draw(stacked, _IN, E4M3, rowwise=False)
    native = partial(input_grad, library, moved(dy), moved(w), sizes)
    yield "input gradient", native, emulation.mxfp8_input_grad(dy, w, sizes)

    dy, x = draw(tokens, _OUT, gradients, rowwise=False), draw(tokens, _IN, E4M3, rowwise=False)
    # Too wide for bf16, so only a sum kept in fp32 comes out right.
    start = torch.randint(2**15, (stacked, _IN), generator=random).float()
    due = torch.empty_like(start)
    emulation.mxfp8_weight_grad(dy, x, sizes, due, add=False)

    def overwritten_and_added() -> Tensor:
        dw = torch.full_like(start, torch.nan, device=device)
        weight_grad(library, moved(dy), moved(x), sizes, dw, add=False)
        weight_grad(library, moved(dy), moved(x), sizes, dw.add_(start.to(device)), add=True)
        return dw

    yield "weight gradient", overwritten_and_added, start + 2 * due
