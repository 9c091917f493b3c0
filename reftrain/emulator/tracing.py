"""What a trace does otherwise than the emulator with values.

It is one rank of a world of any size, in which every peer sends this rank what this rank sends itself.
And it counts as a GPU would, where the emulator with values does what is simplest on a CPU.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from reftrain.emulator.collectives import Plan
from reftrain.emulator.device import GPU, MEMORY, on_gpu, unseen
from reftrain.emulator.hollow import is_hollow
from reftrain.emulator.nccl import ProcessGroupNCCL, Work
from reftrain.emulator.refusal import refusing
from reftrain.emulator.tensors import monkeypatch
from reftrain.probe.hooks import after_import


def _repeat(shard: Tensor, output: Tensor, times: int) -> None:
    output.detach().view(times, shard.numel()).copy_(shard.detach().flatten().clone())


class MirroredGroup(ProcessGroupNCCL):
    """It stands in for gloo too. What comes from one particular peer, as in a broadcast, never arrives."""

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, **settings: object) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._communicators = {}
        self.options = SimpleNamespace()

    def _issue(self, *plans: Plan, peer: int | None = None) -> Work:
        for plan in plans:
            own = plan.sends.get(self.rank())
            if own is None or any(map(is_hollow, (own, *plan.writes))):
                continue
            if all(like.numel() == own.numel() for like in plan.expects.values()):
                plan.finish([own] * len(plan.expects))
        return Work([])

    # Every layer makes these two, and a plan for each of many peers takes long.
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        for output, shard in zip(outputs, inputs, strict=True):
            if not (is_hollow(output) or is_hollow(shard)):
                unseen(_repeat, shard, output, self.size())
        return Work([])

    def all_to_all_single(self, output: Tensor, *args: Any, **kwargs: Any) -> Work:  # type: ignore[override]
        return Work([]) if is_hollow(output) else super().all_to_all_single(output, *args, **kwargs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single


def _meet_nobody(url: str, rank: int, world_size: int, **options: object) -> Iterator[tuple[Any, int, int]]:
    yield dist.HashStore(), rank, world_size


def _all_gather_object(object_list: list[Any], obj: Any, group: Any = None, **options: object) -> None:
    object_list[:] = [copy.copy(obj)] * len(object_list)


def _gather_object(obj: Any, object_gather_list: list[Any] | None = None, *args: object, **options: object) -> None:
    _all_gather_object(object_gather_list or [], obj)


def _mirror_peers() -> None:
    monkeypatch(
        distributed_c10d, ProcessGroupNCCL=MirroredGroup, ProcessGroupGloo=MirroredGroup, rendezvous=_meet_nobody
    )
    monkeypatch(dist, ProcessGroupNCCL=MirroredGroup)
    # Pickles would travel in hollow tensors.
    for module in (dist, distributed_c10d):
        monkeypatch(
            module,
            all_gather_object=_all_gather_object,
            gather_object=_gather_object,
            broadcast_object_list=lambda *args, **options: None,
            scatter_object_list=refusing("a scatter of objects in a trace"),
        )


_cublas_workspaces: dict[bool, Tensor] = {}


def _as_one_kernel(function: Any = None, **options: object) -> Any:
    """`torch.compile`. What the function returns or saves for the backward pass is counted, and nothing else."""
    if function is None:
        return _as_one_kernel
    if isinstance(function, torch.nn.Module):
        return function

    @wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return MEMORY.as_one_kernel(lambda: function(*args, **kwargs))

    return fused


def _dropout(real: Callable[..., Tensor], values: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps a mask of one byte an element, and a CPU keeps noise in the input's dtype."""
    if train and 0 < p < 1 and values.numel() and on_gpu(values):
        return torch.native_dropout(values, p, train)[0]
    return real(values, p, train)


def cublas_workspace() -> None:
    """torch keeps one for each thread that multiplies matrices: the program's, and autograd's."""
    in_backward = torch._C._current_graph_task_id() != -1
    if in_backward in _cublas_workspaces:
        return
    default = ":4096:8" if torch.cuda.get_device_capability() >= (9, 0) else ":4096:2:16:8"
    blocks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG") or default)
    size = 1024 * sum(int(kibibytes) * int(count) for kibibytes, count in blocks)
    with MEMORY:
        _cublas_workspaces[in_backward] = torch.empty(size, dtype=torch.uint8, device=GPU)


class _SeenByTheMeter(Tensor):
    """Transformer Engine's last resort is its base class's dispatch. torch's own would hide the operator from us."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*args, **(kwargs or {}))


def _see_quantized_tensors(transformer_engine: Any) -> None:
    transformer_engine.tensor.QuantizedTensor.__bases__ = (_SeenByTheMeter,)


def install() -> None:
    MEMORY.stop_computing(before_product=cublas_workspace)
    _mirror_peers()
    monkeypatch(torch, compile=_as_one_kernel)
    monkeypatch(torch._VF, dropout=partial(_dropout, torch._VF.dropout))
    after_import("transformer_engine.pytorch", _see_quantized_tensors)
