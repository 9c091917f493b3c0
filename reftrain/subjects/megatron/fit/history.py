"""Cuts a traced rank's allocations into phases, and finds the microbatches that stand for those left out."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any

from torch import Tensor

from reftrain.config.terms import PhaseName
from reftrain.emulator.device import MEMORY, storage_of
from reftrain.record.allocations import ALLOCATE, PhaseEvents, pack
from reftrain.subjects.megatron.fit.traces import ALLOCATOR_VARIABLES, TracerSettings

_POINTS = {"build": 20, "load": 40, "step": 150, "evaluation": 40, "save": 20}


def _thinned(totals: list[int], points: int) -> list[int]:
    """The highest of each stretch, so that the peak stays."""
    stretch = max(1, -(-len(totals) // points))
    return [max(totals[start : start + stretch]) for start in range(0, len(totals), stretch)]


def _hand_over(stream: int, gradient: Tensor) -> None:
    MEMORY.record_stream(storage_of(gradient), stream)


class PhaseLog:
    """`went_through` is called when the first microbatch has passed through every virtual stage."""

    def __init__(self, settings: TracerSettings, went_through: Callable[[], None]) -> None:
        assert MEMORY.log
        self._log, self._settings = MEMORY.log, settings
        self._went_through = went_through
        self._chunks, self._in_a_round = 1, 1
        self._bytes_at_start = self._forwards = 0
        self._follows_a_forward = False
        self._steady_ends: list[int] = []  # of the backward passes that take turns with forward passes

    def allocator_settings(self) -> tuple[str, ...]:
        """Read in the rank, since an entry script may set them."""
        return (*filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), *self._log.settings)

    def watch_the_schedule(self) -> None:
        schedules = import_module("megatron.core.pipeline_parallel.schedules")
        self._after(schedules, "forward_step", lambda given: self._passed(forward=True, backward=False))
        self._after(schedules, "backward_step", lambda given: self._passed(forward=False, backward=True))
        if combined := sys.modules.get("megatron.core.pipeline_parallel.combined_1f1b"):
            self._after(combined, "combined_forward_backward_step", self._passed_together)

    def watch_the_model(self, chunks: Sequence[Any]) -> None:
        """It has a chunk for each virtual stage."""
        self._chunks = len(chunks)
        self._in_a_round = self._settings.in_a_round if len(chunks) > 1 else 1
        # Megatron may wrap the model on a stream of its own. Autograd then hands each gradient over to that one.
        for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
            buffer = getattr(parameter, "main_grad", None)
            if buffer is not None and (stream := MEMORY.stream_of(storage_of(buffer))):
                parameter.register_hook(functools.partial(_hand_over, stream))

    @staticmethod
    def _after(module: Any, name: str, hear: Callable[[dict[str, Any]], None]) -> None:
        function = getattr(module, name)
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def watched(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            hear(dict(zip(names, arguments, strict=False)) | options)
            return result

        setattr(module, name, watched)

    def _passed_together(self, given: dict[str, Any]) -> None:
        self._passed(forward=given.get("f_model") is not None, backward=given.get("b_model") is not None)

    def _passed(self, *, forward: bool, backward: bool) -> None:
        if forward:  # the host runs only so far ahead of the GPU, even if it never waits
            self._log.caught_up()
        if backward and (forward or self._follows_a_forward):
            self._steady_ends.append(len(self._log.events))
        self._follows_a_forward = not backward
        self._forwards += forward
        if forward and self._forwards == (self._chunks - 1) * self._in_a_round + 1:
            self._went_through()

    def end_phase(self, name: PhaseName) -> tuple[PhaseEvents, list[int]]:
        """Also returns the allocated bytes over time."""
        self._log.caught_up()
        events, self._log.events = self._log.events, []
        ends, self._steady_ends = self._steady_ends, []
        changes = (size if action == ALLOCATE else -size for size, _, action in events)
        totals = list(accumulate(changes, initial=self._bytes_at_start))
        self._bytes_at_start = totals[-1]
        timeline = [*_thinned(totals[1:], _POINTS[name]), totals[-1]]

        passes = self._in_a_round * self._chunks
        if len(ends) <= passes:
            return PhaseEvents(name, pack(events)), timeline
        start, end = ends[-1 - passes], ends[-1]
        # The schedule lets go of the last pass's gradient only after this one has returned.
        while end < len(events) and events[end][2] != ALLOCATE and totals[end + 1] >= totals[start]:
            end += 1
        repeats = -(-self._settings.microbatches_left_out // self._in_a_round)
        return PhaseEvents(name, pack(events), (start, end), repeats), timeline
