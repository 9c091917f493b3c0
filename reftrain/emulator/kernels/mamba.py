"""mamba_ssm 2.3 and causal_conv1d 1.6, for traces only. They publish no wheels, so their Python cannot be fetched.

Each stand-in saves what the real function saves, and holds its large temporaries for as long.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reftrain.emulator.kernels.twins import flush_cache
from reftrain.emulator.refusal import refuse_unless

VERSIONS = {"mamba_ssm": "2.3.2", "causal_conv1d": "1.6.2"}


def _gradients(*inputs: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else torch.empty_like(tensor) for tensor in inputs]


class _Scan(NamedTuple):
    """The sizes of a chunked scan, which keeps one state for each chunk and head."""

    batch: int
    length: int
    heads: int
    width: int
    groups: int
    state: int
    chunk: int
    state_dtype: torch.dtype

    @property
    def chunks(self) -> int:
        return math.ceil(self.length / self.chunk)

    def _states(self, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return like.new_empty((self.batch, self.chunks, self.heads, self.width, self.state), dtype=dtype)

    def _last_states(self, like: Tensor) -> Tensor:
        return like.new_empty((self.batch, self.heads, self.width, self.state), dtype=torch.float32)

    def _for_each_token(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty((self.batch, self.chunks * self.chunk, *shape), dtype=torch.float32)

    def forward(self, like: Tensor, *, is_gated: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The output, that before the gate, and the sums of the decays."""
        _steps, decays = self._for_each_token(like, self.heads), self._for_each_token(like, self.heads)
        _states = [self._states(like)]
        _states = [self._states(like, self.state_dtype), self._last_states(like)]
        _scores = self._for_each_token(like, self.groups, self.chunk)
        out = like.new_empty((self.batch, self.length, self.heads, self.width))
        ungated = torch.empty_like(out) if is_gated else out
        flush_cache((self.forward.__name__, self.heads, self.width))
        return out, ungated, decays

    def backward(self, gradient: Tensor, x: Tensor | None = None, *, is_gated: bool) -> Tensor | None:
        """It computes the states again, and they and their gradients are made in fp32. It returns that of `x`."""
        _steps = [self._for_each_token(gradient, self.heads) for _ in range(2)]
        _scores = self._for_each_token(gradient, self.groups, self.chunk)
        _states = [self._states(gradient)]
        _states, _last = [self._states(gradient)], self._last_states(gradient)
        _ungated = torch.empty_like(gradient) if is_gated else None
        _states.append(self._states(gradient))
        converted = 1 if self.state_dtype == torch.float32 else 2
        _states = [*_states[: 2 - converted], *(self._states(gradient, self.state_dtype) for _ in range(converted))]
        flush_cache((self.backward.__name__, self.heads, self.width))
        (result,) = _gradients(x)
        # The gradients of B, C and their product are sums over a group's heads, which several programs share.
        multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
        in_a_program = math.ceil(self.batch * self.chunks * self.heads / multiprocessors)
        programs = math.ceil(self.heads // self.groups / in_a_program)
        widths = (self.state, self.state, self.chunk)
        _sums = [self._for_each_token(gradient, programs, self.groups, width).sum(2) for width in widths]
        return result


class _ConvolutionAndScan(torch.autograd.Function):
    @staticmethod
    def _convolved(packed: Tensor, weight: Tensor) -> Tensor:
        return packed.new_empty((*packed.shape[:2], len(weight)))

    @staticmethod
    def forward(context: Any, scan: _Scan, packed: Tensor, weight: Tensor, *parameters: Tensor) -> Tensor:
        _convolved = _ConvolutionAndScan._convolved(packed, weight)
        out, ungated, _ = scan.forward(packed, is_gated=True)
        context.scan = scan
        context.save_for_backward(ungated, packed, weight, *parameters)
        return out.flatten(2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, packed, weight, *parameters = context.saved_tensors
        convolved = _ConvolutionAndScan._convolved(packed, weight)
        result, _of_convolved = _gradients(packed, convolved)
        context.scan.backward(gradient if gradient.stride(-1) == 1 else gradient.contiguous(), is_gated=True)
        return None, result, *_gradients(weight, *parameters)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    seq_idx: Tensor | None = None,
    activation: str = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    heads, width = len(D), headdim or D.shape[1]
    state = (len(conv1d_weight) - heads * width) // ngroups // 2
    scan = _Scan(len(zxbcdt), zxbcdt.shape[1], heads, width, ngroups, state, chunk_size, state_dtype or zxbcdt.dtype)
    return _ConvolutionAndScan.apply(scan, zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D)


class _ScanAlone(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scan: _Scan, z: Tensor | None, x: Tensor, *others: Tensor) -> Tensor:
        out, ungated, decays = scan.forward(x, is_gated=z is not None)
        context.scan = scan
        context.save_for_backward(ungated, decays, z, x, *others)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, _, z, x, *others = context.saved_tensors
        results = _gradients(z, *others)
        return None, results[0], context.scan.backward(gradient, x, is_gated=z is not None), *results[1:]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    refuse_unless(initial_states is None and not return_final_states, "Mamba's scan with initial or final states")
    (batch, length, heads, width), (groups, state) = x.shape, B.shape[2:]
    scan = _Scan(batch, length, heads, width, groups, state, chunk_size, state_dtype or C.dtype)
    return _ScanAlone.apply(scan, z, x, dt, A, B, C, D, dt_bias)


class _OneKernel(torch.autograd.Function):
    """Its output is like its first input, and it saves all that it is given."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        context.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(context.saved_tensors, context.needs_input_grad, strict=True)
        return tuple(_gradients(*(tensor if is_wanted else None for tensor, is_wanted in wanted)))


class RMSNorm(torch.nn.Module):
    def __init__(self, hidden_size: int, eps: float, group_size: int, norm_before_gate: bool, **placement: Any) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, **placement))
        self.register_parameter("bias", None)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Any:
        inverse_deviations = x.new_empty(x.numel() // self.group_size, dtype=torch.float32)
        return _OneKernel.apply(x, z, self.weight, inverse_deviations)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    return _OneKernel.apply(x if 1 in x.stride()[1:] else x.contiguous(), weight, bias, initial_states)


MODULES: dict[str, dict[str, Any]] = {
    "mamba_ssm": {},
    "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": RMSNorm},
    "mamba_ssm.ops.triton.ssd_combined": {
        function.__name__: function for function in (mamba_split_conv1d_scan_combined, mamba_chunk_scan_combined)
    },
    "causal_conv1d": {"causal_conv1d_fn": causal_conv1d_fn},
    "causal_conv1d.causal_conv1d_varlen": {},
    "causal_conv1d.cpp_functions": {},
}
