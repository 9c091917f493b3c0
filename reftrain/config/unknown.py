"""Shell values that cannot be known without running the script.

An unknown travels inside ordinary strings as a mark, so it survives joining and word splitting and
matters only to whoever finally reads the word. Marks begin with NUL, which no script or argument holds.
"""

import re
from collections.abc import Sequence

MARK = re.compile("\0([?-])([0-9a-f]*)\1")


def mark(reason: str, *, unset: bool = False) -> str:
    """`unset` marks a variable that the shell would expand to nothing: known, yet no use as a value."""
    return f"\0{'-' if unset else '?'}{reason.encode(errors='replace').hex()}\1"


def why(text: str) -> str | None:
    """The reason that `text` is not fully known, if it is not."""
    found = MARK.search(text)
    return bytes.fromhex(found[2]).decode() if found else None


def known_part(text: str) -> str:
    return MARK.sub("", text)


def as_shell_sees(text: str) -> str | None:
    """`text` with unset variables expanded to nothing, or None if more than that is unknown."""
    return None if "\0?" in text else known_part(text)


def either(first: Sequence[str], second: Sequence[str], doubt: str) -> list[str]:
    """The words of a list that may be `first` or `second`, with `doubt` on those that differ."""
    shortest = min(len(first), len(second))
    head = next((i for i in range(shortest) if first[i] != second[i]), shortest)
    tail = next((i for i in range(shortest - head) if first[~i] != second[~i]), shortest - head)
    differing = [*first[head : len(first) - tail], *second[head : len(second) - tail]]
    doubted = [re.sub(r"\S+", lambda part: part[0] + doubt, word) or doubt for word in differing]
    return [*first[:head], *doubted, *first[len(first) - tail :]]
