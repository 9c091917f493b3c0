"""The inputs on which each of the emulator's stand-ins is compared with the real kernel."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from reftrain.conformance import recipe_cases
from reftrain.emulator import kernels
from reftrain.emulator.kernels import twins

BF16, FP32 = torch.bfloat16, torch.float32
# The largest error, as a share of the largest value: one step of bf16, and a sum's rounding in fp32.
TOLERANCES = {BF16: 2.0**-7, FP32: 1e-5}
# cuDNN rounds attention's weights and their gradients to bf16 before it multiplies them.
ATTENTION_TOLERANCES = {BF16: 2.0**-6, FP32: 1e-4}
# cuBLAS rounds both fp32 operands to TF32, which has ten bits.
TF32_TOLERANCES = {FP32: 2.0**-9}
EXACT = {BF16: 0.0, FP32: 0.0}
CHUNK = 65536
GROUPS = [64, 0, 32, 160]

Results = dict[str, Tensor]


def _on_host(stand_in: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a stand-in on host copies with the same strides, and bring back what it wrote and returned."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return copies[id(tensor)][1].copy_(tensor)

    def to_gpu(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda").copy_(tensor)

    args, kwargs = tree_map_only(Tensor, to_host, (args, kwargs))
    result = stand_in(*args, **kwargs)
    for original, copy in copies.values():
        original.data.copy_(copy)  # a kernel does not move the version counter
    return tree_map_only(Tensor, to_gpu, result)


class _Twin:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(_on_host, partial(twins.launch_triton, self._kernel, grid, None))


class Side:
    """The real kernels or the stand-ins."""

    def __init__(self, *, emulated: bool) -> None:
        importlib.import_module("transformer_engine.pytorch")
        self.emulated = emulated
        self.tex: Any = importlib.import_module("transformer_engine_torch")
        if emulated:
            stand_ins = {name: partial(_on_host, function) for name, function in kernels.TRANSFORMER_ENGINE.items()}
            self.tex = SimpleNamespace(DType=self.tex.DType, **stand_ins)

    @contextmanager
    def module(self, name: str) -> Iterator[ModuleType]:
        """One of the library's modules, calling this side's kernels."""
        module = importlib.import_module(name)
        twinned = {key.partition(".")[2] for key in twins.TWINS}
        with ExitStack() as patches:
            for attribute, value in list(vars(module).items()):
                if attribute == "tex":
                    patches.enter_context(mock.patch.object(module, attribute, self.tex))
                elif self.emulated and (attribute in twinned or attribute.endswith("_kernel")):
                    patches.enter_context(mock.patch.object(module, attribute, _Twin(value)))
            yield module


def _random(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape).to("cuda", dtype)


def _flag() -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device="cuda")


def _workspace() -> Tensor:
    return torch.zeros(32 * 2**20 + 1024, dtype=torch.uint8, device="cuda")


def _te_dtype(side: Side, dtype: torch.dtype) -> Any:
    return side.tex.DType.kFloat32 if dtype == FP32 else side.tex.DType.kBFloat16


def _operands(layout: str, rows: int, dtype: torch.dtype = BF16) -> tuple[Tensor, Tensor]:
    """Of a layer from 160 to 96 features: TN is its forward pass, NN its input's gradient, NT its weight's."""
    shapes = {"TN": [(96, 160), (rows, 160)], "NN": [(96, 160), (rows, 96)], "NT": [(rows, 160), (rows, 96)]}
    a, b = (_random(*shape, dtype=dtype) for shape in shapes[layout])
    return a, b


def gemm(side: Side, layout: str, *, bias: bool = False, accumulate: bool = False, dtype: Any = BF16) -> Results:
    a, b = _operands(layout, 128, dtype)
    out = _random(96, 160, dtype=FP32) if accumulate else None
    out_dtype = _te_dtype(side, FP32 if accumulate else dtype)
    workspace = _workspace()
    out, bias_gradient, _, _ = side.tex.generic_gemm(
        *(a, layout[0] == "T", b, layout[1] == "T", out, None, out_dtype),
        *(_random(96) if bias else None, _te_dtype(side, BF16), False, None, layout != "TN"),
        *(workspace, len(workspace), accumulate, False),
    )
    return {"out": out} | ({} if bias_gradient is None else {"bias gradient": bias_gradient})


def grouped_gemm(side: Side, layout: str, *, accumulate: bool = False) -> Results:
    a_list, b_list = zip(*(_operands(layout, rows) for rows in GROUPS), strict=True)
    if layout == "NT":
        outs = [_random(96, 160, dtype=FP32 if accumulate else BF16) for _ in GROUPS]
    else:
        outs = [_random(sum(GROUPS), 96 if layout == "TN" else 160)]
    nothing = [torch.empty(0, device="cuda") for _ in GROUPS]
    workspaces = [_workspace() for _ in range(4)]
    side.tex.te_general_grouped_gemm(
        *(list(a_list), layout[0] == "T", list(b_list), layout[1] == "T", outs, _te_dtype(side, outs[0].dtype), GROUPS),
        *(nothing, _te_dtype(side, BF16), layout != "NT", nothing, layout != "TN"),
        *(workspaces, len(workspaces[0]), accumulate, False, 0),
    )
    return {"outs": torch.stack(outs)}


def apex_weight_gradient(side: Side) -> Results:
    apex = pytest.importorskip("fused_weight_gradient_mlp_cuda")
    name = "wgrad_gemm_accum_fp32"
    function = partial(_on_host, kernels.APEX_WEIGHT_GRADIENT[name]) if side.emulated else getattr(apex, name)
    gradient = _random(96, 160, dtype=FP32)
    function(*_operands("NT", 128), gradient)
    return {"gradient": gradient}


def norm(side: Side, kind: str, *, zero_centered: bool = False) -> Results:
    x, weight, bias, gradient = _random(96, 128) + 1, _random(128), _random(128), _random(96, 128)
    options = (1e-2, None, None, _te_dtype(side, BF16), 0, zero_centered)
    if kind == "rms":
        out, _, inverse_deviation = side.tex.rmsnorm_fwd(x, weight, *options)
        gradients = side.tex.rmsnorm_bwd(gradient, x, inverse_deviation, weight, 0, zero_centered)
    else:
        out, mean, inverse_deviation = side.tex.layernorm_fwd(x, weight, bias, *options)
        gradients = side.tex.layernorm_bwd(gradient, x, mean, inverse_deviation, weight, 0, zero_centered)
    named = dict(zip(("dx", "dweight", "dbias"), gradients, strict=False))
    return {"out": out, "inverse deviation": inverse_deviation} | named


def rope(side: Side, layout: str, *, interleaved: bool = False, width: int = 64) -> Results:
    source = _random(24, 3, 4, 128)[..., :64]  # a view, as q is of QKV's output
    angles = _random(32, 1, 1, width, dtype=FP32)
    with side.module("transformer_engine.pytorch.attention.rope") as module:
        source.requires_grad_()
        out = module.apply_rotary_pos_emb(source, angles, tensor_format=layout, interleaved=interleaved, fused=True)
        (gradient,) = torch.autograd.grad(out, source, _random(*out.shape))
    return {"out": out.detach(), "gradient": gradient}


def masked_softmax(side: Side) -> Results:
    scores = _random(2, 4, 64, 64).requires_grad_()
    mask = torch.ones(1, 1, 64, 64, dtype=torch.bool, device=scores.device).triu(1)
    mask[..., 5, :] = True  # a row that attends to nothing
    with side.module("transformer_engine.pytorch.attention.dot_product_attention.softmax") as module:
        out = module.ScaledMaskedSoftmax.apply(scores, mask, 0.25)
        (gradient,) = torch.autograd.grad(out, scores, _random(*out.shape))
    return {"out": out.detach(), "gradient": gradient}


def maskless_softmax(side: Side, kind: str, *shape: int) -> Results:
    out = getattr(side.tex, f"{kind}_forward")(_random(*shape), 0.25)
    return {"out": out, "gradient": getattr(side.tex, f"{kind}_backward")(_random(*shape), out, 0.25)}


def attention(
    side: Side, layout: str, mask: str, window: tuple[int, int], *, groups: int = 2, queries: int = 128
) -> Results:
    length, batch = 128, 2
    leading = (length, batch) if layout.startswith("sb") else (batch, length)
    if layout == "sbh3d":
        q, k, v = _random(*leading, 4, 3, 64).unbind(3)
    else:
        q, k, v = (_random(*leading, heads, 64) for heads in (4, groups, groups))
    q = q[:queries]
    gradient = _random(*q.shape)
    samples = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    shared = (queries, length, samples * queries, samples * length, q, k, v)
    options = {"attn_scale": 0.1, "qkv_layout": layout, "attn_mask_type": mask, "window_size": window}
    with side.module("transformer_engine.pytorch.cpp_extensions.fused_attn") as module:
        backend = module.FusedAttnBackend["F16_arbitrary_seqlen"]
        out, saved = module.fused_attn_fwd(True, *shared, BF16, backend, **options)
        dq, dk, dv, *_ = module.fused_attn_bwd(
            *shared, out, gradient, BF16, _te_dtype(side, BF16), saved, backend, **options
        )
    return {"out": out, "log sums": saved[0], "dq": dq, "dk": dk, "dv": dv}


def adam(side: Side, *, decoupled: int = 1, masters: str = "") -> Results:
    sizes = (CHUNK + 77, 5)
    gradients, weights, first, second = ([_random(size, dtype=FP32) for size in sizes] for _ in range(4))
    lists = [gradients, weights, first, [moment.square() + 0.1 for moment in second]]
    step = side.tex.multi_tensor_adam
    if masters:
        lists = [gradients, [weight.bfloat16() for weight in weights], *lists[2:], weights]
    if masters == "remainders":
        lists[4] = [torch.randint(-(2**15), 2**15, (size,)).to("cuda", torch.int16) for size in sizes]
        step = side.tex.multi_tensor_adam_param_remainder
    step(CHUNK, _flag(), lists, 0.1, 0.9, 0.95, 1e-3, 3, decoupled, 1, 0.1)
    results = dict(zip(("weight", "first", "second", "master"), map(torch.cat, lists[1:]), strict=False))
    if masters == "remainders":
        results["master"] = ((results["weight"].view(torch.int16).int() << 16) + results["master"]).view(FP32)
    return results


def l2_norm(side: Side, *, per_tensor: bool) -> Results:
    tensors = [_random(size, dtype=FP32) for size in (CHUNK + 77, 5)]
    total, each = side.tex.multi_tensor_l2norm(CHUNK, _flag(), [tensors], per_tensor)
    return {"total": total, "each": each}


def scale(side: Side) -> Results:
    sources, outs = [_random(1000, dtype=FP32)], [_random(1000)]
    finite, overflowed = _flag(), _flag()
    side.tex.multi_tensor_scale(CHUNK, finite, [sources, outs], 0.3)
    infinite = [sources[0] / 0]
    side.tex.multi_tensor_scale(CHUNK, overflowed, [infinite, infinite], 0.3)
    return {"out": outs[0], "flags": torch.cat([finite, overflowed])}


def padding(side: Side) -> Results:
    rows, padded_rows = [5, 0, 32, 40], [32, 0, 32, 64]
    source, padded, unpadded = (_random(sum(sizes), 64) for sizes in (rows, padded_rows, rows))
    side.tex.fused_multi_row_padding(source, padded, rows, padded_rows)
    side.tex.fused_multi_row_unpadding(padded, unpadded, padded_rows, rows)
    return {"padded": padded, "unpadded": unpadded}


def bias_gradient(side: Side) -> Results:
    return {"sum": side.tex.bgrad_quantize(_random(96, 128), None)[0]}


def permutation(side: Side, tokens: int = 1100) -> Results:
    """More tokens than one block of the row map, and some routes of weight zero."""
    routed = (torch.rand(tokens, 6) < 0.4).cuda()
    weights = (torch.rand(tokens, 6) - 0.1).clamp(min=0).cuda().requires_grad_()
    source = _random(tokens, 96).requires_grad_()
    with side.module("transformer_engine.pytorch.triton.permutation"):
        module = importlib.import_module("transformer_engine.pytorch.permutation")
        rows, row_weights, row_map = module.moe_permute_with_probs(source, weights, routed, int(routed.sum()))
        out = module.moe_unpermute(rows, row_map, restore_shape=source.shape)
        incoming = [_random(*out.shape), _random(*row_weights.shape, dtype=FP32)]
        gradients = torch.autograd.grad([out, row_weights], [source, weights], incoming)
    results = {"rows": rows, "row weights": row_weights, "out": out, "dsource": gradients[0], "dweights": gradients[1]}
    return {name: tensor.detach() for name, tensor in results.items()}


def chunk_sort(side: Side) -> Results:
    sizes, order = torch.tensor([3, 0, 7, 2, 9, 4], device="cuda"), torch.tensor([0, 3, 1, 4, 2, 5], device="cuda")
    inputs = [_random(25, 96).requires_grad_(), _random(25, dtype=FP32).requires_grad_()]
    with side.module("transformer_engine.pytorch.triton.permutation"):
        module = importlib.import_module("transformer_engine.pytorch.permutation")
        outs = module.moe_sort_chunks_by_index_with_probs(*inputs, sizes, order)
        gradients = torch.autograd.grad(outs, inputs, [_random(25, 96), _random(25, dtype=FP32)])
    return {"rows": outs[0].detach(), "weights": outs[1].detach(), "drows": gradients[0], "dweights": gradients[1]}


def router(side: Side, function: str, topk: int, *, first: bool = False, grouped: bool = False) -> Results:
    """With `first`, the softmax comes before the choice."""
    logits = _random(50, 16, dtype=FP32).requires_grad_()
    bias = _random(16, dtype=FP32) / 4 if function == "sigmoid" else None
    groups = (4, 2) if grouped else (None, None)
    with side.module("transformer_engine.pytorch.router") as module:
        weights, chosen = module.fused_topk_with_score_function(logits, topk, first, *groups, 2.5, function, bias)
        counted, scores = module.fused_compute_score_for_moe_aux_loss(logits, 2, function)
        loss = module.fused_moe_aux_loss(scores, counted.sum(0), 50, 16, 2, 0.01)
        (gradient,) = torch.autograd.grad(weights, logits, _random(50, 16, dtype=FP32))
        (loss_gradient,) = torch.autograd.grad(loss, logits)
    results = {"weights": weights, "chosen": chosen, "counted": counted, "scores": scores, "loss": loss}
    return {name: tensor.detach() for name, tensor in results.items()} | {"dx": gradient, "loss's dx": loss_gradient}


def swiglu(side: Side) -> Results:
    name = pytest.importorskip("megatron.core.fusions.fused_swiglu_triton").__name__
    x, weights, gradient = _random(50, 192), _random(50, 1, dtype=FP32), _random(50, 96)
    with side.module(name) as module:
        forward, backward = module.swiglu_fwd_mr, module.swiglu_bwd_mr
        dx, dweights = backward(gradient, x, weights=weights)
        plain = {"out": forward(x), "dx": backward(gradient, x)}
        return plain | {"weighted out": forward(x, weights), "weighted dx": dx, "dweights": dweights}


def latent_rope(side: Side) -> Results:
    name = pytest.importorskip("megatron.core.fusions.fused_mla_yarn_rope_apply").__name__
    inputs = [_random(6, 2, heads, width, dtype=FP32).requires_grad_() for heads, width in ((4, 48), (4, 96), (1, 16))]
    q, kv, shared = inputs
    cos, sin = _random(2, 6, 1, 1, 16, dtype=FP32)
    with side.module(name) as module:
        turned = module.fused_apply_mla_rope_for_q(q.clone(), cos, sin, 32, 16)
        outs = [turned, *module.fused_apply_mla_rope_for_kv(kv, shared, cos, sin, 16, 32, 64)]
        gradients = torch.autograd.grad(outs, inputs, [_random(*out.shape, dtype=FP32) for out in outs])
    return dict(zip(("q", "k", "v", "dq", "dkv", "dshared"), map(Tensor.detach, (*outs, *gradients)), strict=True))


def cross_entropy(side: Side) -> Results:
    """Its kernels have no twins, and one computes in bf16."""
    logits, labels = _random(8, 2, 200).requires_grad_(), torch.randint(200, (8, 2)).cuda()
    with side.module("transformer_engine.pytorch.triton.cross_entropy"):
        module = importlib.import_module("transformer_engine.pytorch.cross_entropy")
        losses = module.parallel_cross_entropy(logits.clone(), labels)
        (gradient,) = torch.autograd.grad(losses, logits, _random(8, 2, dtype=FP32))
    return {"losses": losses.detach(), "gradient": gradient}


def mxfp8(side: Side, *, values: bool) -> Results:
    """Hopper allocates MXFP8 tensors as Blackwell does, and leaves them unwritten."""
    if values and torch.cuda.get_device_capability()[0] < 10:
        pytest.skip("needs a Blackwell GPU")
    module = importlib.import_module("transformer_engine.pytorch.tensor.mxfp8_tensor")
    quantize = kernels.TRANSFORMER_ENGINE["quantize"] if side.emulated else side.tex.quantize
    quantizer = module.MXFP8Quantizer(side.tex.DType.kFloat8E4M3, rowwise=True, columnwise=False)
    source = _random(96, 160, dtype=FP32)
    tensor = quantize(source, quantizer)
    results = {}
    for rowwise, columnwise in ((True, True), (False, True), (True, False)):
        quantizer.set_usage(rowwise=rowwise, columnwise=columnwise)
        quantize(source, quantizer, tensor, None)
        written = {"rowwise_data": (96, 160), "rowwise_scale_inv": (96, 5)}
        written |= {"columnwise_data": (96, 160), "columnwise_scale_inv": (3, 160)}
        for name, (rows, columns) in written.items():
            held = getattr(tensor, f"_{name}")
            if held is not None:
                compared = held[:rows, :columns].clone() if values else torch.zeros_like(held)
                results[f"{name} with {rowwise=}, {columnwise=}"] = compared
    return results


def of_a_recipe(side: Side, case: Callable[[Any], Results]) -> Results:
    """A quantized tensor cannot be copied to the host as it is, so these stand-ins work on the GPU."""
    return case(SimpleNamespace(DType=side.tex.DType, **kernels.TRANSFORMER_ENGINE) if side.emulated else side.tex)


def _case(function: Callable[..., Results], *args: Any, within: Any = TOLERANCES, **options: Any) -> Any:
    return (lambda side: function(side, *args, **options)), within


_attention_case = partial(_case, attention, within=ATTENTION_TOLERANCES)
CASES = {
    "gemm-forward": _case(gemm, "TN"),
    "gemm-forward-bias": _case(gemm, "TN", bias=True),
    "gemm-forward-fp32": _case(gemm, "TN", dtype=FP32, within=TF32_TOLERANCES),
    "gemm-input-gradient": _case(gemm, "NN"),
    "gemm-weight-gradient-bias": _case(gemm, "NT", bias=True),
    "gemm-weight-gradient-accumulated": _case(gemm, "NT", accumulate=True),
    "grouped-gemm-forward": _case(grouped_gemm, "TN"),
    "grouped-gemm-input-gradient": _case(grouped_gemm, "NN"),
    "grouped-gemm-weight-gradient": _case(grouped_gemm, "NT"),
    "grouped-gemm-weight-gradient-accumulated": _case(grouped_gemm, "NT", accumulate=True),
    "apex-weight-gradient": _case(apex_weight_gradient),
    "bias-gradient": _case(bias_gradient),
    "rmsnorm": _case(norm, "rms"),
    "rmsnorm-zero-centered": _case(norm, "rms", zero_centered=True),
    "layernorm": _case(norm, "layer"),
    "rope": _case(rope, "sbhd"),
    "rope-interleaved-partial": _case(rope, "sbhd", interleaved=True, width=32),
    "rope-batch-first": _case(rope, "bshd"),
    "masked-softmax": _case(masked_softmax),
    "softmax": _case(maskless_softmax, "scaled_softmax", 2, 4, 64, 64),
    "causal-softmax": _case(maskless_softmax, "scaled_upper_triang_masked_softmax", 8, 64, 64),
    "causal-softmax-last-queries": _case(maskless_softmax, "scaled_aligned_causal_masked_softmax", 2, 4, 32, 64),
    "adamw": _case(adam),
    "adam-l2": _case(adam, decoupled=0),
    "adamw-masters": _case(adam, masters="whole"),
    "adamw-remainders": _case(adam, masters="remainders"),
    "l2-norm": _case(l2_norm, per_tensor=False),
    "l2-norm-per-tensor": _case(l2_norm, per_tensor=True),
    "scale": _case(scale, within=EXACT),
    "padding": _case(padding, within=EXACT),
    "permutation": _case(permutation),
    "chunk-sort": _case(chunk_sort, within=EXACT),
    "router-softmax": _case(router, "softmax", 4),
    "router-softmax-first-grouped": _case(router, "softmax", 4, first=True, grouped=True),
    "router-sigmoid-grouped": _case(router, "sigmoid", 4, grouped=True),
    "router-sigmoid-one-expert": _case(router, "sigmoid", 1),
    "swiglu-many-rows": _case(swiglu),
    "latent-rope": _case(latent_rope),
    "attention-causal-grouped": _attention_case("sbhd_sbhd_sbhd", "causal", (-1, 0)),
    "attention-window": _attention_case("sbhd_sbhd_sbhd", "causal", (20, 0)),
    "attention-unmasked-batch-first": _attention_case("bshd_bshd_bshd", "no_mask", (-1, -1), groups=4),
    "attention-packed": _attention_case("sbh3d", "causal", (-1, 0)),
    "attention-fewer-queries": _attention_case("sbhd_sbhd_sbhd", "no_mask", (-1, -1), queries=64),
    "attention-last-queries": _attention_case("sbhd_sbhd_sbhd", "causal_bottom_right", (-1, 0), queries=64),
    **{name: _case(of_a_recipe, case, within=EXACT) for name, case in recipe_cases.EXACT.items()},
    **{name: _case(of_a_recipe, case) for name, case in recipe_cases.ROUNDED.items()},
    # After every other Triton kernel, because the interpreter takes the compiler's place for good.
    "interpreted-cross-entropy": _case(cross_entropy),
    # Last, because a kernel that a GPU lacks may spoil its context.
    "mxfp8-allocation": _case(mxfp8, values=False),
    "mxfp8-bytes": _case(mxfp8, values=True),
}
