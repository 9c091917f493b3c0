"""Megatron's standard output, from 0.14 on, and Megatron-Bridge's.

Launchers put prefixes on lines, ranks print into each other's, and terminals wrap them anywhere. So iteration and
memory records are not read by line: they are found in the text with all its white space squeezed out.
"""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

from reftrain.config.launch_files.argument_dump import DUMP_END, DUMP_START, LABEL, LONGEST_DUMP, read_dump, wrapped
from reftrain.files import open_text, without_colours, without_holes
from reftrain.record.logged import Logged, Losses, OutOfMemory, Peaks
from reftrain.record.model import Record

SOURCE = "the log"
_BLOCK = 2**20
_LOOKAHEAD = 2**13  # longer than any record
_LONGEST_RECORD = 2000

_END = re.compile(f"\\[\\s*(?:{wrapped('after training is done')}|{wrapped('exiting program')})")
_NUMBER_ENDING_A_LINE = r"\s*(?:\d{1,6}: \s*)?(\d{1,12})(?:\n(?: *\d{1,6}: )?(\d{1,6})(?=\n))?"
_LOADED = re.compile(
    f"{wrapped('successfully loaded checkpoint from')}.{{0,1000}}?{wrapped('at iteration')}{_NUMBER_ENDING_A_LINE}",
    re.DOTALL,
)
# From 0.20 on, pretrain_gpt.py prints these.
_VERSION = re.compile(r"> (Megatron-Core|Transformer Engine) version \.+ (\d[\w.+]{0,60})")
_PROJECTS = {"Megatron-Core": "megatron", "Transformer Engine": "transformer_engine"}
_CRASHES = (
    "Traceback (most recent call last)",
    "CUDA out of memory",
    "ChildFailedError",
    "Segmentation fault",
    "Fatal Python error",
    "Watchdog caught collective operation timeout",
    "srun: error:",
    "slurmstepd: error:",
    "reftrain: error:",
    "not emulated: ",
)
_LABEL = re.compile(LABEL.pattern.replace("^", "\n"))  # which is found far sooner than a line's start
_EXCEPTION = re.compile(r"\b[\w.]{0,80}(?:Error|Exception|Interrupt)(?:: .*|$)", re.MULTILINE)

# These match squeezed text.
_ITERATION = re.compile(r"iteration:?(\d{1,12})/\d+\|")
_LOSS = re.compile(r"\|lmloss:(-?\d+\.\d+(?:[Ee][-+]?\d+)?|-?(?i:nan|inf))\|")
_PAST_THE_LOSS = re.compile(r"\|(?:lossscale|gradnorm|numberofskippediterations):")
_NOT_FINITE = re.compile(r"\|(?:gradnorm:(?:nan|inf)|numberofnaniterations:[1-9])")
_OTHER_LOSSES = re.compile(r"((?:\|[^|:]{1,80}:[-+.\w]{1,20})*?)\|lossscale:")
_OTHER_NOT_FINITE = re.compile(r"\|([^|:]{0,80}loss):-?(?i:nan|inf)\|")
_SCALED_AND_SKIPPED = re.compile(
    r"\|lossscale:(\d{1,20})\.\d\|(?:[^|]*\|){0,4}numberofskippediterations:[1-9]\d*\|numberofnaniterations:0"
)
_MICROSECONDS = re.compile(r":\d\d\.\d{6}\]iteration")
_MEMORY = re.compile(
    r"\[Rank(\d{1,9})\]\((after|beforesavecheckpointforiteration|aftersavecheckpointforiteration)(\d{1,12})"
    r"(?:iterations)?\)memory\((MB|GB)\)((?:\|[a-z-]+:\d{1,15}(?:\.\d{1,20})?)+)"
)
_SIZE = r"(\d{1,12}(?:\.\d{1,6})?)(GiB|MiB|KiB|bytes)"
# As torch puts it from 2.1 on, where it once misspelled a word, and as it did before.
_IN_THE_ERROR = {
    "wanted": (f"Triedtoallocate{_SIZE}",),
    "capacity": (f"totalcapaci?tyof{_SIZE}", f";{_SIZE}totalcapacity"),
    "free": (f"ofwhich{_SIZE}isfree", f";{_SIZE}free"),
    "allocated": (f"memory{_SIZE}isallocated", f";{_SIZE}alreadyallocated"),
    "reserved": (f";{_SIZE}reservedintotal",),
    "unallocated": (f"and{_SIZE}isreservedbyPyTorchbutunallocated",),
}
_OUT_OF_MEMORY = re.compile("CUDA (error: )?out of memory")
_PADDED_VOCABULARY = re.compile(r"paddedvocab\(size:\d+\)with\d+dummytokens\(newsize:(\d+)\)")
# Megatron's "MB" is a MiB. Megatron-Bridge's gigabyte is decimal.
_UNITS = {"MB": 2**20, "GB": 10**9, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_EQUALS_AS_COLON = bytes.maketrans(b"=", b":")
_SKIPS_AT_ONE_SCALE = 2  # Megatron's --hysteresis: a scale that is working has fallen by then


def read_log(path: Path) -> Record:
    """A job that was started again may have written to the same log. Its last start is the run."""
    run, starts = _Run({}), 0
    for text, ahead in _windows(path):
        position = 0
        for start in DUMP_START.finditer(text + ahead):
            if start.start() >= len(text):
                break
            run.scan(text[position : start.start()], "")
            starts, position = starts + 1, start.start()
            if starts > 1:
                run = _Run(run.logged.versions)  # which come before the dump
            run.in_dump = run.began = True
        run.scan(text[position:], ahead)
    if starts > 1:
        run.logged.notes.append(f"{path} holds {starts:,} starts of a job; only the last is read")
    return run.record()


def _windows(path: Path) -> Iterator[tuple[str, str]]:
    """The text in pieces, each with enough of what follows to finish a record that begins in it."""
    # Progress bars and dying ranks leave broken characters, which no record contains.
    with open_text(path, errors="replace") as file:
        ahead = ""
        while block := file.read(_BLOCK):
            text = without_colours(ahead + without_holes(block))
            cut = max(len(text) - _LOOKAHEAD, 0)
            cut = text.rfind("\n", max(cut - _LOOKAHEAD, 0), cut) + 1 or cut
            ahead = text[cut:]
            yield text[:cut], ahead
        yield ahead, ""


def _squeezed(text: str) -> str:
    """Some forks print `loss_scale=1` for `loss scale: 1`."""
    return _LABEL.sub("", f"\n{text}").encode("ascii", "ignore").translate(_EQUALS_AS_COLON, b" \t\n_").decode()


def _crashes(text: str, since: int) -> Iterator[int]:
    """Where each sign of a crash first appears. What Python ignores as it shuts down is not one."""
    for words in _CRASHES:
        place = text.find(words, since)
        while place >= 0 and "Exception ignored" in text[max(place - 300, 0) : place]:
            place = text.find(words, place + 1)
        if place >= 0:
            yield place


def _out_of_memory(squeezed: str) -> OutOfMemory:
    error = squeezed.split("CUDAoutofmemory.")[:2]  # another rank's may follow
    sizes = {}
    for name, patterns in _IN_THE_ERROR.items():
        if found := next(filter(None, (re.search(pattern, "".join(error)) for pattern in patterns)), None):
            sizes[name] = round(float(found[1]) * _UNITS[found[2]])
    if (unallocated := sizes.pop("unallocated", None)) is not None and "allocated" in sizes:
        sizes["reserved"] = sizes["allocated"] + unallocated
    return OutOfMemory(**sizes)


class _Run:
    def __init__(self, versions: dict[str, str]) -> None:
        self.in_dump = self.began = False
        self.logged, self._dump = Logged(versions=versions), ""
        self._losses = Losses(SOURCE, averaged=True)
        self._peaks: dict[tuple[int, bool], Peaks] = {}
        self._largest_loss = 0.0
        self._other_losses = 0  # how many a line has
        self._last_shape = b""
        self._skips: list[tuple[int, int]] = []  # since the last loss: each step, and its loss scale
        self._digest = hashlib.sha256()
        self._padded_vocabulary: str | None = None

    def scan(self, text: str, ahead: str) -> None:
        """Read what begins in `text`."""
        if self.in_dump:
            end = DUMP_END.search(text + ahead)
            self._dump += (text + ahead)[: end.start()] if end else text
            self.in_dump = not end and len(self._dump) < LONGEST_DUMP
        squeezed = _squeezed(text)
        self._digest.update(squeezed.encode())
        limit, squeezed = len(squeezed), squeezed + _squeezed(ahead)
        self._scan_iterations(squeezed, limit)
        for found in _MEMORY.finditer(squeezed):
            if found.start() < limit:
                self._add_memory(found)
        self.logged.versions |= {_PROJECTS[project]: version for project, version in _VERSION.findall(text)}
        self._scan_beginning(text + ahead, squeezed)
        self._scan_ending(text + ahead, len(text))

    def _scan_iterations(self, squeezed: str, limit: int) -> None:
        heads = list(_ITERATION.finditer(squeezed))
        if heads and not self._losses.values and _MICROSECONDS.search(squeezed):
            self._losses.first_counted_twice = True
        for head, following in zip(heads, [*(head.start() for head in heads[1:]), len(squeezed)], strict=False):
            if head.start() >= limit:
                break
            self._add_iteration(int(head[1]), squeezed[head.end() - 1 : min(following, head.end() + _LONGEST_RECORD)])

    def _add_iteration(self, step: int, fields: str) -> None:
        printed = _LOSS.search(fields)
        loss = float(printed[1]) if printed else 0.0
        if loss == 0 and (skip := _SCALED_AND_SKIPPED.search(fields)) and int(skip[1]) > 1:
            self._skips.append((step, int(skip[1])))
            self._losses.skipped.append(step)
        elif printed and not _NOT_FINITE.search(fields, printed.end() - 1):
            self._losses.values.add(step, loss)
            self._skips.clear()
            if self._largest_loss < loss < math.inf:
                self._largest_loss = loss
            self._watch_other_losses(step, fields[printed.end() - 1 :])
        elif _PAST_THE_LOSS.search(fields):  # Megatron leaves a NaN out of the line
            self._losses.values.add(step, math.nan)

    def _watch_other_losses(self, step: int, fields: str) -> None:
        # Most lines of a long log differ from the one before only in their digits.
        shape = fields.encode().translate(None, b"0123456789+-")
        if self.logged.not_finite or shape == self._last_shape:
            return
        self._last_shape = shape
        printed, others = _OTHER_NOT_FINITE.search(fields), _OTHER_LOSSES.match(fields)
        count = others[1].count("|") if others else self._other_losses
        if printed:
            self.logged.not_finite = f"step {step}: {SOURCE} has an auxiliary loss that is not finite"
        elif count < self._other_losses:
            self.logged.not_finite = f"step {step}: an auxiliary loss is gone from {SOURCE}, as when it is NaN"
        self._other_losses = count

    def _add_memory(self, found: re.Match[str]) -> None:
        rank, moment, step, unit = int(found[1]), found[2], int(found[3]), found[4]
        fields = dict(field.split(":") for field in re.sub("mem-|gigabytes|-", "", found[5]).split("|")[1:])
        # The last figure may be cut short, or have run into the next line.
        if "allocated" not in fields or "maxallocated" not in list(fields)[:-1]:
            return
        after_save = moment.startswith("aftersave")
        if (peaks := self._peaks.get((rank, after_save))) is None:
            peaks = self._peaks[rank, after_save] = Peaks(SOURCE, rank, after_save)
        if moment.startswith("before") and step == peaks.values.last_step:
            return
        size = _UNITS[unit]
        peaks.values.add(step, peak := float(fields["maxallocated"]) * size)
        peaks.resting.add(step, float(fields["allocated"]) * size)
        # Two decimals at the least, or five digits.
        peaks.rounding = 0.005 * size if unit == "MB" else 10 ** (len(str(int(peak))) - 5) / 2
        # CUDA reserves whole MiB, so any decimals of those belong to the next line.
        reserved = fields.get("maxreserved", "0")
        reserved_bytes = int(float(reserved.partition(".")[0] if unit == "MB" else reserved) * size)
        peaks.reserved_bytes = reserved_bytes if reserved_bytes >= peak else None

    def _scan_beginning(self, text: str, squeezed: str) -> None:
        self.began = self.began or "[beforethestartoftrainingstep]" in squeezed
        self.logged.load_fix |= "loadfix:applied" in squeezed
        if vocabulary := _PADDED_VOCABULARY.search(squeezed):
            self._padded_vocabulary = vocabulary[1]
        if self.logged.resumed is None and "willstartfromrandom" in squeezed:
            self.logged.resumed = False
        if "successfullyloadedcheckpoint" in squeezed and (loaded := _LOADED.search(text)):
            self.logged.resumed, self.logged.loaded_step = True, int(loaded[1] + (loaded[2] or ""))

    def _scan_ending(self, text: str, limit: int) -> None:
        since = 0
        for end in _END.finditer(text):
            # All ranks meet before this is printed, so none had died.
            self.logged.finished, since = True, end.end()
            self.logged.crash = self.logged.out_of_memory = None
        if not self.logged.out_of_memory and (error := _OUT_OF_MEMORY.search(text, since)) and error.start() < limit:
            self.logged.out_of_memory = _out_of_memory(_squeezed(text[error.start() :][:_LONGEST_RECORD]))
        first = min(_crashes(text, since), default=limit)
        if first < limit and not self.logged.crash:
            line = text[first : first + 300].partition("\n")[0]
            cause = _EXCEPTION.search(text, first, first + _LOOKAHEAD) if line.startswith("Traceback") else None
            self.logged.crash = (cause[0][:300] if cause else line).strip()

    def record(self) -> Record:
        logged, losses = self.logged, self._losses
        arguments = read_dump(self._dump)
        if self._padded_vocabulary and arguments:
            arguments["padded_vocab_size"] = self._padded_vocabulary
        logged.peaks = list(self._peaks.values())
        stuck = self._skips[-1 - _SKIPS_AT_ONE_SCALE :]
        is_stuck = len(stuck) > _SKIPS_AT_ONE_SCALE and stuck[0][1] <= stuck[-1][1]
        if self._skips and (is_stuck or not losses.values):
            losses.values.add(self._skips[0][0], math.nan)
        if losses.values:
            losses.rounding = 5e-7 * max(self._largest_loss, 1)  # seven digits, or six decimals
            losses.digest = self._digest.hexdigest()
            logged.losses = [losses]
        if self.began and not logged.finished:
            logged.finished = False
        return Record.of_logs(arguments, logged)
