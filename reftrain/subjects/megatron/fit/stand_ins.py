"""What stands in for values and peers in a traced rank: the router's choices, and the pipeline's neighbours."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from reftrain import emulator
from reftrain.emulator.device import MEMORY
from reftrain.emulator.refusal import refuse_unless
from reftrain.subjects.megatron.fit import inputs
from reftrain.subjects.megatron.rank.main import import_megatron


def prepare(gpu: str) -> None:
    """In the fork server."""
    emulator.install(gpu, values=False)
    import_megatron()
    inputs.stop()


def tokens_per_expert(tokens: int, experts: int, top_k: int, local: int, imbalance: float) -> list[int]:
    """The first `local` experts get `imbalance` times their share, if there is that much. The others split the rest."""
    routes = tokens * top_k
    favoured = min(round(routes * local / experts * imbalance), routes, local * tokens)
    return _split(favoured, local) + _split(routes - favoured, experts - local)


def _split(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@functools.cache
def _routing_map(tokens: int, counts: tuple[int, ...]) -> Tensor:
    """Each expert takes the next few tokens, round and round, so no token has an expert twice."""
    experts = torch.repeat_interleave(torch.tensor(counts))
    routed = torch.zeros(tokens, len(counts), dtype=torch.bool)
    routed[torch.arange(len(experts)) % tokens, experts] = True
    return routed


def route_evenly(router: Any, imbalance: float) -> None:
    """A traced router has no scores to go by. The traced rank's own experts are the favoured ones."""
    routing = router.TopKRouter.routing

    @functools.wraps(routing)
    def given_choices(self: Any, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        probabilities, routing_map = routing(self, *arguments, **options)
        config = self.config
        refuse_unless(routing_map.dtype == torch.bool, "a trace of a router that gives indices")
        tokens, experts = routing_map.shape
        local = experts // config.expert_model_parallel_size
        counts = tokens_per_expert(tokens, experts, config.moe_router_topk, local, imbalance)
        before_own = local * import_module("megatron.core.parallel_state").get_expert_model_parallel_rank()
        counts = counts[local : local + before_own] + counts[:local] + counts[local + before_own :]
        if config.moe_expert_capacity_factor is not None:
            capacity = math.ceil(tokens * config.moe_router_topk / experts * config.moe_expert_capacity_factor)
            counts = [min(count, capacity) for count in counts]
        return probabilities, MEMORY.aside(lambda: _routing_map(tokens, tuple(counts))).cuda()

    router.TopKRouter.routing = given_choices


def insist_on_tokens(chunks: list[Any]) -> None:
    """An unknown router or dispatcher could lose the choices, and the experts would seem to cost nothing."""

    def check(experts: Any, inputs: tuple[Tensor, ...]) -> None:
        refuse_unless(
            not inputs or inputs[0].numel(), "a trace of this router and dispatcher: no token reached the experts"
        )

    for chunk in chunks:
        for name, module in chunk.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(check)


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


def answer_for_neighbours(get_args: Callable[[], Any]) -> None:
    """Some pipelines ask their neighbours for shapes, and a traced stage is told a microbatch's usual one.

    Multi-token prediction on a stage of its own makes the one exception, which is put right before the tensor is used.
    """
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
