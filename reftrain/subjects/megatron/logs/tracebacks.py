"""Where a run broke, by the traceback in the log of the rank that broke it."""

import re
from pathlib import Path

import reftrain
from reftrain.subjects.megatron.releases.bugs import reads_as_a_known_crash

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
# Of the emulator's refusals, only these depend on the release: a kernel's name, or its arguments.
_UNKNOWN_KERNEL = re.compile(
    r"not emulated: (\w+\.[\w.]+$|.* (with (this release's|\d+) arguments|without the argument))"
)
_PASSING_THROUGH = (f"{Path(reftrain.__file__).parent}/", "/shared/reftrain/", "/torch/", "/triton/", "<frozen ")


def log_with(cause: str, logs: Path) -> str:
    texts = (log.read_text(errors="replace") for log in sorted(logs.glob("*.log")))
    return next((text for text in texts if cause in text), "")


def frames_in(log: str) -> list[tuple[str, int]]:
    """Files and lines, innermost first. Ours and torch's are left out."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(log)]
    return [(file, line) for file, line in reversed(frames) if not any(part in file for part in _PASSING_THROUGH)]


def with_engine_hint(message: str, log: str, option: str) -> str:
    """Megatron's wrappers of Transformer Engine count too, since a release that does not suit it breaks there."""
    if not any(re.search(r"/transformer_engine(/|\.py)", file) for file, _ in frames_in(log)[:1]):
        return message
    first, newline, rest = message.partition("\n")
    if "not emulated: " in first and not _UNKNOWN_KERNEL.search(first):
        return message
    if reads_as_a_known_crash(first):  # its fault may be Megatron's wherever it ends, and the table has its cure
        return message
    return f"{first} (inside Transformer Engine; {option} chooses another){newline}{rest}"
