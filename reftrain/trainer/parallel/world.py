"""Joining the other ranks: the device, the backend and the process groups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from reftrain.config.spec import Spec
from reftrain.errors import InputError
from reftrain.trainer.hardware import shared_gpu_variables
from reftrain.trainer.parallel.group import Group

_REPEATABLE_NCCL_ALGORITHMS = ("Ring", "Tree", "CollnetDirect", "CollnetChain", "^NVLS")  # those that Megatron allows


@dataclass(frozen=True)
class World:
    device: torch.device
    everyone: Group
    expert_peers: Group  # neighbouring ranks that hold different experts and exchange tokens
    expert_replicas: Group  # ranks that hold the same experts
    # On the CPU, so that no device memory is used. The checkpoint writer's thread has a group to itself.
    host: Group
    checkpoint: Group
    collectives: str

    @property
    def rank(self) -> int:
        return self.everyone.rank


def device_type(wanted: str) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no CUDA device")
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def _claim_device(wanted: str) -> torch.device:
    if device_type(wanted) == "cpu":
        return torch.device("cpu")
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)) > gpus:
        os.environ.update(shared_gpu_variables(int(os.environ["RANK"]), chosen=os.environ))
    device = torch.device("cuda", local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def set_numerics(deterministic: bool) -> None:
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if deterministic:
        # Left to itself, NCCL may add up in the NVSwitch, in no fixed order.
        if os.environ.get("NCCL_ALGO") not in _REPEATABLE_NCCL_ALGORITHMS:
            os.environ["NCCL_ALGO"] = "Ring"
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_deterministic_debug_mode("error")  # `use_deterministic_algorithms` would import the compiler
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cuda.enable_cudnn_sdp(False)  # its backward pass does not repeat its bits


@contextmanager
def join_world(spec: Spec, rendezvous: str = "env://") -> Iterator[World]:
    """The rank and its place on the machine come from torchrun's environment variables."""
    set_numerics(spec.deterministic)
    device = _claim_device(spec.device)
    rank, size, peers = int(os.environ["RANK"]), spec.parallel.ranks, spec.parallel.expert_parallel
    timeout = timedelta(minutes=spec.parallel.timeout_minutes)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous, timeout, size, rank)

    def group_among(partition: list[range], backend: str = backend) -> Group:
        members = next(ranks for ranks in partition if rank in ranks)
        handle, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], timeout, backend)
        return Group(handle, members.index(rank), len(members))

    world = World(
        device=device,
        everyone=Group(dist.group.WORLD, rank, size),
        expert_peers=group_among([range(first, first + peers) for first in range(0, size, peers)]),
        expert_replicas=group_among([range(first, size, peers) for first in range(peers)]),
        host=group_among([range(size)], "gloo"),
        checkpoint=group_among([range(size)], "gloo"),
        collectives=backend,
    )
    yield world
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    world.host.barrier()
    dist.destroy_process_group()
