"""Each stand-in against a formula of torch's own. Neither Transformer Engine nor an installed emulator is needed."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from reftrain.emulator import NotEmulatedError, enums, kernels
from reftrain.emulator.kernels.base import Launch
from reftrain.emulator.kernels.twins import TWINS

tex = SimpleNamespace(**kernels.TRANSFORMER_ENGINE)
DType = enums.named("DType")
FLAG = torch.zeros(1, dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class MXFP8Quantizer:
    dtype = DType.kFloat8E4M3

    def __init__(self, rowwise=True, columnwise=True):
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise


class MXFP8TensorStorage:
    _fp8_dtype = _rowwise_scale_inv = _columnwise_data = _columnwise_scale_inv = None

    def __init__(self, shape):
        self._rowwise_data = torch.empty(shape, dtype=torch.uint8)


def quantized(matrix, **usage):
    return tex.quantize(matrix, MXFP8Quantizer(**usage), MXFP8TensorStorage(matrix.shape))


def decoded(tensor, rowwise):
    rows, columns = tensor._rowwise_data.shape
    if rowwise:
        data, scales = tensor._rowwise_data, tensor._rowwise_scale_inv.repeat_interleave(32, 1)
    else:
        data, scales = tensor._columnwise_data, tensor._columnwise_scale_inv.repeat_interleave(32, 0)
    return data.view(torch.float8_e4m3fn).double() * 2.0 ** (scales[:rows, :columns].double() - 127)


def wide(rows, columns):
    """The two orientations of such a matrix differ."""
    return (torch.randn(rows, columns) * (4 * torch.randn(rows, 1)).exp() * (4 * torch.randn(columns)).exp()).bfloat16()


def gemm(a, b, layout, out=None, bias=None, accumulate=False, gelu=False):
    options = (bias, DType.kFloat32, gelu, None, layout != "TN", None, 0, accumulate, False)
    return tex.generic_gemm(a, layout[0] == "T", b, layout[1] == "T", out, None, DType.kFloat32, *options)


def test_quantize_gives_the_bytes_that_transformer_engine_gave():
    recorded = np.load(Path(__file__).parents[2] / "data" / "te-quantize.npz")
    tensor = quantized(torch.from_numpy(recorded["input_bf16_bits"].view(np.int16)).view(torch.bfloat16))
    np.testing.assert_array_equal(tensor._rowwise_data, recorded["row_data"])
    np.testing.assert_array_equal(tensor._rowwise_scale_inv, recorded["row_scales"])
    np.testing.assert_array_equal(tensor._columnwise_data, recorded["col_data"])
    np.testing.assert_array_equal(tensor._columnwise_scale_inv, recorded["col_scales"])
    assert torch.equal(tex.dequantize(tensor, DType.kFloat32).double(), decoded(tensor, rowwise=True))


def test_fp32_is_quantized_without_rounding_to_bf16():
    matrix = torch.full((32, 32), 17.01)  # as bf16 it is 17, a tie that rounds down
    matrix[:, 0] = 448
    assert decoded(quantized(matrix), rowwise=True)[0, 1] == 18
    assert decoded(quantized(matrix.bfloat16()), rowwise=True)[0, 1] == 16


def test_a_quantizer_drops_the_orientation_that_it_does_not_want():
    tensor = quantized(wide(32, 64), rowwise=False)
    assert tensor._rowwise_data is None
    assert tensor._columnwise_scale_inv.shape == (4, 128)
    with pytest.raises(RuntimeError, match="missing its rowwise data"):
        gemm(tensor, quantized(wide(32, 64)), "TN")


def test_each_mxfp8_product_reads_blocks_along_its_sum():
    weight, x, dy = quantized(wide(64, 96)), quantized(wide(32, 96)), quantized(wide(32, 64))
    assert not torch.equal(decoded(weight, True), decoded(weight, False))
    expected = {
        "TN": (weight, x, decoded(x, True) @ decoded(weight, True).T),
        "NN": (weight, dy, decoded(dy, True) @ decoded(weight, False)),
        "NT": (x, dy, decoded(dy, False).T @ decoded(x, False)),
    }
    for layout, (a, b, product) in expected.items():
        assert torch.equal(gemm(a, b, layout)[0], product.float()), layout


def test_gemm_with_bias_and_accumulation():
    weight, bias, x, dy, buffer = (torch.randn(shape) for shape in [(6, 5), 6, (4, 2, 5), (4, 2, 6), (6, 5)])
    assert_close(gemm(weight, x, "TN", bias=bias)[0], F.linear(x, weight, bias))
    gradient = torch.einsum("sbo,sbi->oi", dy, x)
    out, bias_gradient, _, _ = gemm(x, dy, "NT", out=buffer.clone(), bias=bias, accumulate=True)
    assert_close(out, buffer + gradient)
    assert_close(bias_gradient, dy.sum((0, 1)))
    assert_close(tex.bgrad_quantize(dy, None)[0], bias_gradient)
    kernels.APEX_WEIGHT_GRADIENT["wgrad_gemm_accum_fp32"](x, dy, out)
    assert_close(out, buffer + 2 * gradient)


@pytest.mark.parametrize("accumulate", [False, True])
def test_grouped_gemm_with_an_empty_group(accumulate):
    rows = [3, 0, 2]
    inputs, gradients = torch.randn(5, 4).split(rows), torch.randn(5, 6).split(rows)
    outs, nothing = list(torch.ones(3, 6, 4)), [torch.empty(0)] * 3
    options = (nothing, None, False, nothing, True, [], 0, accumulate, False, 0)
    tex.te_general_grouped_gemm(inputs, False, gradients, True, outs, DType.kFloat32, rows, *options)
    assert_close(outs, [dy.T @ x + accumulate for x, dy in zip(inputs, gradients, strict=True)])


@pytest.mark.parametrize("zero_centered", [False, True])
def test_norms(zero_centered):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(5, 16), 16, 16])
    dy = torch.randn(5, 16)
    options = (0.01, None, None, DType.kFloat32, 0, zero_centered)

    expected = F.rms_norm(x, [16], weight + zero_centered, 0.01)
    out, _, rsigma = tex.rmsnorm_fwd(x, weight, *options)
    assert_close(out, expected)
    assert_close(
        tex.rmsnorm_bwd(dy, x, rsigma, weight, 0, zero_centered), torch.autograd.grad(expected, [x, weight], dy)
    )

    expected = F.layer_norm(x, [16], weight + zero_centered, bias, 0.01)
    out, mean, rsigma = tex.layernorm_fwd(x, weight, bias, *options)
    assert_close(out, expected)
    gradients = tex.layernorm_bwd(dy, x, mean, rsigma, weight, 0, zero_centered)
    assert_close(gradients, torch.autograd.grad(expected, [x, weight, bias], dy))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_a_complex_rotation(interleaved):
    x, dy, turns = torch.randn(5, 2, 3, 12, requires_grad=True), torch.randn(5, 2, 3, 12), torch.randn(7, 1, 1, 4)
    real, imaginary = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    angles = torch.empty(7, 1, 1, 8)
    angles[..., real] = angles[..., imaginary] = turns
    rotated = torch.complex(x[..., real], x[..., imaginary]) * (1j * turns[:5]).exp()
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag
    options = (None, enums.named("NVTE_QKV_Format").NVTE_SBHD, interleaved, None, 1, 0)
    assert_close(tex.fused_rope_forward(x.detach(), angles, *options), expected)
    assert_close(tex.fused_rope_backward(dy, angles, *options), torch.autograd.grad(expected, x, dy)[0])


def attend(q, k, v, dy, mask="NVTE_CAUSAL_MASK", window=(-1, 0), dropout=0.0):
    """With the arguments of Transformer Engine 2.8."""
    lengths, batch = (len(q), len(k)), q.shape[1]
    names = ("NVTE_SBHD_SBHD_SBHD", "NVTE_NO_BIAS", mask, "NVTE_VANILLA_SOFTMAX")
    settings = (0.3, dropout, True, *(SimpleNamespace(name=name) for name in names), window)
    tensors = (*(torch.arange(batch + 1) * length for length in lengths), q, k, v)
    out, *saved = tex.fused_attn_fwd(*lengths, True, *settings, *tensors, q.dtype, *[None] * 9, 16)
    rest = (out, dy, q.dtype, DType.kFloat16 if q.dtype == torch.half else DType.kFloat32, saved, *[None] * 5)
    return out, *tex.fused_attn_bwd(*lengths, *settings, True, *tensors, *rest)[:3]


@pytest.mark.parametrize(("mask", "window"), [("CAUSAL", (-1, 0)), ("CAUSAL", (2, 0)), ("NO", (-1, -1))])
def test_attention(mask, window):
    q, k, v, dy = (torch.randn(9, 2, heads, 8).half() for heads in (4, 2, 2, 4))
    inputs = [tensor.float().requires_grad_() for tensor in (q, k, v)]
    distance = torch.arange(9)[:, None] - torch.arange(9)
    visible = None if mask == "NO" else (distance >= 0) & (distance <= window[0] % 9)
    by_head = [tensor.permute(1, 2, 0, 3) for tensor in inputs]
    out = F.scaled_dot_product_attention(*by_head, visible, scale=0.3, enable_gqa=True).permute(2, 0, 1, 3)
    expected = (out, *torch.autograd.grad(out, inputs, dy.float()))
    found = attend(q, k, v, dy, f"NVTE_{mask}_MASK", window)
    assert_close(found, expected, check_dtype=False, atol=3e-3, rtol=2e-3)


@pytest.mark.parametrize(("mask", "queries"), [("CAUSAL", slice(4)), ("CAUSAL_BOTTOM_RIGHT", slice(5, 9))])
def test_some_queries_attend_in_fp32_as_they_do_among_all(mask, queries):
    q, k, v, dy = (torch.randn(9, 2, 4, width) for width in (8, 8, 4, 4))
    out, dq, _, _ = attend(q, k, v, dy)
    assert_close(attend(q[queries], k, v, dy[queries], f"NVTE_{mask}_MASK")[:2], (out[queries], dq[queries]))


@pytest.mark.parametrize("kind", ["", "_masked", "_upper_triang_masked", "_aligned_causal_masked"])
def test_fused_softmax(kind):
    scores, dy = torch.randn(2, 1, 2, 6, 6).half()
    future = torch.ones(1, 1, 6, 6, dtype=torch.bool).triu(1)
    exact = scores.float().requires_grad_()
    expected = (0.5 * exact).masked_fill(future & bool(kind), -torch.inf).softmax(-1)
    out = getattr(tex, f"scaled{kind}_softmax_forward")(scores, *[future] * (kind == "_masked"), 0.5)
    dx = getattr(tex, f"scaled{kind}_softmax_backward")(dy.clone(), out, 0.5)
    wanted = (expected, *torch.autograd.grad(expected, exact, dy.float()))
    assert_close((out, dx), wanted, check_dtype=False, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("widths", "settings", "fused_on"),
    [
        ((128, 128), {}, [8, 9, 10]),
        ((100, 100), {}, []),
        ((192, 128), {}, [9, 10]),
        ((192, 192), {}, [9]),
        ((256, 128), {}, []),
        ((256, 256), {}, [9]),
        ((256, 256), {"engine": "2.18.0"}, [9, 10]),
        ((512, 512), {}, []),
        ((512, 512), {"training": False}, [8, 9, 10]),
        ((128, 128), {"dropout": 0.1}, [8, 9]),
    ],
)
def test_a_trace_has_fused_attention_only_where_transformer_engine_has(monkeypatch, widths, settings, fused_on):
    monkeypatch.setattr(kernels.attention.MEMORY, "tracing", True)
    monkeypatch.setattr(kernels.attention.metadata, "version", lambda name: settings.get("engine", "2.12.0"))
    dtype, softmax = enums.named("DType").kBFloat16, enums.named("NVTE_Softmax_Type").NVTE_VANILLA_SOFTMAX
    question = [settings.get("training", True), dtype, dtype, None, None, None, softmax, settings.get("dropout", 0.0)]
    question += [16, 16, 4096, 4096, *widths, -1, 0, False, False, True]
    for major in (8, 9, 10):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda major=major: (major, 0))
        backend = kernels.attention.get_fused_attn_backend(*question)
        assert (backend.name != "NVTE_No_Backend") == (major in fused_on), major


def test_attention_drops_the_same_weights_in_both_passes():
    q = torch.zeros(64, 1, 1, 64).half()
    identity = torch.eye(64).view(q.shape).half()
    weights, _, _, dv = attend(q, q, identity, identity, "NVTE_NO_MASK", (-1, -1), dropout=0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 64 / 0.75], rel=1e-3)
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert_close(dv.squeeze(), weights.squeeze().T)


@pytest.mark.parametrize(("mode", "optimizer"), [(0, torch.optim.Adam), (1, torch.optim.AdamW)])
def test_adam(mode, optimizer):
    expected = torch.randn(100, requires_grad=True)
    reference = optimizer([expected], lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)
    weight, first, second = expected.detach().clone(), torch.zeros(100), torch.zeros(100)
    for step in (1, 2, 3):
        expected.grad = torch.randn(100)
        reference.step()
        lists = [[expected.grad], [weight], [first], [second]]
        tex.multi_tensor_adam(1, FLAG, lists, 0.1, 0.9, 0.95, 1e-3, step, mode, 1, 0.1)
    assert_close(weight, expected)


def test_adam_gives_the_same_bits_in_shards_and_with_remainders():
    settings = (0.1, 0.9, 0.95, 1e-8, 1, 1, 1, 0.1)
    gradient, start = torch.randn(1000), torch.randn(1000).bfloat16()
    whole, cut = ([gradient, start.float(), torch.zeros(1000), torch.zeros(1000)] for _ in range(2))
    tex.multi_tensor_adam(1, FLAG, [[tensor] for tensor in whole], *settings)
    tex.multi_tensor_adam(1, FLAG, [tensor.split(37) for tensor in cut], *settings)
    assert torch.equal(whole[1], cut[1])
    remainder = torch.zeros(1000, dtype=torch.int16)
    lists = [[gradient], [start], [torch.zeros(1000)], [torch.zeros(1000)], [remainder]]
    tex.multi_tensor_adam_param_remainder(1, FLAG, lists, *settings)
    assert_close(start.float(), whole[1], rtol=2**-8, atol=0)  # ties round away from zero, unlike a cast
    assert torch.equal(start.float().view(torch.int32) + remainder, whole[1].view(torch.int32))


def test_norm_and_scale():
    tensors, flag = [torch.tensor([3.0]), torch.tensor([4.0, 0.0])], FLAG.clone()
    total, each = tex.multi_tensor_l2norm(1, flag, [tensors], True)
    assert (total.tolist(), each.tolist()) == ([5], [3, 4])
    tex.multi_tensor_scale(1, flag, [tensors, tensors], 0.5)
    assert (torch.cat(tensors).tolist(), flag.item()) == ([1.5, 2, 0], 0)
    tex.multi_tensor_scale_tensor(1, flag, [[torch.tensor([torch.inf])], tensors[:1]], torch.ones(1))
    assert flag.item() == 1


def test_padding():
    source, padded, unpadded = torch.arange(1.0, 4)[:, None], torch.ones(6, 1), torch.zeros(3, 1)
    tex.fused_multi_row_padding(source, padded, [1, 0, 2], [2, 0, 4])
    assert padded.flatten().tolist() == [1, 0, 2, 3, 0, 0]
    tex.fused_multi_row_unpadding(padded, unpadded, [2, 0, 4], [1, 0, 2])
    assert torch.equal(unpadded, source)


SCORES = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: F.softplus(x).sqrt()}


@pytest.mark.parametrize("function", SCORES)
@pytest.mark.parametrize(("topk", "softmax_first"), [(1, True), (3, True), (3, False)])
def test_fused_router(function, topk, softmax_first):
    logits, dy = torch.randn(9, 8, requires_grad=True), torch.randn(9, 8)
    bias = None if function == "softmax" else torch.randn(8)
    scores = SCORES[function](logits)
    experts = (scores if bias is None else scores + bias).topk(topk).indices
    kept = scores.gather(1, experts)
    if topk > 1 and not (function == "softmax" and softmax_first):
        kept = kept / kept.sum(1, keepdim=True)
    expected = torch.zeros(9, 8).scatter(1, experts, 2.5 * kept)
    out, chosen, saved = tex.fused_topk_with_score_function_fwd(
        logits, topk, softmax_first, None, None, 2.5, function, bias
    )
    assert_close((out, chosen), (expected, expected > 0))
    (gradient,), given = torch.autograd.grad(expected, logits, dy), torch.empty(9, 8)
    settings = (topk, softmax_first, 2.5, function)
    assert_close(tex.fused_topk_with_score_function_bwd(9, 8, chosen, saved, dy, *settings), gradient)
    tex.fused_topk_with_score_function_bwd(chosen, saved, dy, given, *settings, False, 0)
    assert_close(given, gradient)


def test_fused_router_keeps_to_the_groups_with_the_best_sums():
    logits = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.2, 0.5]]).logit()
    chosen = tex.fused_topk_with_score_function_fwd(logits, 2, False, 2, 1, None, "sigmoid", None)[1]
    assert chosen.nonzero()[:, 1].tolist() == [3, 5]


@pytest.mark.parametrize("function", SCORES)
def test_fused_balancing_loss(function):
    logits = torch.randn(9, 8, requires_grad=True)
    counts = logits.topk(2).indices.flatten().bincount(minlength=8)
    expected = 0.5 * 8 * (F.normalize(SCORES[function](logits), 1).mean(0) * counts / (2 * 9)).sum()
    scores, chosen, saved = tex.fused_score_for_moe_aux_loss_fwd(logits, 2, function)
    loss, factor = tex.fused_moe_aux_loss_fwd(scores, chosen.sum(0), 9, 8, 9, 8, 2, 0.5)
    dscores = tex.fused_moe_aux_loss_bwd(factor, counts, 9, 8, torch.tensor(3.0))
    gradient = tex.fused_score_for_moe_aux_loss_bwd(saved, dscores, topk=2, score_function=function)
    assert_close((loss, gradient), (expected, *torch.autograd.grad(3 * expected, logits)))


def launch(kernel, programs, hidden=(), by_expert=(), by_row=(), **values):
    """A twin of a permutation kernel. The three lists say which axes each tensor has strides for."""
    for names, axes in ((hidden, ["token", "hidden"]), (by_expert, ["token", "expert"]), (by_row, ["token"])):
        for name in names:
            values |= {f"stride_{name}_{axis}": values[f"{name}_ptr"].stride(n) for n, axis in enumerate(axes)}
    TWINS[f"permutation.{kernel}"](Launch(values, (programs,)))


def row_map_of(routed):
    tokens, experts = routed.shape
    row_map = torch.empty(tokens, 2 * experts + 1, dtype=torch.int32)
    shared = {"row_id_map_ptr": row_map, "workspace_ptr": torch.empty(experts, 3).int(), "BLOCK_SIZE": 4}
    names = ["row_id_map", "routing_map"]
    launch("_row_id_map_pass_1_kernel", experts, by_expert=names, routing_map_ptr=routed, num_tokens=tokens, **shared)
    launch("_row_id_map_pass_2_kernel", experts, by_expert=names[:1], num_tokens=tokens, **shared)
    launch("_row_id_map_pass_3_kernel", tokens, by_expert=names[:1], row_id_map_ptr=row_map, num_experts=experts)
    return row_map


def test_permutation_twins():
    routed, x, weights = torch.rand(10, 3) < 0.5, torch.randn(10, 4), torch.rand(10, 3)
    experts, tokens = routed.T.nonzero(as_tuple=True)
    weights[tokens[0], experts[0]] = 0
    shared = {"row_id_map_ptr": row_map_of(routed), "num_experts": 3, "hidden_size": 4}
    rows, row_weights = torch.empty(len(tokens), 4), torch.empty(len(tokens))
    tensors = {"input_ptr": x, "output_ptr": rows, "probs_ptr": weights, "permuted_probs_ptr": row_weights}
    axes = (["input", "output"], ["row_id_map", "probs"], ["permuted_probs"])
    launch("_permute_kernel", 10, *axes, PERMUTE_PROBS=True, **tensors, **shared)
    assert torch.equal(row_weights, weights[tokens, experts])
    assert torch.equal(rows, x[tokens] * (row_weights != 0)[:, None])

    out = torch.empty(10, 4)
    launch(
        "_unpermute_kernel", 10, axes[0], ["row_id_map"], input_ptr=rows, output_ptr=out, PERMUTE_PROBS=False, **shared
    )
    assert_close(out, x * (routed & (weights != 0)).sum(1, keepdim=True))


def test_chunk_sort_twins():
    row_map, x, out, back = torch.empty(6, dtype=torch.int32), torch.arange(6.0)[:, None], *torch.empty(2, 6, 1)
    chunks = {"split_sizes_ptr": torch.tensor([1, 0, 3, 2]), "sorted_indices_ptr": torch.tensor([3, 0, 1, 2])}
    launch("_make_chunk_sort_map_kernel", 6, dst_rows_ptr=row_map, num_splits=4, **chunks)
    shared = {"hidden": ["input", "output"], "row_id_map_ptr": row_map, "hidden_size": 1, "PERMUTE_PROBS": False}
    launch("_sort_chunks_by_map_kernel", 6, input_ptr=x, output_ptr=out, FORWARD=True, **shared)
    assert out.flatten().tolist() == [4, 5, 0, 1, 2, 3]
    launch("_sort_chunks_by_map_kernel", 6, input_ptr=out, output_ptr=back, FORWARD=False, **shared)
    assert torch.equal(back, x)


ONES = torch.ones(2, 1, 1, 8).half()
REFUSALS = {
    "the recipe of NVFP4Quantizer": lambda: tex.quantize(ONES, type("NVFP4Quantizer", (), {})()),
    "the dtype kFloat8E4M3": lambda: tex.dequantize(ONES, DType.kFloat8E4M3),
    "a GEMM fused with GELU": lambda: gemm(ONES, ONES, "TN", gelu=True),
    "a tensor that is not contiguous": lambda: gemm(torch.ones(3, 2).T, torch.ones(2, 3), "TN"),
    "attention with NVTE_PADDING_MASK": lambda: attend(ONES, ONES, ONES, ONES, "NVTE_PADDING_MASK"),
    "fused_attn_fwd with 3 arguments": lambda: tex.fused_attn_fwd(1, 2, 3),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_a_stand_in_cannot_do_is_refused_by_name(message):
    with pytest.raises(NotEmulatedError, match=f"^not emulated: {message}"):
        REFUSALS[message]()
