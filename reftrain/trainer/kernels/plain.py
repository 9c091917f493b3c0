"""Kernels in plain torch. They are the definitions that the fused ones are tested against.

Each is one torch operator, so a memory meter sees what it would see of the fused kernel: the inputs and outputs, and
none of the temporaries. A kernel returns nothing and writes into its arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks, Element

Function = TypeVar("Function", bound=Callable[..., None])

# `torch.library.custom_op` would do, but its wrappers cost more than a small model's kernels.
_LIBRARY = torch.library.Library("reftrain", "DEF")


def kernel(*, writes: tuple[str, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=writes))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, lambda *_: None, "Meta")  # without values there is nothing to write
        operator: Any = getattr(torch.ops.reftrain, name)
        return cast(Function, operator.default)

    return register


def row_sections(matrix: torch.Tensor, elements: int, multiple: int = 1) -> list[slice]:
    """Runs of about `elements`, in a multiple of rows. Working on one at a time bounds the temporaries."""
    step = max(1, elements // (multiple * matrix.shape[1])) * multiple
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


# The quantizer, which every other backend must match byte for byte.

# Bounds the fp32 temporaries, which are real memory on a GPU.
_QUANTIZED_AT_ONCE = 1 << 20


def _power_of_two(scales: Tensor) -> Tensor:
    """2^(s - 127) from scale bytes: 0 is 2^-127, not zero, and 255 is NaN."""
    return scales.view(torch.float8_e8m0fnu).float()


def _in_blocks(matrix: Tensor, rowwise: bool) -> tuple[Tensor, int]:
    """A view with one more axis, and which axis the blocks run along."""
    return (matrix.unflatten(1, (-1, BLOCK)), 2) if rowwise else (matrix.unflatten(0, (-1, BLOCK)), 1)


def quantize_blocks(values: Tensor, out: Blocks, element: Element) -> None:
    blocks, axis = _in_blocks(values, out.rowwise)
    amax = blocks.abs().nan_to_num_(nan=0.0, posinf=torch.inf).amax(axis, keepdim=True)
    # Transformer Engine rounds amax / largest up to a power of two. 0x600000 is the mantissa of 1.75.
    bits = amax.view(torch.int32)
    scales = ((bits >> 23) - element.top_exponent + ((bits & 0x7FFFFF) > 0x600000)).clamp_(min=0)
    scales = scales.masked_fill_(amax.isinf(), 254).byte()
    # Older torch turns an overflow into NaN rather than saturating, hence the clamp.
    scaled = (blocks * _power_of_two(254 - scales)).clamp_(-element.largest, element.largest)
    codes = scaled.nan_to_num_(nan=torch.nan).to(element.dtype)
    out.data.copy_((codes.float().mul_(_power_of_two(scales)) if out.dequantized else codes).view_as(values))
    out.scales.copy_(scales.squeeze(axis))


def quantize_sections(x: Tensor, outs: list[Blocks], element: Element) -> None:
    for section in row_sections(x, _QUANTIZED_AT_ONCE, BLOCK):
        values = x[section].bfloat16().float()
        for out in outs:
            quantize_blocks(values, out[section], element)


@kernel(writes=("rows", "row_scales", "columns", "column_scales"))
def quantize(x: Tensor, rows: Tensor, row_scales: Tensor, columns: Tensor, column_scales: Tensor, e5m2: bool) -> None:
    quantize_sections(x, [Blocks(rows, row_scales), Blocks(columns, column_scales)], E5M2 if e5m2 else E4M3)


@kernel(writes=("out",))
def dequantize(data: Tensor, scales: Tensor, out: Tensor) -> None:
    for section in row_sections(data, _QUANTIZED_AT_ONCE, BLOCK):
        part = Blocks(data, scales)[section]
        blocks, axis = _in_blocks(part.data.float(), part.rowwise)
        out[section] = blocks.mul_(_power_of_two(part.scales).unsqueeze(axis)).view(part.data.shape)


# A linear layer's three products, one matrix of the stack at a time, with fp32 accumulation.

# Early builds of torch 2.8 lack it. fp32 operands then give the same products, more slowly and with two copies.
ADDMM_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads()


def _product(a: Tensor, b: Tensor, out: Tensor, *, add: bool = False) -> None:
    if not (a.numel() and b.numel()):  # an expert without tokens
        if not add:
            out.zero_()
        return
    # A CPU's bf16 GEMM is slow and differs between processors, so compute in fp32 and round.
    needs_fp32_output = a.dtype != out.dtype == torch.float32
    if not a.is_cuda or a.dtype != b.dtype or (needs_fp32_output and not ADDMM_HAS_OUT_DTYPE):
        a, b = a.float(), b.float()
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.dtype == torch.float32:
        torch.addmm(out, a, b, torch.float32, beta=int(add), out=out)
    else:
        out.copy_(a @ b)


def _pieces(tensors: Sequence[Tensor], sizes: Sequence[int], stack: Tensor) -> Iterable[Sequence[Tensor]]:
    """Each matrix of the stack, after the rows of `tensors` that it takes."""
    if len(sizes) == 1:
        return [(*tensors, stack)]
    return zip(*(tensor.split(sizes) for tensor in tensors), stack.chunk(len(sizes)), strict=True)


@kernel(writes=("y",))
def forward(x: Tensor, w: Tensor, sizes: Sequence[int], y: Tensor) -> None:
    for rows, out, matrix in _pieces((x, y), sizes, w):
        _product(rows, matrix.T, out)


@kernel(writes=("dx",))
def input_grad(dy: Tensor, w: Tensor, sizes: Sequence[int], dx: Tensor) -> None:
    for rows, out, matrix in _pieces((dy, dx), sizes, w):
        _product(rows, matrix, out)


@kernel(writes=("dw",))
def weight_grad(dy: Tensor, x: Tensor, sizes: Sequence[int], dw: Tensor, add: bool) -> None:
    for grads, rows, out in _pieces((dy, x), sizes, dw):
        _product(grads.T, rows, out, add=add)


# The steps between a model's products, forward and backward. They compute in fp32 and round once.

# fp32 temporaries are made for this many elements at a time, never for a whole batch.
_ELEMENTS_AT_ONCE = 1 << 24


@kernel(writes=("y", "inverse_rms"))
def rms_norm(x: Tensor, gain: Tensor, eps: float, y: Tensor, inverse_rms: Tensor) -> None:
    torch.rsqrt(x.float().square().mean(1, keepdim=True).add_(eps), out=inverse_rms)
    y.copy_((x * inverse_rms).mul_(gain))


@kernel(writes=("dx", "d_gain"))
def rms_norm_grad(
    dy: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, dx: Tensor, d_gain: Tensor, add: bool
) -> None:
    normed = x * inverse_rms
    (d_gain.add_ if add else d_gain.copy_)((normed * dy).sum(0))
    d_normed = dy * gain.float()
    along = (d_normed * normed).mean(1, keepdim=True)
    dx.copy_(d_normed.sub_(normed.mul_(along)).mul_(inverse_rms))


@kernel(writes=("y",))
def rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float, y: Tensor) -> None:
    """x is [batch, length, heads, head_dim]. A direction of -1 turns back, which is the gradient."""
    half, sin = cos.shape[-1], sin * direction
    first, second, unturned = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    y.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, unturned], dim=-1))


@kernel(writes=("losses", "log_sums"))
def cross_entropy(logits: Tensor, labels: Tensor, losses: Tensor, log_sums: Tensor) -> None:
    for rows in row_sections(logits, _ELEMENTS_AT_ONCE):
        log_sums[rows] = logits[rows].float().logsumexp(1)
    torch.sub(log_sums, logits.gather(1, labels[:, None])[:, 0], out=losses)


@kernel(writes=("logits",))
def cross_entropy_grad(d_losses: Tensor, labels: Tensor, log_sums: Tensor, logits: Tensor) -> None:
    """Overwrites the logits with their gradient."""
    for rows in row_sections(logits, _ELEMENTS_AT_ONCE):
        odds = (logits[rows] - log_sums[rows, None]).exp_()
        odds[torch.arange(len(odds), device=odds.device), labels[rows]] -= 1
        logits[rows] = odds.mul_(d_losses[rows, None])


# SiLU(first half) x second half x one weight a row, computed in fp32. The MXFP8 forms quantize the bf16 result.


@kernel(writes=("y",))
def swiglu(x: Tensor, row_weights: Tensor, y: Tensor) -> None:
    for rows in row_sections(x, _ELEMENTS_AT_ONCE):
        gate, up = x[rows].float().chunk(2, dim=1)
        y[rows] = torch.nn.functional.silu(gate).mul_(up).mul_(row_weights[rows])


@kernel(writes=("dx", "d_weights"))
def swiglu_grad(dy: Tensor, x: Tensor, row_weights: Tensor, dx: Tensor, d_weights: Tensor) -> None:
    d_gate, d_up = dx.chunk(2, dim=1)
    for rows in row_sections(x, _ELEMENTS_AT_ONCE):
        gate, up = x[rows].float().chunk(2, dim=1)
        through_silu = torch.nn.functional.silu(gate).mul_(dy[rows])
        d_weights[rows] = (through_silu * up).sum(1, keepdim=True)
        d_up[rows] = through_silu.mul_(row_weights[rows])
        d_gate[rows] = torch.ops.aten.silu_backward((up * dy[rows]).mul_(row_weights[rows]), gate)


@kernel(writes=("data", "scales"))
def mxfp8_swiglu(x: Tensor, row_weights: Tensor, data: Tensor, scales: Tensor) -> None:
    """In one orientation."""
    y = x.new_empty(data.shape)
    swiglu(x, row_weights, y)
    quantize_sections(y, [Blocks(data, scales)], E4M3)


@kernel(writes=("dx", "d_weights"))
def mxfp8_swiglu_grad(
    dy: Tensor, x: Tensor, row_weights: Tensor, dx: list[Tensor], d_weights: Tensor, e5m2: bool
) -> None:
    """`dx` is the four tensors of a quantized matrix. The first may be `x` itself."""
    unquantized = torch.empty_like(x)
    swiglu_grad(dy, x, row_weights, unquantized, d_weights)
    rows, row_scales, columns, column_scales = dx
    quantize(unquantized, rows, row_scales, columns, column_scales, e5m2)


# Sorting and moving the rows that go to experts. Each output row has one writer, so nothing needs atomics.


@kernel(writes=("out",))
def take_rows(source: Tensor, index: Tensor, out: Tensor) -> None:
    """out[i] = source[index[i]], or zeros where the index is negative."""
    torch.index_select(source, 0, index.clamp(min=0), out=out).masked_fill_(index[:, None] < 0, 0)


@kernel(writes=("out",))
def sum_rows(source: Tensor, index: Tensor, out: Tensor) -> None:
    """out[i] is the sum of the rows that index[i] names, in that order and in fp32."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for column in index.T:
        total += source.index_select(0, column)
    out.copy_(total)


def pad_routing(routed: Tensor, multiple: int) -> Tensor:
    """Round each row of an [experts, tokens] mask up to a multiple, with its earliest unrouted tokens."""
    missing = -routed.sum(1, keepdim=True) % multiple
    return routed | ((~routed).cumsum(1) <= missing)


@kernel(writes=("counts", "token_of_row", "choice_of_row", "row_of_choice"))
def sort_choices(
    experts: Tensor, multiple: int, counts: Tensor, token_of_row: Tensor, choice_of_row: Tensor, row_of_choice: Tensor
) -> None:
    """Gives each choice in `experts`, [tokens, topk], a row: by expert, then token, padded as in `pad_routing`.

    A padding row's choice is -1. Rows beyond the sum of the counts are left as they were.
    """
    routed = experts.new_zeros(len(counts), len(experts), dtype=torch.bool).scatter_(0, experts.T, True)
    routed = pad_routing(routed, multiple)
    torch.sum(routed, 1, out=counts)
    tokens = routed.nonzero()[:, 1]
    token_of_row[: len(tokens)] = tokens
    row_of_choice.copy_((routed.view(-1).cumsum(0) - 1).view(routed.shape).T.gather(1, experts))
    choice_of_row[: len(tokens)].fill_(-1)[row_of_choice.view(-1)] = torch.arange(
        experts.numel(), device=experts.device
    )


# Clipping and AdamW, with no temporary the size of a shard.


class Shard(NamedTuple):
    """fp32 matrices of one shape."""

    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Update(NamedTuple):
    """One step's factors, worked out on the host."""

    shrink: float  # of the gradient, by clipping
    mean_rate: float  # 1 - beta1
    square_rate: float  # 1 - beta2
    spread_correction: float
    eps: float
    keep: float  # of the master, after weight decay
    step_size: float


def adamw(shard: Shard, update: Update) -> None:
    master, grad, exp_avg, exp_avg_sq = shard
    grad.mul_(update.shrink)
    exp_avg.lerp_(grad, update.mean_rate)
    exp_avg_sq.mul_(1 - update.square_rate).addcmul_(grad, grad, value=update.square_rate)
    spread = torch.sqrt(exp_avg_sq, out=grad).div_(update.spread_correction).add_(update.eps)
    master.mul_(update.keep).addcdiv_(exp_avg, spread, value=-update.step_size)
