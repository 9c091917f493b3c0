"""The hooks through which the probe audits the reference trainer."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch.distributed.checkpoint as dcp
from torch import Tensor

from reftrain.config.terms import PhaseName, Step
from reftrain.probe.adapter import MXFP8
from reftrain.probe.codec import try_known_vectors
from reftrain.probe.weights import WeightWatch
from reftrain.record.model import PhaseAudit
from reftrain.subjects.reference.adapter import Probing
from reftrain.subjects.reference.collectives import CollectiveWatch
from reftrain.trainer.events import Listener
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.loop import Trainer
from reftrain.trainer.model import router
from reftrain.trainer.model.gpt import Dispatcher, Route
from reftrain.trainer.model.weight import Weight
from reftrain.trainer.mxfp8 import E4M3, Element, Quantized
from reftrain.trainer.parallel.group import Group

# If the next step never comes, a held save goes ahead after this long.
_LONGEST_HOLD_SECONDS = 10


def _fetching_sizes(dispatcher: Dispatcher) -> Dispatcher:
    """A route may leave its counts on the device, where they would go unseen."""

    def fetching(choices: Tensor) -> Route:
        route = dispatcher(choices)
        list(route.sizes)
        return route

    return fetching


@dataclass(frozen=True)
class _WatchedWeight:
    name: str
    first_row: int
    weight: Weight
    recipe: MXFP8
    watch: WeightWatch

    @property
    def main_grad(self) -> Tensor:
        gradient = self.weight.main_grad
        (self.watch.saw_gradient if self.has_grad else self.watch.mark_stale)(self.name, gradient)
        return gradient

    @property
    def has_grad(self) -> bool:
        return self.weight.has_grad

    def values(self) -> Tensor:
        values = self.weight.values()
        self.watch.saw_values(self.name, self.first_row, values)
        return values

    def quantized(self) -> Quantized:
        weights = self.weight.quantized()
        self.watch.saw_quantized(self.name, self.first_row, vars(weights), self.recipe)
        return weights

    def grad_done(self) -> None:
        self.watch.saw_written(self.name, self.weight.main_grad)
        self.weight.grad_done()


def _watched_weights(trainer: Trainer, watch: WeightWatch) -> dict[str, Weight]:
    slots = (slot for bucket in trainer.buckets for slot in bucket.layout.slots)
    first_rows = {slot.parameter.name: slot.first_row for slot in slots}
    return {
        name: _WatchedWeight(name, first_rows[name], weight, MXFP8(trainer.backend), watch)
        for name, weight in trainer.model.weights.items()
    }


class Auditor(Listener):
    def __init__(self, probing: Probing) -> None:
        self._probing = probing
        self._collectives = CollectiveWatch(probing.memory.meter, lambda: probing.probe.weights.reads)
        self._may_write = threading.Event()
        self._in_a_phase = False

    @property
    def _seen(self) -> PhaseAudit:
        return self._probing.probe.seen

    @contextmanager
    def attached(self) -> Iterator["Auditor"]:
        with ExitStack() as patches:
            patches.enter_context(self._collectives.attached())
            patches.enter_context(patch.object(Backend, "operands", self._noting_elements(Backend.operands)))
            patches.enter_context(patch.object(Group, "exchange_counts", self._noting_rows(Group.exchange_counts)))
            patches.enter_context(patch.object(router, "route", self._noting_dtype(router.route)))
            patches.enter_context(patch.object(dcp, "save", self._on_a_slow_disk(dcp.save)))
            yield self

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        self._collectives.started = self._seen.collectives
        self._in_a_phase = True
        spec, iteration = trainer.spec, trainer.progress.iteration
        stopping = trainer.stopping or iteration == spec.iterations
        if name == "save" and spec.checkpoint.asynchronous and not stopping:
            self._may_write.clear()
        elif name == "save":
            self._may_write.set()

    def phase_ended(self, trainer: Trainer, name: PhaseName) -> None:
        self._in_a_phase = False
        if name == "build":
            probe = self._probing.probe
            weights = _watched_weights(trainer, probe.weights)
            trainer.model = replace(
                trainer.model, weights=weights, dispatcher=_fetching_sizes(trainer.model.dispatcher)
            )
            vectors = probe.memory.meter.aside(lambda: try_known_vectors(trainer.backend, trainer.world.device))
            probe.audit.codec.update(vectors)
            probe.audit.watched.append("waits")
            if trainer.world.device.type == "cpu":
                probe.audit.watched.append("writes")

    def forward_started(self, trainer: Trainer, batch: Tensor) -> None:
        self._probing.probe.saw_microbatch(batch)

    def stepped(self, trainer: Trainer, step: Step) -> None:
        self._may_write.set()

    def saved(self, trainer: Trainer, iteration: int) -> None:
        self._seen.save_completed |= self._in_a_phase

    def _on_a_slow_disk(self, save: Callable[..., Any]) -> Callable[..., Any]:
        """An asynchronous save is held until the next step has changed the state, so a race is always lost."""

        def late(*arguments: Any, **options: Any) -> Any:
            self._may_write.wait(_LONGEST_HOLD_SECONDS)
            return save(*arguments, **options)

        return late

    def _noting_elements(self, quantize: Callable[..., Quantized]) -> Callable[..., Quantized]:
        def noted(backend: Backend, x: Tensor, element: Element, **options: bool) -> Quantized:
            phase = self._seen
            phase.elements = sorted({*phase.elements, "e4m3" if element == E4M3 else "e5m2"})
            return quantize(backend, x, element, **options)

        return noted

    def _noting_dtype(self, route: Callable[..., Any]) -> Callable[..., Any]:
        def noted(logits: Tensor, *rest: Any) -> Any:
            self._seen.router_dtype = str(logits.dtype).removeprefix("torch.")
            return route(logits, *rest)

        return noted

    def _noting_rows(self, exchange: Callable[..., Any]) -> Callable[..., Any]:
        def noted(group: Group, sent: Tensor) -> Any:
            exchanged, phase = exchange(group, sent), self._seen
            phase.row_multiple = math.gcd(phase.row_multiple, *(rows for peer in exchanged[1] for rows in peer))
            return exchanged

        return noted
