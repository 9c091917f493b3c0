"""A Megatron launch file of any kind, as the training command that it stands for."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import IO

from reftrain.config import catalog
from reftrain.config.flags import Flags, Placed
from reftrain.config.launch_files.argument_dump import DUMP_END, DUMP_START, LONGEST_DUMP, has_dump, read_dump
from reftrain.config.launch_files.command import LOAD_FIX_FILE, Launch
from reftrain.config.launch_files.shell import LONGEST_SCRIPT
from reftrain.config.launch_files.shell_launch import INSTEAD, entry_position, read_shell_launch
from reftrain.config.launch_files.yaml_launch import read_yaml_launch
from reftrain.errors import InputError
from reftrain.files import LONGEST_TEXT, open_text, require_text, too_long, without_colours, without_holes
from reftrain.subjects.megatron.logs.arguments import Arguments

_TOKENIZER_SIZE = re.compile(r"padded vocab \(size: (\d+)\)")
_FLAG, _COMMENT = re.compile(r"--[\w-]+"), re.compile(r"(^|\s)#.*")
_LONGEST_HEADING = 200
_MOST_RANKS = 2**18
_LONGEST_PATTERN = 4096
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_YAML_SECTION = re.compile(r"^(MODEL_)?ARGS *:", re.MULTILINE)
_ITERATION_LINE = re.compile(r"\biteration +\d+/ *\d+ \| consumed samples")


def read_launch(
    path: Path, environment: Mapping[str, str], script_arguments: Sequence[str] = (), copy: IO[str] | None = None
) -> Launch:
    """A bash script, Megatron's YAML or a log, told apart by name or text.

    It is read once, so it may be a pipe. For whoever needs more of a log, its text is written to `copy`.
    """
    # Dying ranks leave broken characters in a log. In the other kinds they are refused below.
    with open_text(path, "surrogateescape") as file:
        blocks = iter(partial(file.read, LONGEST_SCRIPT + 1), "")
        head = next(blocks, "")
        if not (text := without_colours(head)).strip() and len(head) <= LONGEST_SCRIPT:
            raise InputError(f"{path} is empty")
        is_script = text.lstrip().startswith("#!") or path.suffix.lower() in _SCRIPT_SUFFIXES
        as_log = without_colours(without_holes(head))
        if len(head) > LONGEST_SCRIPT or (not is_script and has_dump(as_log)):
            launch = None if is_script else _read_dump_launch(path, _past_holes(path, chain([head], blocks), copy))
            if not launch and len(head) > LONGEST_SCRIPT:
                raise InputError(f"{too_long(path, LONGEST_SCRIPT)}, unless it is a log with an argument dump")
            if not launch:
                raise InputError(f"the argument dump in {path} lacks its start, the `--- arguments ---` line")
        elif not is_script and (path.suffix.lower() in (".yaml", ".yml") or _YAML_SECTION.search(text)):
            launch = _placed(read_yaml_launch(path, require_text(path, text), environment), path, text)
        elif path.suffix.lower() == ".py":
            raise InputError(f"{path} is a Python program, whose settings only running it could tell. {INSTEAD}")
        elif not is_script and _ITERATION_LINE.search(as_log):
            raise InputError(f"{path} is a log with no argument dump; Megatron's rank 0 prints one as it starts")
        else:
            return _placed(read_shell_launch(path, require_text(path, text), environment, script_arguments), path, text)
    if script_arguments:
        raise InputError(f"unexpected {script_arguments[0]!r}: only a bash script takes arguments, and {path} is not")
    return launch


def _placed(launch: Launch, path: Path, text: str) -> Launch:
    """Each flag learns its line, for error messages. One that is on several lines, or on none, gets only the file."""
    lines = defaultdict(set)
    for number, line in enumerate(text.split("\n"), 1):
        for flag in _FLAG.findall(_COMMENT.sub("", line)):
            lines[flag].add(number)

    def placed(word: str) -> str:
        flag = _FLAG.match(word.lstrip())
        numbers = lines[flag[0]] if flag else set()
        return Placed(word, f"{path}, line {min(numbers)}" if len(numbers) == 1 else str(path))

    return replace(launch, flags=list(map(placed, launch.flags)), folder=path.absolute().parent)


def _read_dump_launch(path: Path, blocks: Iterable[str]) -> Launch | None:
    """None if the text has no dump."""
    if (text := _from_last_dump(blocks)) is None:
        return None
    if not (end := DUMP_END.search(text)):
        raise InputError(f"the argument dump in {path} is cut short: it has no `end of arguments` line")
    arguments = read_dump(text[: end.start()])
    if missing := [name for name in ("adam_beta1", "num_layers", "world_size") if name not in arguments]:
        raise InputError(f"the argument dump in {path} is not whole: it has no {missing[0]}")
    # The log also gives the tokenizer's size, so the tokenizer itself is not needed.
    if arguments.get("vocab_size") == "None" and (size := _TOKENIZER_SIZE.search(text, end.end())):
        arguments["vocab_size"] = size[1]
    return Arguments(arguments).as_launch()


def _past_holes(path: Path, blocks: Iterable[str], copy: IO[str] | None) -> Iterator[str]:
    """A sparse file or a device could be all hole, and have no end in sight."""
    hole = 0
    for block in blocks:
        text = without_holes(block)
        hole = 0 if text else hole + len(block)
        if hole > LONGEST_TEXT:
            raise InputError(too_long(f"a run of NULs in {path}", LONGEST_TEXT))
        if copy:
            copy.write(text)
        yield text


def _from_last_dump(blocks: Iterable[str]) -> str | None:
    """A job that was started again may have written to the same log."""
    kept, tail = None, ""
    for block in blocks:
        text = without_colours(tail + block)
        if starts := [start.end() for start in DUMP_START.finditer(text)]:
            kept = text[starts[-1] :]
        elif kept is not None and len(kept) < LONGEST_DUMP:
            kept += block
        tail = text[-_LONGEST_HEADING:]
    # Broken characters come from other ranks.
    return kept and without_colours(kept).encode(errors="replace").decode()


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    """The launch file with its own arguments, and the flags that follow."""
    positional = list(takewhile(lambda word: not word.startswith("--"), arguments))
    return positional, arguments[len(positional) :]


def launch_from_arguments(
    arguments: Sequence[str], environment: Mapping[str, str], copy: IO[str] | None = None
) -> tuple[Launch, Sequence[str]]:
    """A launch file and the flags that follow it; or what would follow `torchrun`; or nothing but flags."""
    positional, flags = split_arguments(arguments)
    program = entry_position(list(arguments))
    if positional and (
        program is None or (program > 0 and os.path.isfile(positional[0]) and not _is_load_fix(positional[0]))
    ):
        return read_launch(Path(positional[0]), environment, positional[1:], copy), flags
    if not arguments:
        raise InputError("explain needs a launch file, or Megatron's flags")
    launcher, name = ([], "pretrain_gpt.py") if program is None else (list(arguments[:program]), arguments[program])
    flags = arguments if program is None else arguments[program + 1 :]
    world = {"WORLD_SIZE": environment["WORLD_SIZE"]} if "WORLD_SIZE" in environment else {}
    return Launch(launcher, [], [], name, world, folder=None if program is None else Path.cwd()), flags


def _is_load_fix(word: str) -> bool:
    return os.path.basename(word) == LOAD_FIX_FILE


def is_fine_tuning(flags: Flags) -> bool:
    """The job starts from a checkpoint's weights, without its optimizer."""
    return flags.has("finetune") or (flags.has("pretrained-checkpoint") and not flags.has("load"))


def ranks_of(flags: Flags, launch: Launch) -> int:
    """The whole job's, over all its nodes."""
    ranks = flags.get("ranks") or launch.ranks() or flags.need("ranks", "the script does not say")
    if ranks > _MOST_RANKS:
        raise InputError(f"--ranks ({ranks:,}) is above the {_MOST_RANKS:,} that explain handles")
    return int(ranks)


def layer_pattern(flag: str, text: str) -> int | list[int]:
    """A period, or a number for every layer from a list such as `([0]*3+[1]*58)`."""
    if len(text) > _LONGEST_PATTERN:
        raise InputError(f"--{flag} is longer than {_LONGEST_PATTERN:,} characters")
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        if text.isdecimal():
            return int(text)
        if items := _items_of(ast.parse(text.strip(), mode="eval").body):
            return items
    raise InputError(f"--{flag} {text} is not a pattern: it must be {catalog.PATTERN.expected}")


def _items_of(expression: ast.expr) -> list[int]:
    """Cut off where it is longer than any model."""
    longest = catalog.LIMITS["num-layers"] + 1
    match expression:
        case ast.BinOp(left, ast.Add(), right):
            return (_items_of(left) + _items_of(right))[:longest]
        case ast.BinOp(ast.Constant() as times, ast.Mult(), ast.List() | ast.BinOp() as items):
            return _items_of(ast.BinOp(items, ast.Mult(), times))
        case ast.BinOp(items, ast.Mult(), ast.Constant(int(count))):
            return (_items_of(items) * min(count, longest))[:longest]
        case ast.List(items):
            return [int(ast.unparse(item)) for item in items]
    raise ValueError(expression)
