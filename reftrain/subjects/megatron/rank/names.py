"""Names for Megatron's tensors that mean the same on every rank."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class Named(NamedTuple):
    name: str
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
