"""How updated masters become the weights that the GEMMs read. One object owns this for each bucket.

The three MXFP8 ways all quantize bf16(master) on the same bands, which is why they agree bit for bit.

    flags              on the wire  at rest
    none               bf16         bf16 and MXFP8
    gather and reuse   bf16         MXFP8
    gather             MXFP8        MXFP8
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK
from reftrain.config.terms import Owner
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.mxfp8 import E4M3, Quantized
from reftrain.trainer.parallel.group import Group, Transfer
from reftrain.trainer.parallel.layout import BucketLayout


class Gather(ABC):
    send_buffer: Tensor | Quantized  # this rank's rows of the buffer that is gathered

    def __init__(self, layout: BucketLayout, group: Group) -> None:
        self._layout, self._group = layout, group
        self._transfer: Transfer | None = None

    def start(self) -> None:
        """Begin sending what is in the send buffer."""
        self._transfer = self._send()

    def finish(self) -> None:
        """Make the weights current. Does nothing if they already are."""
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None
            self._received()

    def values(self) -> Tensor:
        raise TypeError("these weights exist only as MXFP8")

    def quantized(self) -> Quantized:
        raise TypeError("these weights are not quantized")

    @abstractmethod
    def held(self) -> dict[Owner, Sequence[Tensor]]:
        """The tensors that this object keeps alive."""

    @abstractmethod
    def _send(self) -> Transfer: ...

    def _received(self) -> None:  # noqa: B027
        """Whatever is left to do once every shard has arrived."""


class PlainGather(Gather):
    """Weights that are never quantized, held once, in the model's dtype."""

    def __init__(self, layout: BucketLayout, group: Group, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layout, group)
        self._values = torch.empty(layout.shape, dtype=dtype, device=device)
        self.send_buffer = self._values[layout.shard]

    def _send(self) -> Transfer:
        return self._group.all_gather(self._values, self._layout.cuts)

    def values(self) -> Tensor:
        self.finish()
        return self._values

    def held(self) -> dict[Owner, Sequence[Tensor]]:
        return {"weights": [self._values]}


class CachedGather(PlainGather):
    """Gather off: bf16 weights, and an MXFP8 copy made at their first use in a step, as in Transformer Engine."""

    def __init__(self, layout: BucketLayout, group: Group, backend: Backend, device: torch.device) -> None:
        super().__init__(layout, group, torch.bfloat16, device)
        self._backend, self._stale = backend, True
        self._copy: Quantized | None = None

    def _received(self) -> None:
        self._stale = True

    def quantized(self) -> Quantized:
        values = self.values()
        self._copy = self._copy or Quantized.empty(*self._layout.shape, E4M3, values.device)
        if self._stale:
            self._backend.quantize_into(values, self._copy)
            self._stale = False
        return self._copy

    def held(self) -> dict[Owner, Sequence[Tensor]]:
        return {**super().held(), "mxfp8": self._copy.tensors() if self._copy else ()}


class _QuantizedGather(Gather):
    def __init__(self, layout: BucketLayout, group: Group, device: torch.device) -> None:
        super().__init__(layout, group)
        self._weights = Quantized.empty(*layout.shape, E4M3, device)

    def quantized(self) -> Quantized:
        self.finish()
        return self._weights

    def held(self) -> dict[Owner, Sequence[Tensor]]:
        return {"mxfp8": self._weights.tensors()}


class StagedGather(_QuantizedGather):
    """Gather with reuse: bf16 passes through the gradient buffer, and every rank quantizes all of it.

    The staging area is the first half of this bucket's own gradients, so no other bucket can touch it. It
    is borrowed from the update to `finish`, which the forward pass reaches before any gradient is written.
    """

    def __init__(self, layout: BucketLayout, group: Group, backend: Backend, grads: Tensor) -> None:
        super().__init__(layout, group, grads.device)
        self._backend = backend
        self._staging = grads.view(-1).view(torch.bfloat16)[: grads.numel()].view(layout.shape)
        self.send_buffer = self._staging[layout.shard]

    def _send(self) -> Transfer:
        return self._group.all_gather(self._staging, self._layout.cuts)

    def _received(self) -> None:
        self._backend.quantize_into(self._staging, self._weights)


class DirectGather(_QuantizedGather):
    """Gather alone: each owner quantizes its own bands, and the bytes land where the GEMMs read them."""

    def __init__(self, layout: BucketLayout, group: Group, device: torch.device) -> None:
        super().__init__(layout, group, device)
        self.send_buffer = self._weights[layout.shard]

    def _send(self) -> Transfer:
        bands = [cut // BLOCK for cut in self._layout.cuts]
        # With one row a band, data and scales share their cuts. Gloo cannot carry an FP8 dtype.
        buffers = (tensor.view(torch.uint8).view(bands[-1], -1) for tensor in self._weights.tensors())
        return Transfer([work for buffer in buffers for work in self._group.all_gather(buffer, bands).works])
