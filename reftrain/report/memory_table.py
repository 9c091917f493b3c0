"""The memory table: one row a run, each figure the largest over its ranks."""

from collections.abc import Iterable, Sequence

from reftrain.record import Record

_HEADER = [
    "Start",
    "Gather",
    "Overlap",
    "Max allocated",
    "Max reserved",
    "nvidia-smi",
    "At rest",
    "Load peak",
]
_LABELS = 3


def _mib(values: Iterable[int | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{max(known) / 2**20:,.3f}" if known else "-"


def title(record: Record) -> str:
    facts = record.environment
    return (
        f"MiB per rank, largest of {len(record.ranks)} on {facts['device']} over {facts['collectives']}: "
        f"{facts['memory']}, {facts['figures']}; MXFP8 {facts['mxfp8']} with {facts['mxfp8_backend']} kernels"
    )


def row(record: Record) -> list[str]:
    ranks = record.ranks
    return [
        "checkpoint" if record.state("load") else "scratch",
        record.spec["precision"]["gather"].replace("reuse", "on + reuse"),
        "on" if record.spec["parallel"]["overlap_gather"] else "off",
        _mib(rank.peak_bytes for rank in ranks),
        _mib(rank.reserved_bytes for rank in ranks),
        _mib(rank.nvml_bytes for rank in ranks),
        _mib(rank.phases[-1].resting_bytes for rank in ranks),
        _mib(phase.peak_bytes for rank in ranks for phase in rank.phases if phase.name == "load"),
    ]


def lines(rows: Iterable[Sequence[str]]) -> list[str]:
    table = [_HEADER, *sorted(map(list, rows))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < _LABELS else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        for cells in table
    ]
