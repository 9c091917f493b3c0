"""Where each of our tensors lies in a Megatron checkpoint.

Megatron stores whole tensors, whatever its parallelism and whichever classes held them, with rows in the order
that we use. So a chunk only has to be renamed, moved to our coordinates and, for 0.14's optimizer, unflattened.
"""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reftrain.config.spec import Spec
from reftrain.errors import InputError
from reftrain.trainer.checkpoint.index import Box, Chunk, Index, StoredTensor
from reftrain.trainer.checkpoint.resume import tensor_shapes

# Megatron's `args`. Each release has its own set, so one that is absent is not compared.
Arguments = dict[str, Any]

_BY_TOKEN = {"embedding": "embedding.word_embeddings.weight", "head": "output_layer.weight"}
OUTSIDE_LAYERS = {**_BY_TOKEN, "final_norm": "decoder.final_layernorm.weight"}
# Where there are two, the layer spec decides.
IN_A_LAYER = {
    "attention.norm": ["self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"],
    "attention.qkv": ["self_attention.linear_qkv.weight"],
    "attention.q_norm": ["self_attention.q_layernorm.weight"],
    "attention.k_norm": ["self_attention.k_layernorm.weight"],
    "attention.projection": ["self_attention.linear_proj.weight"],
    "mlp.norm": ["pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"],
    "mlp.router": ["mlp.router.weight"],
    "mlp.fc1": ["mlp.linear_fc1.weight", "mlp.experts.experts.linear_fc1.weight"],
    "mlp.fc2": ["mlp.linear_fc2.weight", "mlp.experts.experts.linear_fc2.weight"],
    "expert_bias": ["mlp.router.expert_bias"],
}
# 0.14 calls the masters fp32_param, and the fully reshardable format calls them param.
_STATES = {"master": ("fp32_param", "param"), "exp_avg": ("exp_avg",), "exp_avg_sq": ("exp_avg_sq",)}
_CHAINED = re.compile(r"^chained_\d+\.")
_NOT_WEIGHTS = re.compile(r"^optimizer\.|\._extra_state")
_READABLE = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class _Source:
    """A stored tensor, and how far to move its chunks along their first axis."""

    key: str
    shift: int = 0


class Tensors:
    """Refuses a checkpoint that has other weights than the model, or more."""

    def __init__(self, spec: Spec, folder: Path, index: Index, arguments: Arguments) -> None:
        self._spec, self._folder, self._arguments = spec, folder, arguments
        self._stored = {_CHAINED.sub("", key): tensor for key, tensor in index.tensors.items()}
        self._shapes = tensor_shapes(spec.model)
        self._whole: dict[str, list[Chunk]] = {}  # each key's chunks, unflattened
        self.notes: list[str] = []
        self._sources = {name: self._locate(name, tuple(shape)) for name, shape in self._shapes.items()}
        used = {source.key for sources in self._sources.values() for source in sources}
        if extra := sorted(key for key in self._stored.keys() - used if not _NOT_WEIGHTS.search(key)):
            raise self._another_model(f"it has {extra[0]}, which this model does not")

    def weights(self) -> dict[str, list[Chunk]]:
        """The expert bias, and the model's weights as masters."""
        return {
            name if name == "expert_bias" else f"master.{name}": [
                chunk for source in sources for chunk in self._chunks(name, source, source.key)
            ]
            for name, sources in self._sources.items()
        }

    def optimizer(self, otherwise: str) -> dict[str, list[Chunk]]:
        found = {}
        for name, (source, *_) in self._sources.items():
            for state, spellings in _STATES.items() if name != "expert_bias" else ():
                keys = [f"optimizer.state.{spelling}.{source.key}" for spelling in spellings]
                if state == "master" and self._stored[source.key].dtype == "float32":
                    keys.append(source.key)  # without the distributed optimizer, fp32 weights are their own masters
                if not (key := next((key for key in keys if key in self._stored), None)):
                    raise InputError(f"{self._folder} has no {keys[0]}. {otherwise}")
                if (dtype := self._stored[key].dtype) not in _READABLE:
                    raise InputError(f"{self._folder} holds {key} as {dtype}. {otherwise}")
                found[f"{state}.{name}"] = self._chunks(name, source, key)
        return found

    def _another_model(self, why: str) -> InputError:
        return InputError(f"{self._folder} is another model's checkpoint: {why}")

    def _locate(self, name: str, shape: tuple[int, ...]) -> list[_Source]:
        if name in OUTSIDE_LAYERS:
            key = OUTSIDE_LAYERS[name]
            if name in _BY_TOKEN and key in self._stored:
                shape = self._vocabulary_rows(key), shape[1]
            return [_Source(self._checked(key, shape))]
        if name != "expert_bias":
            _, layer, part = name.split(".", 2)
            return [self._in_layer(int(layer), part, shape)]
        # The one tensor that we stack over layers too.
        rows = [self._in_layer(layer, name, shape[1:]) for layer in range(shape[0])]
        if self._stored[rows[0].key].shape == shape:
            return rows[:1]
        return [_Source(row.key, layer) for layer, row in enumerate(rows)]

    def _in_layer(self, layer: int, part: str, shape: tuple[int, ...]) -> _Source:
        """Layers are stacked on a first axis, unless Megatron allowed for their being unlike."""
        for ending in IN_A_LAYER[part]:
            if (key := f"decoder.layers.{layer}.{ending}") in self._stored:
                return _Source(self._checked(key, shape))
            if (key := f"decoder.layers.{ending}") in self._stored:
                return _Source(self._checked(key, (self._spec.model.layers, *shape)), -layer)
        raise self._another_model(f"its layer {layer} has no {' or '.join(IN_A_LAYER[part])}")

    def _checked(self, key: str, shape: tuple[int, ...]) -> str:
        if (stored := self._stored.get(key)) is None:
            raise self._another_model(f"it has no {key}")
        if stored.shape != shape:
            raise self._another_model(f"{key} is {list(stored.shape)} there and {list(shape)} here")
        if stored.dtype not in _READABLE:
            raise InputError(f"{self._folder} holds {key} as {stored.dtype}, which is not supported")
        return key

    def _vocabulary_rows(self, key: str) -> int:
        """The same tokens may be padded otherwise. As in Megatron, rows are then dropped or filled with zeros."""
        rows, tokens, padded = self._stored[key].shape[0], self._spec.data.tokens, self._spec.model.vocab
        if rows == padded:
            return rows
        multiple = self._arguments.get("make_vocab_size_divisible_by") or rows
        multiple *= self._arguments.get("tensor_model_parallel_size", 1)
        if not rows - multiple < tokens <= rows:
            problem = f"{key} has {rows} rows there, which is no padding of the {tokens} tokens here"
            if tokens == rows + 1 and self._arguments.get("tokenizer_type") == "NullTokenizer":
                problem += f". Unlike later releases, 0.14 and reftrain add one to --vocab-size: give {rows - 1}"
            raise self._another_model(problem)
        if key == _BY_TOKEN["head"]:
            self.notes.append(
                f"the vocabulary is padded to {rows} there and to {padded} here. Padding takes part in the softmax, "
                f"so for Megatron's losses give --make-vocab-size-divisible-by {rows}"
            )
        return rows

    def _chunks(self, name: str, source: _Source, key: str) -> list[Chunk]:
        """`key` is the source's own, or that of a state of the same shape."""
        stored, shape, ours = self._stored[key], self._stored[source.key].shape, self._shapes[name]
        if key not in self._whole:
            self._whole[key] = stored.chunks if stored.shape == shape else self._unflattened(key, stored, shape)
        # A stack of layers has one axis more than our tensor. The wanted layer moves to its index 0.
        rows, moved = 1 if len(shape) > len(ours) else ours[0], []
        for chunk in self._whole[key]:
            box = chunk.box.with_rank(len(ours)) if len(shape) < len(ours) else chunk.box
            if -box.shape[0] < (first := box.corner[0] + source.shift) < rows:
                moved.append(replace(chunk, box=Box((first, *box.corner[1:]), box.shape)))
        if name in _BY_TOKEN and (more := ours[0] - shape[0]) > 0:
            moved.append(Chunk(key, None, Box((shape[0], 0), (more, ours[1])), range(more * ours[1])))
        return moved

    def _unflattened(self, key: str, stored: StoredTensor, shape: tuple[int, ...]) -> list[Chunk]:
        """0.14 stores an [X, Y] tensor that ranks held in [x, y] blocks as [X / x, Y / y, x * y]."""
        *grid, length = stored.shape
        block = tuple(size // count for size, count in zip(shape, grid, strict=False))
        if len(grid) != len(shape) or math.prod(block) != length or math.prod(stored.shape) != math.prod(shape):
            raise InputError(f"{self._folder}: {key} is {list(stored.shape)}, which is no form of {list(shape)}")
        chunks = []
        for chunk in stored.chunks:
            *place, first = chunk.box.corner
            if len(chunk.elements) != chunk.box.shape[-1]:
                raise InputError(f"{self._folder}: a chunk of {key} spans several blocks, which is not supported")
            box = Box(tuple(index * size for index, size in zip(place, block, strict=True)), block)
            chunks.append(replace(chunk, box=box, elements=range(first, first + len(chunk.elements))))
        return chunks
