"""The parameters that one of Megatron's pipeline stages holds, in the order that it registers them."""

from collections.abc import Iterator
from dataclasses import dataclass

from reftrain.subjects.megatron.estimate.spec import MegatronSpec


@dataclass(frozen=True)
class Parameter:
    """One tensor-parallel rank's part."""

    rows: int
    columns: int = 1
    quantizable: bool = False
    expert: bool = False
    halves: bool = False  # a gated fc1, which checkpoints store as its two halves
    own_bucket: bool = False

    @property
    def elements(self) -> int:
        return self.rows * self.columns


def _norm(spec: MegatronSpec, size: int) -> list[Parameter]:
    return [Parameter(size)] * (1 + spec.norm_bias)


def _linear(rows: int, columns: int, bias: bool, *, expert: bool = False, halves: bool = False) -> list[Parameter]:
    weight = Parameter(rows, columns, quantizable=True, expert=expert, halves=halves)
    return [weight, Parameter(rows, expert=expert, halves=halves)] if bias else [weight]


def _mlp(spec: MegatronSpec, ffn: int, *, expert: bool = False) -> tuple[list[Parameter], list[Parameter]]:
    width = ffn // (spec.expert_tensor_parallel if expert else spec.tensor_parallel)
    # Experts that are laid out like everything else share its buffers.
    own_split = spec.expert_tensor_parallel != spec.tensor_parallel and spec.release.expert_tensor_split_has_own_buffers
    apart = expert and (spec.expert_parallel > 1 or own_split)
    fc1 = _linear(width * (1 + spec.gated), spec.hidden, spec.linear_bias, expert=apart, halves=spec.gated)
    return fc1, _linear(spec.hidden, width, spec.linear_bias, expert=apart)


def _layer(spec: MegatronSpec, is_moe: bool) -> Iterator[Parameter]:
    hidden, split = spec.hidden, spec.tensor_parallel
    yield from _linear(hidden, spec.query_size // split, spec.linear_bias)
    yield from _norm(spec, hidden)
    yield from _linear((spec.query_size + 2 * spec.kv_size) // split, hidden, spec.qkv_bias)
    if spec.qk_norm_size:
        yield from _norm(spec, spec.qk_norm_size) * 2
    yield from _norm(spec, hidden)
    if is_moe:
        yield Parameter(spec.experts, hidden)
        if spec.linear_bias and spec.release.router_has_bias:
            yield Parameter(spec.experts)
        (fc1, fc2), local = _mlp(spec, spec.expert_ffn, expert=True), spec.experts // spec.expert_parallel
        yield from fc1 * local + fc2 * local if spec.grouped_gemm else (fc1 + fc2) * local
    if ffn := spec.shared_expert_ffn if is_moe else spec.ffn:
        for linear in _mlp(spec, ffn):
            yield from linear


def stage_parameters(spec: MegatronSpec, stage: int) -> list[Parameter]:
    first, last = stage == 0, stage == len(spec.stages) - 1
    # A tied head on another stage is a second copy, kept in step with the first.
    table = Parameter(spec.vocab // spec.tensor_parallel, spec.hidden, own_bucket=spec.tied_head and first != last)
    found = [table] if first else []
    if first and spec.positions:
        found.append(Parameter(spec.positions, spec.hidden))
    for layer in spec.stages[stage]:
        found += _layer(spec, spec.moe_layers[layer])
    if last:
        found += _norm(spec, spec.hidden)
        found += [] if spec.tied_head and first else [table]
    return found
