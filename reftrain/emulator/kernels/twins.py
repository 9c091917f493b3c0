"""Launches Triton kernels: the busiest by a twin in plain torch, and any other in the interpreter.

A twin stands in only for files that it was checked against, so a fork's edit of a kernel, of its helpers or of its
grid is what runs. tests/integration/emulator/test_twins.py checks each entry of `CHECKED`.
"""

import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

from reftrain.emulator.device import GPU, MEMORY, unseen
from reftrain.emulator.kernels import latent_rope, layers, permutation
from reftrain.emulator.kernels.base import Launch, check_tensors
from reftrain.emulator.kernels.formats import Buffer
from reftrain.errors import say

# By the last part of the kernel's module, and its name.
TWINS: dict[str, Callable[[Launch], None]] = {**permutation.TWINS, **layers.TWINS, **latent_rope.TWINS}
# By fingerprint: the module, and one wheel or commit that has it so.
CHECKED = {
    "341faa40a9cf": ("permutation", "2.8.0"),
    "0577e8eb54c0": ("permutation", "2.9.0"),
    "2188c571d6c1": ("permutation", "2.10.0"),
    "787333e14dbc": ("permutation", "2.11.0"),
    "19fd1e68b0d9": ("permutation", "2.12.0"),
    "7d96d2871914": ("permutation", "2.13.0"),
    "b05859f5150b": ("permutation", "2.14.0"),
    "c143ea1b4180": ("permutation", "2.16.0"),
    "825e82a3670a": ("permutation", "2.18.0"),
    "1571cc413042": ("permutation", "2.21.0"),
    "4e8947d0ba42": ("permutation", "2.22.0"),
    "2dedb6fd4891": ("fused_mla_yarn_rope_apply", "0.14.0"),
    "fa9e69c0c530": ("fused_mla_yarn_rope_apply", "0.21.0"),
    "551633035647": ("fused_mla_yarn_rope_apply", "0.20.1"),
    "e024229207a3": ("fused_mla_yarn_rope_apply", "0.19.2"),
    "0688c81c8472": ("fused_mla_yarn_rope_apply", "d98e8a64dd"),
    "c89560132a9e": ("fused_mla_yarn_rope_apply", "d48bd6be0a"),
    "9665094f5552": ("fused_pad_routing_map", "0.14.0"),
    "fc42a20781d1": ("fused_pad_routing_map", "0.21.0"),
    "4ca0c15e2639": ("fused_swiglu_triton", "0.21.0"),
}
# Options that the suite seldom needs are left to the interpreter. Twins know only these values of them.
_USUAL = {
    **dict.fromkeys(["CLAMP", "INVERSE", "REMOVE_INTERLEAVING", "WITH_MERGING_PROBS"], False),
    **dict.fromkeys(["FUSION_PAD", "FUSION_UNPAD", "PERMUTE_SCALE"], False),
    **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv", "position_ids"], None),
    "STORE_D_KV": True,
}
# A trace runs this one, because it decides how many rows each expert gets.
_ROUTING_PADDING = "fused_pad_routing_map._pad_routing_map_kernel"


@cache
def fingerprint(*files: str) -> str:
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in dict.fromkeys(files))).hexdigest()[:12]


@cache
def _is_checked(name: str, *files: str) -> bool:
    if fingerprint(*files) not in CHECKED:
        say(f"interpreting {name}, whose twin was not checked against the source {fingerprint(*files)}")
    return fingerprint(*files) in CHECKED


_tuned: set[Hashable] = set()


def flush_cache(launch: Hashable) -> None:
    """At a kernel's first launch, Triton times each configuration, and flushes the L2 cache with 256 MiB."""
    if launch not in _tuned:
        _tuned.add(launch)
        Buffer((256 << 20,)).allocate(GPU)


def _autotune(kernel: Any, arguments: dict[str, Any]) -> None:
    while hasattr(kernel, "fn") and not hasattr(kernel, "configs"):
        kernel = kernel.fn
    if not hasattr(kernel, "configs"):
        return
    kernel.best_config = kernel.configs[0]  # some callers read it
    if len(kernel.configs) == 1:
        return
    dtypes = (value.dtype for value in arguments.values() if hasattr(value, "dtype"))
    flush_cache((id(kernel), *map(arguments.get, kernel.keys), *dtypes))


def launch_triton(kernel: Any, grid: Any, launcher: str | None, /, *args: Any, **kwargs: Any) -> None:
    """What `kernel[grid](*args, **kwargs)` does in the file `launcher`. Without one, a twin runs to be checked."""
    function = kernel
    while hasattr(function, "fn"):  # through the autotuner and the JIT
        function = function.fn
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    if MEMORY.tracing and name != _ROUTING_PADDING:
        _autotune(kernel, arguments)
        return  # its caller has allocated its outputs
    # Megatron may give this count in pinned host memory, which a GPU can read.
    check_tensors(f"the Triton kernel {name}", [value for key, value in arguments.items() if key != "num_out_tokens"])
    has_twin = name in TWINS and all(arguments.get(option, usual) is usual for option, usual in _USUAL.items())
    if has_twin and (launcher is None or _is_checked(name, function.__code__.co_filename, launcher)):
        launch = Launch(arguments, grid)
        if launch.programs:
            unseen(TWINS[name], launch)
    else:
        from reftrain.emulator.kernels.interpreter import interpret  # the twins do not need Triton

        unseen(interpret, name, kernel, grid, args, kwargs)
