"""What the model knows of a weight.

Weights are not `nn.Parameter`s, because with gather on there is no bf16 tensor to be one. Each use is an
autograd function that reads the weight and writes its gradient straight into an fp32 buffer. Nobody clears
that buffer: a step's first backward pass overwrites it, and the others add to it.
"""

from typing import Protocol

from torch import Tensor

from reftrain.trainer.mxfp8 import Quantized


class Weight(Protocol):
    """Rows of one parameter. Local experts are stacked, and a vector is a single column."""

    @property
    def main_grad(self) -> Tensor: ...

    @property
    def has_grad(self) -> bool:
        """Whether a backward pass must add to `main_grad`. If not, what that holds is stale."""

    def values(self) -> Tensor:
        """The current weight, waiting for its gather if need be."""

    def quantized(self) -> Quantized:
        """The same, for a weight that reaches the GEMM as MXFP8."""

    def grad_done(self) -> None:
        """Announce that this backward pass has written its share to `main_grad`."""
