"""The listener that turns a run into a record."""

import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

import torch

from reftrain import __version__
from reftrain.measure import digest
from reftrain.measure.phases import PhaseMemory
from reftrain.model.parameters import largest_parameter_bytes, parameters
from reftrain.record import Evaluation, PhaseName, Rank, Record, State, Step, write_record
from reftrain.train.events import Listener
from reftrain.train.trainer import Trainer


def memory_record(trainer: Trainer, memory: PhaseMemory, figures: str) -> Record:
    """A record of this rank's memory, and of nothing else."""
    device, fp8 = trainer.world.device, trainer.spec.precision.fp8
    environment = {
        "reftrain": __version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "collectives": trainer.world.collectives,
        "figures": figures,
        "memory": memory.meter.description,
        "mxfp8": "emulated" if fp8 else None,
        "mxfp8_backend": trainer.backend.name if fp8 else None,
    }
    return Record(
        spec=asdict(trainer.spec),
        environment=environment,
        largest_parameter_bytes=largest_parameter_bytes(trainer.spec.model),
        state_digest="",
        steps=[],
        evaluations=[],
        states=[],
        ranks=[Rank(trainer.world.rank, memory.peak_bytes, memory.phases, weights={})],
    )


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
            with self._memory.meter.aside():
                self._states.append(_state(trainer, name))

    def finished(self, trainer: Trainer) -> None:
        record, end = memory_record(trainer, self._memory, "measured"), _state(trainer, "end")
        ranks = trainer.world.host.gather_objects(replace(record.ranks[0], weights=_weights(trainer)))
        if trainer.world.rank == 0:
            record = replace(record, steps=self._steps, evaluations=self._evaluations, ranks=ranks)
            write_record(replace(record, states=[*self._states, end], state_digest=end.digest), self._path)


def _state(trainer: Trainer, event: Literal["load", "save", "end"]) -> State:
    tensors = digest.combine(trainer.world.host.gather_objects(digest.partial_sums(trainer.owned_state())))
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
