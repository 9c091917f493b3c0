"""The inputs on which blockwise, tensorwise and delayed scaling are compared with Transformer Engine's kernels.

Each case takes the extension to call, which may be a namespace of stand-ins. The inputs are made from integers,
so that they are the same on every machine, and the bytes that a GPU gave can be kept.
"""

import hashlib
import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Results = dict[str, Tensor]
# Neither size is a whole number of tiles.
ROWS, COLUMNS, TILE = 144, 272, 128


def _wide(*shape: int, spread: int = 12, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Rows and columns differ in size, so that each way of sharing a scale gives other bytes."""
    gains = torch.randint(-spread, 1, (*shape[:-1], 1)) + torch.randint(-spread, 1, shape[-1:])
    values = torch.randint(-(2**20), 2**20, shape).float() * (gains + 127 - 18 << 23).int().view(torch.float32)
    return values.to(dtype).cuda()


def _quantizer(tex: Any, recipe: str, element: str = "E4M3", *, square: bool = False, **options: Any) -> Any:
    name = "float8_blockwise_tensor" if recipe == "blockwise" else "float8_tensor"
    module = importlib.import_module(f"transformer_engine.pytorch.tensor.{name}")
    dtype = getattr(tex.DType, f"kFloat8{element}")
    if recipe == "blockwise":
        return module.Float8BlockQuantizer(
            dtype, rowwise=True, columnwise=True, block_scaling_dim=1 + square, **options
        )
    if recipe == "tensorwise":
        return module.Float8CurrentScalingQuantizer(dtype, torch.device("cuda"), **options)
    # The largest inputs saturate.
    return module.Float8Quantizer(torch.tensor([123.456]).cuda(), torch.tensor([0.5]).cuda(), dtype)


def quantized(
    tex: Any, recipe: str, element: str = "E4M3", *, fp32: bool = False, odd: bool = False, **options: Any
) -> Results:
    source = _wide(ROWS // 2, 2, COLUMNS, dtype=torch.float32 if fp32 else torch.bfloat16)
    if odd:
        source[TILE // 2 :, :, :TILE] = 0
        source[3, 0, 5] = torch.nan
        source[7, 1, 200] = -torch.inf
    quantizer = _quantizer(tex, recipe, element, **options)
    tensor = tex.quantize(source, quantizer)
    if recipe != "blockwise":
        results = {"data": tensor._data, "scale": tensor._scale_inv}
        results |= {} if tensor._transpose is None else {"transpose": tensor._transpose}
        if not odd:
            results["dequantized"] = tex.dequantize(tensor, tex.DType.kBFloat16)
            results |= {"amax": quantizer.amax} if recipe == "delayed" else {}
        return results
    # The rest of each row of scales is padding.
    written = (math.ceil(COLUMNS / TILE), math.ceil(ROWS / TILE)) if options.get("square") else (ROWS, COLUMNS)
    return {
        "rowwise data": tensor._rowwise_data,
        "rowwise scales": tensor._rowwise_scale_inv[:, : written[0]],
        "columnwise data": tensor._columnwise_data,
        "columnwise scales": tensor._columnwise_scale_inv[:, : written[1]],
    }


def shard_of_masters(tex: Any, *, power_of_two: bool) -> Results:
    """What gather does with a shard that begins and ends inside a row."""
    start, stop = 100 * COLUMNS + 77, 140 * COLUMNS + 5
    shard = _wide(ROWS, COLUMNS).view(-1)[start:stop].clone()
    amax, scale, inverse = torch.zeros(3, 2, 4).cuda()
    whole = torch.zeros(1).cuda()
    tex.compute_amax(shard, whole)
    tex.fp8_block_scaling_compute_partial_amax(shard, amax, ROWS, COLUMNS, start, TILE)
    flag = torch.zeros(1, dtype=torch.int32).cuda()
    tex.multi_tensor_compute_scale_and_scale_inv(65536, flag, [[amax], [scale], [inverse]], 448.0, power_of_two, 0.0)
    data = torch.zeros(ROWS * COLUMNS, dtype=torch.uint8).cuda()[start:stop]
    tex.fp8_block_scaling_partial_cast(shard, data, scale, ROWS, COLUMNS, start, TILE, tex.DType.kFloat8E4M3)
    return {"amax of all": whole, "amax": amax, "scale": scale, "inverse": inverse, "data": data}


def amax_history(tex: Any, algorithm: str, length: int) -> Results:
    """Some tensors have an amax from other ranks, some only their own, some none, and one has overflowed."""
    histories = [_wide(length, columns, dtype=torch.float32).abs() for columns in (30, 6)]
    scales = [_wide(1, columns, dtype=torch.float32).abs().view(-1) for columns in (30, 6)]
    reduced = _wide(1, 36, dtype=torch.float32).abs().view(-1)
    reduced[::3] = 0
    histories[0][0, ::2] = 0
    reduced[1] = torch.inf
    tex.fused_amax_and_scale_update_after_reduction(reduced, histories, scales, algorithm, tex.DType.kFloat8E4M3, 1.0)
    return {"histories": torch.cat(histories, 1).view(torch.int32), "scales": torch.cat(scales)}


def transposes(tex: Any) -> Results:
    data = torch.randint(256, (6, 8, 32), dtype=torch.uint8).cuda()
    return {
        "transposed": tex.fp8_transpose(data, tex.DType.kFloat8E4M3, out=None),
        "swapped": tex.swap_first_dims(data, out=None),
    }


def products(tex: Any, recipe: str) -> Results:
    """A layer's three, with gradients in E5M2."""
    weight = tex.quantize(_wide(160, COLUMNS, spread=3), _quantizer(tex, recipe, square=True))
    x = tex.quantize(_wide(ROWS, COLUMNS, spread=3), _quantizer(tex, recipe))
    gradient = tex.quantize(_wide(ROWS, 160, spread=3), _quantizer(tex, recipe, "E5M2"))
    workspace, bf16 = torch.zeros(32 * 2**20 + 1024, dtype=torch.uint8).cuda(), tex.DType.kBFloat16
    return {
        layout: tex.generic_gemm(
            *(a, layout[0] == "T", b, layout[1] == "T", None, None, bf16, None, bf16, False, None, layout != "TN"),
            *(workspace, len(workspace), False, True),
        )[0]
        for layout, (a, b) in {"TN": (weight, x), "NN": (weight, gradient), "NT": (x, gradient)}.items()
    }


def norm(tex: Any, recipe: str) -> Results:
    """Only with delayed scaling is its amax taken before the result is rounded to bf16."""
    quantizer = _quantizer(tex, recipe)
    x, weight = _wide(ROWS, 256, spread=1), _wide(1, 256, spread=1).view(-1)
    out, _, _ = tex.rmsnorm_fwd(x, weight, 1e-5, None, quantizer, tex.DType.kBFloat16, 0, False)
    return {"scale": out._scale_inv} | ({"amax": quantizer.amax} if recipe == "delayed" else {})


Cases = dict[str, Callable[[Any], Results]]
_KINDS: dict[str, dict[str, Any]] = {
    "delayed": {"recipe": "delayed"},
    "tensorwise": {"recipe": "tensorwise"},
    "tensorwise-power-of-two": {"recipe": "tensorwise", "force_pow_2_scales": True},
    "blockwise-rows": {"recipe": "blockwise"},
    "blockwise-squares": {"recipe": "blockwise", "square": True},
    "blockwise-rows-fp32-scales": {"recipe": "blockwise", "force_pow_2_scales": False, "amax_epsilon": 1e-4},
    "blockwise-squares-fp32-scales": {"recipe": "blockwise", "square": True, "force_pow_2_scales": False},
}
_INPUTS: dict[str, dict[str, Any]] = {
    "bytes": {},
    "e5m2-bytes": {"element": "E5M2"},
    "bytes-of-fp32": {"fp32": True},
    "bytes-of-zeros-inf-nan": {"odd": True},
}
EXACT: Cases = {
    **{
        f"{kind}-{source}": partial(quantized, **options, **more)
        for kind, options in _KINDS.items()
        for source, more in _INPUTS.items()
    },
    "blockwise-shard": partial(shard_of_masters, power_of_two=True),
    "blockwise-shard-fp32-scales": partial(shard_of_masters, power_of_two=False),
    "amax-history-max": partial(amax_history, algorithm="max", length=5),
    "amax-history-most-recent": partial(amax_history, algorithm="most_recent", length=5),
    "amax-history-of-one": partial(amax_history, algorithm="max", length=1),
    "fp8-transposes": transposes,
}
ROUNDED: Cases = {
    **{f"{recipe}-gemms": partial(products, recipe=recipe) for recipe in ("blockwise", "tensorwise", "delayed")},
    **{f"{recipe}-rmsnorm": partial(norm, recipe=recipe) for recipe in ("tensorwise", "delayed")},
}


def digests(tex: Any) -> dict[str, dict[str, str]]:
    """Of each exact case's results."""
    found = {}
    for name, case in EXACT.items():
        torch.manual_seed(0)
        as_bytes = {part: tensor.cpu().contiguous().view(torch.uint8) for part, tensor in case(tex).items()}
        found[name] = {part: hashlib.sha256(data.numpy().tobytes()).hexdigest()[:16] for part, data in as_bytes.items()}
    return found
