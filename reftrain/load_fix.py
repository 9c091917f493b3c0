"""Keeps Megatron's checkpoint load from needing more GPU memory than its training does.

    torchrun ... -m reftrain.load_fix pretrain_gpt.py FLAGS...
    torchrun ... load_fix.py pretrain_gpt.py FLAGS...             with a copy of this file

Or call `install()` before the load. No file is edited, and the repairs act only in a load.
Each repair first compares the code that it would change with the releases that it was written for: Megatron 0.14
to 0.21, and Transformer Engine 2.3 to 2.22. If that code differs, the repair stays out and says so.

This file imports nothing else of reftrain, so that it can be copied.
"""

import ast
import builtins
import copy
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import chain, pairwise
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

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
_HARMLESS_DECORATORS = ("torch.utils._contextlib", "contextlib")  # of `torch.no_grad` and Megatron's `debug_time`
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

_RUN_IN_A_CHILD = f"""
import runpy, sys
try:
    runpy.run_path({os.path.abspath(__file__)!r})["install"]()
except Exception as error:
    print("load_fix: left out (in a child process):", error, file=sys.stderr)
"""

_left_out: list[str] = []
_storage_owners: WeakKeyDictionary[Any, tuple[int, str]] = WeakKeyDictionary()


def install() -> None:
    """Repair Megatron now if it has been imported, and otherwise as soon as it is. Child processes do the same."""
    # By name, since another copy of this file may have come first.
    finders = [finder for finder in sys.meta_path if type(finder).__name__ == _AfterMegatronsImport.__name__]
    if not finders:
        sys.meta_path.insert(0, _AfterMegatronsImport())
        _pass_on_to_children()
    if "megatron.core" in sys.modules and all(isinstance(finder, _AfterMegatronsImport) for finder in finders):
        _repair_megatron()


def _pass_on_to_children() -> None:
    """A child of `spawn` or `forkserver` inherits no memory, but it unpickles this data before anything else."""
    spawn: Any = importlib.import_module("multiprocessing.spawn")
    data_for = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: data_for(name) | {"load_fix": _InstallsWhenUnpickled()}


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_RUN_IN_A_CHILD, {})


class _AfterMegatronsImport:
    """Importing Megatron ourselves would get ahead of a script that sets up its path or environment first."""

    _asking_the_others = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "megatron.core" or self._asking_the_others:
            return None
        with _replacing(self, "_asking_the_others", True):
            spec: Any = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None

        def execute_and_repair(module: Any) -> None:
            execute(module)
            _repair_megatron()

        with _left_out_on_error("every repair"):
            execute, loader = spec.loader.exec_module, copy.copy(spec.loader)  # a loader may serve other modules too
            loader.exec_module = execute_and_repair
            spec.loader = loader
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
        with _left_out_on_error(name):
            repair(importlib.import_module(f"megatron.core.{module}"))


def left_out() -> list[str]:
    """For reftrain's own use: each repair that has stayed out in this process so far, and why."""
    return list(_left_out)


def _leave_out(repair: str, why: str) -> None:
    message = f"left out ({repair}): {why}"
    if message not in _left_out:
        _left_out.append(message)
        _say(message)


@contextmanager
def _left_out_on_error(repair: str) -> Iterator[None]:
    """Around our own steps, where stock code can still take over. Never around a collective."""
    try:
        yield
    except Exception as error:
        _leave_out(repair, f"{type(error).__name__}: {error}")


@functools.cache
def _say(message: str) -> None:
    """Once, on the first rank."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        with suppress(OSError, ValueError):  # a full disk, or a closed stream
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


def _code_of(function: Any) -> Any:
    def may_change_it(wrapper: Any) -> bool:
        return wrapper.__globals__ is not globals() and wrapper.__globals__["__name__"] not in _HARMLESS_DECORATORS

    return inspect.unwrap(function, stop=may_change_it).__code__


def _is_expected(repair: str, what: str, *functions: Any) -> bool:
    try:
        found = _fingerprint(*map(_code_of, functions))
    except Exception as error:  # such as a lambda, or a function without its source
        evidence = f"{type(error).__name__}: {error}"
    else:
        if found in _EXPECTED[repair]:
            return True
        evidence = f"fingerprint {found}"
    _leave_out(repair, f"{what} is not the code that this repair was written for ({evidence})")
    return False


@contextmanager
def _replacing(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """On one object or module, for a while. What anyone else does to the attribute meanwhile stands."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        if attributes.get(name) is replacement:
            del attributes[name]
            attributes.update(before)


def _in_place_of(stock: Callable[..., Any], repair: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A call with arguments that the replacement does not know still goes to the stock function."""

    @functools.wraps(stock)
    def either(*arguments: Any, **options: Any) -> Any:
        chosen = stock
        with _left_out_on_error(repair):
            inspect.signature(replacement).bind(*arguments, **options)
            chosen = replacement
        return chosen(*arguments, **options)

    return either


def _run_inside(owner: type, method: str, repair: str, context: Callable[..., AbstractContextManager[object]]) -> None:
    """`context` is given the arguments of each call."""
    stock = getattr(owner, method)

    @functools.wraps(stock)
    def inside(*arguments: Any, **options: Any) -> Any:
        with ExitStack() as repairs:
            with _left_out_on_error(repair):
                repairs.enter_context(context(*arguments, **options))
            return stock(*arguments, **options)

    setattr(owner, method, inside)


def _dequantize_on_the_host(serialization: Any) -> None:
    """Megatron reads FP8 weights into bf16 copies, which it makes all at once on the GPU."""
    dequantize_all = serialization.force_all_tensors_to_non_fp8
    nested_values = importlib.import_module("megatron.core.dist_checkpointing.dict_utils").nested_values
    sharded = importlib.import_module("megatron.core.dist_checkpointing.mapping").ShardedBase
    if not _is_expected(_HOST, "force_all_tensors_to_non_fp8", dequantize_all):
        return
    fp8_utils = importlib.import_module("megatron.core.fp8_utils")

    def dequantize_one_by_one(sharded_state_dict: Any) -> None:
        for value in nested_values(sharded_state_dict):
            before = getattr(value, "data", None)
            with _dequantizing_in_parts(fp8_utils):
                dequantize_all([value])
            if isinstance(value, sharded) and getattr(value, "data", None) is not before:
                with _left_out_on_error(_HOST):
                    # The values move too, because a weight that the checkpoint lacks must keep them.
                    value.data = value.data.detach().cpu()
                    _say(f"applied ({_HOST})")

    serialization.force_all_tensors_to_non_fp8 = _in_place_of(dequantize_all, _HOST, dequantize_one_by_one)


def _dequantizing_in_parts(module: Any) -> AbstractContextManager[object]:
    dequantize = module.dequantize_fp8_tensor

    def in_parts_or_whole(weight: Any) -> Any:
        with _left_out_on_error(_BANDS):
            if _has_known_blocks(weight):
                return _dequantize_in_parts(dequantize, weight)
        return dequantize(weight)

    return _replacing(module, "dequantize_fp8_tensor", _in_place_of(dequantize, _BANDS, in_parts_or_whole))


def _has_known_blocks(weight: Any) -> bool:
    if not getattr(weight, "_is_2D_scaled", False) or weight._rowwise_data is None or weight.dim() != 2:
        return False
    storage: Any = type(weight).__bases__[0]
    function = getattr(inspect.getmodule(storage), "_FromFloat8BlockwiseFunc", None)  # from 2.18 on
    return _is_expected(_BANDS, f"{storage.__name__}.dequantize", function.forward if function else storage.dequantize)


def _dequantize_in_parts(dequantize: Callable[[Any], Any], weight: Any) -> Any:
    """Transformer Engine dequantizes a blockwise weight through two fp32 copies of all of it."""
    import torch

    data, scales, part = weight._rowwise_data, weight._rowwise_scale_inv, weight.detach()
    if part is weight:
        raise TypeError("detach() returns the weight itself")
    values = torch.empty(weight.shape, dtype=weight.dtype, device=data.device)
    blocks = -(-len(scales) // _PARTS)
    for first in range(0, len(scales), blocks):
        rows = slice(first * _BLOCK_ROWS, (first + blocks) * _BLOCK_ROWS)
        part._rowwise_data, part._rowwise_scale_inv = data[rows], scales[first : first + blocks]
        values[rows] = dequantize(part)
    _say(f"applied ({_BANDS})")
    return values


def _fill_masters_in_parts(distrib_optimizer: Any) -> None:
    """A load without the optimizer's state takes the masters from the weights."""
    owner = distrib_optimizer.DistributedOptimizer
    _run_inside(owner, "reload_model_params", _BANDS, lambda *_, **__: _dequantizing_in_parts(distrib_optimizer))


def _quantize_masters_singly(distrib_optimizer: Any) -> None:
    """From 0.20 on, a load ends by quantizing the masters, and Transformer Engine first rounds them all to bf16."""
    fp8_utils = importlib.import_module("megatron.core.fp8_utils")

    def quantizing_singly(*_: Any, **__: Any) -> AbstractContextManager[object]:
        quantize_all = distrib_optimizer.quantize_param_shard
        if not _is_expected(_SINGLY, "quantize_param_shard", quantize_all, fp8_utils._quantize_param_shard_impl):
            return nullcontext()

        def one_by_one(weights: Any, masters: Any, offsets: Any, group: Any) -> None:
            # Every rank lists every weight, also those of which it has no shard, so the collectives still match.
            for weight, master, offset in zip(weights, masters, offsets, strict=False):
                quantize_all([weight], [master], [offset], group)
                _say(f"applied ({_SINGLY})")

        return _replacing(distrib_optimizer, "quantize_param_shard", _in_place_of(quantize_all, _SINGLY, one_by_one))

    method = "quantize_and_sync_model_params_from_main_params"
    chain_class = importlib.import_module("megatron.core.optimizer.optimizer").ChainedOptimizer
    for owner in (distrib_optimizer.DistributedOptimizer, chain_class):
        if hasattr(owner, method):
            _run_inside(owner, method, _SINGLY, quantizing_singly)


def _join_halves_without_a_copy(serialization: Any) -> None:
    """A gated fc1 is read as two halves, in place. Megatron then concatenates them into a second fc1."""
    merge_all = serialization.apply_factory_merges
    map_values = importlib.import_module("megatron.core.dist_checkpointing.dict_utils").dict_list_map_outplace
    is_quantized = importlib.import_module("megatron.core.fp8_utils").is_float8tensor

    def merge(concatenate: Callable[[Any], Any], parts: Any) -> Any:
        with _left_out_on_error(_HALVES):
            # 0.19 reads FP8 weights without copies, and then the concatenation dequantizes fc1.
            dequantizes = isinstance(parts, list) and any(map(is_quantized, parts))
            would_copy = dequantizes or _lie_end_to_end(parts)
            if would_copy and _is_expected(_HALVES, "a function that joins two halves", concatenate):
                joined = _on_the_host(concatenate(parts)) if dequantizes else _view_of_all(parts)
                _say(f"applied ({_HOST if dequantizes else _HALVES})")
                return joined
        return concatenate(parts)

    def with_our_merge(factory: Any) -> Any:
        return dataclasses.replace(factory, merge_fn=functools.partial(merge, factory.merge_fn))

    def merge_without_copies(state_dict: Any, factories: Any) -> Any:
        with _left_out_on_error(_HALVES):
            factories = map_values(with_our_merge, factories)
        return merge_all(state_dict, factories)

    serialization.apply_factory_merges = _in_place_of(merge_all, _HALVES, merge_without_copies)


def _on_the_host(tensor: Any) -> Any:
    return tensor.cpu() if _is_plain(tensor) else tensor


def _view_of_all(parts: Any) -> Any:
    first = parts[0].detach()
    return first.as_strided([sum(part.numel() for part in parts)], [1]).view(-1, *first.shape[1:])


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
        steps = {}
        if _is_expected(_PARALLEL, "exchange_loaded_tensors_broadcast", exchange_all):
            with _left_out_on_error(_PARALLEL):
                readers = distribution.main_rank_for_shard
                steps = {shard: distribution._replace(main_rank_for_shard={shard: readers[shard]}) for shard in readers}
        if not steps:
            return exchange_all(loaded, unloaded, distribution, group)
        exchanged = dict(loaded)
        for shard, step in steps.items():
            own = {shard: loaded[shard]} if shard in loaded else {}
            received = exchange_all(own, unloaded, step, group)
            exchanged |= received
            if shard not in received:
                continue
            with _left_out_on_error(_PARALLEL):
                place = loaded[shard] if own else unloaded[shard].data
                if _is_plain(place) and place is not received[shard]:
                    exchanged[shard] = place.detach().copy_(received[shard])
                    _say(f"applied ({_PARALLEL})")
        return exchanged

    exchange_utils.exchange_loaded_tensors_broadcast = _in_place_of(exchange_all, _PARALLEL, exchange_one_by_one)


def _allocate_state_once(distrib_optimizer: Any) -> None:
    """Megatron twice hands Adam its own state, and Transformer Engine's Adam copies whatever it is handed."""
    owner = distrib_optimizer.DistributedOptimizer
    signature = inspect.signature(owner.sharded_state_dict)

    def if_loading(wrapper: Any, *arguments: Any, **options: Any) -> AbstractContextManager[object]:
        is_loading = signature.bind(wrapper, *arguments, **options).arguments.get("is_loading")
        return _keeping_its_state(wrapper.optimizer if is_loading else None)

    _run_inside(owner, "load_state_dict", _MOMENTS, lambda wrapper, *_, **__: _keeping_its_state(wrapper.optimizer))
    _run_inside(owner, "sharded_state_dict", _MOMENTS, if_loading)


@contextmanager
def _keeping_its_state(adam: Any) -> Iterator[None]:
    """Gives this one optimizer the methods of `_StateKeeper` for a while."""
    with ExitStack() as methods:
        for name, method in _methods_for(adam).items():
            methods.enter_context(_replacing(adam, name, method))
        yield


def _methods_for(adam: Any) -> dict[str, Any]:
    is_nested = isinstance(getattr(getattr(adam, "load_state_dict", None), "__self__", None), _StateKeeper)
    if adam is None or is_nested:
        return {}
    kind = type(adam)
    methods = [getattr(kind, name, None) for name in _ADAM_METHODS]
    if not _is_expected(_MOMENTS, f"{kind.__module__}.{kind.__name__}", *methods):
        return {}
    if not all(map(_is_plain, _parameters_of(adam.param_groups))):
        _leave_out(_MOMENTS, "the optimizer's parameters are not plain tensors")
        return {}
    own = [name for name, hooks in vars(adam).items() if re.search(r"state_dict_\w+_hooks$", name) and hooks]
    # Megatron-Bridge sets `get_unscaled_state`. That only reads the state, so our other methods can work beside it.
    own += [name for name in _ADAM_METHODS if name in vars(adam) and name != "get_unscaled_state"]
    if own:
        _leave_out(_MOMENTS, f"the optimizer has its own {own[0]}")
        return {"set_scaled_state": functools.partial(_set_from_fp32, adam.set_scaled_state)}
    keeper = _StateKeeper(adam)
    return {name: getattr(keeper, name) for name in _ADAM_METHODS if hasattr(keeper, name) and name not in vars(adam)}


def _set_from_fp32(set_state: Callable[..., None], param: Any, state_name: str, unscaled_state: Any) -> None:
    """The repair may have applied earlier in this load, and then the checkpoint was read into bf16."""
    set_state(param, state_name, unscaled_state.float() if _is_bf16(unscaled_state) else unscaled_state)


def _is_bf16(tensor: Any) -> bool:
    import torch

    return _is_plain(tensor) and tensor.dtype == torch.bfloat16


def _claim(tensor: Any, parameter: Any, name: str) -> bool:
    """Whether the tensor's memory is this state's alone, in every optimizer. The first to ask gets it."""
    owner = (id(parameter), name)
    return not _is_plain(tensor) or _storage_owners.setdefault(tensor.untyped_storage(), owner) == owner


def _parameters_of(groups: Any) -> Iterator[Any]:
    return chain.from_iterable(group["params"] for group in groups)


class _StateKeeper:
    """Transformer Engine's FusedAdam, without the copies. State in fp16 or FP8 has scales, so it is still converted."""

    def __init__(self, adam: Any) -> None:
        import torch

        self._adam, self._stock, self._torch = adam, type(adam), torch

    def state_dict(self) -> Any:
        """The stored tensors themselves. A caller may write into them, so scaled ones are unscaled, on the host."""
        adam, torch = self._adam, self._torch
        saved = torch.optim.Optimizer.state_dict(adam)
        scaled = {name for name, dtype in adam.name_to_dtype_map.items() if dtype in (torch.float16, torch.uint8)}
        indices = _parameters_of(saved["param_groups"])
        for index, parameter in zip(indices, _parameters_of(adam.param_groups), strict=True):
            for name in scaled & saved["state"].get(index, {}).keys():
                saved["state"][index] = {**saved["state"][index], name: adam.get_unscaled_state(parameter, name).cpu()}
        return saved

    def load_state_dict(self, state_dict: Any) -> None:
        adam, torch = self._adam, self._torch
        held = dict(adam.state)
        for parameter in _parameters_of(adam.param_groups):
            for name, tensor in {"parameter": parameter, **held.get(parameter, {})}.items():
                _claim(tensor, parameter, name)
        saved = dict(state_dict["state"])
        states = [saved.pop(index, {}) for index in _parameters_of(state_dict["param_groups"])]
        self._stock.load_state_dict(adam, {**state_dict, "state": saved})  # with what belongs to no parameter
        for parameter, tensors in zip(_parameters_of(adam.param_groups), states, strict=True):
            for name, tensor in tensors.items():
                if tensor is None:
                    continue
                if tensor is held.get(parameter, {}).get(name):
                    adam.state[parameter][name] = tensor if _claim(tensor, parameter, name) else tensor.clone()
                elif self._is_as_stored(parameter, name, tensor) and _claim(tensor, parameter, name):
                    adam.state[parameter][name] = tensor
                    if tensor.dtype == torch.bfloat16:
                        # Adam's step looks up a scale for bf16 too.
                        scale = torch.ones(1, dtype=torch.float32, device=parameter.device)
                        adam._scales.setdefault(parameter, {})[name] = scale
                else:
                    unscaled = tensor if self._is_remainder(parameter, name) else tensor.float()
                    self._stock.set_scaled_state(adam, parameter, name, unscaled.to(parameter.device))
        _say(f"applied ({_MOMENTS})")

    # These two keep the names of Transformer Engine's arguments, which a caller may use.
    def get_unscaled_state(self, param: Any, state_name: str, *more: Any, **options: Any) -> Any:
        """The checkpoint is read straight into bf16 state, which rounds as Adam would round an fp32 copy."""
        stored = self._adam.state[param][state_name]
        if _is_bf16(stored) and not (more or options):
            return stored
        return self._stock.get_unscaled_state(self._adam, param, state_name, *more, **options)

    def set_scaled_state(self, param: Any, state_name: str, unscaled_state: Any) -> None:
        if _is_bf16(unscaled_state) and _is_bf16(self._adam.state[param].get(state_name)):
            self._adam.state[param][state_name].copy_(unscaled_state)
        else:
            self._stock.set_scaled_state(self._adam, param, state_name, unscaled_state)

    def _is_remainder(self, parameter: Any, name: str) -> bool:
        """Such a master holds only the 16 bits that its bf16 weight lacks."""
        return bool(self._adam.store_param_remainders and name == "master_param" and _is_bf16(parameter))

    def _is_as_stored(self, parameter: Any, name: str, tensor: Any) -> bool:
        torch = self._torch
        dtype = torch.int16 if self._is_remainder(parameter, name) else self._adam.name_to_dtype_map[name]
        if dtype not in (torch.float32, torch.bfloat16, torch.int16) or not _is_plain(tensor):
            return False
        if tensor.requires_grad or tensor.untyped_storage().nbytes() != tensor.nbytes:  # it is part of something else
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
    file = os.path.join(os.getcwd(), sys.argv[0])
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    # Not with runpy, which takes `__main__` back while threads and exit handlers still need it.
    script, loader = ModuleType("__main__"), SourceFileLoader("__main__", file)
    vars(script).update(__file__=file, __loader__=loader, __cached__=None, __builtins__=builtins)
    for name in {"__main__", "__mp_main__"} & sys.modules.keys():
        sys.modules[name] = script
    install()
    exec(loader.source_to_code(loader.get_data(file), file), vars(script))


if __name__ == "__main__":
    _main()
