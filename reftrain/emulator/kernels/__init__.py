"""Stand-ins for compiled kernels, under the names and with the arguments of the real ones.

A stand-in checks its arguments and allocates its outputs in sight of the meter. The arithmetic is in functions
marked `@kernel`, which only write into those outputs. None of this needs the emulator to be installed.
"""

from collections.abc import Callable
from typing import Any

from reftrain.emulator.kernels import (
    attention,
    gemm,
    layers,
    optimizer,
    permutation,
    quantization,
    recipes,
    router,
)


def _by_name(*stand_ins: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {stand_in.__name__: stand_in for stand_in in stand_ins}


TRANSFORMER_ENGINE: dict[str, Callable[..., Any]] = _by_name(
    attention.fused_attn_bwd,
    attention.fused_attn_fwd,
    attention.get_fused_attn_backend,
    gemm.generic_gemm,
    gemm.te_general_grouped_gemm,
    layers.layernorm_bwd,
    layers.layernorm_fwd,
    layers.rmsnorm_bwd,
    layers.rmsnorm_fwd,
    optimizer.multi_tensor_adam,
    optimizer.multi_tensor_adam_param_remainder,
    optimizer.multi_tensor_l2norm,
    optimizer.multi_tensor_scale,
    optimizer.multi_tensor_scale_tensor,
    permutation.fused_multi_row_padding,
    permutation.fused_multi_row_unpadding,
    quantization.bgrad_quantize,
    quantization.create_empty_quantized_tensor,
    quantization.dequantize,
    quantization.multi_tensor_quantize,
    quantization.quantize,
    quantization.split_quantize,
    recipes.compute_amax,
    recipes.fp8_block_scaling_compute_partial_amax,
    recipes.fp8_block_scaling_partial_cast,
    recipes.fp8_transpose,
    recipes.fused_amax_and_scale_update_after_reduction,
    recipes.multi_tensor_compute_scale_and_scale_inv,
    recipes.swap_first_dims,
    layers.fused_rope_backward,
    layers.fused_rope_forward,
    router.fused_moe_aux_loss_bwd,
    router.fused_moe_aux_loss_fwd,
    router.fused_score_for_moe_aux_loss_bwd,
    router.fused_score_for_moe_aux_loss_fwd,
    router.fused_topk_with_score_function_bwd,
    router.fused_topk_with_score_function_fwd,
    router.get_moe_aux_loss_workspace_config,
) | {
    **attention.SOFTMAXES,
    "fused_moe_aux_loss_fwd_graph_safe": router.fused_moe_aux_loss_fwd,
    "get_cublasLt_version": lambda: 130000,
    "get_cudnn_version": lambda: 91200,
    "get_num_cublas_streams": lambda: 4,
}

APEX_WEIGHT_GRADIENT = _by_name(gemm.wgrad_gemm_accum_fp16, gemm.wgrad_gemm_accum_fp32)
