"""Where Megatron and Transformer Engine keep things.

A fork may keep them anywhere, so what cannot be read is noted as absent.
"""

import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reftrain.config.spec import BLOCK
from reftrain.config.terms import Owner
from reftrain.probe.adapter import MXFP8, Blockwise, PerTensor, Recipe, WeightFormat
from reftrain.probe.digest import Rows, Shard
from reftrain.record.model import Part
from reftrain.subjects.megatron.rank.hooks import Model
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.mxfp8 import E4M3, Blocks

_MOMENTS = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "momentum_buffer": "exp_avg"}  # the last is Muon's
_PARTS = ("_data", "_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv", "_transpose")


class Named(NamedTuple):
    name: str  # which means the same on every rank
    module: nn.Module  # that holds it
    attribute: str
    tensor: Tensor


def named_tensors(chunks: Sequence[nn.Module]) -> Iterator[Named]:
    """Every parameter, and each router's expert bias. Layers and experts have their numbers in the whole model."""
    for chunk in chunks:
        for path, module in chunk.named_modules():
            biases = [(name, tensor) for name, tensor in module.named_buffers(recurse=False) if name == "expert_bias"]
            for attribute, tensor in [*module.named_parameters(recurse=False), *biases]:
                name = _in_whole_model(chunk, [*filter(None, path.split(".")), attribute])
                yield Named(name + _part(name), module, attribute, tensor)


def _in_whole_model(chunk: nn.Module, path: list[str]) -> str:
    words = []
    holder, first_expert = chunk, 0
    for index, word in enumerate(path):
        child = getattr(holder, word)
        before = path[index - 1] if index else ""
        numbered_weight = re.fullmatch(r"(weight|bias)(\d+)", word)
        if before == "layers" and hasattr(child, "layer_number"):
            words.append(str(child.layer_number - 1))
        elif before == "local_experts":
            words.append(str(first_expert + int(word)))
        elif numbered_weight and hasattr(holder, "num_gemms"):
            words.append(f"{numbered_weight[1]}{first_expert + int(numbered_weight[2])}")
        elif numbered_weight and before == "experts":  # the old grouped MLP keeps all its experts in two tensors
            words.append(f"{word}_from_expert_{first_expert}")
        elif word != "module":
            words.append(word)
        first_expert = getattr(child, "local_expert_indices", [first_expert])[0]
        holder = child
    return ".".join(words)


def _part(name: str) -> str:
    """Each tensor-parallel rank's part counts as a tensor of its own. So does a pipeline stage's copy of the table."""
    layout = sys.modules.get("megatron.core.parallel_state")
    if layout is None:
        return ""
    parts = []
    kind = "expert_tensor" if ".experts." in name else "tensor_model"
    if getattr(layout, f"get_{kind}_parallel_world_size")() > 1:
        parts.append(f"part {getattr(layout, f'get_{kind}_parallel_rank')()}")
    if name.startswith("embedding.") and layout.get_pipeline_model_parallel_rank():
        parts.append(f"stage {layout.get_pipeline_model_parallel_rank()}")
    return f" ({', '.join(parts)})" if parts else ""


def recipe_named(name: str | None) -> Recipe | PerTensor | None:
    """Transformer Engine takes the kind of scale from the environment."""
    recipes: dict[str | None, Recipe | PerTensor] = {
        "mxfp8": MXFP8(Backend()),
        "blockwise": Blockwise(power_of_two=os.environ.get("NVTE_FP8_BLOCK_SCALING_FP32_SCALES") != "1"),
        "tensorwise": PerTensor(
            delayed=False, power_of_two=os.environ.get("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES") == "1"
        ),
        "delayed": PerTensor(delayed=True),
    }
    return recipes.get(name)


def is_quantized(tensor: object) -> bool:
    return hasattr(tensor, "_rowwise_data") or hasattr(tensor, "_fp8_dtype")


def parts_of(quantized: object) -> list[Tensor]:
    parts = (getattr(quantized, name, None) for name in _PARTS)
    return [part for part in parts if part is not None]


def blocks_of(quantized: Any, way: str, shape: tuple[int, int], recipe: Recipe) -> Blocks | None:
    """The "rowwise" or "columnwise" orientation, without the padding of its scales. None if it is not held."""
    data, scales = getattr(quantized, f"_{way}_data"), getattr(quantized, f"_{way}_scale_inv")
    if data is None:
        return None
    rows, columns = shape
    if isinstance(recipe, Blockwise):
        if way == "columnwise":
            data, scales = data.T, scales.T
        scales = scales[:, : -(-columns // recipe.band)].repeat_interleave(recipe.band, 0)[:rows]
    else:
        if getattr(quantized, "_with_gemm_swizzled_scales", False):
            raise NotImplementedError("its scales are swizzled for the GEMM")
        scales = scales[:rows, : columns // BLOCK] if way == "rowwise" else scales[: rows // BLOCK, :columns]
    return Blocks(data.reshape(shape).contiguous().view(E4M3.dtype), scales.contiguous())


def elements_of(quantized: Any, way: str, shape: tuple[int, int]) -> Tensor | None:
    """As `blocks_of`, for a tensor with one scale. No GEMM reads a transpose that is marked as out of date."""
    data: Tensor | None = quantized._data
    if way == "columnwise":
        data = None if quantized._transpose is None or quantized._transpose_invalid else quantized._transpose.T
    return None if data is None else data.reshape(shape).contiguous().view(E4M3.dtype)


def as_matrix(tensor: Tensor) -> tuple[int, int]:
    width = tensor.shape[-1] if tensor.dim() > 1 else 1
    return tensor.numel() // width, width


class MegatronAdapter:
    """It knows nothing of the model until `found` is called."""

    def __init__(self, folder: Path, iteration: int, recipe: Recipe | PerTensor | None) -> None:
        self.iteration, self.recipe = iteration, recipe
        self.absent: dict[Part, str] = {}
        self.chunks: list[Any] = []
        self.parameters: dict[str, Named] = {}
        self._biases: list[Named] = []
        self._optimizers: list[Any] = []
        self._about_to_load: list[Any] = []
        self._scheduler: Any = None
        self._folder, self._exchanges = folder, 0

    @contextmanager
    def reading(self, what: str, *parts: Part) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for part in parts:
                self.absent.setdefault(part, f"the probe cannot read {what}: {error!r}")

    @contextmanager
    def before_loading(self, model: Model) -> Iterator[None]:
        """Within this, `held` has any state that the build gave the optimizer. Nothing else is known yet."""
        with self.reading("the optimizer that is to be loaded", "ledger"):
            self._about_to_load = list(_unchained(model.optimizer))
        yield
        self._about_to_load = []

    def found(self, model: Model) -> None:
        with self.reading("the model and the optimizer", "states", "reads", "gradients", "features"):
            self.chunks, self._scheduler = model.chunks, model.scheduler
            self._optimizers = list(_unchained(model.optimizer))
            for named in named_tensors(self.chunks):
                if named.attribute == "expert_bias":
                    self._biases.append(named)
                else:
                    self.parameters[named.name] = named

    @cached_property
    def rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))

    @cached_property
    def ranks(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))

    @cached_property
    def _store(self) -> Any:
        # A file, because a collective could finish one of Megatron's, and its groups may be gone by the end.
        return dist.FileStore(str(self._folder / "exchange"), self.ranks)

    def exchange(self, value: object) -> list[Any]:
        self._exchanges += 1
        self._store.set(f"{self._exchanges}.{self.rank}", pickle.dumps(value))
        return [pickle.loads(self._store.get(f"{self._exchanges}.{rank}")) for rank in range(self.ranks)]

    def absent_on_any_rank(self) -> dict[Part, str]:
        return {part: reason for own in self.exchange(self.absent) for part, reason in own.items()}

    def progress(self) -> dict[str, int]:
        progress = {"iteration": self.iteration}
        with self.reading("the optimizer's counters", "states"):
            groups = [group for wrapper in self._optimizers for group in wrapper.optimizer.param_groups]
            progress["optimizer_steps"] = max((int(group.get("step", 0)) for group in groups), default=0)
            progress["scheduled_samples"] = int(getattr(self._scheduler, "num_steps", 0))
        return progress

    def rate(self) -> float:
        """The next step's."""
        return max(float(group["lr"]) for wrapper in self._optimizers for group in wrapper.optimizer.param_groups)

    def _owned(self) -> Iterator[tuple[Shard, dict[str, Any]]]:
        """Each shard that this rank updates, with the optimizer's state for it."""
        names = {id(named.tensor): name for name, named in self.parameters.items()}
        for wrapper in self._optimizers:
            for parameter, shard, start in _updated_by(wrapper):
                state = wrapper.optimizer.state.get(shard, {})
                # The offloading optimizer has its own masters from the start, and lists them only after a step.
                offloaded = getattr(wrapper.optimizer, "param_to_inner_param", {})
                master = _master(shard.detach(), offloaded.get(shard, state.get("master_param")))
                yield Shard(names[id(parameter)], as_matrix(parameter), start, master.view(-1)), state

    def state(self) -> list[Shard]:
        shards = []
        with self.reading("the optimizer's state", "states"):
            for master, state in self._owned():
                shards.append(master._replace(name=f"master.{master.name}"))
                for key, kind in _MOMENTS.items():
                    if key in state:
                        moment = parts_of(state[key])[0] if is_quantized(state[key]) else state[key]
                        shards.append(master._replace(name=f"{kind}.{master.name}", values=moment.view(-1)))
            shards += [Shard(rows.name, as_matrix(rows.values), 0, rows.values.view(-1)) for rows in self.replicated()]
        return shards

    def masters(self) -> list[Shard]:
        with self.reading("the masters", "reads"):
            return [_as_rounded_by_adam(master, state) for master, state in self._owned()]
        return []

    def gradients(self) -> list[Shard]:
        """When the optimizer is called, each rank's own part of the buffer is reduced, and nothing is clipped yet."""
        shards = []
        for master in self.masters():
            parameter: Any = self.parameters[master.name].tensor
            shards.append(master._replace(values=parameter.main_grad.view(-1)[master.start : master.stop]))
        return shards

    def replicated(self) -> list[Rows]:
        # Looked up each time, since Megatron replaces the tensor to keep it in fp32.
        return [Rows(bias.name, 0, bias.module.get_buffer(bias.attribute).view(-1, 1)) for bias in self._biases]

    def format_of(self, weight: str) -> WeightFormat | None:
        named = self.parameters.get(weight)
        if named is None:
            return None
        is_gemm_weight = hasattr(named.module, "_fp8_workspaces") and named.attribute.startswith("weight")
        recipe = self.recipe if is_gemm_weight and named.tensor.dim() == 2 else None
        if isinstance(recipe, PerTensor):
            return WeightFormat(named.tensor.dtype, per_tensor=recipe)
        return WeightFormat(named.tensor.dtype, recipe)

    def held(self) -> dict[Owner, list[Tensor]]:
        found: list[tuple[Owner, Any]] = []
        with self.reading("the owners of its memory", "ledger"):
            for named in self.parameters.values():
                found.append(("gradients", getattr(named.tensor, "main_grad", None)))
                found.append(("weights", named.tensor))
                found += [("mxfp8", part) for part in parts_of(named.tensor)]
                for cached in getattr(named.module, "_fp8_workspaces", {}).values():
                    found += [("mxfp8", part) for part in parts_of(cached)]
            for wrapper in self._optimizers:
                # Those that are views of the model's own weights have been found already.
                found += [("masters", master) for group in wrapper.optimizer.param_groups for master in group["params"]]
            for wrapper in self._optimizers or self._about_to_load:
                for state in wrapper.optimizer.state.values():
                    for name, value in state.items():
                        owner: Owner = "masters" if name == "master_param" else "moments"
                        found += [(owner, part) for part in (value, *parts_of(value))]
        # Many of them are views of one buffer.
        by_storage: dict[int, tuple[Owner, Tensor]] = {}
        for owner, tensor in found:
            if isinstance(tensor, Tensor) and not is_quantized(tensor) and tensor.is_cuda == torch.cuda.is_available():
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), (owner, tensor))
        held: dict[Owner, list[Tensor]] = defaultdict(list)
        for owner, tensor in by_storage.values():
            held[owner].append(tensor)
        return held


def _unchained(wrapper: Any) -> Iterator[Any]:
    """Muon's chain is a link of another."""
    if hasattr(wrapper, "chained_optimizers"):
        for link in wrapper.chained_optimizers:
            yield from _unchained(link)
    elif wrapper.optimizer:
        yield wrapper


def _updated_by(wrapper: Any) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Each parameter, the tensor that Adam is handed for it, and the element at which that begins."""
    if hasattr(wrapper, "shard_fp32_groups"):
        # The precision-aware optimizer is handed the model's own shards, and keeps the masters in its state.
        copies, own_shards = chain(*wrapper.shard_fp32_from_float16_groups), chain(*wrapper.shard_float16_groups)
        shards = [own if copy is None else copy for copy, own in zip(copies, own_shards, strict=True)]
        shards += chain(*wrapper.shard_fp32_groups)
        for parameter, shard in zip(
            chain(*wrapper.model_float16_groups, *wrapper.model_fp32_groups), shards, strict=True
        ):
            yield parameter, shard, wrapper._get_model_param_range_map(parameter)["param"].start
        return
    masters = chain(*getattr(wrapper, "fp32_from_float16_groups", []))
    in_16_bits = dict(zip(masters, chain(*getattr(wrapper, "float16_groups", [])), strict=True))
    for group in wrapper.optimizer.param_groups:
        yield from ((in_16_bits.get(master, master), master, 0) for master in group["params"])


def _as_rounded_by_adam(master: Shard, state: dict[str, Any]) -> Shard:
    """An Adam that stores remainders rounds ties away from zero, where a cast to bf16 rounds them to even."""
    if "master_param" not in state or state["master_param"].dtype != torch.int16:
        return master
    return master._replace(values=((master.values.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32))


def _master(shard: Tensor, kept: Tensor | None) -> Tensor:
    """`kept` is the optimizer's own master, if it has one. In int16 it is only the bits that bf16 rounded away."""
    if kept is None:
        return shard
    if kept.dtype != torch.int16:
        return kept.detach()
    return ((shard.view(torch.int16).int() << 16) + kept.int()).view(torch.float32)
