"""The hooks through which the probe audits Megatron's model: weights as they are read, gradients, and overlap."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from reftrain.probe.recorder import Probe
from reftrain.record.model import Collective, PhaseAudit
from reftrain.subjects.megatron.rank.adapter import (
    MegatronAdapter,
    Named,
    as_matrix,
    blocks_of,
    elements_of,
    is_quantized,
)

if TYPE_CHECKING:
    from reftrain.emulator.nccl import Flight

_Kind = Literal["reduce", "gather"]
_HANDLES: dict[_Kind, tuple[str, str]] = {
    "reduce": ("start_grad_sync", "grad_reduce_handle"),
    "gather": ("start_param_sync", "param_gather_handle"),
}


def _holds_handle(group: Any, kind: _Kind) -> bool:
    return getattr(group, _HANDLES[kind][1], None) is not None


def _is_read_in_fp8(named: Named) -> bool:
    """Whether or not it is kept in FP8. A layer knows this only once it has run."""
    return named.attribute.startswith("weight") and named.tensor.dim() > 1 and getattr(named.module, "fp8", False)


@dataclass(frozen=True)
class _Started:
    """A bucket group's collective, whose outcome is not yet due."""

    group: Any
    kind: _Kind
    phase: PhaseAudit
    overlapped: bool
    flights: list["Flight"]  # only the emulator has them

    def outcome(self) -> Collective:
        """On real GPUs, a missing wait shows only if Megatron still holds the handle."""
        awaited = not _holds_handle(self.group, self.kind) and all(flight.awaited for flight in self.flights)
        disturbed = any(flight.disturbed for flight in self.flights)
        return Collective(self.kind, "bucket", awaited, self.overlapped, disturbed)


class Auditor:
    def __init__(self, probe: Probe, adapter: MegatronAdapter) -> None:
        self.phase: str | None = None
        self._probe, self._adapter = probe, adapter
        self._started: list[_Started] = []
        self._nccl = sys.modules.get("reftrain.emulator.nccl")  # a rank on real GPUs does not import it

    def attach(self) -> None:
        adapter = self._adapter
        self._probe.audit.parameters.extend(adapter.parameters)
        by_module: dict[nn.Module, list[Named]] = defaultdict(list)
        for named in adapter.parameters.values():
            by_module[named.module].append(named)
            if named.tensor.requires_grad:
                named.tensor.register_hook(functools.partial(self._after_backward, named))
        for module, parameters in by_module.items():
            module.register_forward_hook(functools.partial(self._after_forward, parameters))
        for chunk in adapter.chunks:
            chunk.register_forward_hook(self._after_microbatch, with_kwargs=True)
        with adapter.reading("the buckets", "features"):
            for chunk in adapter.chunks:
                for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
                    for kind, (start, _) in _HANDLES.items():
                        setattr(group, start, self._noting_start(group, kind, getattr(group, start)))

    def _after_forward(self, parameters: list[Named], *_: object) -> None:
        """After, because Megatron awaits a gather in a hook that runs before."""
        for named in parameters:
            self._saw(named, "rowwise")

    def _after_backward(self, named: Named, gradient: Tensor | None) -> None:
        self._saw(named, "columnwise")

    def _saw(self, named: Named, way: str) -> None:
        if self.phase not in ("step", "evaluation"):
            return
        with self._adapter.reading(named.name, "reads"):
            self._probe.memory.meter.aside(lambda: self._compare(named, way))

    def _compare(self, named: Named, way: str) -> None:
        watch, form = self._probe.weights, self._adapter.format_of(named.name)
        shape = as_matrix(named.tensor)
        if not (_is_read_in_fp8(named) and named.tensor.dim() == 2):
            if way == "rowwise":
                watch.saw_values(named.name, 0, named.tensor.detach().view(shape))
            return
        # Without gather, the GEMM reads the layer's cached copy of the weight, or one that is made on the spot.
        cached = getattr(named.module, "_fp8_workspaces", {}).get(named.attribute)
        source: Any = named.tensor if is_quantized(named.tensor) else cached
        if form and form.recipe:
            if source is None:
                blocks = getattr(form.recipe.quantize(named.tensor.detach()), way)
            else:
                blocks = blocks_of(source, way, shape, form.recipe)
            if blocks:
                watch.saw_quantized(named.name, 0, {way: blocks}, form.recipe)
        elif not (form and form.per_tensor):
            watch.count_read(named.name, quantized=True)
        elif source is None:
            watch.saw_scaled(named.name, way, *form.per_tensor.quantize(named.tensor.detach()))
        elif (elements := elements_of(source, way, shape)) is not None:
            watch.saw_scaled(named.name, way, elements, source._scale_inv)

    def _after_microbatch(self, chunk: nn.Module, arguments: Any, options: dict[str, Any], output: object) -> None:
        """A step's first backward pass comes next. With buffer reuse, gradients need not be clean any sooner."""
        if self.phase not in ("step", "evaluation"):
            return
        tokens = arguments[0] if arguments else options.get("input_ids")
        if isinstance(tokens, Tensor):
            self._probe.memory.meter.aside(lambda: self._probe.saw_microbatch(tokens))
        if self.phase == "step":
            own = {id(parameter) for parameter in chunk.parameters()}
            with self._adapter.reading("the gradient buffers", "gradients"):
                for name, named in self._adapter.parameters.items():
                    if id(named.tensor) in own:
                        self._probe.weights.saw_gradient(name, named.tensor.main_grad)  # type: ignore[attr-defined]

    def _noting_start(self, group: Any, kind: _Kind, start: Callable[..., Any]) -> Any:
        @functools.wraps(start)
        def noted(*arguments: Any, **options: Any) -> Any:
            # A bucket's gather needs its reduced gradients, and its reduction needs the gathered weights.
            self._settle(lambda started: started.group is group and started.kind != kind)
            with self._nccl.watching() if self._nccl else nullcontext([]) as flights:
                result = start(*arguments, **options)
            on_own_stream = kind == "reduce" and getattr(group, "communication_stream", None) is not None
            overlapped = _holds_handle(group, kind) or on_own_stream
            if flights and not self._probe.audit.watched:
                self._probe.audit.watched.extend(["waits", "writes"])
            self._started.append(_Started(group, kind, self._probe.seen, overlapped, flights))
            return result

        return noted

    def _settle(self, is_due: Callable[[_Started], bool]) -> None:
        for started in filter(is_due, self._started):
            started.phase.collectives.append(started.outcome())
        self._started = [started for started in self._started if not is_due(started)]

    def step_ended(self) -> None:
        self._settle(lambda started: started.kind == "reduce")
        if parameters := self._adapter.parameters.values():
            quantized = sum(named.tensor.numel() for named in parameters if _is_read_in_fp8(named))
            plain = sum(named.tensor.numel() for named in parameters) - quantized
            self._probe.audit.elements.update(quantized=quantized, plain=plain)

    def run_ended(self) -> None:
        """A last gather may rightly be left in flight, since nothing will read it."""
        self._settle(lambda started: not _holds_handle(started.group, started.kind))
