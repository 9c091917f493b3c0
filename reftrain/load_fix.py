"""Keeps Megatron's checkpoint load from needing more GPU memory than its training does.

    torchrun ... -m reftrain.load_fix pretrain_gpt.py FLAGS...
    torchrun ... load_fix.py pretrain_gpt.py FLAGS...             with a copy of this file

Or call `install()` before the load. No file is edited, and no code is replaced that runs outside a load.
Each repair first compares the code that it would change with the releases that it was written for: Megatron 0.14
to 0.21, and Transformer Engine 2.3 to 2.21. If that code differs, the repair stays out and says so.

This file imports nothing else of reftrain, so that it can be copied.
"""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import runpy
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from itertools import chain, pairwise
from typing import Any
from unittest.mock import patch

__all__ = ["install"]

_HOST = "dequantize FP8 weights on the host"
_HALVES = "join fc1's halves without a copy"
_MOMENTS = "allocate Adam's state once"
_PARALLEL = "receive a parallel load in place"
_BANDS = "dequantize blockwise weights in parts"
_SINGLY = "quantize the masters one at a time"

_BLOCK_ROWS = 128  # of blockwise scaling
_PARTS = 8
_ADAM_METHODS = ("state_dict", "load_state_dict", "get_unscaled_state", "set_scaled_state", "_initialize_state")
# What `_fingerprint` gives for the code that each repair expects, by the first release that has that code.
_EXPECTED = {
    _HOST: {"48c8f86b04ca": "0.14"},
    _HALVES: {"502349e0f5b4": "0.14", "4ceaaf3db825": "0.18"},
    _PARALLEL: {"0637b0ecb276": "0.14"},
    _SINGLY: {"6c42d291d50a": "0.20"},
    _BANDS: {
        "6d7d0cd9d609": "2.3",
        "42104944a307": "2.5",
        "c9a42a8fbf7f": "2.14",
        "44fa2c21bb92": "2.15",
        "298a8f320204": "2.18",
    },
    _MOMENTS: {
        "f6cfa514c92a": "2.3",
        "791fec5eb4ee": "2.10",
        "443f08bd8f34": "2.12",
        "d690f1f35499": "2.13",
        "f907af89a479": "2.14",
        "d6b58f769529": "2.17",
    },
}

_left_out: list[str] = []


def install() -> None:
    """Repair Megatron now if it has been imported, and otherwise as soon as it is."""
    if "megatron.core" in sys.modules:
        _repair_megatron()
    elif not any(isinstance(finder, _AfterMegatronsImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterMegatronsImport())


class _AfterMegatronsImport:
    """Importing Megatron ourselves would get ahead of a script that sets up its path or environment first."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "megatron.core":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # someone may only be asking whether Megatron is there
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_repair(module: Any) -> None:
            execute(module)
            sys.meta_path.remove(self)
            _repair_megatron()

        spec.loader.exec_module = execute_and_repair
        return spec  # type: ignore[no-any-return]


@functools.cache
def _repair_megatron() -> None:
    repairs = [
        (_HOST, "dist_checkpointing.serialization", _dequantize_on_the_host),
        (_HALVES, "dist_checkpointing.serialization", _join_halves_without_a_copy),
        (_PARALLEL, "dist_checkpointing.exchange_utils", _receive_in_place),
        (_MOMENTS, "optimizer.distrib_optimizer", _allocate_state_once),
        (_BANDS, "optimizer.distrib_optimizer", _fill_masters_in_parts),
        (_SINGLY, "optimizer.distrib_optimizer", _quantize_masters_singly),
    ]
    for name, module, repair in repairs:
        try:
            repair(importlib.import_module(f"megatron.core.{module}"))
        except (ImportError, AttributeError) as error:
            _leave_out(name, str(error))


def left_out() -> list[str]:
    """For reftrain's own use: each repair that has stayed out in this process so far, and why."""
    return list(_left_out)


def _leave_out(repair: str, why: str) -> None:
    message = f"left out ({repair}): {why}"
    if message not in _left_out:
        _left_out.append(message)
        _say(message)


@functools.cache
def _say(message: str) -> None:
    """Once, on the first rank."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(f"load_fix: {message}", file=sys.stderr, flush=True)


@functools.cache
def _fingerprint(*sources: Any) -> str:
    """Of functions' code, whatever its comments, docstrings and layout, and whichever Python reads it."""
    digest = hashlib.sha256()
    for source in sources:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(source))).body[0]
        statements = function.body[1:] if ast.get_docstring(function) else function.body
        digest.update(re.sub(r"""[()'"]""", "", "\n".join(map(ast.unparse, statements))).encode())
    return digest.hexdigest()[:12]


def _is_expected(repair: str, what: str, *functions: Any) -> bool:
    try:
        found = _fingerprint(*(inspect.unwrap(function).__code__ for function in functions))
    except Exception as error:  # such as a lambda, or a function without its source
        evidence = f"{type(error).__name__}: {error}"
    else:
        if found in _EXPECTED[repair]:
            return True
        evidence = f"fingerprint {found}"
    _leave_out(repair, f"{what} is not the code that this repair was written for ({evidence})")
    return False


def _dequantize_on_the_host(serialization: Any) -> None:
    """Megatron reads FP8 weights into bf16 copies, which it makes all at once on the GPU."""
    dequantize_all = serialization.force_all_tensors_to_non_fp8
    nested_values = importlib.import_module("megatron.core.dist_checkpointing.dict_utils").nested_values
    sharded = importlib.import_module("megatron.core.dist_checkpointing.mapping").ShardedBase
    if not _is_expected(_HOST, "force_all_tensors_to_non_fp8", dequantize_all):
        return

    def dequantize_one_by_one(sharded_state_dict: Any) -> None:
        for value in nested_values(sharded_state_dict):
            before = getattr(value, "data", None)
            with _dequantizing_in_parts(importlib.import_module("megatron.core.fp8_utils")):
                dequantize_all([value])
            if isinstance(value, sharded) and value.data is not before:
                # The values move too, because a weight that the checkpoint lacks must keep them.
                value.data = value.data.detach().cpu()
                _say(f"applied ({_HOST})")

    serialization.force_all_tensors_to_non_fp8 = dequantize_one_by_one


def _dequantizing_in_parts(module: Any) -> AbstractContextManager[object]:
    in_parts = functools.partial(_dequantize_in_parts, module.dequantize_fp8_tensor)
    return patch.object(module, "dequantize_fp8_tensor", in_parts)


def _dequantize_in_parts(dequantize: Callable[[Any], Any], weight: Any) -> Any:
    """Transformer Engine dequantizes a blockwise weight through two fp32 copies of all of it."""
    import torch

    if not getattr(weight, "_is_2D_scaled", False) or weight._rowwise_data is None or weight.dim() != 2:
        return dequantize(weight)
    storage: Any = type(weight).__bases__[0]
    function = getattr(inspect.getmodule(storage), "_FromFloat8BlockwiseFunc", None)  # from 2.18 on
    if not _is_expected(_BANDS, f"{storage.__name__}.dequantize", function.forward if function else storage.dequantize):
        return dequantize(weight)
    data, scales, part = weight._rowwise_data, weight._rowwise_scale_inv, weight.detach()
    values = torch.empty(weight.shape, dtype=weight.dtype, device=data.device)
    blocks = -(-len(scales) // _PARTS)
    for first in range(0, len(scales), blocks):
        rows = slice(first * _BLOCK_ROWS, (first + blocks) * _BLOCK_ROWS)
        part._rowwise_data, part._rowwise_scale_inv = data[rows], scales[first : first + blocks]
        values[rows] = dequantize(part)
    _say(f"applied ({_BANDS})")
    return values


def _run_inside(owner: type, method: str, context: Callable[[], AbstractContextManager[object]]) -> None:
    stock = getattr(owner, method)

    @functools.wraps(stock)
    def inside(*arguments: Any, **options: Any) -> Any:
        with context():
            return stock(*arguments, **options)

    setattr(owner, method, inside)


def _fill_masters_in_parts(distrib_optimizer: Any) -> None:
    """A load without the optimizer's state takes the masters from the weights."""
    owner = distrib_optimizer.DistributedOptimizer
    _run_inside(owner, "reload_model_params", lambda: _dequantizing_in_parts(distrib_optimizer))


def _quantize_masters_singly(distrib_optimizer: Any) -> None:
    """From 0.20 on, a load ends by quantizing the masters, and Transformer Engine first rounds them all to bf16."""
    implementation = importlib.import_module("megatron.core.fp8_utils")._quantize_param_shard_impl
    quantize_all = distrib_optimizer.quantize_param_shard

    def one_by_one(weights: Any, masters: Any, offsets: Any, group: Any) -> None:
        # Every rank lists every weight, also those of which it has no shard, so the collectives still match.
        for weight, master, offset in zip(weights, masters, offsets, strict=True):
            quantize_all([weight], [master], [offset], group)
            _say(f"applied ({_SINGLY})")

    def quantizing_singly() -> AbstractContextManager[object]:
        if not _is_expected(_SINGLY, "quantize_param_shard", quantize_all, implementation):
            return nullcontext()
        return patch.object(distrib_optimizer, "quantize_param_shard", one_by_one)

    method = "quantize_and_sync_model_params_from_main_params"
    chain_class = importlib.import_module("megatron.core.optimizer.optimizer").ChainedOptimizer
    for owner in (distrib_optimizer.DistributedOptimizer, chain_class):
        if hasattr(owner, method):
            _run_inside(owner, method, quantizing_singly)


def _join_halves_without_a_copy(serialization: Any) -> None:
    """A gated fc1 is read as two halves, in place. Megatron then concatenates them into a second fc1."""
    merge_all = serialization.apply_factory_merges
    nested_values = importlib.import_module("megatron.core.dist_checkpointing.dict_utils").nested_values
    is_quantized = importlib.import_module("megatron.core.fp8_utils").is_float8tensor

    def merge(concatenate: Callable[[Any], Any], parts: Any) -> Any:
        # 0.19 reads FP8 weights without copies, and then the concatenation dequantizes fc1.
        dequantizes = isinstance(parts, list) and any(map(is_quantized, parts))
        would_copy = dequantizes or _lie_end_to_end(parts)
        if not (would_copy and _is_expected(_HALVES, "a function that joins two halves", concatenate)):
            return concatenate(parts)
        if dequantizes:
            _say(f"applied ({_HOST})")
            joined = concatenate(parts)
            return joined.cpu() if _is_plain(joined) else joined
        _say(f"applied ({_HALVES})")
        first = parts[0].detach()
        return first.as_strided([sum(part.numel() for part in parts)], [1]).view(-1, *first.shape[1:])

    def merge_without_copies(state_dict: Any, factories: Any) -> Any:
        for factory in nested_values(factories):
            factory.merge_fn = functools.partial(merge, factory.merge_fn)
        return merge_all(state_dict, factories)

    serialization.apply_factory_merges = merge_without_copies


def _is_plain(tensor: Any) -> bool:
    import torch

    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_contiguous()


def _lie_end_to_end(parts: Any) -> bool:
    """Whether they are consecutive rows of one tensor."""
    if not (isinstance(parts, list) and parts and all(_is_plain(part) and part.numel() for part in parts)):
        return False
    if len({(part.untyped_storage().data_ptr(), part.dtype, part.shape[1:]) for part in parts}) > 1:
        return False
    return all(part.data_ptr() + part.nbytes == following.data_ptr() for part, following in pairwise(parts))


def _receive_in_place(exchange_utils: Any) -> None:
    """With --ckpt-fully-parallel-load, a shard that waits on the host would be received into a second copy there."""
    exchange_all = exchange_utils.exchange_loaded_tensors_broadcast

    def exchange_one_by_one(loaded: Any, unloaded: Any, distribution: Any, parallelization_group: Any = None) -> Any:
        group = parallelization_group
        if not _is_expected(_PARALLEL, "exchange_loaded_tensors_broadcast", exchange_all):
            return exchange_all(loaded, unloaded, distribution, group)
        exchanged = dict(loaded)
        for shard, reader in distribution.main_rank_for_shard.items():
            own = {shard: loaded[shard]} if shard in loaded else {}
            received = exchange_all(own, unloaded, distribution._replace(main_rank_for_shard={shard: reader}), group)
            exchanged |= received
            if shard not in received:
                continue
            place = loaded[shard] if own else unloaded[shard].data
            if _is_plain(place) and place is not received[shard]:
                exchanged[shard] = place.copy_(received[shard])
                _say(f"applied ({_PARALLEL})")
        return exchanged

    exchange_utils.exchange_loaded_tensors_broadcast = exchange_one_by_one


def _allocate_state_once(distrib_optimizer: Any) -> None:
    """Megatron twice hands Adam its own state, and Transformer Engine's Adam copies whatever it is handed."""
    wrapper_class = distrib_optimizer.DistributedOptimizer
    load, describe = wrapper_class.load_state_dict, wrapper_class.sharded_state_dict

    @functools.wraps(load)
    def load_state_dict(wrapper: Any, *arguments: Any, **options: Any) -> Any:
        with _keeping_its_state(wrapper.optimizer):
            return load(wrapper, *arguments, **options)

    @functools.wraps(describe)
    def sharded_state_dict(wrapper: Any, *arguments: Any, **options: Any) -> Any:
        is_loading = inspect.signature(describe).bind(wrapper, *arguments, **options).arguments.get("is_loading")
        with _keeping_its_state(wrapper.optimizer if is_loading else None):
            return describe(wrapper, *arguments, **options)

    wrapper_class.load_state_dict, wrapper_class.sharded_state_dict = load_state_dict, sharded_state_dict


@contextmanager
def _keeping_its_state(adam: Any) -> Iterator[None]:
    """Gives this one optimizer the methods of `_StateKeeper` for a while."""
    if adam is None or not _can_keep_its_state(adam):
        yield
        return
    keeper = _StateKeeper(adam)
    names = [name for name in vars(_StateKeeper) if not name.startswith("_")]
    for name in names:
        setattr(adam, name, getattr(keeper, name))
    try:
        yield
    finally:
        for name in names:
            delattr(adam, name)


def _can_keep_its_state(adam: Any) -> bool:
    if "load_state_dict" in vars(adam):  # this call is inside another, or someone else has the same idea
        return False
    kind = type(adam)
    methods = [getattr(kind, name, None) for name in _ADAM_METHODS]
    if not _is_expected(_MOMENTS, f"{kind.__module__}.{kind.__name__}", *methods):
        return False
    if not all(map(_is_plain, _parameters_of(adam.param_groups))):
        _leave_out(_MOMENTS, "the optimizer's parameters are not plain tensors")
        return False
    return True


def _parameters_of(groups: Any) -> Iterator[Any]:
    return chain.from_iterable(group["params"] for group in groups)


class _StateKeeper:
    """Transformer Engine's FusedAdam, without the copies. State in fp16 or FP8 has scales, so it is still converted."""

    def __init__(self, adam: Any) -> None:
        import torch

        self._adam, self._stock, self._torch = adam, type(adam), torch

    def state_dict(self) -> Any:
        """The stored tensors themselves, since Megatron only hands them back."""
        return self._torch.optim.Optimizer.state_dict(self._adam)

    def load_state_dict(self, state_dict: Any) -> None:
        adam, torch = self._adam, self._torch
        held = dict(adam.state)
        self._stock.load_state_dict(adam, {**state_dict, "state": {}})
        parameters = dict(
            zip(_parameters_of(state_dict["param_groups"]), _parameters_of(adam.param_groups), strict=True)
        )
        for index, tensors in state_dict["state"].items():
            parameter = parameters[index]
            for name, tensor in tensors.items():
                if tensor is held.get(parameter, {}).get(name):
                    adam.state[parameter][name] = tensor
                elif self._is_as_stored(parameter, name, tensor):
                    adam.state[parameter][name] = tensor
                    if tensor.dtype == torch.bfloat16:
                        # Adam's step looks up a scale for bf16 too.
                        scale = torch.ones(1, dtype=torch.float32, device=parameter.device)
                        adam._scales.setdefault(parameter, {})[name] = scale
                elif tensor is not None:
                    unscaled = tensor if self._is_remainder(parameter, name) else tensor.float()
                    self._stock.set_scaled_state(adam, parameter, name, unscaled)
        _say(f"applied ({_MOMENTS})")

    def get_unscaled_state(self, parameter: Any, name: str) -> Any:
        """The checkpoint is read straight into bf16 state, which rounds as Adam would round an fp32 copy."""
        stored = self._adam.state[parameter][name]
        return stored if self._is_bf16(stored) else self._stock.get_unscaled_state(self._adam, parameter, name)

    def set_scaled_state(self, parameter: Any, name: str, values: Any) -> None:
        if self._is_bf16(values) and self._is_bf16(self._adam.state[parameter].get(name)):
            self._adam.state[parameter][name].copy_(values)
        else:
            self._stock.set_scaled_state(self._adam, parameter, name, values)

    def _is_bf16(self, tensor: Any) -> bool:
        return _is_plain(tensor) and bool(tensor.dtype == self._torch.bfloat16)

    def _is_remainder(self, parameter: Any, name: str) -> bool:
        """Such a master holds only the 16 bits that its bf16 weight lacks."""
        return bool(self._adam.store_param_remainders and name == "master_param" and self._is_bf16(parameter))

    def _is_as_stored(self, parameter: Any, name: str, tensor: Any) -> bool:
        torch = self._torch
        dtype = torch.int16 if self._is_remainder(parameter, name) else self._adam.name_to_dtype_map[name]
        if dtype not in (torch.float32, torch.bfloat16, torch.int16) or not _is_plain(tensor):
            return False
        return (tensor.dtype, tensor.shape, tensor.device) == (dtype, parameter.shape, parameter.device)


def _main() -> None:
    """Runs the script as Python itself would."""
    if len(sys.argv) < 2 or not os.path.isfile(sys.argv[1]):
        problem = f"there is no file {sys.argv[1]}" if sys.argv[1:] else "name the training script"
        print(
            f"load_fix: {problem}\nusage: torchrun ... -m reftrain.load_fix pretrain_gpt.py FLAGS...", file=sys.stderr
        )
        sys.exit(2)
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    install()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
