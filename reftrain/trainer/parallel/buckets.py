"""The data-parallel side of the distributed optimizer: gradients out, weights back, bucket by bucket."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reftrain.config.spec import Spec
from reftrain.config.terms import Owner
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.plain import Shard, Update
from reftrain.trainer.model.parameters import parameters
from reftrain.trainer.mxfp8 import Quantized
from reftrain.trainer.parallel.gather import CachedGather, DirectGather, Gather, PlainGather, StagedGather
from reftrain.trainer.parallel.group import Transfer
from reftrain.trainer.parallel.layout import BucketLayout, plan_buckets
from reftrain.trainer.parallel.world import World


class Bucket:
    """Owns a bucket's fp32 gradients, and this rank's shard of its masters and moments."""

    def __init__(self, layout: BucketLayout, spec: Spec, world: World, backend: Backend) -> None:
        self.layout, self._backend = layout, backend
        self._group = world.expert_replicas if layout.kind.is_expert else world.everyone
        self.grads = torch.zeros(layout.shape, dtype=torch.float32, device=world.device)
        self.grad_shard = self.grads[layout.shard]
        self.master, self.exp_avg, self.exp_avg_sq = (torch.zeros_like(self.grad_shard) for _ in range(3))
        self.gather = self._choose_gather(spec, backend)
        self.written: set[int] = set()  # in this step: parameters' gradients, by their first rows
        self._awaited: int | None = None  # gradients still to come before an overlapped reduction starts
        self._reduction: Transfer | None = None

    def _choose_gather(self, spec: Spec, backend: Backend) -> Gather:
        layout, group, device = self.layout, self._group, self.grads.device
        if not (spec.precision.fp8 and layout.kind.quantizable):
            dtype = torch.bfloat16 if spec.precision.dtype == "bf16" else torch.float32
            return PlainGather(layout, group, dtype, device)
        match spec.precision.gather:
            case "off":
                return CachedGather(layout, group, backend, device)
            case "reuse":
                return StagedGather(layout, group, backend, self.grads)
            case "on":
                return DirectGather(layout, group, device)

    def held(self) -> dict[Owner, Sequence[Tensor]]:
        moments = self.exp_avg, self.exp_avg_sq
        return {**self.gather.held(), "gradients": [self.grads], "masters": [self.master], "moments": moments}

    def reduce_when_ready(self) -> None:
        """Call before a step's last backward pass, to start the reduction from inside it."""
        self._awaited = len(self.layout.slots)

    def grad_done(self, rows: slice) -> None:
        self.written.add(rows.start)
        if self._awaited is not None:
            self._awaited -= 1
            if self._awaited == 0:
                self._reduction = self._group.reduce_scatter(self.grads, self.layout.cuts)

    def finish_reduce(self) -> None:
        """Afterwards `grad_shard` holds the sum over ranks."""
        (self._reduction or self._group.reduce_scatter(self.grads, self.layout.cuts)).wait()
        self._awaited = self._reduction = None

    def update(self, update: Update) -> None:
        """Leaves the gradients stale, and the new weights ready to be gathered."""
        self.written.clear()
        shard = Shard(self.master, self.grad_shard, self.exp_avg, self.exp_avg_sq)
        self._backend.adamw(shard, update, self.gather.send_buffer)

    def fill_send_buffer(self) -> None:
        self._backend.cast_into(self.master, self.gather.send_buffer)


@dataclass(frozen=True)
class BucketWeight:
    """One parameter's rows of a bucket, as the model sees them."""

    bucket: Bucket
    rows: slice

    @property
    def main_grad(self) -> Tensor:
        return self.bucket.grads[self.rows]

    @property
    def has_grad(self) -> bool:
        return self.rows.start in self.bucket.written

    def values(self) -> Tensor:
        return self.bucket.gather.values()[self.rows]

    def quantized(self) -> Quantized:
        return self.bucket.gather.quantized()[self.rows]

    def grad_done(self) -> None:
        self.bucket.grad_done(self.rows)


def build_buckets(spec: Spec, world: World, backend: Backend) -> list[Bucket]:
    layouts = plan_buckets(parameters(spec.model), spec.parallel, world.rank)
    return [Bucket(layout, spec, world, backend) for layout in layouts]


def weights_of(buckets: list[Bucket]) -> dict[str, BucketWeight]:
    slots = ((bucket, slot) for bucket in buckets for slot in bucket.layout.slots)
    return {slot.parameter.name: BucketWeight(bucket, slot.rows) for bucket, slot in slots}


# A run's state, as pieces of whole tensors whose names and shapes do not depend on the layout.


MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Piece:
    """A live view of consecutive rows of the tensor `name`. It never spans two experts."""

    name: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def first_row(self) -> int:
        return self.offsets[0] * self.shape[1] + self.offsets[1] if len(self.shape) == 3 else self.offsets[0]


def pieces_of(prefix: str, layout: BucketLayout, shard: Tensor) -> Iterator[Piece]:
    for slot in layout.shard_slots():
        parameter, row, rest = slot.parameter, slot.first_row, shard[slot.rows]
        name, shape = f"{prefix}.{parameter.name}", parameter.shape
        if not parameter.is_expert:
            yield Piece(name, shape, (row, 0)[: len(shape)], rest.view(-1, *shape[1:]))
            continue
        while len(rest):
            expert, offset = divmod(row, shape[1])
            part, rest = rest[: shape[1] - offset], rest[shape[1] - offset :]
            yield Piece(name, shape, (expert, offset, 0), part[None])
            row += len(part)


def state_pieces(buckets: Sequence[Bucket], expert_bias: Tensor | None, *, moments: bool = True) -> list[Piece]:
    """Pass `expert_bias`, which every rank holds whole, only on the ranks that should handle it."""
    kinds = ("master", *MOMENTS) if moments else ("master",)
    found = [
        piece for bucket in buckets for kind in kinds for piece in pieces_of(kind, bucket.layout, getattr(bucket, kind))
    ]
    if expert_bias is not None:
        found.append(Piece("expert_bias", tuple(expert_bias.shape), (0, 0), expert_bias))
    return found
