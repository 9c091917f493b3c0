"""`torch.cuda`, for one emulated GPU.

Kernels run when they are launched, so streams and events have nothing to order. Only collectives are late.
"""

import itertools
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ContextDecorator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
import torch.utils.cpp_extension

from reftrain.emulator import nccl
from reftrain.emulator.device import GENERATOR, GPU, MEMORY
from reftrain.emulator.gpus import Properties
from reftrain.emulator.refusal import refuse, refusing
from reftrain.emulator.tensors import monkeypatch, share_storage

CUDA_VERSION = "13.0"
_STREAMS = 32


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _wait_for_gpu(*args: object) -> None:
    if MEMORY.log:
        MEMORY.log.caught_up()


def _synchronize(device: object = None) -> None:
    nccl.land_everything()
    _wait_for_gpu()


class _NoEffect:
    """A device guard."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class _Range(_NoEffect, ContextDecorator):
    """A profiler's."""


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self._recorded_at = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    wait = _nothing
    synchronize = _wait_for_gpu


class Stream:
    cuda_stream = 0
    device = GPU
    _made = itertools.count()

    def __init__(self, *args: object, **kwargs: object) -> None:
        # The allocator keeps each stream's blocks apart. torch hands out the same few streams round and round.
        self.number = 1 + next(self._made) % _STREAMS

    def __enter__(self) -> Self:
        self._context = _StreamContext(self)
        self._context.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._context.__exit__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    wait_stream = wait_event = _nothing
    synchronize = _wait_for_gpu


_DEFAULT_STREAM = Stream()
_DEFAULT_STREAM.number = 0
_current_stream = _DEFAULT_STREAM


def _set_stream(stream: Stream | None) -> None:
    global _current_stream
    _current_stream = stream or _current_stream
    if MEMORY.log:
        MEMORY.log.stream = _current_stream.number


class _StreamContext:
    """It may be entered more than once."""

    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._before = _current_stream
        _set_stream(self._stream)

    def __exit__(self, *exception: object) -> None:
        _set_stream(self._before)


def _asked_by_torch() -> bool:
    """torch's own modules would go on to call its C++, so they are told that there is no GPU."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")


def _lazy_init() -> None:
    """Whatever in torch is about to use a real GPU comes here first, from Python or from C++."""
    caller = sys._getframe(1)
    if str(caller.f_globals.get("__name__")).startswith("torch.cuda"):
        refuse(f"torch.cuda's {caller.f_code.co_name}")
    if "_lazy_init" not in caller.f_code.co_names:  # a library that calls it by name wants only the GPU to be ready
        refuse(f"the use of CUDA in `{traceback.extract_stack(caller, limit=1)[0].line}`")


def _nested_memory_stats(device: object = None) -> dict[str, Any]:
    """There is no caching allocator, so nothing is rounded up or held in reserve."""
    totals = {"current": MEMORY.current(), "peak": MEMORY.peak()}
    stats: dict[str, Any] = {"num_alloc_retries": 0, "num_ooms": 0}
    for kind in ("requested", "allocated", "active", "reserved"):
        stats[f"{kind}_bytes"] = {"all": dict(totals)}
    stats["allocation"] = {"all": {"current": MEMORY.storages()}}
    return stats


def _set_allocator_settings(settings: str) -> None:
    if MEMORY.log:
        MEMORY.log.settings.append(f"{settings},set:while-running" if MEMORY.peak() else settings)


def _empty_cache() -> None:
    if MEMORY.log:
        MEMORY.log.emptied_cache()


def _uncompiled(function: Any = None, **options: object) -> Any:
    """`torch.compile`. The function runs as it is written, so its temporaries are counted."""
    return _uncompiled if function is None else function


class _UnbuiltExtension:
    """Some programs build a CUDA extension when they are imported. It is refused only when it is used."""

    def __init__(self, name: str) -> None:
        self.__file__ = name

    def __getattr__(self, function: str) -> Callable[..., NoReturn]:
        return refusing(f"the CUDA extension {self.__file__}.{function}")


class _PluggableAllocator(_NoEffect):
    """It can be used only through a memory pool, and those are refused."""

    allocator = _nothing


def _without_compiler(build: Callable[..., Any]) -> Callable[..., Any]:
    def build_for_host(name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "share_storage_ext":  # Megatron's, which takes minutes to compile
            return SimpleNamespace(share_storage=share_storage)
        needs_cuda = kwargs.get("with_cuda") or kwargs.get("cuda_sources") or kwargs.get("extra_cuda_cflags")
        return _UnbuiltExtension(name) if needs_cuda else build(name, *args, **kwargs)

    return build_for_host


def _install_memory(properties: Properties) -> None:
    # memory_stats, memory_allocated and their like are torch's own, and read the nested dictionary.
    for module in (torch.cuda, torch.cuda.memory):
        monkeypatch(
            module,
            memory_stats_as_nested_dict=_nested_memory_stats,
            reset_peak_memory_stats=lambda device=None: MEMORY.reset_peak(),
            mem_get_info=lambda device=None: (properties.total_memory - MEMORY.current(), properties.total_memory),
            empty_cache=_empty_cache,
            _set_allocator_settings=_set_allocator_settings,
            CUDAPluggableAllocator=_PluggableAllocator,
        )
        for name in ("memory_snapshot", "_snapshot", "_dump_snapshot", "_record_memory_history", "use_mem_pool"):
            setattr(module, name, refusing(f"torch.cuda.memory.{name}"))
    monkeypatch(torch._C, _accelerator_setAllocatorSettings=_set_allocator_settings)
    monkeypatch(torch.cuda, device_memory_used=lambda device=None: MEMORY.current())
    if hasattr(torch.accelerator, "memory"):  # torch 2.8 lacks it
        for module in (torch.accelerator, torch.accelerator.memory):
            monkeypatch(module, empty_cache=_empty_cache, empty_host_cache=_nothing)


def _install_random() -> None:
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch(
            module,
            manual_seed=GENERATOR.manual_seed,
            manual_seed_all=GENERATOR.manual_seed,
            initial_seed=GENERATOR.initial_seed,
            get_rng_state=lambda device=None: GENERATOR.get_state(),
            set_rng_state=lambda new_state, device=None: GENERATOR.set_state(new_state),
        )
    monkeypatch(torch.cuda, default_generators=(GENERATOR,))


def install(properties: Properties) -> None:
    """Every rank calls its GPU number 0, whichever it selects."""
    monkeypatch(
        torch.cuda,
        is_available=lambda: not _asked_by_torch(),
        is_initialized=lambda: not _asked_by_torch(),
        device_count=lambda: 0 if _asked_by_torch() else 1,
        init=_nothing,
        _lazy_init=_lazy_init,
        _lazy_call=lambda function, **kwargs: function(),
        current_device=lambda: 0,
        set_device=_nothing,
        device=_NoEffect,
        get_device_properties=lambda device=None: properties,
        is_bf16_supported=lambda including_emulation=True: True,
        synchronize=_synchronize,
        Event=Event,
        Stream=Stream,
        stream=_StreamContext,
        set_stream=_set_stream,
        current_stream=lambda device=None: _current_stream,
        default_stream=lambda device=None: _DEFAULT_STREAM,
        is_current_stream_capturing=lambda: False,
    )
    for name in ("CUDAGraph", "MemPool", "ExternalStream"):
        monkeypatch(getattr(torch.cuda, name), __new__=refusing(f"torch.cuda.{name}"))
    for name in ("graph_pool_handle", "utilization", "temperature", "power_draw", "clock_rate"):
        setattr(torch.cuda, name, refusing(f"torch.cuda.{name}"))
    monkeypatch(torch.cuda.nvtx, range=_Range, range_push=_nothing, range_pop=_nothing, mark=_nothing)
    _install_memory(properties)
    _install_random()

    monkeypatch(torch, compile=_uncompiled)
    monkeypatch(torch.version, cuda=CUDA_VERSION)
    extensions = torch.utils.cpp_extension
    monkeypatch(
        extensions,
        CUDA_HOME=str(Path(__file__).with_name("toolkit")),
        load=_without_compiler(extensions.load),
        load_inline=_without_compiler(extensions.load_inline),
    )
