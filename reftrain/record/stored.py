"""A record's file."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from reftrain.config.terms import Owner
from reftrain.errors import InputError
from reftrain.files import read_as, read_json_object, write_text
from reftrain.record.logged import Series
from reftrain.record.model import Record

FORMAT = 1

_NOT_STORED = ("name", "expected")


def _as_json(part: Any) -> Any:
    if isinstance(part, Series):
        return list(part)
    left_out = _NOT_STORED if isinstance(part, Record) else ()
    return {field.name: getattr(part, field.name) for field in fields(part) if field.name not in left_out}


def write_record(record: Record, path: Path) -> None:
    write_text(path, json.dumps({"format": FORMAT, **_as_json(record)}, indent=1, default=_as_json) + "\n")


def read_record(path: Path) -> Record:
    """As it was stored. Rules also need `expected`, which the record's subject adds."""
    stored = read_json_object(path)
    version = stored.pop("format", None)
    if version != FORMAT:
        raise InputError(f"{path} has record format {version!r}; this release reads {FORMAT}")
    problem = f"{path} is not a whole record"
    record = read_as(Record, {key: value for key, value in stored.items() if key not in _NOT_STORED}, problem)

    for state in record.states:
        if "iteration" not in state.progress:
            raise InputError(f"{problem}: its {state.event} state has no iteration")
    for rank in record.ranks:
        for phase in rank.phases:
            missing = [owner for owner in get_args(Owner) if owner not in phase.owners]
            if missing:
                raise InputError(f"{problem}: rank {rank.rank}, {phase} has no {missing[0]}")
    return record
