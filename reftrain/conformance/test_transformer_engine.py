"""Our Transformer Engine backend against the real library: all that Hopper allows, and the rest on Blackwell."""

import re
from collections.abc import Callable
from functools import partial
from itertools import product

import pytest
import torch
from torch import Tensor

from reftrain.conformance.mxfp8_oracle import wide_range
from reftrain.conformance.trials import Batch
from reftrain.errors import InputError, RunError
from reftrain.probe.meter import CudaMeter
from reftrain.runner.settings import Tier
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer.hardware import BLACKWELL, missing_library
from reftrain.trainer.kernels import te
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.choice import choose_backend
from reftrain.trainer.kernels.te import Library, Padded, checked_library, load_library, split_padded, trials
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Element, Quantized

pytestmark = pytest.mark.gpu
CHECK = "Codec"
OUT, IN = 96, 160
SIZES = {"dense": [160], "grouped": [0, 64, 0, 32, 160, 128, 32, 0]}
HOPPER = (9,)

Probe = Callable[[Library, str], None]


def _need(majors: tuple[int, ...], name: str) -> None:
    if torch.cuda.get_device_capability()[0] not in majors:
        pytest.skip(f"needs a {name} GPU")


def _ours(matrix: Tensor, element: Element, device: str) -> Quantized:
    return choose_backend("triton", device).quantize(matrix.to(device), element)


def _whole(blocks: Blocks) -> Padded:
    return split_padded(blocks, [len(blocks.data)])[0]


def _assert_same_bytes(found: Tensor, due: Tensor) -> None:
    torch.testing.assert_close(found.view(torch.uint8).cpu(), due.view(torch.uint8).cpu(), rtol=0, atol=0)


def _hard_matrices() -> list[Tensor]:
    """The second has every bf16 value from 2^-100 to 2^100. Far below that, the library's own kernels disagree."""
    ladder = torch.arange(27 * 128, 227 * 128).short().view(torch.bfloat16).view(160, 160)
    return [wide_range(OUT, IN, seed=1), ladder, -ladder.T.contiguous()]


def tensors_share_our_bytes(library: Library, device: str) -> None:
    for element, rowwise in product((E4M3, E5M2), (True, False)):
        stack = Blocks.empty(2 * OUT, IN, element, torch.device(device), rowwise=rowwise)
        held = library.tensor(split_padded(stack, [OUT, OUT])[1]).get_metadata()
        used, unused = ("rowwise", "columnwise") if rowwise else ("columnwise", "rowwise")
        assert held[f"{used}_data"].data_ptr() == stack.data[OUT:].data_ptr()
        assert held[f"{unused}_data"] is None
        assert held["fp8_dtype"].name == ("kFloat8E4M3" if element == E4M3 else "kFloat8E5M2")


def scales_are_padded_to_its_shapes(library: Library, device: str) -> None:
    quantizer = library.tensors.MXFP8Quantizer(library.elements[E4M3.dtype])
    for rows, columns in product((32, 128, 160, 544), repeat=2):
        theirs = quantizer.make_empty((rows, columns), device=torch.device(device)).get_metadata()
        for way, blocks in vars(Quantized.empty(rows, columns, E4M3, torch.device(device))).items():
            assert _whole(blocks).scales.shape == theirs[f"{way}_scale_inv"].shape, (way, rows, columns)


def it_reorders_our_scales_for_the_gemm(library: Library, device: str) -> None:
    """Its C++ reads our tensors here just as it does before a GEMM."""
    if not hasattr(library.kernels, "swizzle_scales_for_gemm_"):
        pytest.skip("this release of Transformer Engine reorders scales only inside a GEMM")
    sizes = [160, 32, 256]
    for columns, way in product((IN, 256), ("rowwise", "columnwise")):
        stack = getattr(_ours(wide_range(sum(sizes), columns, seed=2), E4M3, device), way)
        before = stack.scales.clone()
        owns = before.cpu().split([size if stack.rowwise else size // 32 for size in sizes])
        for padded, own in zip(split_padded(stack, sizes), owns, strict=True):
            library.kernels.swizzle_scales_for_gemm_(tensor := library.tensor(padded))
            lines = own if stack.rowwise else own.T
            line, block = torch.arange(lines.shape[0])[:, None], torch.arange(lines.shape[1])
            tile = line // 128 * -(-len(block) // 4) + block // 4
            due = torch.zeros(padded.scales.numel(), dtype=torch.uint8)
            due[tile * 512 + line % 32 * 16 + line % 128 // 32 * 4 + block % 4] = lines
            _assert_same_bytes(tensor.get_metadata()[f"{way}_scale_inv"].flatten(), due)
        _assert_same_bytes(stack.scales, before)


def our_quantizer_equals_its_partial_cast(library: Library, device: str) -> None:
    kernels = library.kernels
    if not hasattr(kernels, "mxfp8_scaling_partial_cast"):
        pytest.skip("needs Transformer Engine 2.11 or later")
    for matrix in _hard_matrices():
        flat, ours = matrix.to(device).flatten(), _ours(matrix, E4M3, device)
        padded = _whole(ours.rowwise), _whole(ours.columnwise)
        amaxes = [torch.zeros_like(one.scales, dtype=torch.bfloat16) for one in padded]
        scales = [torch.full_like(one.scales, 0xFF) for one in padded]
        codes = [torch.full_like(flat, 0xFF, dtype=torch.uint8) for _ in padded]
        kernels.mxfp8_scaling_compute_partial_amax(flat, *amaxes, *matrix.shape, 0)
        kernels.multi_tensor_compute_scale_inv_e8m0(2**16, None, [amaxes, scales])
        kernels.mxfp8_scaling_partial_cast(flat, *codes, *scales, *matrix.shape, 0)
        for one, their_scales, their_codes in zip(padded, scales, codes, strict=True):
            _assert_same_bytes(one.scales, their_scales)
            _assert_same_bytes(one.data.flatten(), their_codes)


def layouts_and_accumulation_in_bf16(sizes: list[int], library: Library, device: str) -> None:
    """Small integers, whose sums are exact in any order."""
    random, stacked = torch.Generator().manual_seed(0), len(sizes) * OUT
    shapes = (sum(sizes), IN), (stacked, IN), (sum(sizes), OUT)
    on_cpu = [torch.randint(-2, 3, shape, generator=random).float() for shape in shapes]
    x, w, dy = (one.bfloat16().to(device) for one in on_cpu)
    experts = list(zip(on_cpu[0].split(sizes), on_cpu[1].split(OUT), on_cpu[2].split(sizes), strict=True))
    start = torch.randint(2**15, (stacked, IN), generator=random).float()
    dw = torch.full_like(start, torch.nan, device=device)
    te.weight_grad(library, dy, x, sizes, dw, add=False)
    te.weight_grad(library, dy, x, sizes, dw.add_(start.to(device)), add=True)
    found = {"y": te.forward(library, x, w, sizes), "dx": te.input_grad(library, dy, w, sizes), "dw": dw}
    due = {
        "y": torch.cat([rows @ matrix.T for rows, matrix, _ in experts]).bfloat16(),
        "dx": torch.cat([grads @ matrix for _, matrix, grads in experts]).bfloat16(),
        "dw": start + 2 * torch.cat([grads.T @ rows for rows, _, grads in experts]),
    }
    torch.testing.assert_close(found, due, rtol=0, atol=0, check_device=False)


def it_keeps_only_workspaces_that_the_meter_can_free(library: Library, device: str) -> None:
    meter, x = CudaMeter(history=False), torch.ones(64, 64, dtype=torch.bfloat16, device=device)
    meter.release_workspaces()
    rest = meter.current()
    te.forward(library, x, x, [64])
    te.forward(library, x[:0], x, [0, 0])
    kept = meter.current() - rest
    te.forward(library, x, x, [32, 32])
    te.weight_grad(library, x, x, [64], x.float(), add=True)
    assert meter.current() - rest == kept > 0
    assert meter.release_workspaces() == kept


def its_quantizer_equals_ours(library: Library, device: str) -> None:
    _need(BLACKWELL, "Blackwell")
    for matrix, element in product(_hard_matrices(), (E4M3, E5M2)):
        theirs = library.tensors.MXFP8Quantizer(library.elements[element.dtype])(matrix.to(device)).get_metadata()
        for way, blocks in vars(_ours(matrix, element, device)).items():
            rows, columns = blocks.scales.shape
            _assert_same_bytes(blocks.scales, theirs[f"{way}_scale_inv"][:rows, :columns])
            _assert_same_bytes(blocks.data, theirs[f"{way}_data"])


def the_self_check_passes_and_leaves_nothing(library: Library, device: str) -> None:
    _need(BLACKWELL, "Blackwell")
    meter = CudaMeter(history=False)
    meter.release_workspaces()
    rest = meter.current()
    checked_library.__wrapped__(device)
    assert meter.current() == rest


def native_products_match_the_emulation(sizes: list[int], library: Library, device: str) -> None:
    """On wide-range data, and twice with the same bits, which the suite's equalities rest on."""
    _need(BLACKWELL, "Blackwell")

    def multiplied(backend: Backend, x: Quantized, w: Quantized, dy: Quantized) -> list[Tensor]:
        dw = torch.zeros(w.rowwise.data.shape, device=device)
        backend.mxfp8_weight_grad(dy.columnwise, x.columnwise, sizes, dw, add=False)
        y, dx = (
            backend.mxfp8_forward(x.rowwise, w.rowwise, sizes),
            backend.mxfp8_input_grad(dy.rowwise, w.columnwise, sizes),
        )
        return [y.double(), dx.double(), dw.double()]

    native, emulated = choose_backend("te", device), choose_backend("triton", device)
    shapes = (sum(sizes), IN), (len(sizes) * OUT, IN), (sum(sizes), OUT)
    matrices = [wide_range(*shape, seed) for seed, shape in enumerate(shapes)]
    for gradients in (E4M3, E5M2):
        pairs = list(zip(matrices, (E4M3, E4M3, gradients), strict=True))
        operands = [_ours(matrix, element, device) for matrix, element in pairs]
        found, due = multiplied(native, *operands), multiplied(emulated, *operands)
        magnitudes = multiplied(emulated, *(_ours(matrix.abs(), element, device) for matrix, element in pairs))
        torch.testing.assert_close(multiplied(native, *operands), found, rtol=0, atol=0)
        # One step of bf16 where the result is rounded to it, and what each side's fp32 sums may lose.
        for ours, theirs, magnitude, rounding in zip(found, due, magnitudes, (2**-7, 2**-7, 0), strict=True):
            assert ((ours - theirs).abs() <= rounding * theirs.abs() + 2**-18 * magnitude).all()


def hopper_is_refused(library: Library, device: str) -> None:
    _need(HOPPER, "Hopper")
    assert choose_backend("auto", device).mxfp8 == "emulated"
    with pytest.raises(InputError, match="needs a Blackwell GPU"):
        choose_backend("te", device)


def on_hopper_only_cublas_objects_to_our_operands(library: Library, device: str) -> None:
    """So they got through the library's own checks of layouts, shapes and scales. The self-check then stops."""
    _need(HOPPER, "Hopper")
    from_cublas = re.compile("cuBLAS Error|suitable cuBLAS GEMM algorithm|any suitable algorithm")
    for sizes in SIZES.values():
        for _, native, _ in trials(library, sizes, E5M2, torch.Generator(), torch.device(device)):
            with pytest.raises(RuntimeError, match=from_cublas):
                native()
    with pytest.raises(RunError, match="failed its start-up check"):
        checked_library(device)
    torch.cuda.synchronize()


def _named(*probes: Probe) -> dict[str, Probe]:
    return {probe.__name__: probe for probe in probes}


def _dense_and_grouped(probe: Callable[[list[int], Library, str], None]) -> dict[str, Probe]:
    return {f"{probe.__name__}-{kind}": partial(probe, sizes) for kind, sizes in SIZES.items()}


PROBES = {
    **_named(
        tensors_share_our_bytes, scales_are_padded_to_its_shapes, it_keeps_only_workspaces_that_the_meter_can_free
    ),
    **_dense_and_grouped(layouts_and_accumulation_in_bf16),
    **_named(our_quantizer_equals_its_partial_cast, it_reorders_our_scales_for_the_gemm),
    **_named(its_quantizer_equals_ours, the_self_check_passes_and_leaves_nothing),
    **_dense_and_grouped(native_products_match_the_emulation),
    # Last, because it makes the library fail.
    **_named(hopper_is_refused, on_hopper_only_cublas_objects_to_our_operands),
}


def _with_the_library(name: str, device: str) -> None:
    PROBES[name](load_library(), device)


BATCH = Batch("transformer-engine", {name: partial(_with_the_library, name) for name in PROBES})


@pytest.mark.parametrize("probe", PROBES)
def test_transformer_engine(reference_on: Callable[[Tier], Reference], probe: str) -> None:
    subject = reference_on("gpu")
    if missing := missing_library():
        pytest.skip(f"needs {missing}")
    BATCH.check(probe, subject)
