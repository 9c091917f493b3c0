"""The other ranks, as a traced one sees them: what it can leave out for them, and which of them may need more."""

import functools
import math
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import compress
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from reftrain.emulator.tensors import monkeypatch

_JOINED = ("tp-ep-pp", "dp-cp")  # Megatron makes larger groups of these, so it needs them all


def all_groups(world_size: int, parallel_size: Sequence[int], mask: Sequence[bool]) -> np.ndarray:
    """Ranks are points of a grid, whose first axis runs fastest. A group spans the axes that `mask` names."""
    grid = np.arange(world_size).reshape(parallel_size[::-1])
    spanned_last = np.argsort(mask[::-1], kind="stable")
    return grid.transpose(spanned_last).reshape(-1, math.prod(compress(parallel_size, mask)))


def _make_only_own_groups() -> None:
    """Megatron lists every group of the world, and makes each."""
    layout = import_module("megatron.core.parallel_state")
    get_ranks, create_group = layout.RankGenerator.get_ranks, layout.create_group
    rank = functools.cache(dist.get_rank)

    def needed_ranks(generator: Any, token: str) -> list[list[int]]:
        def listed(*grid: Any) -> Any:
            groups = all_groups(*grid)
            if token not in _JOINED and not generator.rank_offset:
                groups = groups[(groups == rank()).any(axis=1)]
            return groups.tolist()

        monkeypatch(layout, generate_masked_orthogonal_rank_groups=listed)
        return list(get_ranks(generator, token))

    def create_if_member(ranks: Sequence[int] | None = None, *arguments: Any, **options: Any) -> Any:
        is_member = ranks is None or rank() in ranks
        return create_group(ranks, *arguments, **options) if is_member else dist.GroupMember.NON_GROUP_MEMBER

    monkeypatch(layout.RankGenerator, get_ranks=needed_ranks)
    monkeypatch(layout, create_group=create_if_member)


class _Shards:
    """Megatron cuts a view of each bucket for every rank, and uses one."""

    def __init__(self, buffer: Tensor, ranks: int) -> None:
        self._shards = buffer.view(ranks, -1)

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, rank: int) -> Tensor:
        return self._shards[rank]


class _Endless:
    """A data set that begins again at its end, so that the other ranks' samples need no index."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return 1 << 48

    def __getitem__(self, index: int) -> Any:
        return self._samples[index % len(self._samples)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._samples, name)


def install(training: Any) -> None:
    """Leaves out the work that grows with the number of ranks, and touches no byte of this one."""
    _make_only_own_groups()
    monkeypatch(import_module("megatron.core.distributed.param_and_grad_buffer"), shard_buffer=_Shards)
    count_samples, build_loader = training.get_train_valid_test_num_samples, training.build_pretraining_data_loader
    monkeypatch(
        training,
        get_train_valid_test_num_samples=lambda: tuple(count and 1 for count in count_samples()),
        build_pretraining_data_loader=lambda samples, *more: build_loader(samples and _Endless(samples), *more),
    )


def _links(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for link in getattr(optimizer, "chained_optimizers", []):
        yield from _links(link)


def heaviest_ranks(optimizer: Any) -> list[int]:
    """Muon and its kin give whole matrices to the data-parallel ranks, so those differ.

    One rank has the most state. Another may peak higher in the update, since it has the largest matrix.
    The traced rank itself is left out.
    """
    sharded = next((link for link in _links(optimizer) if getattr(link, "dp_cp_params_list", None)), None)
    if sharded is None:
        return []
    dense, experts = sharded.dp_cp_params_list, sharded.expt_dp_params_list or [[]]
    replicas = dist.get_process_group_ranks(sharded.pg_collection.expt_dp)
    stride = replicas[1] - replicas[0] if len(replicas) > 1 else 1
    owned = {
        rank: [parameter.numel() for parameter in (*parameters, *experts[rank // stride % len(experts)])]
        for rank, parameters in zip(dist.get_process_group_ranks(sharded.pg_collection.dp_cp), dense, strict=True)
    }
    with_most = max(owned, key=lambda rank: (sum(owned[rank]), max(owned[rank], default=0)))
    with_largest = max(owned, key=lambda rank: (max(owned[rank], default=0), sum(owned[rank])))
    return sorted({with_most, with_largest} - {dist.get_rank()})
