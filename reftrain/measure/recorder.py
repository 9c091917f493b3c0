"""The listeners that measure a run and write its record."""

import platform
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import torch

from reftrain import __version__
from reftrain.measure import digest
from reftrain.measure.memory import Meter, nvml_bytes
from reftrain.model.parameters import largest_parameter_bytes, parameters
from reftrain.record import Evaluation, Phase, PhaseName, Rank, Record, State, Step, write_record
from reftrain.train.events import Listener
from reftrain.train.state import state_pieces
from reftrain.train.trainer import Trainer


class PhaseMemory(Listener):
    """Must listen first, so that what other listeners do when a phase ends is not counted in it."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.phases: list[Phase] = []
        self.peak_bytes = 0
        self.reserved_bytes: int | None = None

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        self.meter.reset_peak()

    def phase_ended(self, trainer: Trainer, name: PhaseName) -> None:
        self.phases.append(Phase(name, trainer.progress.iteration, self.meter.peak(), self.meter.current()))
        self.peak_bytes = max(self.peak_bytes, self.meter.peak())
        if (reserved := self.meter.reserved()) is not None:
            self.reserved_bytes = max(self.reserved_bytes or 0, reserved)


class Recorder(Listener):
    def __init__(self, memory: PhaseMemory, path: Path) -> None:
        self._memory, self._path = memory, path
        self._steps: list[Step] = []
        self._evaluations: list[Evaluation] = []
        self._states: list[State] = []

    def stepped(self, trainer: Trainer, step: Step) -> None:
        self._steps.append(step)

    def evaluated(self, trainer: Trainer, evaluation: Evaluation) -> None:
        self._evaluations.append(evaluation)

    def phase_ended(self, trainer: Trainer, name: PhaseName) -> None:
        if name == "load" or name == "save":
            self._states.append(_state(trainer, name))

    def finished(self, trainer: Trainer) -> None:
        world, memory, end = trainer.world, self._memory, _state(trainer, "end")
        nvml = nvml_bytes(world.device)
        rank = Rank(world.rank, memory.peak_bytes, memory.reserved_bytes, nvml, memory.phases, _weights(trainer))
        ranks = world.host.gather_objects(rank)
        if world.rank == 0:
            record = Record(
                spec=asdict(trainer.spec),
                environment=_environment(trainer, memory.meter),
                largest_parameter_bytes=largest_parameter_bytes(trainer.spec.model),
                state_digest=end.digest,
                steps=self._steps,
                evaluations=self._evaluations,
                states=[*self._states, end],
                ranks=ranks,
            )
            write_record(record, self._path)


def _state(trainer: Trainer, event: Literal["load", "save", "end"]) -> State:
    pieces = state_pieces(trainer.buckets, trainer.expert_bias if trainer.world.rank == 0 else None)
    tensors = digest.combine(trainer.world.host.gather_objects(digest.partial_sums(pieces)))
    progress = asdict(trainer.progress)
    return State(event, progress, tensors, digest.digest_of_state(progress, tensors))


def _weights(trainer: Trainer) -> dict[str, str]:
    digests = {}
    for parameter in parameters(trainer.spec.model):
        weight = trainer.model.weights[parameter.name]
        quantized = trainer.spec.precision.fp8 and parameter.quantizable
        tensors = weight.quantized().tensors() if quantized else [weight.values()]
        digests[parameter.name] = digest.digest_of_bytes(tensors)
    if trainer.expert_bias is not None:
        digests["expert_bias"] = digest.digest_of_bytes([trainer.expert_bias])
    return digests


def _environment(trainer: Trainer, meter: Meter) -> dict[str, str | None]:
    device, fp8 = trainer.world.device, trainer.spec.precision.fp8
    return {
        "reftrain": __version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "collectives": str(torch.distributed.get_backend(trainer.world.everyone.handle)),
        "figures": "measured",
        "memory": meter.description,
        "mxfp8": "emulated" if fp8 else None,
        "mxfp8_backend": trainer.backend.name if fp8 else None,
    }
