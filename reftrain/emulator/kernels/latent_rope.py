"""Twins of Megatron's Triton kernels for RoPE in latent attention, which would take seconds a step in the interpreter.

Only the end of each head is turned. Its pairs come in side by side, and leave as two halves.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from reftrain.emulator.kernels.base import Launch


def _turned(launch: Launch, values: Tensor, *, backward: bool) -> Tensor:
    width, positions = launch["emb_dim"], torch.arange(launch.programs) // launch["batch_size"]
    shape = (int(positions[-1]) + 1, 1, width)
    cos = launch.view("COS", shape, launch.get("stride_cos_seq", width), 0, 1)[positions].float()
    sin = launch.view("SIN", shape, launch.get("stride_sin_seq", width), 0, 1)[positions].float()
    (cos_left, cos_right), (sin_left, sin_right) = cos.chunk(2, -1), sin.chunk(2, -1)
    if backward:
        a, b = values.chunk(2, -1)
        return torch.stack([a * cos_left + b * sin_right, b * cos_right - a * sin_left], -1).flatten(-2)
    a, b = values[..., ::2], values[..., 1::2]
    return torch.cat([a * cos_left - b * sin_left, b * cos_right + a * sin_right], -1)


def _heads(launch: Launch, pointer: str, name: str, *widths: int) -> tuple[Tensor, ...]:
    """Each head's parts, as [tokens, heads, width]."""
    shape = (launch.programs, launch["head_num"], sum(widths))
    return launch.view(pointer, shape, f"stride_{name}_seq", f"stride_{name}_nheads", 1).split_with_sizes(widths, -1)


def _queries(launch: Launch, *, backward: bool) -> None:
    unturned = launch["nope_dim" if "nope_dim" in launch else "qk_head_dim"]
    _, ends = _heads(launch, "DO" if backward else "Q", "x", unturned, launch["emb_dim"])
    ends.copy_(_turned(launch, ends.float(), backward=backward))


def _keys_and_values(launch: Launch) -> None:
    """All heads share the turned part of the keys."""
    keys, ends = _heads(launch, "O_KEY", "k", launch["k_dim"], launch["emb_dim"])
    (values,) = _heads(launch, "O_VALUE", "v", launch["v_dim"])
    for out, part in zip((keys, values), _heads(launch, "KV", "kv", launch["k_dim"], launch["v_dim"]), strict=True):
        out.copy_(part)
    shared = launch.view("K_POS_EMB", (launch.programs, 1, launch["emb_dim"]), "stride_emb_seq", 0, 1)
    ends.copy_(_turned(launch, shared.float(), backward=False))


def _keys_and_values_backward(launch: Launch) -> None:
    keys, ends = _heads(launch, "dK", "dk", launch["k_dim"], launch["emb_dim"])
    parts = (keys, *_heads(launch, "dV", "dv", launch["v_dim"]))
    for out, part in zip(_heads(launch, "dKV", "dkv", launch["k_dim"], launch["v_dim"]), parts, strict=True):
        out.copy_(part)
    shared = launch.view("dEMB", (launch.programs, 1, launch["emb_dim"]), "stride_demb_seq", 0, 1)
    shared.copy_(_turned(launch, ends.float().sum(1, keepdim=True), backward=True))


_BY_NAME: dict[str, Callable[[Launch], None]] = {
    "_mla_rope_fwd_inplace_kernel": partial(_queries, backward=False),
    "_mla_rope_bwd_inplace_kernel": partial(_queries, backward=True),
    "_mla_rope_fwd_kv_split_kernel": _keys_and_values,
    "_mla_rope_bwd_kv_split_kernel": _keys_and_values_backward,
    # Their names in earlier releases.
    "rotary_fwd_q_kernel": partial(_queries, backward=False),
    "rotary_bwd_q_kernel": partial(_queries, backward=True),
    "rotary_fwd_kv_kernel": _keys_and_values,
    "rotary_bwd_kv_kernel": _keys_and_values_backward,
}
TWINS = {f"fused_mla_yarn_rope_apply.{name}": twin for name, twin in _BY_NAME.items()}
