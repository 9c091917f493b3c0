"""Small products in each layout, against the emulation, before the library is trusted with a run.

Operands are -1, 0 or 1 times a scale of 1 or 2, so every partial sum is a small integer, exact in bf16.
However the hardware orders or rounds its sums, a right answer is therefore equal to the emulation's.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from reftrain.errors import RunError
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.te import products
from reftrain.trainer.kernels.te.library import Library, load_library
from reftrain.trainer.kernels.te.needs import installed_release
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Element

# Scales need padding along both axes, one expert is idle, and the others outnumber the library's four streams.
_OUT, _IN = 96, 160
_SIZES = {"dense": [160], "grouped": [64, 0, 32, 160, 128, 32]}
_GRADIENTS = {"E4M3": E4M3, "E5M2": E5M2}

# Its name, how to compute it natively, and what the emulation gives.
Trial = tuple[str, Callable[[], Tensor], Tensor]


@cache
def checked_library(device_type: str) -> Library:
    """Checks once in a process, on its current device, and leaves nothing there."""
    library, random = load_library(), torch.Generator().manual_seed(0)
    for (kind, sizes), (name, element) in product(_SIZES.items(), _GRADIENTS.items()):
        for which, native, due in trials(library, sizes, element, random, torch.device(device_type)):
            if fault := _fault(native, due):
                raise RunError(
                    f"Transformer Engine {installed_release()} failed its start-up check: the {kind} {which}, with "
                    f"{name} gradients, {fault}. --mxfp8-backend triton runs without it"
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
    native = partial(products.forward, library, moved(x), moved(w), sizes)
    yield "forward product", native, emulation.mxfp8_forward(x, w, sizes)

    dy, w = draw(tokens, _OUT, gradients, rowwise=True), draw(stacked, _IN, E4M3, rowwise=False)
    native = partial(products.input_grad, library, moved(dy), moved(w), sizes)
    yield "input gradient", native, emulation.mxfp8_input_grad(dy, w, sizes)

    dy, x = draw(tokens, _OUT, gradients, rowwise=False), draw(tokens, _IN, E4M3, rowwise=False)
    # Too wide for bf16, so only a sum kept in fp32 comes out right.
    start = torch.randint(2**15, (stacked, _IN), generator=random).float()
    due = torch.empty_like(start)
    emulation.mxfp8_weight_grad(dy, x, sizes, due, add=False)

    def overwritten_and_added() -> Tensor:
        dw = torch.full_like(start, torch.nan, device=device)
        products.weight_grad(library, moved(dy), moved(x), sizes, dw, add=False)
        products.weight_grad(library, moved(dy), moved(x), sizes, dw.add_(start.to(device)), add=True)
        return dw

    yield "weight gradient", overwritten_and_added, start + 2 * due
