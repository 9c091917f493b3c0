"""A traced rank's checkpoint holds everything but tensors.

Megatron's own code describes the state, stages it for writing, and puts it back after a load. Only the files are
missing, and the checks that all ranks' shards add up.
"""

import functools
import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.checkpoint import Metadata, filesystem, utils

from reftrain.emulator.device import MEMORY
from reftrain.emulator.tensors import monkeypatch
from reftrain.trainer.checkpoint.folders import TRACKER, iteration_folder

_CONTENTS = "contents.pt"


def _module(name: str) -> Any:
    return import_module(f"megatron.core.dist_checkpointing.{name}")


def _name_of(sharded_object: Any) -> Any:
    return _module("utils")._sharded_object_id(sharded_object)


def _nothing(*arguments: object, **options: object) -> None:
    return None


def _alone(wrapper: Any, initialize: Any, *arguments: object, **options: object) -> None:
    """Every stage makes its own plan of the files."""
    initialize(wrapper, None, use_dist=False, coordinator_rank=0)


def install(folder: Path) -> None:
    for name in ("validation", "state_dict_utils", "strategies.fully_parallel"):
        monkeypatch(_module(name), validate_sharding_integrity=_nothing)
    for name in ("sharding_spec", "sharded_tensor"):  # torch compares every pair of the world's shards
        api = import_module(f"torch.distributed._shard.{name}.api")
        monkeypatch(api, validate_non_overlapping_shards_metadata=_nothing)
    _keep_what_is_not_a_tensor(folder)
    _share_among_few()
    _write_nothing()
    _read_nothing(folder)


def _keep_what_is_not_a_tensor(folder: Path) -> None:
    """Every stage has a checkpoint of its own, so it writes what only the first rank would."""
    serialization, mapping = _module("serialization"), _module("mapping")
    preprocess = serialization.save_preprocess

    def store(shards: list[Any], common: dict[str, Any]) -> None:
        objects = {_name_of(shard): shard.data for shard in shards if isinstance(shard, mapping.ShardedObject)}
        tensors = {shard.key: shard.without_data() for shard in shards if isinstance(shard, mapping.ShardedTensor)}
        saved = iteration_folder(folder, common["iteration"])
        saved.mkdir(parents=True, exist_ok=True)
        torch.save(common, saved / "common.pt")
        (saved / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
        torch.save((objects, tensors), folder / _CONTENTS)
        (folder / TRACKER).write_text(str(common["iteration"]))

    @functools.wraps(preprocess)
    def preprocess_and_store(*arguments: Any, **options: Any) -> Any:
        sharded, common = preprocess(*arguments, **options)
        if not (folder / TRACKER).exists():
            MEMORY.aside(lambda: store(list(_module("dict_utils").nested_values(sharded)), common))
        return sharded, common

    serialization.save_preprocess = preprocess_and_store
    serialization.save_config = _nothing


def _share_among_few() -> None:
    """Each shard goes to the rank with the least so far. So no more ranks get one than there are shards."""
    strategies = _module("strategies.fully_parallel")
    distribute = strategies.determine_main_replica_uniform_distribution

    def gather_from_few(gathered: list[Any], shards: list[Any], **options: object) -> None:
        gathered[:] = [shards] * min(len(gathered), len(shards) + 1)

    def among_few(*arguments: Any, **options: Any) -> Any:
        with mock.patch.object(torch.distributed, "all_gather_object", gather_from_few):
            return distribute(*arguments, **options)

    strategies.determine_main_replica_uniform_distribution = among_few


def _write_nothing() -> None:
    strategies = _module("strategies.torch")
    strategies.MCoreSavePlanner.create_global_plan = lambda planner, plans: (plans, Metadata({}))
    request_for = strategies.TorchDistSaveShardedStrategy._get_save_and_finalize_callbacks

    def stage_only(*arguments: Any, **options: Any) -> Any:
        request = request_for(*arguments, **options)
        if request.preload_fn:
            request.preload_fn()
        return request._replace(async_fn=None, preload_fn=None, finalize_fns=[])

    def stage_one_by_one(writer: Any, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, torch.Tensor):
                data.cpu()
            del data
        done: Any = torch.futures.Future()
        done.set_result([])
        return done

    strategies.TorchDistSaveShardedStrategy._get_save_and_finalize_callbacks = stage_only
    monkeypatch(import_module("megatron.training.initialize"), init_persistent_async_worker=_nothing)
    monkeypatch(import_module("megatron.training.checkpointing"), schedule_async_save=_nothing)
    monkeypatch(utils._DistWrapper, __init__=functools.partialmethod(_alone, utils._DistWrapper.__init__))
    monkeypatch(filesystem._FileSystemWriter, write_data=stage_one_by_one, finish=_nothing)


def _read_nothing(folder: Path) -> None:
    mapping = _module("mapping")

    @functools.cache
    def contents() -> Any:
        return torch.load(folder / _CONTENTS, map_location="cpu", weights_only=False)

    def read(shard: Any) -> Any:
        if isinstance(shard, mapping.ShardedObject):
            return contents()[0].get(_name_of(shard), shard.data)
        if shard.data is None:
            shard.init_data(device="cpu")
        return shard.data.detach()

    def load(strategy: Any, sharded_state_dict: Any, *arguments: Any, **options: Any) -> Any:
        return _module("dict_utils").dict_list_map_outplace(read, sharded_state_dict)

    def with_the_peers_objects(own: dict[Any, Any], *arguments: Any, **options: Any) -> dict[Any, Any]:
        return {**contents()[0], **own}

    monkeypatch(_module("strategies.fully_parallel"), exchange_loaded_objects_gather_object=with_the_peers_objects)
    # torch and Transformer Engine distrust some pickles, but these are our own.
    os.environ.update(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1", NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE="1")
    monkeypatch(
        _module("strategies.torch").TorchDistLoadShardedStrategy,
        load=load,
        load_tensors_metadata=lambda *arguments, **options: contents()[1],
        load_sharded_metadata=lambda *arguments, **options: contents()[1],
    )
