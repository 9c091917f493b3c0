"""Calls that put each kernel of a backend through awkward sizes, so that two backends' results can be compared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.plain import Shard, Update
from reftrain.trainer.model.layers import rope_angles
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Quantized

UPDATE = Update(shrink=0.5, mean_rate=0.1, square_rate=0.05, spread_correction=0.4, eps=1e-3, keep=0.99, step_size=0.1)


@dataclass
class Inputs:
    """The same values on every device."""

    device: str
    dtype: torch.dtype
    _random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.device, dtype or self.dtype)

    def indices(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._random).to(self.device)

    def unwritten(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, torch.nan, device=self.device, dtype=dtype or self.dtype)

    def shard(self, rows: int, columns: int) -> Shard:
        master, grad, mean, spread = (self.normal(rows, columns, dtype=torch.float32) for _ in range(4))
        return Shard(master, grad, mean, spread.square())


def _rms_norm(backend: Backend, make: Inputs) -> list[Tensor]:
    results = []
    for rows, columns, add in ((1100, 24, True), (19, 2080, False)):
        x, dy, gain = make.normal(rows, columns), make.normal(rows, columns), make.normal(columns)
        y, dx, d_gain = make.unwritten(rows, columns), make.unwritten(rows, columns), make.normal(columns).float()
        backend.rms_norm(x, gain, 0.1, y, inverse_rms := make.unwritten(rows, 1, dtype=torch.float32))
        backend.rms_norm_grad(dy, x, gain, inverse_rms, dx, d_gain, add)
        results += [y, inverse_rms, dx, d_gain]
    return results


def _rope(backend: Backend, make: Inputs) -> list[Tensor]:
    results = []
    for turned, direction in product((24, 6), (1.0, -1.0)):
        x, y = make.normal(2, 5, 3, 24), make.unwritten(2, 5, 3, 24)
        cos, sin = (part.to(make.device) for part in rope_angles(5, turned, 100.0, torch.device("cpu")))
        backend.rope(x, cos, sin, direction, y)
        results.append(y)
    return results


def _swiglu(backend: Backend, make: Inputs) -> list[Tensor]:
    x, weights, dy = make.normal(5, 2 * 4128) * 4, make.normal(5, 1, dtype=torch.float32), make.normal(5, 4128)
    y, dx, d_weights = make.unwritten(5, 4128), make.unwritten(5, 2 * 4128), make.unwritten(5, 1, dtype=torch.float32)
    backend.swiglu(x, weights, y)
    backend.swiglu_grad(dy, x, weights, dx, d_weights)
    return [y, dx, d_weights]


def _cross_entropy(backend: Backend, make: Inputs) -> list[Tensor]:
    logits, labels = make.normal(6, 8300) * 3, make.indices(0, 8300, 6)
    logits[0] += 100  # exp() of these overflows
    losses, log_sums = make.unwritten(2, 6, dtype=torch.float32)
    backend.cross_entropy(logits, labels, losses, log_sums)
    backend.cross_entropy_grad(make.normal(6, dtype=torch.float32), labels, log_sums, logits)
    return [losses, log_sums, logits]


def _rows(backend: Backend, make: Inputs) -> list[Tensor]:
    results = []
    for columns in (1, 2080):
        source, taken, summed = make.normal(4, columns), make.unwritten(12, columns), make.unwritten(5, columns)
        backend.take_rows(source, torch.arange(12, device=make.device) % 5 - 1, taken)
        backend.sum_rows(source, make.indices(0, 4, 5, 3), summed)
        backend.take_rows(source[:0], make.indices(0, 1, 0), taken[:0])  # a rank that gets no tokens
        results += [taken, summed]
    return results


def _sort_choices(backend: Backend, make: Inputs) -> list[Tensor]:
    results = []
    for tokens, multiple in ((1100, 1), (1100, 32), (20, 32)):
        # Expert 0 gets every token, and expert 5 none.
        experts = (make.normal(tokens, 7).cpu() + torch.tensor([99, 0, 1, 2, 0, -99, 0])).topk(3).indices
        outputs = [make.indices(-9, -8, *shape) for shape in ([7], [3 * tokens + 217], [3 * tokens + 217], [tokens, 3])]
        backend.sort_choices(experts.to(make.device), multiple, *outputs)
        results += outputs
    return results


def _state(shard: Shard) -> list[Tensor]:
    """An update leaves nothing of use in the gradients."""
    return [shard.master, shard.exp_avg, shard.exp_avg_sq]


def _adamw(backend: Backend, make: Inputs) -> list[Tensor]:
    plain, weights, banded = make.shard(1031, 1), make.unwritten(1031, 1), make.shard(64, 160)
    backend.adamw(plain, UPDATE, weights)
    backend.adamw(banded, UPDATE, Quantized.empty(64, 160, E4M3, banded.master.device))
    return [*_state(plain), weights, *_state(banded)]


def _products(backend: Backend, make: Inputs) -> list[Tensor]:
    results = []
    for sizes, width in (([37], 64), ([0, 37, 0, 330, 1, 0], 264), ([3, 4], 20), ([0, 0], 64)):
        x, dy, w = make.normal(sum(sizes), width), make.normal(sum(sizes), 136), make.normal(len(sizes) * 136, width)
        added, overwritten = make.normal(*w.shape, dtype=torch.float32), make.unwritten(*w.shape, dtype=torch.float32)
        backend.weight_grad(dy, x, sizes, added, add=True)
        backend.weight_grad(dy, x, sizes, overwritten, add=False)
        results += [backend.forward(x, w, sizes, x.dtype), backend.input_grad(dy, w, sizes), added, overwritten]
    return results


CALLS: dict[str, Callable[[Backend, Inputs], list[Tensor]]] = {
    call.__name__[1:]: call
    for call in (_rms_norm, _rope, _swiglu, _cross_entropy, _rows, _sort_choices, _adamw, _products)
}


def assert_close_to_twin(backend: Backend, device: str, name: str) -> None:
    """Within one step of bf16, or what reordering an fp32 sum may change."""
    for dtype in (torch.float32, torch.bfloat16):
        found, expected = CALLS[name](backend, Inputs(device, dtype)), CALLS[name](Backend(), Inputs("cpu", dtype))
        for ours, theirs in zip(found, expected, strict=True):
            if not theirs.is_floating_point():
                assert torch.equal(ours.cpu(), theirs)
                continue
            step = 2.0**-7 if theirs.dtype == torch.bfloat16 else 2.0**-16
            typical = theirs.float().square().mean().sqrt().nan_to_num().item()
            torch.testing.assert_close(ours.cpu(), theirs, rtol=step, atol=2.0**-16 * typical)


def assert_adamw_ignores_its_destination(backend: Backend, device: str) -> None:
    """The gather modes are equal bit for bit only if this holds."""
    shape, results = (96, 416), []
    rounded = torch.empty(shape, dtype=torch.bfloat16, device=device)
    quantized = Quantized.empty(*shape, E4M3, rounded.device)
    for weights in (None, rounded, quantized):
        backend.adamw(shard := Inputs(device, torch.float32).shard(*shape), UPDATE, weights)
        results.append(torch.stack(_state(shard)).cpu())
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])
    assert torch.equal(rounded.cpu(), results[0][0].bfloat16())
    for ours, theirs in zip(quantized.tensors(), Backend().quantize(results[0][0], E4M3).tensors(), strict=True):
        assert torch.equal(ours.view(torch.uint8).cpu(), theirs.view(torch.uint8))


def assert_adamw_stages_in_its_gradients(backend: Backend, device: str, rows: int, columns: int) -> None:
    """As with buffer reuse, for shards that start at the bucket's first row, near it, and far from it."""
    plain = Inputs(device, torch.float32).shard(rows, columns)
    backend.adamw(expected := Shard(*(tensor.clone() for tensor in plain)), UPDATE, None)
    for start in (0, rows // 3, rows):
        grads = torch.zeros(start + rows, columns, device=device)
        shard = Shard(*(tensor.clone() for tensor in plain))._replace(grad=grads[start:].copy_(plain.grad))
        staging = grads.view(torch.bfloat16).view(-1, columns)[start : start + rows]
        backend.adamw(shard, UPDATE, staging)
        assert torch.equal(staging, expected.master.bfloat16())
        assert torch.equal(torch.stack(_state(shard)), torch.stack(_state(expected)))


def assert_fused_operands_equal_the_quantizers(backend: Backend, device: str) -> None:
    """Whatever quantizes on its way must give exactly the values that the quantizer would make of its bf16 result."""

    def assert_same(found: Blocks, due: Blocks) -> None:
        assert torch.equal(found.scales, due.scales)
        assert torch.equal(backend.dequantize(found), backend.dequantize(due))

    make = Inputs(device, torch.bfloat16)
    x, weights, dy = make.normal(64, 2 * 160) * 4, make.normal(64, 1, dtype=torch.float32), make.normal(64, 160)
    # In fp32, which the quantizer rounds to bf16 itself: Triton's interpreter would only cut the bits off.
    y, dx, d_weights = (torch.empty_like(like, dtype=torch.float32) for like in (dy, x, weights))
    backend.swiglu(x, weights, y)
    backend.swiglu_grad(dy, x, weights, dx, d_weights)
    for due in backend.quantize(y, E4M3).orientations():
        assert_same(backend.mxfp8_swiglu(x, weights, rowwise=due.rowwise), due)
    for element in (E4M3, E5M2):
        fused, fused_d_weights = backend.mxfp8_swiglu_grad(dy, x.clone(), weights, element)
        torch.testing.assert_close(fused_d_weights, d_weights, rtol=2.0**-16, atol=2.0**-12)
        quantized = backend.quantize(dx, element)
        for found in (fused, *(backend.operands(dx, element, keep_columnwise=kept) for kept in (False, True))):
            assert_same(found.rowwise, quantized.rowwise)
            assert_same(found.columnwise, quantized.columnwise)
