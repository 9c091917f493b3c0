from collections.abc import Sequence


def mib(size: float | None, decimals: int) -> str:
    return "-" if size is None else f"{size / 2**20:,.{decimals}f}"


def decimals_for(largest: float) -> int:
    """Enough to tell a tiny model's figures apart, and none for a real one's."""
    return 0 if largest >= 2**30 else 3


def aligned(rows: Sequence[Sequence[str]], labels: int) -> list[str]:
    """The first `labels` columns go to the left, and the figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]
