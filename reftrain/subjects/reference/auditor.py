"""The hooks through which the probe audits the reference trainer."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from reftrain.checks.oracle import DEQUANTIZED, ORIENTATIONS, QUANTIZED, dequantizing, quantizing
from reftrain.config.spec import BLOCK
from reftrain.config.terms import PhaseName, Step
from reftrain.probe.adapter import MXFP8
from reftrain.probe.meter import Meter
from reftrain.probe.weights import WeightWatch
from reftrain.record.model import Collective, PhaseAudit
from reftrain.subjects.reference.adapter import Probing
from reftrain.trainer.events import Listener
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.loop import Trainer
from reftrain.trainer.model import router
from reftrain.trainer.model.gpt import Dispatcher, Route
from reftrain.trainer.model.layers import Weight
from reftrain.trainer.mxfp8 import E4M3, ELEMENTS, Blocks, Element, Quantized
from reftrain.trainer.parallel.group import Group

_KINDS: dict[str, Literal["reduce", "gather"]] = {
    **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor", "reduce"), "reduce"),
    **dict.fromkeys(("all_gather_single", "all_gather_into_tensor", "broadcast"), "gather"),
}


@dataclass(frozen=True)
class _Work:
    wait: Callable[[], None]


def _contents(tensors: list[Tensor]) -> list[bytes]:
    return [tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors]


class CollectiveWatch:
    """Watches torch.distributed itself for what moves gradients and weights.

    On a CPU it also takes the luck out of races. A collective works on a copy made as it starts, and its result
    lands only when it is awaited. Reading too early then always reads stale data; writing too early is seen, and wins.
    """

    def __init__(self, meter: Meter, weight_reads: Callable[[], int]) -> None:
        self.started: list[Collective] = []
        self._meter, self._weight_reads = meter, weight_reads

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in filter(lambda name: hasattr(dist, name), _KINDS):
                patches.enter_context(patch.object(dist, name, self._watched(_KINDS[name], getattr(dist, name))))
            yield

    def _watched(self, kind: Literal["reduce", "gather"], start: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **options: Any) -> _Work | None:
            # The first tensor is the one that receives.
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            started, index, reads = self.started, len(self.started), self._weight_reads()
            started.append(Collective(kind, str(tensors[0].dtype).removeprefix("torch.")))
            held = tensors if tensors[0].is_cpu else []
            before, copies = self._meter.aside(lambda: (_contents(held), [tensor.clone() for tensor in held]))
            work = self._meter.aside(lambda: start(*copies, *arguments[len(copies) :], **options))

            def wait() -> None:
                if work is not None:
                    work.wait()
                if not started[index].awaited:
                    disturbed = self._meter.aside(lambda: _contents(held) != before)
                    overlapped = self._weight_reads() > reads
                    started[index] = replace(started[index], awaited=True, overlapped=overlapped, disturbed=disturbed)
                    if copies and not disturbed:
                        self._meter.aside(lambda: tensors[0].copy_(copies[0]))

            if work is None:
                wait()
            return None if work is None else _Work(wait)

        return watched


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


def try_known_vectors(backend: Backend, device: torch.device) -> dict[str, str]:
    """Through the run's own kernels."""
    found = {}
    for way in ORIENTATIONS:
        # Each block is written as a row here, and turned for the other orientation.
        order = (0, 1) if way == "rowwise" else (1, 0)
        for name, element in ELEMENTS.items():
            vectors = [values for kind, values, _ in QUANTIZED if kind == name]
            matrix = torch.zeros(BLOCK, BLOCK, dtype=torch.bfloat16)
            for row, values in zip(matrix, vectors, strict=False):
                row[: len(values)] = torch.tensor(values)
            blocks = getattr(backend.quantize(matrix.permute(order).contiguous().to(device), element), way)
            data, scales = (part.view(torch.uint8).permute(order).tolist() for part in (blocks.data, blocks.scales))
            for values, codes, (scale,) in zip(vectors, data, scales, strict=False):
                shown = bytes(codes).rstrip(b"\0").ljust(len(values), b"\0")
                found[quantizing(way, name, values)] = f"{scale:02x}: {shown.hex(' ')}"

        ones = torch.ones(BLOCK, BLOCK).to(E4M3.dtype).to(device)
        extremes = torch.tensor([*DEQUANTIZED] * BLOCK, dtype=torch.uint8)[:BLOCK].to(device)
        worth = backend.dequantize(Blocks(ones, extremes.view((BLOCK, 1) if way == "rowwise" else (1, BLOCK))))
        for scale, value in zip(DEQUANTIZED, worth.permute(order)[:, 0].tolist(), strict=False):
            found[dequantizing(way, scale)] = repr(value)
    return found
