"""The suite's memory table: one row a run, each figure the largest over its ranks."""

from collections.abc import Iterable, Sequence

from reftrain.record import Record
from reftrain.report.table import aligned, decimals_for, mib

_HEADER = ["Start", "Gather", "Overlap", "Max allocated", "Max reserved", "nvidia-smi", "At rest", "Load peak"]


def title(record: Record) -> str:
    facts, ranks = record.environment, record.spec["parallel"]["ranks"]
    if facts["figures"] == "traced":
        return f"MiB on one of {ranks} ranks at full size, traced on fake tensors; MXFP8 {facts['mxfp8']}"
    return (
        f"MiB per rank, largest of {ranks} on {facts['device']} over {facts['collectives']}: "
        f"{facts['memory']}, {facts['figures']}; MXFP8 {facts['mxfp8']} with {facts['mxfp8_backend']} kernels"
    )


def row(record: Record) -> list[str]:
    phases = [phase for rank in record.ranks for phase in rank.phases]
    columns: list[list[int | None]] = [
        [phase.peak_bytes for phase in phases],
        [phase.reserved_bytes for phase in phases],
        [phase.nvml_bytes for phase in phases],
        [rank.phases[-1].resting_bytes for rank in record.ranks],
        [phase.peak_bytes for phase in phases if phase.name == "load"],
    ]
    decimals = decimals_for(max(rank.peak_bytes for rank in record.ranks))
    return [
        "checkpoint" if record.resumed else "scratch",
        record.spec["precision"]["gather"].replace("reuse", "on + reuse"),
        "on" if record.spec["parallel"]["overlap_gather"] else "off",
        *(mib(max(filter(None, column), default=None), decimals) for column in columns),
    ]


def lines(rows: Iterable[Sequence[str]]) -> list[str]:
    return aligned([_HEADER, *sorted(map(list, rows))], labels=3)
