"""Tells the probe when Megatron's phases begin and end, by wrapping functions of its training module."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from reftrain.config.spec import spec_from_dict
from reftrain.config.terms import Evaluation, PhaseName, Step
from reftrain.probe.meter import Meter
from reftrain.probe.recorder import PhaseMemory, Probe, environment_of
from reftrain.record.model import PROBED_PARTS, Part
from reftrain.record.stored import write_record
from reftrain.subjects.megatron.adapter import MegatronAdapter
from reftrain.subjects.megatron.auditor import Auditor
from reftrain.subjects.megatron.fp8_tensors import RECIPES
from reftrain.subjects.megatron.oracle import Oracle
from reftrain.subjects.megatron.orders import PROBED, Orders
from reftrain.trainer.checkpoint.folders import TRACKER

TRAINING = "megatron.training.training"
_BUILDER = "setup_model_and_optimizer"
_PHASES: dict[str, PhaseName] = {
    "load_checkpoint": "load",
    "train_step": "step",
    "evaluate": "evaluation",
    "save_checkpoint": "save",
}
_LOST_WITHOUT: dict[str, list[Part]] = {
    _BUILDER: ["states", "reads", "gradients", "features", "oracle"],
    "load_checkpoint": ["load"],
    "train_step": sorted(PROBED_PARTS),
    "evaluate": ["evaluation"],
    "save_checkpoint": ["save"],
}


class Probing:
    """The meter is opened only when the model is built, so that Megatron is the first to touch its GPU."""

    def __init__(self, orders: Orders, open_meter: Callable[[], Meter]) -> None:
        self._open_meter, self._watches_host = open_meter, orders.watches_host
        self._folder = Path(orders.folder)
        self._adapter = MegatronAdapter(self._folder, orders.first_step, RECIPES.get(orders.recipe or ""))
        if orders.recipe and orders.recipe not in RECIPES:
            self._adapter.absent["reads"] = f"the probe cannot repeat the quantization of {orders.recipe} scaling"
        self._oracle_spec = spec_from_dict(orders.oracle_spec) if orders.oracle_spec else None
        self._oracle: Oracle | None = None
        self._training: Any = None
        self._weights: dict[str, str] = {}
        self._began = False

    def _begin_build(self) -> None:
        if not self._began:
            self._began = True
            memory = PhaseMemory(self._open_meter())
            self._probe = Probe(self._adapter, memory, audited=True, watches_host=self._watches_host)
            self._auditor = Auditor(self._probe, self._adapter)
            self._probe.begin("build")

    def attach(self, training: ModuleType) -> None:
        self._training = training
        for name, parts in _LOST_WITHOUT.items():
            if not hasattr(training, name):
                self._adapter.absent |= dict.fromkeys(parts, f"{TRAINING} has no {name}")
            elif name == _BUILDER:
                setattr(training, name, self._around_build(getattr(training, name)))
            else:
                setattr(training, name, self._around(getattr(training, name), _PHASES[name]))
        if torch.cuda.is_available():
            self._keep_logged_peaks_true()

    def _keep_logged_peaks_true(self) -> None:
        """The probe resets the allocator's peaks after each phase, and Megatron must not notice."""
        memory_stats = torch.cuda.memory_stats

        def as_if_never_reset(device: Any = None) -> Any:
            stats = memory_stats(device)
            if self._began:
                memory = self._probe.memory
                peak = max(memory.peak_bytes, memory.meter.peak())
                for kind, size in {"allocated": peak, "requested": peak, "reserved": memory.reserved_bytes}.items():
                    stats[f"{kind}_bytes.all.peak"] = max(size, stats.get(f"{kind}_bytes.all.peak", 0))
            return stats

        torch.cuda.memory_stats = torch.cuda.memory.memory_stats = as_if_never_reset

    def _end_build(self) -> None:
        self._begin_build()
        if not self._probe.memory.phases:
            self._probe.end("build")

    def _around_build(self, build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            self._begin_build()
            built = build(*arguments, **options)
            self._adapter.found(built)
            self._auditor.attach()
            if self._oracle_spec:
                self._oracle = Oracle(self._oracle_spec, self._probe, self._adapter)
                self._oracle.attach(built)
            self._end_build()
            # A load happens inside the builder, which only now gives the model and the optimizer.
            self._probe.note_state(self._probe.memory.phases[-1].name)
            return built

        return wrapped

    def _around(self, function: Callable[..., Any], phase: PhaseName) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            self._end_build()
            self._probe.begin(phase)
            if self._oracle:
                self._oracle.phase_started(phase)
            self._auditor.phase = phase
            result = function(*arguments, **options)
            self._auditor.phase = None
            if phase == "step":
                self._adapter.iteration += 1
            elif phase == "load":
                with self._adapter.reading("the step that was loaded", "load"):
                    self._adapter.iteration = int(result[0])
            self._probe.end(phase)
            with self._adapter.reading(f"the results of a {phase}", "steps"):
                self._note_results(phase, result)
            if self._oracle:
                self._oracle.phase_ended(phase)
            if phase != "load":
                self._probe.note_state(phase)
            return result

        return wrapped

    def _note_results(self, phase: PhaseName, result: Any) -> None:
        """Only the last pipeline stage has losses."""
        probe, iteration = self._probe, self._adapter.iteration
        if phase == "step":
            self._auditor.step_ended()
            self._weights = dict(sorted(probe.weights.last_read.items()))
            losses, grad_norm = result[0], result[5]
            if losses:
                samples = self._adapter.progress()["scheduled_samples"]
                norm = float(grad_norm or 0)
                probe.steps.append(Step(iteration, samples, float(losses["lm loss"]), None, norm, self._adapter.rate()))
        elif phase == "evaluation" and result[0]:
            probe.evaluations.append(Evaluation(iteration, "validation", False, float(result[0]["lm loss"])))
        elif phase == "save":
            tracker = self._folder / "checkpoints" / TRACKER
            probe.seen.save_completed = tracker.exists() and tracker.read_text().strip() == str(iteration)

    def finish(self) -> None:
        """Rank 0 writes the record, if any phase went through the probe."""
        if not self._began:
            return
        adapter, probe = self._adapter, self._probe
        self._auditor.run_ended()
        probe.note_state("end")
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        environment = environment_of(device, adapter.ranks, probe.memory.meter)
        if "transformer_engine" in sys.modules:
            environment["transformer_engine"] = metadata.version("transformer_engine")
        largest = max((named.tensor.numel() for named in adapter.parameters.values()), default=0)
        record = probe.record(self._running_arguments(), environment, 4 * largest, self._weights)
        absent = {part: reason for own in adapter.exchange(adapter.absent) for part, reason in own.items()}
        if adapter.rank == 0:
            write_record(replace(record, subject="megatron", absent=absent), self._folder / PROBED)

    def _running_arguments(self) -> dict[str, str]:
        """Megatron learns these from its data, after it has printed its arguments."""
        arguments = self._training.get_args() if hasattr(self._training, "get_args") else None
        return {
            name: str(bool(getattr(arguments, name))) for name in ("do_valid", "do_test") if hasattr(arguments, name)
        }
