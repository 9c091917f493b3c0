"""Kernels that can be traced but not computed. Each allocates what the real one does, and writes nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from reftrain.emulator.kernels.quantization import create, operand

StandIns = dict[str, Callable[..., Any]]

_ACTIVATIONS = ("gelu", "qgelu", "relu", "srelu", "silu")
_GATED_ACTIVATIONS = ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "clamped_swiglu")
# These only write into tensors that Python made.
_IN_PLACE = """
    multi_tensor_compute_scale_inv_e8m0
    mxfp8_scaling_compute_partial_amax mxfp8_scaling_partial_cast multi_tensor_adam_fp8 multi_tensor_adam_capturable
    multi_tensor_adam_capturable_master multi_tensor_sgd nvfp4_compute_global_scale nvfp4_2d_scale_transpose
    nvfp4_2d_multi_tensor_transpose nvfp4_multi_tensor_2d_partial_cast nvfp4_multi_tensor_compute_partial_amax
    nvfp4_multi_tensor_fused_scale
"""


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _like_first(first: Tensor, *args: object) -> Tensor:
    return first.new_empty(first.shape)


def _activation(input: Tensor, quantizer: Any, *settings: object) -> Any:
    return create(quantizer, input.shape, input.dtype, input.device)


def _gated_activation(input: Tensor, quantizer: Any, *settings: object) -> Any:
    return create(quantizer, (*input.shape[:-1], input.shape[-1] // 2), input.dtype, input.device)


def _activation_gradient(gradient: Tensor, input: Tensor, quantizer: Any, *settings: object) -> Any:
    return _activation(input, quantizer)


def nvfp4_data_transpose(input: Tensor, out: Tensor | None = None) -> Tensor:
    return input.new_empty((2 * input.shape[1], input.shape[0] // 2)) if out is None else out


def rmsnorm_bwd_add(dz: Tensor, x: Tensor, add: Tensor, rsigma: Tensor, gamma: Tensor, *settings: object) -> list[Any]:
    return [_like_first(operand(x).data), _like_first(gamma)]


def fa_prepare_fwd(query: Tensor) -> Tensor:
    """Packed q, k and v, with the batch first."""
    length, batch, *rest = query.shape
    return query.new_empty((3, batch, length, *rest))


def fa_prepare_bwd(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, length, heads, width = q.shape
    return q.new_empty((length, batch, heads, 3 * width))


_NAMED_AS_THEY_ARE = (
    nvfp4_data_transpose,
    rmsnorm_bwd_add,
    fa_prepare_fwd,
    fa_prepare_bwd,
)
TRANSFORMER_ENGINE: StandIns = {
    **{stand_in.__name__: stand_in for stand_in in _NAMED_AS_THEY_ARE},
    **dict.fromkeys(_IN_PLACE.split(), _nothing),
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(_GATED_ACTIVATIONS, _gated_activation),
    **{f"d{name}": _activation_gradient for name in (*_ACTIVATIONS, *_GATED_ACTIVATIONS[:-1])},
    "clamped_dswiglu": _activation_gradient,
}
