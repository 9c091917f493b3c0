"""Text made safe to print, since much of it comes from logs, paths and flags; and tables of it."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence

# Control characters but tab and newline, overrides of the writing direction, and what UTF-8 or XML cannot hold.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """With each such character spelled as Python would, so that it can neither act nor vanish."""
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def shell_command(words: Iterable[str]) -> str:
    """For bash. It needs no character that a report would have to spell out."""
    return " ".join(shlex.quote(word) if word == one_line(word) else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    spelled = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(spelled)}'"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text) - most:,} more characters)"


def first_of(details: Sequence[str], most: int) -> list[str]:
    """One more is shown and not counted, since it may be a count itself."""
    more = len(details) - most
    return [*details[:most], f"and {more:,} more"] if more > 1 else [*details]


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
