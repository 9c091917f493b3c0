"""Puts our stand-ins where Transformer Engine, Apex and Triton keep their compiled code.

Their Python runs as it is. Any compiled name that has no stand-in can be imported, and refuses when called.
"""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from reftrain.emulator import enums
from reftrain.emulator.device import MEMORY
from reftrain.emulator.kernels import (
    APEX_WEIGHT_GRADIENT,
    TRANSFORMER_ENGINE,
    attention,
    layers,
    mamba,
    outputs_only,
)
from reftrain.emulator.kernels.twins import launch_triton
from reftrain.emulator.refusal import refuse, refusing
from reftrain.emulator.tensors import monkeypatch
from reftrain.probe.hooks import after_import


def _checking_signature(name: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """Another release may pass arguments that the stand-in has never heard of."""
    signature = inspect.signature(stand_in)

    @cache
    def check(count: int, keywords: tuple[str, ...]) -> None:
        try:
            signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError as mismatch:
            refuse(f"{name} with this release's arguments ({mismatch})")

    @wraps(stand_in)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(len(args), tuple(kwargs))
        return stand_in(*args, **kwargs)

    return checked


def _add_module(name: str, stand_ins: Mapping[str, Callable[..., Any]]) -> None:
    @cache
    def missing(attribute: str) -> object:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return enums.named(attribute) if attribute[0].isupper() else refusing(f"{name}.{attribute}")

    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, loader=None)
    for key, value in stand_ins.items():
        setattr(module, key, value if isinstance(value, type) else _checking_signature(f"{name}.{key}", value))
    # A module that takes all of this one's names with `import *` then has the missing ones too.
    monkeypatch(module, __getattr__=missing, __all__=[*stand_ins, "__getattr__"])
    sys.modules[name] = module


class _LoaderWithoutExtension(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        monkeypatch(module, load_framework_extension=lambda framework: None)


class _Finder:
    """Transformer Engine loads its extension by path, whatever `sys.modules` holds."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "transformer_engine.common" else None
        if spec and spec.origin:
            spec.loader = _LoaderWithoutExtension(name, spec.origin)
        return spec


class _FlashAttentionsRecord(metadata.Distribution):
    """Transformer Engine asks the record of its installation whether FlashAttention is there."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: flash-attn\nVersion: {attention.FLASH_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)

    def find_spec(self, *args: object) -> None:
        return None

    def find_distributions(self, context: metadata.DistributionFinder.Context) -> list[metadata.Distribution]:
        return [self] if context.name in ("flash-attn", "flash_attn") else []


def _admit_linear_attention() -> None:
    """flash-linear-attention's Python runs as it is. It asks Triton about the GPU, and sizes its buffers by that."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import Autotuner, driver

    gpu = torch.cuda.get_device_properties(0)
    sizes = {"multiprocessor_count": gpu.multi_processor_count, "max_shared_mem": (227 if gpu.major > 8 else 163) << 10}
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * gpu.major + gpu.minor, warp_size=32),
            utils=SimpleNamespace(get_device_properties=lambda device: sizes),
        )
    )
    initialize = Autotuner.__init__

    def tolerant(
        tuner: Any, kernel: Any, names: list[str], configs: Any, key: list[str], *rest: Any, **options: Any
    ) -> None:
        """Older Tritons, for which it was written, ignore a key that is no argument of the kernel."""
        initialize(tuner, kernel, names, configs, [name for name in key if name in names], *rest, **options)

    monkeypatch(Autotuner, __init__=tolerant)
    # On Hopper it insists on a TileLang kernel, which has the outputs of its Triton kernel.
    os.environ["FLA_TILELANG"] = "0"
    after_import("fla.ops.common.chunk_o", partial(monkeypatch, TRITON_ABOVE_3_4_0=False))


def _add_what_only_traces_have() -> None:
    _add_module("transformer_engine_torch", TRANSFORMER_ENGINE | outputs_only.TRANSFORMER_ENGINE)
    sys.meta_path.insert(0, _FlashAttentionsRecord())
    for name in ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn_2_cuda"):
        _add_module(name, attention.FLASH_INTERFACE)
        for unused in ("_flash_attn_varlen_forward", "_flash_attn_varlen_backward"):
            setattr(sys.modules[name], unused, refusing(f"{name}.{unused}"))
    for name, stand_ins in mamba.MODULES.items():
        _add_module(name, stand_ins)
    for name, version in mamba.VERSIONS.items():
        monkeypatch(sys.modules[name], __version__=version)
    _admit_linear_attention()


def _with_grid(kernel: Any, grid: Any) -> Callable[..., None]:
    return partial(launch_triton, kernel, grid, sys._getframe(1).f_code.co_filename)


def install() -> None:
    from triton.runtime import KernelInterface

    if "transformer_engine" in sys.modules:
        raise RuntimeError("the emulator must be installed before Transformer Engine is imported")
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # or it looks for CUDA's shared libraries
    sys.meta_path.insert(0, _Finder)
    if MEMORY.tracing:
        _add_what_only_traces_have()
    else:
        _add_module("transformer_engine_torch", TRANSFORMER_ENGINE)
        backends = "transformer_engine.pytorch.attention.dot_product_attention.backends"
        after_import(backends, attention.allow_context_parallelism_in_fp32)
    for name in ("apex", "apex.normalization.fused_layer_norm"):
        _add_module(name, {})
    monkeypatch(sys.modules["apex.normalization.fused_layer_norm"], FusedLayerNormAffineFunction=layers.ApexLayerNorm)
    _add_module("fused_weight_gradient_mlp_cuda", APEX_WEIGHT_GRADIENT)
    for name, stand_ins in attention.APEX_SOFTMAXES.items():
        _add_module(name, stand_ins)
    # Only an export needs it, and it would import ONNX.
    _add_module("transformer_engine.pytorch.onnx_extensions", {})
    KernelInterface.__getitem__ = _with_grid
