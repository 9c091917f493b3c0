"""Follows a traced rank through Megatron's phases, and ends it when it has seen enough."""

import functools
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from reftrain.config.terms import PhaseName
from reftrain.emulator.device import MEMORY
from reftrain.emulator.refusal import refuse_unless
from reftrain.probe.recorder import PhaseMemory
from reftrain.record.explanation import LIBRARIES, Footprint
from reftrain.subjects.megatron.adapter import MegatronAdapter
from reftrain.subjects.megatron.trace import routing
from reftrain.subjects.megatron.trace.orders import STEPS, Orders
from reftrain.subjects.megatron.trace.terms import Terms

_POINTS = {"build": 20, "load": 40, "step": 150, "save": 20}


class Finished(BaseException):
    """Not an Exception, so that Megatron does not take it for a fault."""


def _thinned(history: list[int], points: int) -> list[int]:
    """The highest of each stretch, so that the peak stays."""
    stretch = max(1, -(-len(history) // points))
    return [max(history[start : start + stretch]) for start in range(0, len(history), stretch)]


class Tracer:
    def __init__(self, orders: Orders, folder: Path, training: Any, fresh: Footprint | None) -> None:
        """A resumed rank is given what the same rank did from scratch."""
        self._fresh = fresh
        self.phase: PhaseName = "build"
        self.vocabulary: int | None = None
        self._orders, self._training = orders, training
        self._adapter = MegatronAdapter(folder, 0, None)
        self._memory = PhaseMemory(MEMORY)
        self._timeline: list[list[int]] = []
        self._resting: dict[str, int] = {}
        self._loading: dict[str, int] | None = None
        self._at_peak: dict[str, int] = {}
        MEMORY.history = []
        for name, wrapper in (
            ("setup_model_and_optimizer", self._build),
            ("load_checkpoint", self._load),
            ("train_step", self._step),
            ("save_checkpoint", self._save),
        ):
            function = getattr(training, name, None)
            refuse_unless(function, f"a trace of a Megatron whose training module has no {name}")
            setattr(training, name, functools.wraps(function)(functools.partial(wrapper, function)))  # type: ignore[arg-type]

    @property
    def has_stepped(self) -> bool:
        return self._adapter.iteration == STEPS

    def footprint(self) -> Footprint:
        resting = dict(self._resting)
        libraries = resting.pop(LIBRARIES, 0)
        phases = self._memory.phases
        return Footprint(self._orders.rank, resting, self._loading, phases, libraries, self._at_peak, self._timeline)

    def _built(self, model_and_optimizer: Any) -> None:
        if self._memory.phases:
            return
        stage = import_module("megatron.core.parallel_state").get_pipeline_model_parallel_rank()
        refuse_unless(stage == self._orders.stage, "a trace of this order of ranks")
        self._adapter.found(model_and_optimizer)
        modules = (module for chunk in self._adapter.chunks for module in chunk.modules())
        self.vocabulary = next((module.vocab_size for module in modules if hasattr(module, "vocab_size")), None)
        routing.insist_on_tokens(self._adapter.chunks)
        self._end("build")
        if self._orders.until in ("parse", "build"):
            raise Finished

    def _build(self, build: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Only some stages read data, and the others would hear from rank 0 that there is any.
        self._training.get_args().do_train = True
        built = build(*arguments, **options)
        self._built(built)
        self.phase = "step"
        return built

    def _load(self, load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._built(arguments)
        self.phase = "load"
        result = load(*arguments, **options)
        self._end("load")
        if self._orders.until == "load":
            raise Finished
        return result

    def _step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = step(*arguments, **options)
        self._adapter.iteration += 1
        self._end("step")
        if self._adapter.iteration == 1 and self._fresh and self._fresh.phases[1].resting_bytes == MEMORY.current():
            self._go_on_as(self._fresh)
            raise Finished
        return result

    def _go_on_as(self, fresh: Footprint) -> None:
        """After their first steps the two hold the same bytes, so the rest need not be traced twice."""
        if max(phase.peak_bytes for phase in fresh.phases[2:]) > self._memory.peak_bytes:
            self._at_peak = fresh.at_peak or {}
        self._memory.phases += fresh.phases[2:]
        self._timeline += fresh.timeline[2:]

    def _save(self, save: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self.phase = "save"
        save(*arguments, **options)
        self._end("save")
        raise Finished

    def _end(self, phase: PhaseName) -> None:
        settings, held = self._training.get_args(), self._adapter.held()
        weights = "bf16" if settings.bf16 else "fp16" if settings.fp16 else "fp32"
        terms = Terms(held, weights, "FP4" if getattr(settings, "fp4", None) else "FP8")
        if phase != "save":
            self._resting = terms.at_rest(MEMORY.alive())
        if phase == "load":
            at_peak = self._loading = terms.while_loading(MEMORY.at_peak(), self._resting)
        else:
            at_peak = terms.at_work(MEMORY.at_peak())
        if MEMORY.peak() > self._memory.peak_bytes:
            self._at_peak = at_peak
        self._timeline.append([*_thinned(MEMORY.history or [], _POINTS[phase]), MEMORY.current()])
        MEMORY.history = []
        self._memory.end_phase(phase, self._adapter.iteration, held)
