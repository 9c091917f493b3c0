"""Moving tokens' rows to their experts and back: Transformer Engine's padding, and twins of its Triton kernels.

A row map has one line for each token: the rows that it goes to (the last first), the experts that own them, and
how many there are. It takes three passes to make.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from reftrain.emulator.kernels.base import Launch, as_matrix, kernel
from reftrain.emulator.refusal import refuse_unless


@kernel
def _copy_groups(source: Tensor, out: Tensor, source_rows: Sequence[int], out_rows: Sequence[int]) -> None:
    source_groups = as_matrix(source)[: sum(source_rows)].split(list(source_rows))
    out_groups = as_matrix(out)[: sum(out_rows)].split(list(out_rows))
    for source_group, out_group in zip(source_groups, out_groups, strict=True):
        out_group[: len(source_group)] = source_group[: len(out_group)]
        out_group[len(source_group) :] = 0


def fused_multi_row_padding(input: Tensor, output: Tensor, rows: Sequence[int], padded_rows: Sequence[int]) -> None:
    refuse_unless(input.dtype == output.dtype, "padding rows into another dtype")
    _copy_groups(input, output, rows, padded_rows)


def fused_multi_row_unpadding(input: Tensor, output: Tensor, padded_rows: Sequence[int], rows: Sequence[int]) -> None:
    refuse_unless(input.dtype == output.dtype, "unpadding rows into another dtype")
    _copy_groups(input, output, padded_rows, rows)


def _by_expert(launch: Launch, name: str, tokens: int, columns: int) -> Tensor:
    return launch.view(f"{name}_ptr", (tokens, columns), f"stride_{name}_token", f"stride_{name}_expert")


def _hidden(launch: Launch, name: str) -> Tensor:
    shape = (len(launch[f"{name}_ptr"]), launch["hidden_size"])
    return launch.view(f"{name}_ptr", shape, f"stride_{name}_token", f"stride_{name}_hidden")


def _by_row(launch: Launch, name: str) -> Tensor:
    return launch.view(f"{name}_ptr", (len(launch[f"{name}_ptr"]),), f"stride_{name}_token")


def _count_within_blocks(launch: Launch) -> None:
    tokens, experts, block = launch["num_tokens"], launch.programs, launch["BLOCK_SIZE"]
    routed = _by_expert(launch, "routing_map", tokens, experts).int()
    row_map = _by_expert(launch, "row_id_map", tokens, experts)
    block_totals = launch["workspace_ptr"]
    for number, start in enumerate(range(0, tokens, block)):
        part = routed[start : start + block]
        row_map[start : start + block] = part.cumsum(0) * part
        block_totals[:, number] = part.sum(0)


def _number_rows(launch: Launch) -> None:
    tokens = launch["num_tokens"]
    row_map = _by_expert(launch, "row_id_map", tokens, launch.programs)
    block_totals = launch["workspace_ptr"]
    block_starts = block_totals.flatten().cumsum(0).view(block_totals.shape) - block_totals
    starts = block_starts[:, torch.arange(tokens) // launch["BLOCK_SIZE"]].T
    rows = row_map + starts - 1
    row_map.copy_(torch.where((row_map == 0) | (rows >= launch.get("num_out_tokens", torch.inf)), -1, rows))


def _compact_rows(launch: Launch) -> None:
    experts = launch["num_experts"]
    row_map = _by_expert(launch, "row_id_map", launch.programs, 2 * experts + 1)
    rows, owners = row_map[:, :experts].sort(dim=1, descending=True)
    row_map[:, :experts] = rows
    row_map[:, experts:-1] = owners
    row_map[:, -1] = (rows >= 0).sum(1)


def _routes(launch: Launch) -> tuple[Tensor, Tensor, Tensor]:
    """The token, the expert and the row of every route, token by token in the row map's order."""
    experts = launch["num_experts"]
    row_map = _by_expert(launch, "row_id_map", launch.programs, 2 * experts + 1).long()
    tokens, slots = (torch.arange(experts) < row_map[:, -1:]).nonzero(as_tuple=True)
    return tokens, row_map[tokens, experts + slots], row_map[tokens, slots]


def _permute(launch: Launch) -> None:
    tokens, owners, rows = _routes(launch)
    values = _hidden(launch, "input")[tokens]
    if launch["PERMUTE_PROBS"]:
        weights = _by_expert(launch, "probs", launch.programs, launch["num_experts"])[tokens, owners]
        _by_row(launch, "permuted_probs")[rows] = weights
        values[weights == 0] = 0  # such a route is padding
    _hidden(launch, "output")[rows] = values


def _unpermute(launch: Launch) -> None:
    tokens, owners, rows = _routes(launch)
    if launch["PERMUTE_PROBS"]:
        weights = _by_expert(launch, "unpermuted_probs", launch.programs, launch["num_experts"]).zero_()
        weights[tokens, owners] = _by_row(launch, "permuted_probs")[rows]
    out = _hidden(launch, "output")
    out.copy_(torch.zeros(out.shape).index_add_(0, tokens, _hidden(launch, "input")[rows].float()))


def _map_chunks(launch: Launch) -> None:
    count = launch["num_splits"]
    sizes = launch.view("split_sizes_ptr", (count,), 1).tolist()
    order = launch.view("sorted_indices_ptr", (count,), 1).tolist()
    refuse_unless(sum(sizes) == launch.programs, "sorting chunks that do not cover the rows")
    rows = torch.arange(launch.programs, dtype=torch.int32)
    chunks = rows.split(sizes)
    launch["dst_rows_ptr"][torch.cat([chunks[number] for number in order])] = rows


def _sort_chunks(launch: Launch) -> None:
    rows = launch.view("row_id_map_ptr", (launch.programs,), 1).long()
    pairs = [(_hidden(launch, "input"), _hidden(launch, "output"))]
    if launch["PERMUTE_PROBS"]:
        pairs.append((_by_row(launch, "probs"), _by_row(launch, "permuted_probs")))
    for source, out in pairs:
        if launch["FORWARD"]:
            out[rows] = source
        else:
            out.copy_(source[rows])


def _pad_routes(launch: Launch) -> None:
    """Each expert is also sent the first tokens that it lacks, until it has a multiple of some number."""
    shape = (launch.programs, launch["num_tokens"])
    routed = launch.view("routing_map_ptr", shape, "num_tokens", 1)
    out = launch.view("output_ptr", shape, "num_tokens", 1).copy_(routed)
    missing = -routed.sum(1, keepdim=True, dtype=routed.dtype) % launch["pad_multiple"]
    if missing.any():
        out.masked_fill_((routed == 0).cumsum(1) <= missing, 1)


TWINS = {
    "fused_pad_routing_map._pad_routing_map_kernel": _pad_routes,
    "permutation._row_id_map_pass_1_kernel": _count_within_blocks,
    "permutation._row_id_map_pass_2_kernel": _number_rows,
    "permutation._row_id_map_pass_3_kernel": _compact_rows,
    "permutation._permute_kernel": _permute,
    "permutation._unpermute_kernel": _unpermute,
    "permutation._make_chunk_sort_map_kernel": _map_chunks,
    "permutation._sort_chunks_by_map_kernel": _sort_chunks,
}
