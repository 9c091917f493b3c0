"""Moving rows. Each output row is written by one reader, so nothing needs atomics."""

import torch
from torch import Tensor

from reftrain.backend.plain.operator import kernel


@kernel(writes=("out",))
def take_rows(source: Tensor, index: Tensor, out: Tensor) -> None:
    """out[i] = source[index[i]], or zeros where the index is negative."""
    torch.index_select(source, 0, index.clamp(min=0), out=out).masked_fill_(index[:, None] < 0, 0)


@kernel(writes=("out",))
def sum_rows(source: Tensor, index: Tensor, out: Tensor) -> None:
    """out[i] is the sum of the rows that index[i] names, in that order and in fp32."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for column in index.T:
        total += source.index_select(0, column)
    out.copy_(total)
