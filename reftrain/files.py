"""Reading text however it was saved, and writing files whole or not at all."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar

from reftrain.errors import InputError

Content = TypeVar("Content")

LONGEST_TEXT = 2**28  # of whatever is held whole: a JSON file, or one line of a corpus
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04", b"BZh91AY")  # gzip, zstd, xz, zip, bzip2
# A NUL, or a byte that the decoder had to escape.
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")
_CUT_CHARACTER = re.compile("[\udcc2-\udcf4][\udc80-\udcbf]{0,2}")
_COLOUR = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)")


@contextmanager
def open_text(path: Path, errors: str) -> Iterator[TextIO]:
    """UTF-8, or what a byte-order mark says, with every line ending turned into a newline."""
    from bs4.dammit import EncodingDetector  # ranks only write files, and may not have it

    try:
        with path.open("rb") as raw:
            if (head := raw.peek(4096)).startswith(_COMPRESSED):
                raise InputError(f"{path} is compressed: unpack it first")
            encoding = next(EncodingDetector(head, user_encodings=["utf-8"]).encodings)
            with io.TextIOWrapper(raw, encoding, errors) as text:
                yield text
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {encoding}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def without_colours(text: str) -> str:
    """And without a byte-order mark, which is as invisible."""
    return (_COLOUR.sub("", text) if "\x1b" in text else text).removeprefix("\ufeff")


def without_holes(log: str) -> str:
    """Network file systems and log rotation leave runs of NULs in a log."""
    return log.replace("\0", "")


def too_long(what: object, most: int) -> str:
    return f"{what} is above the {most // 2**20} MiB that it may have"


def require_text(path: Path, text: str, first_line: int = 1) -> str:
    """`text` must have been decoded with surrogateescape."""
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        if _CUT_CHARACTER.fullmatch(text, found.start()):
            raise InputError(f"{path}, line {line}: the file is cut in the middle of a character, or is not UTF-8")
        cause = ": it has a NUL, as UTF-16 without a byte-order mark would" if found[0] == "\0" else ""
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16 text{cause}; save it as UTF-8")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """A file of any length, without colour codes."""
    with open_text(path, "surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_TEXT + 1), ""), 1):
            require_text(path, line, number)
            if len(line) > LONGEST_TEXT:
                raise InputError(too_long(f"{path}, line {number},", LONGEST_TEXT))
            yield without_colours(line)


def read_text(path: Path, most: int = LONGEST_TEXT) -> str:
    with open_text(path, "surrogateescape") as file:
        # A pipe has no size, so what was read is measured too.
        if os.fstat(file.fileno()).st_size > most or len(text := file.read(most + 1)) > most:
            raise InputError(too_long(path, most))
    return without_colours(require_text(path, text))


def _whole_number(digits: str) -> int:
    """Larger ones would overflow a float wherever they were used."""
    if abs(int(digits)) >= 2**1000:
        raise ValueError(digits)
    return int(digits)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path), parse_int=_whole_number)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has too long a number") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value


def make_folder(path: Path, flag: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{flag}: cannot create the folder {path}: {error.strerror}") from error
    if not os.access(path, os.W_OK):
        raise InputError(f"{flag}: cannot write in {path}")


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """An error from writing, unlike one from opening, does not say which file it met."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only if the block succeeds."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with naming_errors(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def read_as(kind: type[Content], fields: object, problem: str) -> Content:
    """Check the parsed contents of a file against a dataclass, and make one of them."""
    import msgspec

    try:
        return msgspec.convert(fields, kind, dec_hook=lambda own_kind, value: own_kind.from_stored(value))
    except msgspec.ValidationError as error:
        raise InputError(f"{problem}: {error}") from error
