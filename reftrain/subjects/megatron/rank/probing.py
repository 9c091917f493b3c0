"""The listener that tells the probe of Megatron's phases, and leaves the probe's part of the run's record."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch

from reftrain import emulator
from reftrain.config.terms import Evaluation, PhaseName, Step
from reftrain.probe.recorder import PhaseMemory, Probe, environment_of, meter_for
from reftrain.record.model import PROBED_PARTS, Part
from reftrain.record.stored import write_record
from reftrain.subjects.megatron.rank.adapter import MegatronAdapter, recipe_named
from reftrain.subjects.megatron.rank.auditor import Auditor
from reftrain.subjects.megatron.rank.hooks import FUNCTIONS, TRAINING, Listener, Model, Result
from reftrain.subjects.megatron.rank.main import PROBED, ProbeSettings, import_megatron
from reftrain.subjects.megatron.rank.oracle import Oracle
from reftrain.subjects.megatron.rank.update import UpdateOracle
from reftrain.trainer.checkpoint.folders import TRACKER

_LOST_WITHOUT: dict[PhaseName, list[Part]] = {
    "build": ["states", "reads", "gradients", "features", "oracle", "update"],
    "load": ["load"],
    "step": sorted(PROBED_PARTS),
    "evaluation": ["evaluation"],
    "save": ["save"],
}
_WORKSPACE_MODULES = ("transformer_engine.pytorch.module.base", "transformer_engine.pytorch.cpp_extensions.gemm")
_WORKSPACE_BYTES = 1024


def prepare_emulation(gpu: str) -> None:
    """In the fork server."""
    emulator.install(gpu)
    import_megatron()
    # cuBLAS's workspaces take 160 MiB whatever the model's size, which would bury a tiny model's load under its steps.
    for module in map(import_module, _WORKSPACE_MODULES):
        if hasattr(module, "get_cublas_workspace_size_bytes"):
            vars(module)["get_cublas_workspace_size_bytes"] = lambda: _WORKSPACE_BYTES


class Probing(Listener):
    def __init__(self, folder: Path, settings: ProbeSettings) -> None:
        super().__init__(folder)
        self._settings = settings
        self._adapter = MegatronAdapter(folder, settings.first_step, recipe_named(settings.recipe))
        if settings.recipe and not self._adapter.recipe:
            self._adapter.absent["reads"] = f"the probe cannot repeat the quantization of {settings.recipe} scaling"
        self._oracle: Oracle | None = None
        self._update: UpdateOracle | None = None
        self._training: Any = None
        self._weights: dict[str, str] = {}
        self._meters = ExitStack()
        self._began = False

    def attached(self, training: Any, missing: Sequence[PhaseName]) -> None:
        self._training = training
        for phase in missing:
            self._adapter.absent |= dict.fromkeys(_LOST_WITHOUT[phase], f"{TRAINING} has no {FUNCTIONS[phase]}")
        if torch.cuda.is_available():
            self._keep_logged_peaks_true()
        if hasattr(training, "maybe_finalize_async_save"):
            self._end_saves_after_one_step(training)

    def _end_saves_after_one_step(self, training: Any) -> None:
        """An asynchronous save holds device memory until Megatron finds it done, which would depend on the disk."""
        finalize = training.maybe_finalize_async_save

        def finalize_on_time(blocking: bool = False, *arguments: Any, **options: Any) -> None:
            just_saved = self._began and [phase.name for phase in self._probe.memory.phases[-1:]] == ["save"]
            if blocking or not just_saved:
                finalize(True, *arguments, **options)

        training.maybe_finalize_async_save = finalize_on_time

    def build_started(self) -> None:
        """The meter is opened only now, so that Megatron is the first to touch its GPU."""
        if self._began:
            return
        self._began = True
        if self._settings.emulated:
            meter = emulator.meter()
        else:
            # Megatron 0.14 calls NVML without a device, and crashes if anyone has loaded its Python binding.
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
            meter = self._meters.enter_context(meter_for(device_type, history=True, asks_nvml=False))
        self._probe = Probe(self._adapter, PhaseMemory(meter), audited=True, watches_host=self._settings.watches_host)
        self._auditor = Auditor(self._probe, self._adapter)
        self._probe.begin("build")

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
        self.build_started()
        if not self._probe.memory.phases:
            self._probe.end("build")

    def loading(self, model: Model) -> None:
        with self._adapter.before_loading(model):
            self._end_build()

    def built(self, model: Model) -> None:
        self._adapter.found(model)
        self._auditor.attach()
        if self._settings.oracle_spec:
            self._oracle = Oracle(self._settings.oracle_spec, self._probe, self._adapter)
            self._oracle.attach(model)
        if self._settings.update:
            self._update = UpdateOracle(self._settings.update, self._probe, self._adapter)
            self._update.attach(model)
        self._end_build()
        # A load happens inside the builder, which only now gives the model and the optimizer.
        self._probe.note_state(self._probe.memory.phases[-1].name)

    def phase_started(self, phase: PhaseName) -> None:
        self._end_build()
        self._probe.begin(phase)
        if self._oracle:
            self._oracle.phase_started(phase)
        self._auditor.phase = phase

    def phase_ended(self, phase: PhaseName, result: Result) -> None:
        self._auditor.phase = None
        if phase == "step":
            self._adapter.iteration += 1
        elif phase == "load":
            with self._adapter.reading("the step that was loaded", "load"):
                self._adapter.iteration = result.loaded_step
        self._probe.end(phase)
        with self._adapter.reading(f"the results of a {phase}", "steps"):
            self._note_results(phase, result)
        if self._oracle:
            self._oracle.phase_ended(phase)
        if self._update and phase == "step":
            self._update.step_ended(result)
        if phase != "load":
            self._probe.note_state(phase)

    def _note_results(self, phase: PhaseName, result: Result) -> None:
        probe, iteration = self._probe, self._adapter.iteration
        if phase == "step":
            self._auditor.step_ended()
            self._weights = dict(sorted(probe.weights.last_read.items()))
            if (loss := result.loss) is not None:
                samples = self._adapter.progress()["scheduled_samples"]
                probe.steps.append(Step(iteration, samples, loss, None, result.grad_norm, self._adapter.rate()))
        elif phase == "evaluation" and (loss := result.loss) is not None:
            probe.evaluations.append(Evaluation(iteration, "validation", False, loss))
        elif phase == "save":
            tracker = self.folder / "checkpoints" / TRACKER
            probe.seen.save_completed = tracker.exists() and tracker.read_text().strip() == str(iteration)

    def finished(self) -> None:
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
        absent = adapter.absent_on_any_rank()
        if adapter.rank == 0:
            write_record(replace(record, subject="megatron", absent=absent), self.folder / PROBED)
        self._meters.close()

    def _running_arguments(self) -> dict[str, str]:
        """Megatron learns these from its data, after it has printed its arguments."""
        arguments = self._training.get_args() if hasattr(self._training, "get_args") else None
        return {
            name: str(bool(getattr(arguments, name))) for name in ("do_valid", "do_test") if hasattr(arguments, name)
        }
