"""Repeats each update of Megatron from its own gradients. That needs no model, and each rank repeats its own shards."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from reftrain.probe.digest import Shard, Share, combine, share_of
from reftrain.probe.oracle import STATE, Errors, adamw_errors, apart, clipped, with_fp32_betas
from reftrain.probe.plain_model import rate_after
from reftrain.probe.recorder import Probe
from reftrain.record.model import sketch_error
from reftrain.subjects.megatron.job.update_spec import Update
from reftrain.subjects.megatron.rank.adapter import MegatronAdapter, is_quantized
from reftrain.subjects.megatron.rank.hooks import Model, Result

# Adam treats each element alone, so a sample of a large shard will do. The norm takes in every element.
_MOST_SAMPLED = 1 << 16
_SUMMED_AT_ONCE = 1 << 22
# Two copies of a gradient differ by rounding at most, and two parts of a tensor by more than their own norm.
_COPIES_AGREE_TO = 1e-2

Squares = dict[tuple[str, int], float]  # by a shard's name and start


class UpdateOracle:
    def __init__(self, update: Update, probe: Probe, adapter: MegatronAdapter) -> None:
        self._update, self._probe, self._adapter = update, probe, adapter
        self._before: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._for_the_norm: tuple[Squares, Share] | None = None

    def attach(self, model: Model) -> None:
        with self._adapter.reading("the optimizer", "update"):
            step = model.optimizer.step

            @wraps(step)
            def noting_step(*arguments: Any, **options: Any) -> Any:
                with self._adapter.reading("the reduced gradients", "update"):
                    self._probe.memory.meter.aside(self._note_inputs)
                return step(*arguments, **options)

            model.optimizer.step = noting_step

    def _note_inputs(self) -> None:
        gradients = self._adapter.gradients()
        self._before, self._gradients = _sampled(self._adapter.state()), _sampled(gradients)
        squares = {(shard.name, shard.start): _sum_of_squares(shard.values) for shard in gradients}
        self._for_the_norm = squares, share_of([rows for shard in gradients for rows in shard.as_rows()])

    def step_ended(self, result: Result) -> None:
        """Every rank takes part in the exchange, whatever it failed to read."""
        adapter = self._adapter
        for part in ("states", "reads", "steps"):
            if part in adapter.absent:
                adapter.absent.setdefault("update", adapter.absent[part])
        if self._for_the_norm is None:
            adapter.absent.setdefault("update", "the probe did not see the optimizer's step")
        by_rank = adapter.exchange(None if "update" in adapter.absent else self._for_the_norm)
        self._for_the_norm = None
        if None in by_rank:
            return
        with adapter.reading("the update", "update"):
            self._probe.seen.update = self._probe.memory.meter.aside(lambda: self._errors(result.grad_norm, by_rank))

    def _errors(self, norm: float, by_rank: Sequence[tuple[Squares, Share]]) -> Errors:
        update, adapter = self._update, self._adapter
        step, after = adapter.iteration, _sampled(adapter.state())
        samples = (step - 1) * update.global_batch
        optimizer = with_fp32_betas(update.optimizer)
        errors: dict[str, float] = {}
        for name, gradient in self._gradients.items():
            plain_name = _without_part(name)
            decays = update.decays(plain_name, adapter.parameters[name].tensor.dim())
            settings = replace(optimizer, weight_decay=rate_after(samples, update.weight_decay) if decays else 0.0)
            rate = rate_after(samples, update.schedule_of(plain_name), update.last_decay)
            # Adam makes its moments in its first step.
            before = {f"{kind}.{name}": torch.zeros_like(gradient) for kind in STATE[1:]} | self._before
            errors |= adamw_errors(name, before, after, clipped(gradient, norm, optimizer.clip), settings, rate, step)
        # The adapter gives the highest rate on this rank, which need not hold a decoupled weight.
        rates = [
            rate_after(step * update.global_batch, schedule, update.last_decay)
            for schedule in (update.rate, update.decoupled_rate)
        ]
        found = {"learning rate": apart(adapter.rate(), min(rates, key=lambda rate: abs(rate - adapter.rate())))}
        if optimizer.clip or norm:  # without clipping, Megatron need not take the norm
            found["gradient norm"] = apart(norm, whole_norm(by_rank))
        return found | {"update": errors}


def _sampled(shards: Sequence[Shard]) -> dict[str, Tensor]:
    """On the host. An odd stride does not keep to the same columns."""
    samples = {}
    for shard in shards:
        if is_quantized(shard.values):
            raise NotImplementedError(f"{shard.name} is held only in FP8")
        stride = len(shard.values) // _MOST_SAMPLED | 1
        samples[shard.name] = shard.values.detach()[::stride].cpu().clone()
    return samples


def _sum_of_squares(values: Tensor) -> float:
    return sum(float(section.double().square().sum()) for section in values.split(_SUMMED_AT_ONCE))


def _without_part(name: str) -> str:
    return name.partition(" (")[0]


def whole_norm(by_rank: Sequence[tuple[Mapping[tuple[str, int], float], Share]]) -> float:
    """A weight that several tensor-parallel ranks or pipeline stages hold counts once.

    Such copies are known by their equal gradients, and not by Megatron's marks on them, which may be wrong.
    """
    squares: dict[str, float] = defaultdict(float)
    for (name, _), square in {shard: square for own, _ in by_rank for shard, square in own.items()}.items():
        squares[name] += square
    counted: dict[str, list[Sequence[float]]] = defaultdict(list)
    total = 0.0
    for name, fingerprint in combine(share for _, share in by_rank).items():
        alike = counted[_without_part(name).replace("output_layer.", "embedding.word_embeddings.")]
        if not any(sketch_error(fingerprint.sketch, sketch) <= _COPIES_AGREE_TO for sketch in alike):
            alike.append(fingerprint.sketch)
            total += squares[name]
    return math.sqrt(total)
