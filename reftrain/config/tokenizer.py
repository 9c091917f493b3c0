"""Text to token ids: a Hugging Face tokenizer, or plain bytes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reftrain.errors import InputError
from reftrain.files import LONGEST_TEXT, read_json_object


@dataclass(frozen=True)
class Tokenizer:
    size: int
    end_of_document: int | None
    encode: Callable[[list[str]], Sequence[Sequence[int]]]
    longest_document: int = 2**26  # in characters: Hugging Face's tokenizers take over 100 bytes for each


# UTF-8 never uses the byte 255, so it is free to end documents.
BYTES = Tokenizer(256, 255, lambda texts: [memoryview(text.encode()) for text in texts], LONGEST_TEXT)


def load_tokenizer(name: str, flag: str) -> Tokenizer:
    """`name` is a tokenizer.json, a folder that holds one, or a model on the Hugging Face hub."""
    try:
        path = Path(name) if Path(name).is_file() else _find(name, "tokenizer.json")
        if path is None:
            raise FileNotFoundError("it has no tokenizer.json")
        tokenizer = _open_for_whole_documents(path)
        settings = [_find(name, file) for file in ("tokenizer_config.json", "config.json")]
    except Exception as error:  # the library raises bare Exceptions
        raise InputError(f"{flag} {name}: cannot load the tokenizer: {error}") from error

    end = None
    for found in (read_json_object(file) for file in settings if file):
        token = found.get("eos_token") or found.get("sep_token")
        token = token["content"] if isinstance(token, dict) else token
        end = tokenizer.token_to_id(token) if token else found.get("eos_token_id")
        if end is not None:
            break
    return Tokenizer(
        size=max(tokenizer.get_vocab().values()) + 1,
        end_of_document=end[0] if isinstance(end, list) else end,
        encode=lambda texts: [encoding.ids for encoding in tokenizer.encode_batch(texts)],
    )


def _open_for_whole_documents(path: Path) -> Any:
    """A tokenizer saved for fine-tuning would otherwise cut or pad every document."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0, only the compiled form encodes
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _find(name: str, file: str) -> Path | None:
    if (local := Path(name)).exists():
        path = (local if local.is_dir() else local.parent) / file
        return path if path.is_file() else None
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise FileNotFoundError("there is no such file or folder")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        if file == "tokenizer.json":
            raise
        return None
