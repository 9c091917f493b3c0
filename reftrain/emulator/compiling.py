"""`torch.compile` in a trace: a function costs what its compiled graphs would return and save.

The function runs as it is written, as one kernel, and its operators are noted. torch's own partitioner then says what
their backward pass would keep, and one autograd node that keeps just that replaces eager autograd's nodes.
A custom autograd function ends a graph: it, and whatever leads to it, save what they save when run eagerly.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from reftrain.emulator.device import GPU, MEMORY, is_wrapper
from reftrain.emulator.refusal import refuse
from reftrain.emulator.tensors import monkeypatch

_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
_GRAPH_BREAKS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self, device: torch.device | None = GPU) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class _Value(NamedTuple):
    """Stands for a tensor. Tensors are numbered as they are met."""

    number: int


class _Step(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]
    structure: TreeSpec
    results: tuple[_Value, ...]


class _Graph(NamedTuple):
    inputs: tuple[tuple[_Value, _Layout, bool], ...]  # and whether each needs a gradient
    steps: tuple[_Step, ...]
    outputs: tuple[_Value, ...]

    def run(self, *inputs: Tensor) -> list[Tensor]:
        tensors = {value: tensor for (value, _, _), tensor in zip(self.inputs, inputs, strict=True)}
        for step in self.steps:
            leaves = [tensors[leaf] if isinstance(leaf, _Value) else leaf for leaf in step.arguments]
            args, kwargs = tree_unflatten(leaves, step.structure)
            tensors.update(zip(step.results, _tensors_in(step.operator(*args, **kwargs)), strict=True))
        return [tensors[value] for value in self.outputs]


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Recorder(TorchDispatchMode):
    """Whatever an operator that is not noted returns is one more input."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[_Value, Tensor] = {}
        self.steps: list[_Step] = []
        self.values: dict[int, _Value] = {}  # by a tensor's id
        self.made: set[int] = set()  # storages
        self._met: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def _number(self, tensor: Tensor) -> _Value:
        self.values[id(tensor)] = _Value(len(self._met))
        self._met.append(tensor)
        return self.values[id(tensor)]

    def _value(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self.values:
            self.inputs[self._number(tensor)] = tensor
        return self.values[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.is_grad_enabled() or func.namespace != "aten" or any(map(is_wrapper, types)):
            return result
        leaves, structure = tree_flatten((args, kwargs or {}))
        read = {_storage(tensor) for tensor in _tensors_in(leaves)}
        returned = _tensors_in(result)
        overwrites_input = func._schema.is_mutable and not (returned and self.made >= {*map(_storage, returned)})
        is_indexing = func is torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in _tensors_in(args[1]))
        if overwrites_input or (_GRAPH_BREAKS.intersection(func.tags) and not is_indexing):
            return result
        arguments = tuple(self._value(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        self.steps.append(_Step(func, arguments, structure, tuple(map(self._number, returned))))
        self.made |= {*map(_storage, returned)} - read
        return result


class _Plan(NamedTuple):
    saved: list[int | _Layout]  # a place among the inputs and then the outputs, or a new tensor
    gradients: list[int | _Layout | None]  # the output whose gradient is handed on, or a new tensor


class _PartitionedError(Exception):
    """Ends the compilation, with the forward and the backward graph."""


def _partition(*args: Any, **kwargs: Any) -> None:
    graphs = min_cut_rematerialization_partition(*args, **kwargs)
    raise _PartitionedError(*graphs, kwargs["num_fwd_outputs"])


def _ends(module: GraphModule) -> tuple[list[Any], list[Any]]:
    """The fake tensors that go in and come out."""
    inputs = module.graph.find_nodes(op="placeholder")
    (output,) = module.graph.find_nodes(op="output")
    return [node.meta["val"] for node in inputs], [node and node.meta["val"] for node in output.args[0]]


def _partitioned(graph: _Graph) -> tuple[GraphModule, GraphModule, int]:
    with FakeTensorMode():
        inputs = [layout.allocate(None).requires_grad_(wanted) for _, layout, wanted in graph.inputs]
    cause = "it finds no backward pass"
    try:
        aot_function(graph.run, lambda module, _: module, None, _partition, select_decomp_table())(*inputs)
    except _PartitionedError as found:
        return found.args
    except Exception as error:
        cause = repr(error)[:200]
    return refuse(f"a compiled function that torch cannot partition ({cause})")


@cache
def _plan(graph: _Graph) -> _Plan:
    forward, backward, count = MEMORY.aside(partial(_partitioned, graph))
    inputs, returned = _ends(forward)
    outputs = returned[: len(graph.outputs)]
    places = {_storage(tensor): place for place, tensor in enumerate([*inputs, *outputs])}
    saved = {_storage(tensor): places.get(_storage(tensor), _layout(tensor)) for tensor in returned[count:]}

    given, gradients = _ends(backward)
    incoming = {_storage(tensor) for tensor in given} - {*saved}
    # A gradient that is only handed on, as a sum's is, takes no memory.
    by_size = {(output.numel(), output.dtype): place for place, output in enumerate(outputs)}

    def source(gradient: Tensor) -> int | _Layout:
        place = by_size.get((gradient.numel(), gradient.dtype)) if _storage(gradient) in incoming else None
        return _layout(gradient) if place is None else place

    return _Plan([*saved.values()], [None if gradient is None else source(gradient) for gradient in gradients])


class _CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: _Plan, outputs: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.plan, context.shapes = plan, [tensor.shape for tensor in inputs]
        at_hand = [*inputs, *outputs]
        context.save_for_backward(*(at_hand[kept] if isinstance(kept, int) else kept.allocate() for kept in plan.saved))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        _kept = context.saved_tensors  # which brings back those that were offloaded
        gradients: list[Tensor | None] = []
        for source, shape in zip(context.plan.gradients, context.shapes, strict=True):
            gradient = incoming[source] if isinstance(source, int) else source and source.allocate()
            gradients.append(gradient if gradient is None or gradient.shape == shape else gradient.reshape(shape))
        return None, None, *gradients


def _with_compiled_backward(work: Callable[[], Any]) -> Any:
    # Hooks that offload must not be given what only eager autograd saves.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor), _Recorder() as recorder:
        result = work()
    # A view of an input is no part of the graph.
    outputs = {
        id(tensor): tensor
        for tensor in _tensors_in(result)
        if tensor.grad_fn and id(tensor) in recorder.values and _storage(tensor) in recorder.made
    }
    if not outputs:
        return result
    inputs = tuple((value, _layout(tensor), tensor.requires_grad) for value, tensor in recorder.inputs.items())
    graph = _Graph(inputs, tuple(recorder.steps), tuple(recorder.values[key] for key in outputs))
    detached = [tensor.detach() for tensor in outputs.values()]
    replaced = dict(
        zip(outputs, _CompiledFunction.apply(_plan(graph), detached, *recorder.inputs.values()), strict=True)
    )
    return tree_map_only(Tensor, lambda tensor: replaced.get(id(tensor), tensor), result)


_depth = 0


def _compile(function: Any = None, *, disable: bool = False, **options: object) -> Any:
    if function is None:
        return partial(_compile, disable=disable)
    if disable or isinstance(function, torch.nn.Module):
        return function

    @wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        global _depth
        work = partial(function, *args, **kwargs)
        if _depth or any(os.environ.get(switch) == "1" for switch in _SWITCHES):
            return work()
        _depth += 1
        try:
            return MEMORY.as_one_kernel(partial(_with_compiled_backward, work) if torch.is_grad_enabled() else work)
        finally:
            _depth -= 1

    return compiled


def install() -> None:
    monkeypatch(torch, compile=_compile)
    # Or torch 2.8 starts idle compiler processes as it imports, and a trace that starts a program is never reused.
    inductor_config.compile_threads = 1
    # The first partition imports for most of a second, which ranks that are forked later need not repeat.
    _compile(torch.sin)(torch.ones(1, requires_grad=True))
