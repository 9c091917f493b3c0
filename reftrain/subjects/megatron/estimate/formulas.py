"""Megatron's bytes at rest and while loading, term by term, from its source. No constant is fitted.

Libraries' workspaces and activations are left out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reftrain.subjects.megatron.estimate.spec import MegatronSpec

Terms = dict[str, int]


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
    """In the order that Megatron registers them."""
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


class _BufferKey(NamedTuple):
    """FP8 parameters have buffers of their own, and so do experts."""

    fp8: bool
    expert: bool


@dataclass(frozen=True)
class Prediction:
    rank: int
    quantized_elements: int
    resting: Terms  # after a step
    dummy_gradients: int  # at rest too, but in Transformer Engine's cache
    loading: Terms | None  # at the load's peak; None where the formulas do not know it


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


class _Buffer:
    """One of Megatron's gradient buffers: its padded size, and what each shard of it owns."""

    def __init__(self, spec: MegatronSpec, parameters: Sequence[Parameter], shards: int, bucket: int | None) -> None:
        self.elements = 0
        self.owned: Counter[int] = Counter()
        self.owned_halves: Counter[int] = Counter()
        if not spec.sharded_optimizer:
            self.elements = sum(parameter.elements for parameter in parameters)
            self.owned[0] = self.elements
            self.owned_halves[0] = sum(parameter.elements for parameter in parameters if parameter.halves)
            return
        for placed, used in _buckets(parameters, bucket):
            size = _round_up(used, math.lcm(shards, spec.bucket_multiple))
            self.elements += size
            each = size // shards
            for start, parameter in placed:
                stop = start + parameter.elements
                for shard in range(start // each, (stop - 1) // each + 1):
                    part = min(stop, (shard + 1) * each) - max(start, shard * each)
                    self.owned[shard] += part
                    self.owned_halves[shard] += part * parameter.halves


def _buckets(parameters: Sequence[Parameter], limit: int | None) -> Iterator[tuple[list[tuple[int, Parameter]], int]]:
    placed: list[tuple[int, Parameter]] = []
    end = 0
    for parameter in reversed(parameters):
        if placed and (parameter.own_bucket or placed[-1][1].own_bucket or (limit and end >= limit)):
            yield placed, end
            placed, end = [], 0
        placed.append((_round_up(end, 64), parameter))
        end = placed[-1][0] + parameter.elements
    yield placed, end


def _fp8_bytes(spec: MegatronSpec, weight: Parameter) -> tuple[int, int]:
    """Rowwise and columnwise, with Transformer Engine's padded scales."""

    def scales(rows: int, summed: int) -> int:
        if spec.recipe == "mxfp8":
            return _round_up(rows, 128) * _round_up(summed // 32, 4)
        return 4 * -(-rows // 128) * _round_up(-(-summed // 128), 4)

    return weight.elements + scales(weight.rows, weight.columns), weight.elements + scales(weight.columns, weight.rows)


def _dummy_gradients(spec: MegatronSpec, stage: int, parameters: Sequence[Parameter]) -> int:
    """A fused weight gradient still hands autograd a tensor. One of each shape is kept for the whole run."""
    shapes = {(parameter.rows, parameter.columns) for parameter in parameters if parameter.quantizable}
    if stage == len(spec.stages) - 1:
        shapes.add((spec.vocab // spec.tensor_parallel, spec.hidden))
    return 2 * sum(map(math.prod, shapes)) if spec.dummy_gradients else 0


def can_gather(spec: MegatronSpec) -> bool:
    return spec.recipe is not None and spec.sharded_optimizer


def predict_stage(spec: MegatronSpec, stage: int, gather: bool) -> Iterator[Prediction]:
    """For each of the stage's ranks. With MXFP8, gather includes buffer reuse, as Megatron requires."""
    gather, release = gather and can_gather(spec), spec.release
    parameters, ranks = stage_parameters(spec, stage), spec.ranks // len(spec.stages)
    quantized = [parameter for parameter in parameters if parameter.quantizable and spec.recipe]
    elements = sum(parameter.elements for parameter in quantized)
    rowwise, columnwise = (sum(_fp8_bytes(spec, weight)[way] for weight in quantized) for way in (0, 1))

    members: dict[_BufferKey, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        members[_BufferKey(fp8=gather and parameter.quantizable, expert=parameter.expert)].append(parameter)
    split = {False: spec.tensor_parallel, True: spec.expert_parallel * spec.expert_tensor_parallel}
    bucket = spec.bucket_elements if stage == 0 else None
    buffers = {key: _Buffer(spec, group, ranks // split[key.expert], bucket) for key, group in members.items()}
    bf16 = 2 * sum(buffer.elements for key, buffer in buffers.items() if not key.fp8)
    plain = sum(parameter.elements for parameter in parameters) - elements
    halves = sum(parameter.elements for parameter in parameters if parameter.halves)
    plain_twice = gather and spec.recipe == "mxfp8" and release.reuse_holds_plain_weights_twice
    by_parameter = release.stores_optimizer_by_parameter or not spec.sharded_optimizer
    dummies = _dummy_gradients(spec, stage, parameters)

    for rank in range(ranks):
        places = [
            (buffer, rank // split[key.expert] if spec.sharded_optimizer else 0) for key, buffer in buffers.items()
        ]
        shard = sum(buffer.owned[place] for buffer, place in places)
        resting = {
            "bf16 weights": bf16,
            "bf16 weights, a second time": 2 * plain if plain_twice else 0,
            "FP8 weights": rowwise + columnwise,
            "gradients": spec.grad_bytes * sum(buffer.elements for buffer in buffers.values()),
            "masters": 4 * shard,
            "moments": 8 * shard,
        }
        owned_halves = sum(buffer.owned_halves[place] for buffer, place in places)
        optimizer_halves = owned_halves if spec.load_optimizer and by_parameter else 0
        loading = resting | {
            "FP8 weights": resting["FP8 weights"] if gather else 0,  # the copy comes with the first forward pass
            "moments": 8 * shard * spec.load_optimizer,
            "load: FP8 weights dequantized": 2 * elements if gather and not spec.streams_its_load else 0,
            "load: fc1's halves concatenated": 2 * halves + 12 * optimizer_halves,
            "load: moments allocated again": 8 * shard * spec.load_optimizer,
        }
        if gather and spec.recipe == "blockwise" and release.update_drops_blockwise_columns:
            resting["FP8 weights"] = rowwise
        yield Prediction(stage * ranks + rank, elements, resting, dummies, None if spec.unknown_load else loading)


def predict(spec: MegatronSpec, gather: bool) -> Prediction:
    """For the rank that needs the most."""
    ranks = (rank for stage in range(len(spec.stages)) for rank in predict_stage(spec, stage, gather))
    return max(ranks, key=lambda rank: max(sum(terms.values()) for terms in (rank.resting, rank.loading or {})))


def gather_saving(spec: MegatronSpec, rank: int | None) -> int:
    """At rest, on the first rank of that rank's pipeline stage. None is the last rank."""
    stage = len(spec.stages) - 1 if rank is None else min(rank, spec.ranks - 1) * len(spec.stages) // spec.ranks
    off, on = (sum(next(predict_stage(spec, stage, gather)).resting.values()) for gather in (False, True))
    return off - on
