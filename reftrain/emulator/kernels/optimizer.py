"""The multi-tensor kernels: Adam, norms and scaling. `chunk_size` only divides the work among blocks.

Each step is one correctly rounded fp32 operation, so no bit depends on where a shard is cut.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reftrain.emulator.kernels.base import kernel
from reftrain.emulator.refusal import refuse_unless

Lists = Sequence[Sequence[Tensor]]


def _flat(tensor: Tensor) -> Tensor:
    refuse_unless(tensor.is_contiguous(), "a multi-tensor kernel on a tensor that is not contiguous")
    return tensor.view(-1)


def _check_lists(name: str, lists: Lists, counts: tuple[int, ...]) -> None:
    refuse_unless(len(lists) in counts, f"{name} with {len(lists)} lists")
    for tensors in lists:
        refuse_unless(len({tensor.dtype for tensor in tensors}) == 1, f"{name} on a list that is empty or mixes dtypes")


class _Adam(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    step: int
    decoupled_decay: int
    bias_correction: int
    weight_decay: float

    def updated(self, weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """The new fp32 weight. The moments are updated in place."""
        beta1, beta2 = float(np.float32(self.beta1)), float(np.float32(self.beta2))
        gradient = gradient.float()
        if not self.decoupled_decay:
            gradient = gradient + weight * self.weight_decay
        new_first = first.float() * beta1 + gradient * (1 - beta1)
        new_second = second.float() * beta2 + gradient * (1 - beta2) * gradient
        first.copy_(new_first)
        second.copy_(new_second)
        if self.bias_correction:
            new_first /= 1 - beta1 ** int(self.step)
            new_second /= 1 - beta2 ** int(self.step)
        update = new_first / (new_second.sqrt() + self.epsilon)
        if self.decoupled_decay:
            update += weight * self.weight_decay
        return weight - update * float(self.lr)


@kernel
def _adam(lists: Lists, adam: _Adam) -> None:
    for tensors in zip(*lists, strict=True):
        gradient, parameter, first, second, *master = map(_flat, tensors)
        weight = adam.updated((master[0] if master else parameter).float(), gradient, first, second)
        for out in (parameter, *master):
            out.copy_(weight)


@kernel
def _adam_with_remainders(lists: Lists, adam: _Adam) -> None:
    """An fp32 master is kept as its nearest bf16, and the signed difference between their bits."""
    for tensors in zip(*lists, strict=True):
        gradient, parameter, first, second, remainder = map(_flat, tensors)
        bits = (parameter.view(torch.int16).int() << 16) + remainder
        bits = adam.updated(bits.view(torch.float32), gradient, first, second).view(torch.int32)
        remainder.copy_(bits)
        parameter.view(torch.int16).copy_((bits - remainder) >> 16)


def _settings(name: str, values: Sequence[float]) -> _Adam:
    refuse_unless(len(values) == len(_Adam._fields), f"{name} with {len(values) + 3} arguments")
    return _Adam._make(values)


def multi_tensor_adam(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, *settings: float) -> None:
    """Like the real one, it steps whatever `noop_flag` holds."""
    _check_lists("multi_tensor_adam", tensor_lists, (4, 5))
    _adam(tensor_lists, _settings("multi_tensor_adam", settings))


def multi_tensor_adam_param_remainder(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, *settings: float
) -> None:
    name = "multi_tensor_adam_param_remainder"
    _check_lists(name, tensor_lists, (5,))
    dtypes = (tensor_lists[1][0].dtype, tensor_lists[4][0].dtype)
    refuse_unless(dtypes == (torch.bfloat16, torch.int16), f"{name} on parameters and remainders of {dtypes}")
    _adam_with_remainders(tensor_lists, _settings(name, settings))


@kernel
def _norms(tensors: Sequence[Tensor], not_finite: Tensor, total: Tensor, each: Tensor) -> None:
    squares = torch.stack([_flat(tensor).double().square().sum() for tensor in tensors])
    total.copy_(squares.sum().float().sqrt())
    if each.numel():
        each.copy_(squares.float().sqrt())
    if not total.isfinite():
        not_finite.fill_(1)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    _check_lists("multi_tensor_l2norm", tensor_lists, (1,))
    (tensors,) = tensor_lists
    total = tensors[0].new_empty(1, dtype=torch.float32)
    each = total.new_empty(len(tensors) if per_tensor else 0)
    _norms(tensors, noop_flag, total, each)
    return total, each


@kernel
def _scale(lists: Lists, factor: float | Tensor, not_finite: Tensor) -> None:
    for source, out in zip(*lists, strict=True):
        values = _flat(source).float()
        if not values.isfinite().all():
            not_finite.fill_(1)
        _flat(out).copy_(values * float(factor))


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float) -> None:
    _check_lists("multi_tensor_scale", tensor_lists, (2,))
    _scale(tensor_lists, float(scale), noop_flag)


def multi_tensor_scale_tensor(chunk_size: int, is_infinite: Tensor, tensor_lists: Lists, scale: Tensor) -> None:
    _check_lists("multi_tensor_scale_tensor", tensor_lists, (2,))
    refuse_unless(scale.dtype == torch.float32, f"multi_tensor_scale_tensor by a factor of {scale.dtype}")
    _scale(tensor_lists, scale, is_infinite)
