"""The steps between a model's products."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reftrain.emulator.kernels.base import Launch, as_matrix, float_type, kernel, require_for_values
from reftrain.emulator.kernels.quantization import Operand, create, operand, quantize_into
from reftrain.emulator.refusal import refuse_unless

# LayerNorm and RMSNorm, which is LayerNorm without a mean or a bias. `sm_margin` changes only the speed.


def _standardized(x: Tensor, mean: Tensor | None, inverse_deviation: Tensor) -> Tensor:
    values = as_matrix(x).float()
    if mean is not None:
        values = values - mean.view(-1, 1)
    return values * inverse_deviation.view(-1, 1)


@kernel
def _normalize(
    x: Tensor, weight: Tensor, bias: Any, eps: float, offset: int, out: Operand, mean: Any, inverse_deviation: Tensor
) -> None:
    values = as_matrix(x).double()
    if mean is not None:
        mean.copy_(values.mean(1))
        values = values - mean[:, None]
    inverse_deviation.copy_((values.square().mean(1) + eps).rsqrt())
    result = _standardized(x, mean, inverse_deviation) * (weight.float() + offset)
    if result.numel():
        out.write(result if bias is None else result + bias)


@kernel
def _normalize_backward(
    gradient: Tensor, x: Tensor, mean: Any, inverse_deviation: Tensor, weight: Tensor, offset: int, outs: list[Tensor]
) -> None:
    standardized = _standardized(x, mean, inverse_deviation).double()
    gradient = gradient.reshape(standardized.shape).double()
    scaled = gradient * (weight.float() + offset)
    result = scaled - standardized * (scaled * standardized).mean(1, keepdim=True)
    if mean is not None:
        result -= scaled.mean(1, keepdim=True)
        outs[2].copy_(gradient.sum(0))
    as_matrix(outs[0]).copy_(result * inverse_deviation.view(-1, 1))
    outs[1].copy_((gradient * standardized).sum(0))


def _norm(
    x: Tensor, weight: Tensor, bias: Any, eps: float, out: Any, quantizer: Any, otype: Any, offset: int, centered: bool
) -> list[Any]:
    by_cudnn = quantizer is not None and os.environ.get("NVTE_NORM_FWD_USE_CUDNN", "0") != "0"
    require_for_values(not by_cudnn, "NVTE_NORM_FWD_USE_CUDNN, whose kernel quantizes without rounding first")
    setting = "NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE"
    require_for_values(os.environ.get(setting, "0") == "0", setting)
    rows = x.shape[:-1].numel()
    dtype = float_type(otype)
    mean = x.new_empty(rows, dtype=torch.float32) if centered else None
    inverse_deviation = x.new_empty(rows, dtype=torch.float32)
    if out is None:
        out = create(quantizer, x.shape, dtype, x.device)
    # As on a GPU, the result is rounded into a tensor of its own and then quantized, unless its scale is known already.
    kind, has_whole_tiles = type(quantizer).__name__, rows % 128 == x.shape[-1] % 128 == 0
    in_one_kernel = kind in ("NoneType", "Float8Quantizer") or (
        kind == "MXFP8Quantizer" and by_cudnn and has_whole_tiles
    )
    rounded = out if in_one_kernel else x.new_empty(x.shape, dtype=dtype)
    _normalize(x, weight, bias, eps, offset, operand(rounded, quantizer), mean, inverse_deviation)
    if rounded is not out:
        quantize_into(rounded, quantizer, out)
    return [out, mean, inverse_deviation]


def layernorm_fwd(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    ln_out: Any,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Any]:
    return _norm(input, weight, bias, eps, ln_out, quantizer, otype, int(zero_centered_gamma), centered=True)


def rmsnorm_fwd(
    input: Tensor,
    weight: Tensor,
    eps: float,
    ln_out: Any,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Any]:
    return _norm(input, weight, None, eps, ln_out, quantizer, otype, int(zero_centered_gamma), centered=False)


def layernorm_bwd(
    dz: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    outs = [like.new_empty(like.shape) for like in (x, gamma, gamma)]
    _normalize_backward(dz.contiguous(), x.contiguous(), mu, rsigma, gamma, int(zero_centered_gamma), outs)
    return outs


def rmsnorm_bwd(
    dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    outs = [like.new_empty(like.shape) for like in (x, gamma)]
    _normalize_backward(dz.contiguous(), x.contiguous(), None, rsigma, gamma, int(zero_centered_gamma), outs)
    return outs


class ApexLayerNorm:
    """torch's own keeps the same tensors for the backward pass."""

    @staticmethod
    def forward(input: Tensor, weight: Tensor, bias: Tensor, shape: Sequence[int], eps: float) -> Tensor:
        return torch.nn.functional.layer_norm(input, shape, weight, bias, eps)

    apply = forward


# Rotary position embedding.


def _quarter_turn(values: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    if interleaved:
        return torch.stack([-values[..., 1::2], values[..., ::2]], -1).flatten(-2)
    first, second = values.chunk(2, -1)
    return torch.cat([-second, first], -1)


@kernel
def _rotate(source: Tensor, angles: Tensor, interleaved: bool, backward: bool, out: Tensor) -> None:
    angles = angles[: len(source)]
    width = angles.shape[-1]
    values = source[..., :width].float()
    if backward:
        turned = -_quarter_turn(values * angles.sin(), interleaved)
    else:
        turned = _quarter_turn(values, interleaved) * angles.sin()
    out[..., :width] = values * angles.cos() + turned
    out[..., width:] = source[..., width:]


def _rope(
    source: Tensor,
    angles: Tensor,
    start_positions: Tensor | None,
    layout: Any,
    interleaved: bool,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
    *,
    backward: bool,
) -> Tensor:
    """`cu_seqlens` is used only for packed sequences, and `cp_rank` only with context parallelism."""
    refuse_unless(layout.name in ("NVTE_SBHD", "NVTE_BSHD"), f"RoPE in the format {layout.name}")
    refuse_unless(start_positions is None, "RoPE with start positions")
    require_for_values(cp_size == 1, "RoPE with context parallelism")
    if angles.dtype != torch.float32 or angles.shape[1:3] != (1, 1):
        raise RuntimeError("RoPE expects fp32 angles of the shape [positions, 1, 1, width]")
    out = source.new_empty(source.shape)
    sequence_axis = 0 if layout.name == "NVTE_SBHD" else 1
    _rotate(source.transpose(0, sequence_axis), angles, interleaved, backward, out.transpose(0, sequence_axis))
    return out


def fused_rope_forward(source: Tensor, angles: Tensor, *options: Any) -> Tensor:
    refuse_unless(len(options) == 6, f"fused_rope_forward with {len(options) + 2} arguments")
    return _rope(source, angles, *options, backward=False)


def fused_rope_backward(gradient: Tensor, angles: Tensor, *options: Any) -> Tensor:
    if len(options) == 5:  # early releases have no start positions here
        options = (None, *options)
    refuse_unless(len(options) == 6, f"fused_rope_backward with {len(options) + 2} arguments")
    return _rope(gradient, angles, *options, backward=True)


# Twins of Triton SwiGLU kernels: SiLU(gate) * up, times an optional weight for each row, in fp32.


def _matrix(launch: Launch, name: str, halves: int) -> Tensor:
    return launch.view(f"{name}_ptr", (launch["n_rows"], halves * launch["n_cols"]), f"{name}_row_stride", 1)


def _column(launch: Launch, name: str) -> Tensor:
    return launch.view(f"{name}_ptr", (launch["n_rows"], 1), 1, 1)


def _inputs(launch: Launch) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = _matrix(launch, "x", halves=2).float().chunk(2, 1)
    return gate, up, gate.sigmoid()


def _swiglu(launch: Launch) -> None:
    gate, up, sigmoid = _inputs(launch)
    result = gate * sigmoid * up
    if launch["WEIGHTED"]:
        result *= _column(launch, "w").float()
    _matrix(launch, "out", halves=1).copy_(result)


def _swiglu_backward(launch: Launch) -> None:
    gate, up, sigmoid = _inputs(launch)
    gradient = _matrix(launch, "grad", halves=1).float()
    if launch["WEIGHTED"]:
        _column(launch, "dw").copy_((gate * sigmoid * up * gradient).double().sum(1, keepdim=True))
        gradient = gradient * _column(launch, "w").float()
    gate_gradient, up_gradient = _matrix(launch, "dx", halves=2).chunk(2, 1)
    gate_gradient.copy_(gradient * sigmoid * (1 + gate * (1 - sigmoid)) * up)
    up_gradient.copy_(gradient * (gate * sigmoid))


TWINS = {"fused_swiglu_triton._fwd_kernel_mr": _swiglu, "fused_swiglu_triton._bwd_kernel_mr": _swiglu_backward}
