"""How many rows each expert has, as the host and as the device need it."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class Sizes(tuple[int, ...]):
    """Remembers its copy on the device, which a layer's six products then share."""

    ends: Tensor | None = None


def row_ends(sizes: Sequence[int], device: torch.device) -> Tensor:
    sizes = sizes if isinstance(sizes, Sizes) else Sizes(sizes)
    if sizes.ends is None:
        ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, pin_memory=device.type == "cuda")
        sizes.ends = ends.to(device, non_blocking=True)
    return sizes.ends
