"""What the process that forks traced ranks does first."""

from importlib import import_module

from reftrain import emulator
from reftrain.emulator.tensors import monkeypatch
from reftrain.subjects.megatron.fit import inputs
from reftrain.subjects.megatron.rank.main import import_megatron


def prepare(gpu: str) -> None:
    emulator.install(gpu, values=False)
    import_megatron()
    # Offloading pins the rank to the cores beside its GPU.
    monkeypatch(import_module("megatron.core.pipeline_parallel.utils"), set_ideal_affinity_for_current_gpu=lambda: None)
    inputs.stop()
