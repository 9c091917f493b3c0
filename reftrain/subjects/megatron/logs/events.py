"""Megatron's TensorBoard file, which its last rank writes: losses, memory, and the arguments as text."""

import hashlib
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from reftrain.errors import InputError
from reftrain.record.logged import Logged, Losses, Peaks
from reftrain.record.model import Record
from reftrain.subjects.megatron.logs.arguments import Arguments

SOURCE = "TensorBoard"
LOSS_TAG, PEAK_TAG, RESTING_TAG = "lm loss", "mem-max-allocated-bytes", "mem-allocated-bytes"
FP32_ROUNDING = 2**-24
_TEXT = "/text_summary"
_WANTED = re.compile(f"loss(?! v|-)|{PEAK_TAG}|{RESTING_TAG}|{_TEXT}".encode())
_HEADER = struct.Struct("<QI")  # an event's length, and that length's checksum


def _length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return int(length) if masked_crc32c(header[:8]) == checksum else None


def is_event_file(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _length(head[: _HEADER.size]) is not None


def _events(path: Path) -> Iterator[Any]:
    """TensorBoard's own loader takes damage for the end of the file, and checks every unwanted byte in Python."""
    with path.open("rb") as file:
        size = path.stat().st_size
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            damaged = InputError(f"{path} is damaged at byte {file.tell() - _HEADER.size:,}")
            if (length := _length(header)) is None:
                raise damaged
            if file.tell() + length + 4 > size:  # the writer was cut off
                return
            data, checksum = file.read(length), int.from_bytes(file.read(4), "little")
            if _WANTED.search(data):
                if masked_crc32c(data) != checksum:
                    raise damaged
                try:
                    yield Event.FromString(data)
                except DecodeError as error:
                    raise damaged from error


def read_events(path: Path) -> Record:
    arguments, logged = Arguments(), Logged()
    losses, peaks = Losses(SOURCE), Peaks(SOURCE, None)
    series = {LOSS_TAG: losses.values, PEAK_TAG: peaks.values, RESTING_TAG: peaks.resting}
    for event in _events(path):
        for value in event.summary.value:
            if value.tag.endswith(_TEXT) and value.tensor.string_val:
                arguments[value.tag.removesuffix(_TEXT)] = value.tensor.string_val[0].decode(errors="replace")
                continue
            for number in [value.simple_value] if value.HasField("simple_value") else value.tensor.float_val[:1]:
                if value.tag in series:
                    series[value.tag].add(event.step, number)
                elif value.tag.endswith("loss") and not (math.isfinite(number) or logged.not_finite):
                    logged.not_finite = f"step {event.step}: {SOURCE} has a {value.tag} that is not finite"
    if losses.values:
        with path.open("rb") as file:
            losses.digest = hashlib.file_digest(file, "sha256").hexdigest()
        losses.interval = arguments.count("tensorboard_log_interval")
        logged.losses = [losses]
    if peaks.values:
        peaks.rank, peaks.rounding = arguments.count("rank"), peaks.values.last_value * FP32_ROUNDING
        logged.peaks = [peaks]
    if step := arguments.count("iteration"):
        logged.resumed, logged.loaded_step = True, step
    return Record.of_logs(arguments, logged)
