"""What the process that forks traced ranks does first."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch.utils.cpp_extension
from torch import Tensor

from reftrain import emulator
from reftrain.emulator.device import unseen
from reftrain.emulator.tensors import monkeypatch
from reftrain.subjects.megatron.fit import inputs
from reftrain.subjects.megatron.rank.main import import_megatron


def _share_storage(emptied: Tensor, recomputed: Tensor) -> None:
    """Megatron compiles this in C++: a tensor that was freed takes over the memory of its recomputation."""
    storage = emptied.untyped_storage()
    unseen(storage.resize_, recomputed.untyped_storage().nbytes())
    storage.__dict__["shares"] = recomputed.untyped_storage()


def prepare(gpu: str) -> None:
    emulator.install(gpu, values=False)
    build = torch.utils.cpp_extension.load_inline

    def load_inline(name: str, *arguments: Any, **options: Any) -> Any:
        is_known = name == "share_storage_ext"
        return SimpleNamespace(share_storage=_share_storage) if is_known else build(name, *arguments, **options)

    monkeypatch(torch.utils.cpp_extension, load_inline=load_inline)
    import_megatron()
    # Offloading pins the rank to the cores beside its GPU.
    monkeypatch(import_module("megatron.core.pipeline_parallel.utils"), set_ideal_affinity_for_current_gpu=lambda: None)
    inputs.stop()
