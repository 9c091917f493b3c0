"""`reftrain data build`: text or JSON Lines to Megatron's token files."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from reftrain.config.tokenizer import Tokenizer
from reftrain.errors import InputError
from reftrain.files import LONGEST_TEXT, read_lines, too_long
from reftrain.trainer.data.corpus import Corpus, Tokens, write_corpus

_SMALLER = "--document paragraph or --document line cuts a text file into smaller ones"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHARACTERS_AT_ONCE = 2**20


def json_documents(path: Path, lines: Iterable[str], key: str) -> Iterator[str | None]:
    for number, line in enumerate(lines, 1):
        # Joining files leaves their byte-order marks at the start of lines.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            entry = json.loads(line)
            if not (isinstance(entry, dict) and key in entry and isinstance(entry[key], str | None)):
                raise InputError(f"{path}, line {number}: no string under {key!r}; --json-key names another")
            (entry[key] or "").encode()
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: not one whole JSON object a line; --format text reads text"
            ) from error
        except UnicodeEncodeError as error:
            raise InputError(f"{path}, line {number}: the text holds half of a surrogate pair") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {number}: nested too deeply, or has too long a number") from error
        yield entry[key]


def _joined(path: Path, lines: Iterable[str]) -> str:
    document = io.StringIO(newline="")
    for line in lines:
        if document.tell() + len(line) > LONGEST_TEXT:
            raise InputError(f"{too_long(f'a document in {path}', LONGEST_TEXT)}; {_SMALLER}")
        document.write(line)
    return document.getvalue()


def text_documents(path: Path, lines: Iterable[str], unit: str) -> Iterator[str]:
    if unit == "file":
        yield _joined(path, lines)
    elif unit == "line":
        yield from (line.removesuffix("\n") for line in lines)
    else:
        yield from (_joined(path, run).removesuffix("\n") for _, run in groupby(lines, str.isspace))


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line.lstrip("\ufeff")), dict)
    except (RecursionError, ValueError):
        return False


@dataclass
class Documents:
    paths: Sequence[Path]
    kind: str  # auto, text or jsonl
    key: str
    unit: str
    nulls: int = 0  # texts that were skipped

    def __iter__(self) -> Iterator[str]:
        for document in chain.from_iterable(map(self._of_file, self.paths)):
            self.nulls += document is None
            if document and document.strip():
                yield document

    def _of_file(self, path: Path) -> Iterator[str | None]:
        """It is read once, so it may be a pipe."""
        lines, head = read_lines(path), []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        looks_like_json = path.suffix.lower() in _JSON_SUFFIXES or any(map(_is_json_object, head[-1:]))
        if self.kind == "jsonl" or (self.kind == "auto" and looks_like_json):
            return json_documents(path, chain(head, lines), self.key)
        return text_documents(path, chain(head, lines), self.unit)


def _batches(documents: Iterable[str], longest: int) -> Iterator[list[str]]:
    batch, size = [], 0
    for number, text in enumerate(documents, 1):
        if len(text) > longest:
            raise InputError(f"{too_long(f'document {number:,}', longest)} with this tokenizer; {_SMALLER}")
        batch.append(text)
        if (size := size + len(text)) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch


def build(documents: Iterator[str], tokenizer: Tokenizer, end_of_document: int, prefix: str) -> Corpus:
    def encoded() -> Iterator[Tokens]:
        for texts in _batches(documents, tokenizer.longest_document):
            for ids in tokenizer.encode(texts):
                yield np.append(np.asarray(ids, np.int32), np.int32(end_of_document))

    try:
        return write_corpus(prefix, encoded(), tokenizer.size)
    except OSError as error:
        raise InputError(f"cannot write {prefix}.bin and .idx: {error.strerror}") from error
