"""Some pipelines ask their neighbours for shapes, and a traced stage has no neighbours.

It is told a microbatch's usual shape. The one exception, which multi-token prediction on a stage of its own makes, is
put right just before the tensor is used.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def _reshape(received: Tensor | None, shape: Sequence[int]) -> None:
    if received is not None and tuple(received.shape) != tuple(shape):
        received.data = received.new_empty(shape)


def _before(module: Any, name: str, prepare: Callable[[dict[str, Any]], None]) -> None:
    function = getattr(module, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def prepared(*arguments: Any, **options: Any) -> Any:
        prepare(signature.bind(*arguments, **options).arguments)
        return function(*arguments, **options)

    setattr(module, name, prepared)


def install(get_args: Callable[[], Any]) -> None:
    schedules = import_module("megatron.core.pipeline_parallel.schedules")
    attribute_of = import_module("megatron.core.utils").get_attr_wrapped_model
    communication = import_module("megatron.core.pipeline_parallel.p2p_communication")

    def usual_shape() -> list[int]:
        args = get_args()
        parts = args.context_parallel_size * (args.tensor_model_parallel_size if args.sequence_parallel else 1)
        return [args.seq_length // parts, args.micro_batch_size, args.hidden_size]

    def before_forward(given: dict[str, Any]) -> None:
        depth, model = get_args().mtp_num_layers, given["model"]
        if depth and attribute_of(model, "post_process") and not attribute_of(model, "mtp_process"):
            length, *rest = usual_shape()
            _reshape(_only(given["input_tensor"]), [(1 + depth) * length, *rest])

    def before_backward(given: dict[str, Any]) -> None:
        output = _only(given["output_tensor"])
        if get_args().mtp_num_layers and output.grad_fn:
            # The output itself has been freed, but autograd knows its shape.
            _reshape(_only(given["output_tensor_grad"]), output.grad_fn._input_metadata[output.output_nr].shape)

    owner: Any = getattr(communication, "P2PCommunicator", communication)
    owner._communicate_shapes = lambda *arguments: (usual_shape(), usual_shape())
    _before(schedules, "forward_step", before_forward)
    _before(schedules, "backward_step", before_backward)
