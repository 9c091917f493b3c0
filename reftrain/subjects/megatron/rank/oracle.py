"""Collects what each step and evaluation of Megatron did, for the oracle to repeat on rank 0.

Every rank is a data-parallel one, and Megatron's rows are in the plain model's order. So shards need only be joined
and renamed, and experts stacked.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from reftrain.config.spec import Spec
from reftrain.config.terms import PhaseName
from reftrain.probe.digest import Shard
from reftrain.probe.oracle import (
    Errors,
    Microbatch,
    SeenStep,
    Tensors,
    evaluation_errors,
    in_sample_order,
    sample_errors,
    step_errors,
    with_fp32_betas,
)
from reftrain.probe.recorder import Probe
from reftrain.subjects.megatron.checkpoints.tensors import IN_A_LAYER, OUTSIDE_LAYERS
from reftrain.subjects.megatron.rank.adapter import MegatronAdapter
from reftrain.subjects.megatron.rank.hooks import Model

_PLAIN_NAMES = {theirs: ours for ours, theirs in OUTSIDE_LAYERS.items()} | {
    theirs: ours for ours, spellings in IN_A_LAYER.items() for theirs in spellings
}
_NAME = re.compile(r"(?P<kind>(master|exp_avg|exp_avg_sq)\.)?(decoder\.layers\.(?P<layer>\d+)\.)?(?P<rest>.+)")
_EXPERT_WEIGHTS = (
    re.compile(r"mlp\.experts\.linear_(?P<matrix>fc[12])\.weight(?P<expert>\d+)"),
    re.compile(r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.linear_(?P<matrix>fc[12])\.weight"),
)


@dataclass(frozen=True)
class _HostShard:
    name: str
    shape: tuple[int, int]
    start: int
    values: NDArray[np.float32]


@dataclass
class _Notes:
    """One rank's part in one phase. Nothing of it is on the device."""

    before: list[_HostShard] = field(default_factory=list)
    after: list[_HostShard] = field(default_factory=list)
    gradients: list[_HostShard] = field(default_factory=list)
    microbatches: list[Microbatch] = field(default_factory=list)
    balance_losses: list[float] = field(default_factory=list)  # for each microbatch and layer
    counts: dict[int, list[int]] = field(default_factory=dict)  # by layer


class Oracle:
    def __init__(self, spec: Spec, probe: Probe, adapter: MegatronAdapter) -> None:
        self._spec, self._probe, self._adapter = spec, probe, adapter
        self._notes = _Notes()
        self._watching = False
        self._validated = 0

    def attach(self, model: Model) -> None:
        with self._adapter.reading("the model and the optimizer", "oracle"):
            (chunk,), optimizer = model.chunks, model.optimizer
            chunk.register_forward_pre_hook(partial(self._aside, "the tokens", self._note_tokens), with_kwargs=True)
            optimizer.step = self._before(optimizer.step, "the reduced gradients", self._note_gradients)
            for name, named in self._adapter.parameters.items():
                if name.endswith(".router.weight"):
                    self._attach_to_router(named.module)

    def _attach_to_router(self, router: Any) -> None:
        router.register_forward_hook(partial(self._aside, "the choice of experts", self._note_routes))
        attach = router.attach_and_log_load_balancing_loss
        router.attach_and_log_load_balancing_loss = self._before(attach, "the balance loss", self._note_balance_loss)

    def _aside(self, what: str, work: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
        """The work costs the run no bytes, and cannot stop it."""
        if self._watching:
            with self._adapter.reading(what, "oracle"):
                self._probe.memory.meter.aside(lambda: work(*arguments, **options))

    def _before(self, function: Callable[..., Any], what: str, note: Callable[..., None]) -> Callable[..., Any]:
        @wraps(function)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            self._aside(what, note, *arguments, **options)
            return function(*arguments, **options)

        return wrapped

    def _note_tokens(self, chunk: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        tokens = np.array((arguments[0] if arguments else options["input_ids"]).tolist())
        labels = np.array(options["labels"].tolist())
        if options.get("loss_mask") is not None and not np.all(options["loss_mask"].tolist()):
            self._adapter.absent.setdefault("oracle", "the oracle knows no loss that leaves some tokens out")
        self._notes.microbatches.append(Microbatch(np.concatenate([tokens, labels[:, -1:]], axis=1)))

    def _note_routes(self, router: Any, arguments: Any, output: tuple[Tensor, Tensor]) -> None:
        """Megatron's tokens go position by position, and the plain model's sequence by sequence."""
        microbatch, routing = self._notes.microbatches[-1], np.array(output[1].tolist())
        # Some dispatchers ask for the experts' numbers, and the others for a mask.
        experts = routing.nonzero()[1] if routing.dtype == bool else routing
        by_position = experts.reshape(self._spec.data.seq_length, len(microbatch.tokens), router.topk)
        microbatch.routes.append(by_position.swapaxes(0, 1).reshape(-1, router.topk))
        if router.enable_expert_bias:
            self._notes.counts[router.layer_number - 1] = router.local_tokens_per_expert.tolist()

    def _note_balance_loss(self, activation: Tensor, coefficient: float, loss: Tensor, *_: Any, **__: Any) -> None:
        self._notes.balance_losses.append(loss.item() / coefficient)

    def _note_gradients(self, *_: Any, **__: Any) -> None:
        self._notes.gradients = _on_host(self._adapter.gradients())

    def phase_started(self, phase: PhaseName) -> None:
        self._notes, self._watching = _Notes(), phase in ("step", "evaluation")
        self._aside("the optimizer's state", self._note_state, self._notes.before)

    def _note_state(self, shards: list[_HostShard]) -> None:
        shards += _on_host(self._adapter.state())

    def phase_ended(self, phase: PhaseName) -> None:
        """Every rank takes part in the exchange, whatever it failed to read."""
        if not self._watching:
            return
        if phase == "step":
            self._aside("the optimizer's state", self._note_state, self._notes.after)
        adapter = self._adapter
        for part in ("states", "steps"):
            if part in adapter.absent:
                adapter.absent.setdefault("oracle", adapter.absent[part])
        by_rank = adapter.exchange(None if "oracle" in adapter.absent else self._notes)
        if adapter.rank == 0 and None not in by_rank:
            self._aside(f"the {phase} as the oracle knows it", self._repeat, phase, by_rank)
        self._notes, self._watching = _Notes(), False

    def _repeat(self, phase: PhaseName, by_rank: Sequence[_Notes]) -> None:
        microbatches = in_sample_order([notes.microbatches for notes in by_rank])
        before = _whole(shard for notes in by_rank for shard in notes.before)
        batch = self._spec.data.global_batch
        if phase == "step":
            errors = self._sample_errors("train", (self._adapter.iteration - 1) * batch, batch, microbatches)
            spec = replace(self._spec, optimizer=with_fp32_betas(self._spec.optimizer))
            errors |= step_errors(spec, self._seen_step(by_rank, microbatches, before))
        else:
            count = self._spec.data.eval_iters * batch
            errors = self._sample_errors("validation", self._validated, count, microbatches)
            errors |= evaluation_errors(self._spec, self._probe.evaluations[-1].lm_loss, before, microbatches)
            self._validated += count
        self._probe.seen.oracle = errors

    def _sample_errors(self, part: str, first: int, count: int, read: Sequence[Microbatch]) -> Errors:
        """The rule is told to leave the samples of mock data out."""
        return sample_errors(self._spec, part, first, count, read) if self._spec.data.path else {}

    def _seen_step(self, by_rank: Sequence[_Notes], microbatches: Sequence[Microbatch], before: Tensors) -> SeenStep:
        after = _whole(shard for notes in by_rank for shard in notes.after)
        gradients = _whole(shard for notes in by_rank for shard in notes.gradients)
        if self._adapter.iteration == 1:
            # Adam makes its moments in its first step.
            before = {name: torch.zeros_like(tensor) for name, tensor in after.items()} | before
        balance_losses = [loss for notes in by_rank for loss in notes.balance_losses]
        results = replace(self._probe.steps[-1], balance_loss=float(np.mean(balance_losses or [0.0])))
        counts = np.sum([list(notes.counts.values()) for notes in by_rank], axis=0)
        return SeenStep(results, microbatches, before, after, gradients, counts.tolist())


def _on_host(shards: Iterable[Shard]) -> list[_HostShard]:
    return [
        _HostShard(shard.name, shard.shape, shard.start, shard.values.detach().cpu().float().numpy().copy())
        for shard in shards
    ]


def _whole(shards: Iterable[_HostShard]) -> Tensors:
    """The plain model's tensors, in float64. What no rank owns is NaN."""
    stacks: dict[str, dict[int | None, NDArray[np.float64]]] = defaultdict(dict)
    for shard in shards:
        name, index = _plain_place(shard.name)
        if index not in stacks[name]:
            is_vector = shard.shape[1] == 1
            stacks[name][index] = np.full(shard.shape[0] if is_vector else shard.shape, np.nan)
        stacks[name][index].reshape(-1)[shard.start : shard.start + len(shard.values)] = shard.values
    return {
        name: torch.from_numpy(stack[None] if None in stack else np.stack([stack[i] for i in range(len(stack))]))
        for name, stack in stacks.items()
    }


def _plain_place(name: str) -> tuple[str, int | None]:
    """The plain model's name for a tensor, and its index if that model stacks it with other experts' or layers'."""
    parts = _NAME.fullmatch(name)
    assert parts
    kind, layer, rest = parts["kind"] or "", parts["layer"], parts["rest"]
    for pattern in _EXPERT_WEIGHTS:
        weight = pattern.fullmatch(rest)
        if weight:
            return f"{kind}layers.{layer}.mlp.{weight['matrix']}", int(weight["expert"])
    if rest not in _PLAIN_NAMES:
        raise LookupError(f"the oracle's model has no {name.removeprefix(kind)}")
    plain = _PLAIN_NAMES[rest]
    if plain == "expert_bias":
        return plain, int(layer)
    return f"{kind}layers.{layer}.{plain}" if layer else f"{kind}{plain}", None
