"""Runs in every rank. It notes what the load cost on the host, and a digest of every byte that it left on the GPU."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from reftrain.subjects.megatron.rank.adapter import blocks_of, is_quantized, recipe_named
from reftrain.subjects.megatron.rank.hooks import Listener, Model, Result

Named = Iterator[tuple[str, torch.Tensor]]


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def stored_parts(name: str, tensor: Any, recipe: str | None = None) -> Named:
    if not is_quantized(tensor):
        yield name, tensor
    elif hasattr(tensor, "_rowwise_data") and recipe:
        for way in ("rowwise", "columnwise"):
            blocks = blocks_of(tensor, way, tuple(tensor.shape), recipe_named(recipe))
            if blocks:
                yield from ((f"{name}, {way}", blocks.data), (f"{name}, {way} scales", blocks.scales))
    else:
        yield from ((name, tensor._data), (f"{name}, scale", tensor._scale_inv))
        if tensor._transpose is not None and not tensor._transpose_invalid:
            yield f"{name}, transposed", tensor._transpose


def of_the_model(chunk: Any, recipe: str) -> Named:
    for name, parameter in chunk.named_parameters():
        yield from stored_parts(name, parameter, recipe)
    yield from ((name, buffer) for name, buffer in chunk.named_buffers() if name.endswith("expert_bias"))
    for name, module in chunk.named_modules():
        for key, state in getattr(module, "fp8_meta", {}).items():
            if hasattr(state, "amax_history"):
                yield from ((f"{name}, {key} amax history", state.amax_history), (f"{name}, {key} scale", state.scale))


def of_the_optimizer(adam: Any) -> Named:
    for index, master in enumerate(master for group in adam.param_groups for master in group["params"]):
        yield f"master {index}", master
        for kind, tensor in adam.state.get(master, {}).items():
            yield from stored_parts(f"{kind} {index}", tensor)
        yield from ((f"{kind} scale {index}", scale) for kind, scale in adam._scales.get(master, {}).items())


def digest(tensor: torch.Tensor) -> str:
    raw = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {hashlib.sha1(raw).hexdigest()}"


class Observer(Listener):
    def attached(self, training: Any, missing: object) -> None:
        self._training = training
        self._notes: dict[str, Any] = {}

    def loading(self, model: Model) -> None:
        self._host_bytes, self._started = resident_bytes("VmRSS"), time.perf_counter()

    def phase_ended(self, phase: str, result: Result) -> None:
        if phase == "load":
            torch.cuda.synchronize()
            seconds = time.perf_counter() - self._started
            self._notes = {"seconds": seconds, "host_bytes": resident_bytes("VmHWM") - self._host_bytes}

    def built(self, model: Model) -> None:
        if not self._notes:
            return
        adams = [wrapper.optimizer for wrapper in getattr(model.optimizer, "chained_optimizers", [model.optimizer])]
        owners = [of_the_model(chunk, self._training.get_args().fp8_recipe) for chunk in model.chunks]
        owners += map(of_the_optimizer, filter(None, adams))
        digests = {f"{i}: {name}": digest(tensor) for i, owner in enumerate(owners) for name, tensor in owner}
        fp8 = sum(weight.numel() for chunk in model.chunks for weight in chunk.parameters() if is_quantized(weight))
        notes = self._notes | {"fp8_elements": fp8, "digests": digests}
        (self.folder / f"loaded-{os.environ['RANK']}.json").write_text(json.dumps(notes))
