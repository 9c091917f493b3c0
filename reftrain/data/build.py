"""`reftrain data build`: text or JSON Lines to Megatron's token files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from reftrain.data.indexed import Corpus, write_corpus
from reftrain.data.tokenizer import Tokenizer
from reftrain.errors import InputError
from reftrain.files import read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DOCUMENTS_AT_ONCE = 256


def json_documents(path: Path, key: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path), 1):
        # Joining files leaves their byte-order marks at the start of lines.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            entry = json.loads(line)
            if not (isinstance(entry, dict) and isinstance(entry.get(key), str)):
                raise InputError(f"{path}, line {number}: no string under {key!r}; --json-key names another")
            entry[key].encode()
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not one whole JSON object a line") from error
        except UnicodeEncodeError as error:
            raise InputError(f"{path}, line {number}: the text holds half of a surrogate pair") from error
        yield entry[key]


def text_documents(path: Path, unit: str) -> Iterator[str]:
    lines = read_lines(path)
    if unit == "file":
        yield "".join(lines)
    elif unit == "line":
        yield from (line.removesuffix("\n") for line in lines)
    else:
        yield from ("".join(run).removesuffix("\n") for _, run in groupby(lines, str.isspace))


def read_documents(paths: Iterable[Path], kind: str, key: str, unit: str) -> Iterator[str]:
    for path in paths:
        is_json = kind == "jsonl" or (kind == "auto" and path.suffix.lower() in _JSON_SUFFIXES)
        yield from filter(str.strip, json_documents(path, key) if is_json else text_documents(path, unit))


def build(documents: Iterator[str], tokenizer: Tokenizer, end_of_document: int, prefix: str) -> Corpus:
    def encoded() -> Iterator[Sequence[int]]:
        while texts := list(islice(documents, _DOCUMENTS_AT_ONCE)):
            for ids in tokenizer.encode(texts):
                yield [*ids, end_of_document]

    try:
        return write_corpus(prefix, encoded(), tokenizer.size)
    except OSError as error:
        raise InputError(f"cannot write {prefix}.bin and .idx: {error.strerror}") from error
