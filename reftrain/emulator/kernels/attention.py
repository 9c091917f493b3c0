"""Attention: cuDNN's fused kernels for whole sequences, and the two other kinds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from packaging.version import Version
from torch import Tensor

from reftrain.emulator import enums
from reftrain.emulator.device import MEMORY
from reftrain.emulator.kernels.base import Arguments, float_type, kernel, require_for_values, round_up
from reftrain.emulator.refusal import refuse_unless

# The arguments are positional, and most releases add some. These are the newest lists; see `_bind`.
_FORWARD = """
    max_seqlen_q max_seqlen_kv is_training scale dropout set_zero layout o_format qkv_scale_format bias_type mask_type
    softmax_type window bottom_right_diagonal cu_seqlens_q cu_seqlens_kv q k v fake_dtype cu_seqlens_q_padded
    cu_seqlens_kv_padded page_table_k page_table_v s_quantizer o_quantizer bias softmax_offset generator
    draws_per_thread return_max_logit cuda_graph
"""
_BACKWARD = """
    max_seqlen_q max_seqlen_kv scale dropout set_zero layout o_format do_format gradient_layout qkv_scale_format
    do_scale_format bias_type mask_type softmax_type window bottom_right_diagonal deterministic cu_seqlens_q
    cu_seqlens_kv q k v o do fake_dtype gradient_dtype saved cu_seqlens_q_padded cu_seqlens_kv_padded s_quantizer
    dp_quantizer dqkv_quantizer cuda_graph
"""
# Older releases stop sooner.
_QUESTION = """
    is_training qkv_dtype kv_dtype layout bias_type mask_type softmax_type dropout heads groups max_seqlen_q
    max_seqlen_kv head_dim_qk head_dim_v window_left window_right return_max_logit cuda_graph deterministic
"""
_FORMATS = {"o_format", "do_format", "gradient_layout", "qkv_scale_format", "do_scale_format"}
# What each generation of releases lacks, from the newest to 2.8.
_ABSENT = (
    {"gradient_dtype"},
    _FORMATS,
    _FORMATS | {"bottom_right_diagonal"},
    _FORMATS | {"bottom_right_diagonal", "cuda_graph"},
    _FORMATS | {"bottom_right_diagonal", "cuda_graph", "return_max_logit"},
)
_MASKS = ("NVTE_NO_MASK", "NVTE_CAUSAL_MASK", "NVTE_CAUSAL_BOTTOM_RIGHT_MASK")


def _bind(function: str, newest: str, values: Sequence[Any]) -> Arguments:
    generations = [[name for name in newest.split() if name not in absent] for absent in _ABSENT]
    by_count = {len(names): names for names in generations}
    refuse_unless(len(values) in by_count, f"{function} with {len(values)} arguments")
    return Arguments(function, dict(zip(by_count[len(values)], values, strict=True)))


class _Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: tuple[Tensor, Tensor]
    batch_first: bool
    scale: float
    dropout: float
    # How far back and ahead a query sees, or -1 for no limit.
    window: tuple[int, int]
    # Whether the last query faces the last key. Otherwise the first faces the first.
    aligned_at_end: bool

    def by_head(self, tensor: Tensor) -> Tensor:
        """A view as [batch, heads, sequence, width]."""
        return tensor.transpose(1, 2) if self.batch_first else tensor.permute(1, 2, 0, 3)

    def operands(self) -> list[Tensor]:
        """q, k and v by head, with each group's k and v repeated for its heads."""
        tensors = [self.by_head(tensor).double() for tensor in (self.q, self.k, self.v)]
        batch, heads = tensors[0].shape[:2]
        for starts, tensor in zip(self.cu_seqlens, tensors, strict=False):
            length = tensor.shape[2]
            whole = starts.tolist() == list(range(0, (batch + 1) * length, length))
            refuse_unless(whole, "attention over sequences of different lengths")
        return [tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in tensors]

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        back, ahead = self.window
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
        diagonal = k.shape[2] - q.shape[2] if self.aligned_at_end else 0
        if back >= 0:
            visible.triu_(diagonal - back)
        if ahead >= 0:
            visible.tril_(diagonal + ahead)
        refuse_unless(visible.any(1).all(), "attention in which a query sees no key")
        return (q @ k.mT * self.scale).masked_fill_(~visible, -math.inf)

    def dropout_factors(self, like: Tensor, random_state: Tensor) -> Tensor | float:
        if not self.dropout:
            return 1.0
        generator = torch.Generator().manual_seed(int(random_state[0]))
        return (torch.rand(like.shape, generator=generator) >= self.dropout).double() / (1 - self.dropout)


def _read(arguments: Arguments, *, is_training: bool) -> _Attention:
    """What the forward and the backward pass have in common."""
    layout = arguments["layout"].name
    orders = {part[:2] for part in layout.split("_")[1:]}
    refuse_unless(orders in ({"SB"}, {"BS"}), f"attention in the layout {layout}")
    order = orders.pop()
    mask = arguments["mask_type"].name
    require_for_values(mask in _MASKS, f"attention with {mask}")
    bias, softmax = arguments["bias_type"].name, arguments["softmax_type"].name
    refuse_unless(bias == "NVTE_NO_BIAS", f"attention with {bias}")
    require_for_values(softmax == "NVTE_VANILLA_SOFTMAX", f"attention with {softmax}")
    for name in ("o_format", "do_format"):
        refuse_unless(
            name not in arguments or arguments[name].name == f"NVTE_{order}HD", f"attention with another {name}"
        )
    arguments.require_off("s_quantizer", "cuda_graph")
    # These are for FP8 attention or packed sequences.
    arguments.ignore("qkv_scale_format", "do_scale_format", "set_zero", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")

    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    dtypes = {q.dtype, k.dtype, v.dtype, arguments["fake_dtype"]}
    refuse_unless(dtypes in ({torch.bfloat16}, {torch.float16}, {torch.float32}), f"fused attention in {dtypes}")
    sequence_axis = order.index("S")
    lengths = (q.shape[sequence_axis], k.shape[sequence_axis])
    stated = (arguments["max_seqlen_q"], arguments["max_seqlen_kv"])
    require_for_values(lengths == stated, f"attention over {lengths} queries and keys, which are said to be {stated}")
    aligned_at_end = arguments.get("bottom_right_diagonal", "BOTTOM_RIGHT" in mask)

    back, ahead = arguments["window"]
    window = (back, ahead if mask == "NVTE_NO_MASK" else 0)
    cu_seqlens = (arguments["cu_seqlens_q"], arguments["cu_seqlens_kv"])
    dropout = arguments["dropout"] * is_training
    return _Attention(q, k, v, cu_seqlens, order == "BS", arguments["scale"], dropout, window, aligned_at_end)


@kernel
def _attend(attention: _Attention, random_state: Tensor, out: Tensor, log_sums: Tensor) -> None:
    q, k, v = attention.operands()
    scores = attention.scores(q, k)
    log_sums.copy_(scores.logsumexp(-1, keepdim=True))
    weights = scores.softmax(-1) * attention.dropout_factors(scores, random_state)
    attention.by_head(out).copy_(weights @ v)


@kernel
def _attend_backward(
    attention: _Attention, out: Tensor, gradient: Tensor, saved: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    """From the saved output and sums, as cuDNN works, so that damage to them shows."""
    q, k, v = attention.operands()
    log_sums, random_state = saved
    shape = (*attention.q.shape[:-1], v.shape[-1])
    out, gradient = (attention.by_head(tensor.reshape(shape)).double() for tensor in (out, gradient))
    weights = (attention.scores(q, k) - log_sums).exp()
    factors = attention.dropout_factors(weights, random_state)
    score_gradient = weights * (gradient @ v.mT * factors - (gradient * out).sum(-1, keepdim=True)) * attention.scale
    per_head = (score_gradient @ k, score_gradient.mT @ q, (weights * factors).mT @ gradient)
    for result, values in zip(results, per_head, strict=True):
        by_group = attention.by_head(result)
        by_group.copy_(values.unflatten(1, (by_group.shape[1], -1)).sum(2))


def fused_attn_fwd(*values: Any) -> list[Tensor]:
    arguments = _bind("fused_attn_fwd", _FORWARD, values)
    attention = _read(arguments, is_training=arguments["is_training"])
    arguments.require_off("page_table_k", "page_table_v", "o_quantizer", "bias", "generator")
    with_maxima = arguments.get("return_max_logit")
    require_for_values(not with_maxima, "fused_attn_fwd with return_max_logit")
    offsets = arguments["softmax_offset"]
    require_for_values(offsets is None, "fused_attn_fwd with softmax_offset")
    arguments.ignore("draws_per_thread")
    arguments.finish()
    q = attention.q
    out = q.new_empty((*q.shape[:-1], attention.v.shape[-1]))
    log_sums = q.new_empty((*attention.by_head(q).shape[:-1], 1), dtype=torch.float32)
    random_state = q.new_empty(2, dtype=torch.int64).random_()
    _attend(attention, random_state, out, log_sums)
    maxima = [torch.empty_like(log_sums)] if with_maxima else []
    return [out, log_sums, *maxima, random_state, *([] if offsets is None else [offsets])]


def _packed_like(tensors: list[Tensor], layout: str) -> list[Tensor]:
    """Gradients share allocations as the layout says: in NVTE_SBHD_SB2HD, those of k and v lie in one."""
    results: list[Tensor] = []
    for part in layout.split("_")[1:]:
        like = tensors[len(results)]
        axis = next((position for position, letter in enumerate(part) if letter.isdigit()), None)
        if axis is None:
            results.append(like.new_empty(like.shape))
        else:
            results += like.new_empty((*like.shape[:axis], int(part[axis]), *like.shape[axis:])).unbind(axis)
    return results


def fused_attn_bwd(*values: Any) -> list[Tensor | None]:
    arguments = _bind("fused_attn_bwd", _BACKWARD, values)
    attention = _read(arguments, is_training=True)
    arguments.require_off("dp_quantizer", "dqkv_quantizer")
    deterministic = arguments["deterministic"]  # our values always are
    if "gradient_dtype" in arguments:
        refuse_unless(
            float_type(arguments["gradient_dtype"]) == attention.q.dtype, "attention's gradient in another dtype"
        )
    layout = arguments["gradient_layout" if "gradient_layout" in arguments else "layout"].name
    refuse_unless(layout[:7] == arguments["layout"].name[:7], f"attention's gradient in the layout {layout}")
    out, gradient, saved = arguments["o"], arguments["do"], arguments["saved"]
    arguments.finish()
    results = _packed_like([attention.q, attention.k, attention.v], layout)
    if MEMORY.tracing:
        q, k, v = map(attention.by_head, (attention.q, attention.k, attention.v))
        _cudnn_workspace(q, k, v, deterministic)
    _attend_backward(attention, out, gradient, saved, results)
    return [*results, None, torch.empty_like(saved[2]) if saved[2:] else None]


def _cudnn_workspace(q: Tensor, k: Tensor, v: Tensor, deterministic: bool) -> None:
    """Of the backward pass, as in cuDNN's frontend. Tensors are [batch, heads, sequence, width]."""
    batch, heads, queries, _ = q.shape
    size = 4 * batch * heads * queries  # a sum for each row of the softmax
    if k.shape[1] != heads:  # each head has its own gradients of k and v, until they are added up
        size += (k.nbytes + v.nbytes) * (heads // k.shape[1])
    if not deterministic:  # blocks add to the queries' gradient in fp32, in any order
        size += 4 * q.numel()
    else:  # the gradient of every score is written out
        size += 2 * batch * heads * round_up(queries, 64) * round_up(k.shape[2], 64)
    if deterministic and (torch.cuda.get_device_capability() > (9, 0) or _is_recent()):
        attention_workspace_at_most(q, size)
    else:
        q.new_empty(size, dtype=torch.uint8)


def attention_workspace_at_most(like: Tensor, size: int) -> None:
    """From 9.25 on, cuDNN can be deterministic without the scores' gradient. On Blackwell we do not know its need."""
    like.new_empty(size, dtype=torch.uint8)


def _is_recent() -> bool:
    """Whether Transformer Engine can use what cuDNN 9.23 and 9.25 added."""
    return Version(metadata.version("transformer-engine")).release >= (2, 18)


def _has_fused_kernel(question: Any) -> bool:
    """Transformer Engine's rules for whole sequences in 16 bits, with as new a cuDNN as that release can use."""
    widths: tuple[int, int] = (question.head_dim_qk, question.head_dim_v)
    major = torch.cuda.get_device_capability()[0]
    if any(width % 8 for width in widths):
        return False
    if not question.is_training:
        return True
    if major >= 10 and question.deterministic and question.dropout:
        return False
    if max(widths) <= 128:
        return True
    if widths == (192, 128):
        return major >= 9
    if major == 9:
        return max(widths) <= 256 and (widths[0] == widths[1] or min(widths) < 128)
    is_plain = not question.dropout and question.softmax_type.name == "NVTE_VANILLA_SOFTMAX"
    return major == 10 and widths == (256, 256) and is_plain and _is_recent()


def get_fused_attn_backend(*values: Any) -> Any:
    """With values, cuDNN takes all but fp32. What is not emulated is refused later, so no other backend hides it."""
    backends = enums.named("NVTE_Fused_Attn_Backend")
    in_one_object = len(values) == 1  # the newest releases, which also want a reason
    named = {"deterministic": False} | dict(zip(_QUESTION.split(), values, strict=False))
    question = values[0] if in_one_object else SimpleNamespace(**named)
    is_fused = question.qkv_dtype.name != "kFloat32" and (not MEMORY.tracing or _has_fused_kernel(question))
    backend = backends.NVTE_F16_arbitrary_seqlen if is_fused else backends.NVTE_No_Backend
    return (backend, "" if is_fused else "cuDNN has no kernel for it") if in_one_object else backend


class _TorchAdmittingFp32:
    """FusedAttention asserts that its inputs are in torch.float16 or torch.bfloat16."""

    float16 = torch.float32

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def allow_context_parallelism_in_fp32(backends: Any) -> None:
    """It needs a fused kernel, and no GPU has one for fp32. But only fp32 tells a small fault from rounding."""
    choose, attend = backends.dpa_utils.get_attention_backend, backends.FusedAttention.forward

    def get_attention_backend(question: Any) -> Any:
        needs_ours = question.context_parallel and question.qkv_dtype == torch.float32
        return choose(replace(question, qkv_dtype=torch.bfloat16) if needs_ours else question)

    def forward(module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(backends, "torch", _TorchAdmittingFp32() if query.dtype == torch.float32 else torch):
            return attend(module, query, *args, **kwargs)

    backends.dpa_utils.get_attention_backend, backends.FusedAttention.forward = get_attention_backend, forward


# FlashAttention 2, for traces only. Tensors are [batch, sequence, heads, width].

FLASH_VERSION = "2.7.4"


def _flash_attn_forward(q: Tensor, k: Tensor, v: Tensor, *args: object, **kwargs: object) -> tuple[Any, ...]:
    batch, length, heads, _ = q.shape
    log_sums = q.new_empty((batch, heads, length), dtype=torch.float32)
    return q.new_empty(q.shape), log_sums, None, q.new_empty(2, dtype=torch.int64)


def _flash_attn_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *args: object, deterministic: bool = False, **kwargs: object
) -> Tensor:
    """The temporaries of its `mha_bwd`. To be deterministic, it keeps a sum of q's gradient for each block at work."""
    batch, length, heads, width = q.shape
    length, width = round_up(length, 128), round_up(width, 32) if width <= 192 else 256
    sums = (
        math.ceil(torch.cuda.get_device_properties(0).multi_processor_count / (batch * heads)) if deterministic else 1
    )
    shapes = [(batch, heads, length), (sums, batch, length, heads, width)]
    temporaries = [q.new_empty(shape, dtype=torch.float32) for shape in shapes]
    if k.shape[2] != heads:
        temporaries += [like.new_empty((*like.shape[:2], heads, like.shape[3])) for like in (k, v)]
    return temporaries[0]


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, deterministic: bool) -> Tensor:
        out, log_sums, _, random_state = _flash_attn_forward(q, k, v)
        context.deterministic = deterministic
        context.save_for_backward(q, k, v, out, log_sums, random_state)
        return out.view(out.shape)  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors[:3]
        results = tuple(map(torch.empty_like, inputs))
        _flash_attn_backward(gradient, *inputs, deterministic=context.deterministic)
        return *results, None


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, *args: object, deterministic: bool = False, **kwargs: object
) -> Any:
    return _FlashAttention.apply(q, k, v, deterministic)


FLASH_INTERFACE = {
    function.__name__: function for function in (flash_attn_func, _flash_attn_forward, _flash_attn_backward)
}


# The softmax of unfused attention. Old releases fall back to it on Blackwell in deterministic mode.

_MASKED = -10000.0  # the real kernel's value for a masked score


@kernel
def _softmax(scores: Tensor, mask: Tensor | None, scale: float, causal: bool, out: Tensor) -> None:
    queries, keys = scores.shape[-2:]
    masked = scores.double() * scale
    if mask is not None:
        masked.masked_fill_(mask, _MASKED)
    if causal:
        masked.masked_fill_(torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1), -math.inf)
    attends_to_something = masked.amax(-1, keepdim=True) != _MASKED
    out.copy_(masked.softmax(-1) * attends_to_something)


@kernel
def _softmax_gradient(gradient: Tensor, probabilities: Tensor, scale: float) -> None:
    weighted = gradient.double() * probabilities.double()
    gradient.copy_(scale * (weighted - probabilities.double() * weighted.sum(-1, keepdim=True)))


def _masked_softmax(scores: Tensor, mask: Tensor | None, scale: float | Tensor, *, causal: bool = False) -> Tensor:
    refuse_unless(scores.element_size() == 2, f"a fused softmax of {scores.dtype}")
    if mask is not None:
        refuse_unless(scores.dim() == mask.dim() == 4, "a masked softmax of other than four dimensions")
        refuse_unless(mask.dtype == torch.bool, f"a softmax with a mask of {mask.dtype}")
        mask = mask.contiguous()
    scores = scores.contiguous()
    probabilities = torch.empty_like(scores)
    _softmax(scores, mask, float(scale), causal, probabilities)
    return probabilities


def _unmasked_softmax(scores: Tensor, scale: float | Tensor) -> Tensor:
    return _masked_softmax(scores, None, scale)


def _causal_softmax(scores: Tensor, scale: float | Tensor) -> Tensor:
    return _masked_softmax(scores, None, scale, causal=True)


def _softmax_backward(gradient: Tensor, probabilities: Tensor, scale: float | Tensor) -> Tensor:
    """It overwrites the gradient that it is given, as the real kernel does."""
    gradient = gradient.contiguous()
    _softmax_gradient(gradient, probabilities.contiguous(), float(scale))
    return gradient


def _engines_softmax_backward(
    gradient: Tensor, probabilities: Tensor, scale: float | Tensor, overwrite_output_grads: bool = False
) -> Tensor:
    """Recent releases call it from an operator of torch's, which may not overwrite its input."""
    in_operator = hasattr(torch.ops.te_softmax, "scaled_softmax_bwd") and not overwrite_output_grads
    return _softmax_backward(gradient.clone() if in_operator else gradient, probabilities, scale)


def _rows_in_a_block(queries: int, keys: int, batch: int, heads: int) -> int:
    """Four warps of 32 threads, which take one row each, or two short ones."""
    padded = 1 << (keys - 1).bit_length()
    return 128 // min(padded, 32) * (2 if padded <= 128 else 1)


_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "scaled_softmax": _unmasked_softmax,
    "scaled_masked_softmax": _masked_softmax,
    "scaled_upper_triang_masked_softmax": _causal_softmax,
    "scaled_aligned_causal_masked_softmax": _causal_softmax,
}
SOFTMAXES: dict[str, Callable[..., Tensor]] = {
    **{f"{name}_forward": forward for name, forward in _FORWARDS.items()},
    **{f"{name}_backward": _engines_softmax_backward for name in _FORWARDS},
}
# Apex has a module for each.
APEX_SOFTMAXES: dict[str, dict[str, Callable[..., Any]]] = {
    f"{name}_cuda": {"forward": forward, "backward": _softmax_backward, "get_batch_per_block": _rows_in_a_block}
    for name, forward in _FORWARDS.items()
}
