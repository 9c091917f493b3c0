"""Collects what each step and evaluation of the reference trainer did, for the oracle to repeat on rank 0."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reftrain.config.terms import Evaluation, PhaseName, Step
from reftrain.probe.oracle import (
    Errors,
    Microbatch,
    SeenStep,
    Tensors,
    evaluation_errors,
    in_sample_order,
    sample_errors,
    step_errors,
)
from reftrain.subjects.reference.adapter import Probing
from reftrain.trainer.events import Listener
from reftrain.trainer.loop import Trainer
from reftrain.trainer.model.gpt import Dispatcher, Route
from reftrain.trainer.parallel.buckets import Piece, pieces_of


def whole_tensors(trainer: Trainer, pieces: Iterable[Piece]) -> Tensors:
    """Every rank's pieces put together, in float64. What no rank owns is NaN."""
    own = [(piece.name, piece.shape, piece.offsets, piece.values.numpy(force=True)) for piece in pieces]
    whole: dict[str, NDArray[Any]] = {}
    for shares in trainer.world.host.gather_objects(own):
        for name, shape, offsets, values in shares:
            if name not in whole:
                whole[name] = np.full(shape, np.nan)
            whole[name][tuple(slice(at, at + size) for at, size in zip(offsets, values.shape, strict=True))] = values
    return {name: torch.from_numpy(values) for name, values in whole.items()}


def gradient_pieces(trainer: Trainer) -> list[Piece]:
    return [piece for bucket in trainer.buckets for piece in pieces_of("grad", bucket.layout, bucket.grad_shard)]


class Oracle(Listener):
    def __init__(self, probing: Probing) -> None:
        self._probing, self._aside = probing, probing.memory.meter.aside
        self._microbatches: list[Microbatch] = []
        self._before: Tensors = {}
        self._gradients: Tensors = {}
        self._counts: list[list[int]] = []
        self._validated = 0

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        if name in ("step", "evaluation"):
            self._microbatches = []
            self._before = self._aside(lambda: whole_tensors(trainer, trainer.owned_state()))

    def phase_ended(self, trainer: Trainer, name: PhaseName) -> None:
        if name == "build":
            trainer.model = replace(trainer.model, dispatcher=self._noting_routes(trainer.model.dispatcher))

    def _noting_routes(self, dispatcher: Dispatcher) -> Dispatcher:
        def noted(experts: Tensor) -> Route:
            self._microbatches[-1].routes.append(np.array(experts.tolist()))
            return dispatcher(experts)

        return noted

    def forward_started(self, trainer: Trainer, batch: Tensor) -> None:
        self._microbatches.append(Microbatch(np.array(batch.tolist())))

    def gradients_ready(self, trainer: Trainer) -> None:
        self._gradients = self._aside(lambda: whole_tensors(trainer, gradient_pieces(trainer)))

    def experts_counted(self, trainer: Trainer, counts: Tensor) -> None:
        self._counts = counts.tolist()

    def stepped(self, trainer: Trainer, step: Step) -> None:
        self._probing.probe.seen.oracle = self._aside(lambda: self._repeat_step(trainer, step))

    def evaluated(self, trainer: Trainer, evaluation: Evaluation) -> None:
        self._probing.probe.seen.oracle = self._aside(lambda: self._repeat_evaluation(trainer, evaluation))

    def _everyones(self, trainer: Trainer) -> list[Microbatch]:
        return in_sample_order(trainer.world.host.gather_objects(self._microbatches))

    def _repeat_step(self, trainer: Trainer, step: Step) -> Errors:
        spec, microbatches = trainer.spec, self._everyones(trainer)
        after, batch = whole_tensors(trainer, trainer.owned_state()), spec.data.global_batch
        if trainer.world.rank:
            return {}
        gradients = {name.removeprefix("grad."): grad for name, grad in self._gradients.items()}
        seen = SeenStep(step, microbatches, self._before, after, gradients, self._counts)
        return sample_errors(spec, "train", (step.iteration - 1) * batch, batch, microbatches) | step_errors(spec, seen)

    def _repeat_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> Errors:
        spec, microbatches = trainer.spec, self._everyones(trainer)
        first, count = (
            self._validated * (evaluation.part == "validation"),
            spec.data.eval_iters * spec.data.global_batch,
        )
        self._validated += count
        if trainer.world.rank:
            return {}
        samples = sample_errors(spec, evaluation.part, first, count, microbatches)
        return samples | evaluation_errors(spec, evaluation.lm_loss, self._before, microbatches)
