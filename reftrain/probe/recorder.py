"""The probe itself. A subject tells it when phases begin and end, and it makes the record."""

import gc
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from reftrain import __version__
from reftrain.config.terms import Evaluation, Owner, PhaseName, Step
from reftrain.probe.adapter import Adapter
from reftrain.probe.digest import Fingerprint, combine, digest_of, share_of
from reftrain.probe.meter import CudaMeter, LiveBytesMeter, Meter, host_bytes, recording_history
from reftrain.probe.weights import WeightWatch
from reftrain.record.model import LINES_SHOWN, Audit, Phase, PhaseAudit, Rank, Record, State, first_forward

# Listing allocations and asking NVML take time, so a long run gets them only for its first phases.
_DETAILED_PHASES = 64


class PhaseMemory:
    """Memory phase by phase. What happens between two phases counts towards the second, so that no peak is missed."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.phases: list[Phase] = []
        self.peak_bytes = 0
        self.reserved_bytes = 0

    def end_phase(self, name: PhaseName, iteration: int, held: Mapping[Owner, list[Tensor]]) -> None:
        meter = self.meter
        detailed = len(self.phases) < _DETAILED_PHASES
        lines = LINES_SHOWN if name in ("step", "evaluation") else None  # these are many, and no bug is told by them
        phase = Phase(
            name=name,
            iteration=iteration,
            peak_bytes=meter.peak(),
            resting_bytes=meter.current(),
            owners=_owners(held, meter.current()),
            reserved_bytes=meter.reserved(),
            nvml_bytes=meter.process_bytes() if detailed else None,
            alive_at_peak=meter.alive_at_peak()[:lines] if detailed else [],
        )
        meter.reset_peak()
        self.phases.append(phase)
        self.peak_bytes = max(self.peak_bytes, phase.peak_bytes)
        self.reserved_bytes = max(self.reserved_bytes, phase.reserved_bytes or 0)

    def charge_workspaces(self) -> None:
        """Workspaces can be measured only by freeing them, so that waits for the end. The first GEMMs made them."""
        size = self.meter.release_workspaces()
        for phase in self.phases[first_forward(self.phases) :]:
            phase.owners["workspaces"] += size
            phase.owners["unexplained"] -= size


def _owners(held: Mapping[Owner, list[Tensor]], total: int) -> dict[Owner, int]:
    """From the storages themselves, so a view that pins a larger buffer is charged for all of it."""
    owners: dict[Owner, int] = dict.fromkeys(get_args(Owner), 0)
    for owner, tensors in held.items():
        owners[owner] = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    owners["unexplained"] = total - sum(owners.values())
    return owners


@contextmanager
def meter_for(
    device_type: str, *, history: bool, asks_nvml: bool = True, snapshot: Path | None = None
) -> Iterator[Meter]:
    """On CUDA, only the allocator's `history` can tell which lines hold a peak."""
    with ExitStack() as stack:
        if device_type != "cuda":
            yield stack.enter_context(LiveBytesMeter())
            return
        if history:
            stack.enter_context(recording_history(snapshot))
        meter = CudaMeter(history=history, asks_nvml=asks_nvml)
        meter.reset_peak()
        yield meter


class Probe:
    """Every rank must make the same calls in the same order. An audit also watches each read of a weight."""

    def __init__(self, adapter: Adapter, memory: PhaseMemory, *, audited: bool, watches_host: bool = False) -> None:
        """Counting the host's bytes is slow, so only some runs do."""
        self.adapter, self.memory, self.audited = adapter, memory, audited
        self._watches_host = audited and watches_host
        self._collects_garbage = gc.isenabled()
        self.weights = WeightWatch(adapter, memory.meter)
        self.audit = Audit(phases=[], codec={})
        self.steps: list[Step] = []
        self.evaluations: list[Evaluation] = []
        self._states: list[State] = []

    @property
    def seen(self) -> PhaseAudit:
        """In the phase that began last."""
        return self.audit.phases[-1]

    def begin(self, name: PhaseName) -> None:
        if self.audited:
            self.audit.phases.append(PhaseAudit())
            if name in ("step", "evaluation"):
                if self._watches_host and self._collects_garbage:
                    gc.enable()
                self.weights.expect(self.seen)
        if self._watches_host and name in ("load", "save"):
            gc.collect()
            self.seen.host_bytes.append(self._host_bytes())
            # A cycle may be collected at once or hours later. Here it is always later.
            gc.disable()

    def end(self, name: PhaseName) -> None:
        self.memory.end_phase(name, self.adapter.progress()["iteration"], self.adapter.held())
        self.weights.settle()
        if self.audited and name == "step":
            self.seen.state_bits = self.memory.meter.aside(self._state_bits)
        if self._watches_host and name in ("load", "save"):
            self.seen.host_bytes.append(self._host_bytes())

    def _host_bytes(self) -> int:
        return self.memory.meter.aside(lambda: host_bytes(self.memory.meter))

    def _state_bits(self) -> dict[str, int]:
        tensors = [("gradients", gradients) for gradients in self.adapter.held().get("gradients", [])]
        for shard in self.adapter.state():
            kind = "expert_bias" if "expert_bias" in shard.name else shard.name.partition(".")[0]
            tensors.append((kind, shard.values))
        bits: dict[str, int] = {}
        for kind, tensor in tensors:
            bits[kind] = min(8 * tensor.element_size(), bits.get(kind, 64))
        return bits

    def saw_microbatch(self, tokens: Tensor) -> None:
        self.seen.samples = digest_of([self.seen.samples, tokens.tolist()])
        self.seen.bytes_before_microbatches.append(self.memory.meter.current())

    def note_state(self, event: PhaseName | Literal["end"]) -> None:
        self._states.append(self.memory.meter.aside(lambda: self._state(event)))

    def _state(self, event: PhaseName | Literal["end"]) -> State:
        shares = self.adapter.exchange(share_of([rows for shard in self.adapter.state() for rows in shard.as_rows()]))
        whole = dict(sorted(combine(shares).items()))
        by_rank = [combine([share]) for share in shares]
        progress = self.adapter.progress()
        tensors = {name: fingerprint.digest for name, fingerprint in whole.items()}
        return State(
            event,
            progress,
            tensors,
            digest_of([progress, tensors]),
            sketches={name: list(fingerprint.sketch) for name, fingerprint in whole.items()},
            shares={name: [own.get(name, Fingerprint()).digest[:8] for own in by_rank] for name in tensors},
        )

    def record(
        self, spec: dict[str, Any], environment: dict[str, str | None], largest_bytes: int, weights: Mapping[str, str]
    ) -> Record:
        """Of every rank that the adapter reaches. `largest_bytes` are the largest parameter's, in fp32."""
        watched = [seen for seen in self.audit.phases if seen.host_bytes]
        if watched:
            watched[-1].host_bytes.append(self._host_bytes())  # only now has an asynchronous save ended
        for seen in self.audit.phases:
            seen.collectives = list(dict.fromkeys(seen.collectives))
        audit = self.audit if self.audited else None
        own = Rank(self.adapter.rank, self.memory.peak_bytes, self.memory.phases, dict(weights), audit)
        ranks, sizes, steps, evaluations = zip(
            *self.adapter.exchange((own, largest_bytes, self.steps, self.evaluations)), strict=True
        )
        # In a pipeline, only the last stage knows the losses.
        last_state = self._states[-1].digest if self._states else ""
        return Record(spec, environment, max(sizes), last_state, steps[-1], evaluations[-1], self._states, list(ranks))


def environment_of(device: torch.device, ranks: int, meter: Meter) -> dict[str, str | None]:
    environment: dict[str, str | None] = {
        "reftrain": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": f"{platform.machine()} CPU",
        "figures": "measured",
        "memory": meter.description,
    }
    if device.type == "cuda":
        environment |= {
            "device": torch.cuda.get_device_name(device),
            "gpus": str(min(torch.cuda.device_count(), ranks)),
            "cuda": torch.version.cuda,
            "triton": getattr(sys.modules.get("triton"), "__version__", None),
        }
    return environment
