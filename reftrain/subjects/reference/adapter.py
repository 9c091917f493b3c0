"""Where the reference trainer keeps things, and the listener that tells the probe what it does."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reftrain.config.spec import Spec
from reftrain.config.terms import Evaluation, Owner, PhaseName, Step
from reftrain.probe.adapter import MXFP8, WeightFormat
from reftrain.probe.digest import Rows, Shard, fingerprints
from reftrain.probe.recorder import PhaseMemory, Probe, environment_of, meter_for
from reftrain.record.model import Record
from reftrain.trainer.events import Listener
from reftrain.trainer.hardware import installed_release
from reftrain.trainer.kernels.choice import check_backend
from reftrain.trainer.loop import Trainer
from reftrain.trainer.model.parameters import largest_parameter_bytes, parameters
from reftrain.trainer.parallel.buckets import BucketWeight
from reftrain.trainer.parallel.world import World


def _shard(name: str, shape: tuple[int, ...], first_row: int, values: Tensor) -> Shard:
    """The experts' matrices count as one, stacked row on row."""
    width = shape[-1] if len(shape) > 1 else 1
    return Shard(name, (math.prod(shape) // width, width), first_row * width, values.view(-1))


class ReferenceAdapter:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._quantizable = {parameter.name: parameter.quantizable for parameter in parameters(trainer.spec.model)}

    @property
    def rank(self) -> int:
        return self._trainer.world.rank

    def exchange(self, value: object) -> list[Any]:
        return self._trainer.world.host.gather_objects(value)

    def progress(self) -> dict[str, int]:
        return asdict(self._trainer.progress)

    def held(self) -> dict[Owner, list[Tensor]]:
        held: dict[Owner, list[Tensor]] = defaultdict(list)
        for bucket in self._trainer.buckets:
            for owner, tensors in bucket.held().items():
                held[owner] += tensors
        held["weights"] += [rows.values for rows in self.replicated()]
        return held

    def state(self) -> list[Shard]:
        return [_shard(piece.name, piece.shape, piece.first_row, piece.values) for piece in self._trainer.owned_state()]

    def masters(self) -> list[Shard]:
        return [
            _shard(slot.parameter.name, slot.parameter.shape, slot.first_row, bucket.master[slot.rows])
            for bucket in self._trainer.buckets
            for slot in bucket.layout.shard_slots()
        ]

    def replicated(self) -> list[Rows]:
        bias = self._trainer.expert_bias
        return [] if bias is None else [Rows("expert_bias", 0, bias)]

    def format_of(self, weight: str) -> WeightFormat:
        precision = self._trainer.spec.precision
        recipe = MXFP8(self._trainer.backend) if precision.fp8 and self._quantizable[weight] else None
        return WeightFormat(torch.bfloat16 if precision.dtype == "bf16" else torch.float32, recipe)

    def next_weights(self) -> dict[str, str]:
        """Digests of what the model would read next, expert bias included."""
        pieces = self.replicated()
        for bucket in self._trainer.buckets:
            for slot in bucket.layout.slots:
                weight = BucketWeight(bucket, slot.rows)
                tensors = weight.quantized().tensors() if "mxfp8" in bucket.gather.held() else [weight.values()]
                for index, tensor in enumerate(tensors):
                    pieces.append(Rows(slot.parameter.name, index * slot.parameter.rows, tensor.view(torch.uint8)))
        return {name: fingerprint.digest for name, fingerprint in sorted(fingerprints(pieces).items())}


class Probing(Listener):
    """Must listen before anything that allocates.

    With `digests`, the state is fingerprinted at loads, at saves and at the end; in an audit, after every phase.
    """

    probe: Probe

    def __init__(
        self, memory: PhaseMemory, *, digests: bool = False, audited: bool = False, watches_host: bool = False
    ) -> None:
        self.memory, self._digests, self._audited, self._watches_host = memory, digests, audited, watches_host

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        if name == "build":
            adapter = ReferenceAdapter(trainer)
            self.probe = Probe(adapter, self.memory, audited=self._audited, watches_host=self._watches_host)
        self.probe.begin(name)

    def phase_ended(self, trainer: Trainer, name: PhaseName) -> None:
        self.probe.end(name)
        if self._digests and (self._audited or name in ("load", "save")):
            self.probe.note_state(name)

    def stepped(self, trainer: Trainer, step: Step) -> None:
        if self._digests:
            self.probe.steps.append(step)

    def evaluated(self, trainer: Trainer, evaluation: Evaluation) -> None:
        if self._digests:
            self.probe.evaluations.append(evaluation)

    def finished(self, trainer: Trainer) -> None:
        self.memory.charge_workspaces()
        if self._digests:
            self.probe.note_state("end")

    def record(self, trainer: Trainer, figures: str = "measured") -> Record:
        """Once the run has finished, on every rank."""
        spec, fp8 = trainer.spec, trainer.spec.precision.fp8
        environment = environment_of(trainer.world.device, spec.parallel.ranks, self.memory.meter) | {
            "collectives": trainer.world.collectives,
            "figures": figures,
            "mxfp8": trainer.backend.mxfp8 if fp8 else None,
            "mxfp8_backend": trainer.backend.name if fp8 else None,
        }
        if environment["mxfp8"] == "native":
            environment["transformer_engine"] = installed_release()
        weights = ReferenceAdapter(trainer).next_weights() if self._digests else {}
        return self.probe.record(asdict(spec), environment, largest_parameter_bytes(spec.model), weights)


@contextmanager
def measuring(spec: Spec, world: World) -> Iterator[PhaseMemory]:
    # Before any meter: the check needs workspaces that would dwarf a small model's build.
    check_backend(spec.precision, world.device)
    snapshot = None
    if spec.log.memory_snapshot:
        path = Path(spec.log.memory_snapshot)
        snapshot = path.with_stem(f"{path.stem}-rank{world.rank}")
    with meter_for(world.device.type, history=bool(snapshot), snapshot=snapshot) as meter:
        yield PhaseMemory(meter)
