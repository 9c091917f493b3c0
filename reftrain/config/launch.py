"""From a command line, with or without a launch script, to a spec and what the user should be told."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reftrain.config import catalog, unknown
from reftrain.config.flags import Flags
from reftrain.config.resolve import resolve
from reftrain.config.shell import commands_of
from reftrain.config.spec import Spec
from reftrain.errors import InputError

# torchrun sets these for each rank, and every rank must read the script alike.
_PER_RANK = {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE"}


@dataclass(frozen=True)
class Launch:
    launcher: list[str]  # the words before the entry script
    flags: list[str]


@dataclass(frozen=True)
class Job:
    spec: Spec
    record: Path | None
    notes: list[str]


def under_torchrun(environment: Mapping[str, str] = os.environ) -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys()


def read_launch(path: Path, environment: Mapping[str, str]) -> Launch:
    """Find the script's training command: the one that hands flags to a Python file."""
    found = []
    for command in commands_of(path, environment):
        if (entry := _entry_script(command.words)) is not None:
            found.append((command, Launch(command.words[:entry], command.words[entry + 1 :])))
    if not found:
        raise InputError(f"{path} has no training command, such as `torchrun pretrain_gpt.py --flags`")
    (first, launch), *others = found
    for command, other in others:
        if other.flags != launch.flags:
            if not (doubt := command.doubt or first.doubt):
                raise InputError(f"two different training commands: {first.place} and {command.place}")
            launch = Launch(launch.launcher, unknown.either(launch.flags, other.flags, doubt))
    return launch


def _entry_script(words: list[str]) -> int | None:
    names = [unknown.known_part(word) for word in words]
    for i, name in enumerate(names):
        rest = " ".join(names[i + 1 :])
        if name.endswith(".py") and (
            re.search(r"--num.layers\b", rest) or (os.path.basename(name).startswith("pretrain") and "--" in rest)
        ):
            return i
    return None


def _ranks_per_node(launcher: list[str]) -> int | None:
    for word, following in zip(launcher, [*launcher[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == "--nproc-per-node":
            count = value if equals else following
            if not re.fullmatch(r"[1-9][0-9]*", count):
                raise InputError(f"give --ranks: {name} is not a number ({unknown.why(count) or count})")
            return int(count)
    return None


def read_job(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Job:
    """`arguments` are those of `reftrain train`: an optional launch file, then flags."""
    torchrun = under_torchrun(environment)
    has_file = bool(arguments) and not arguments[0].startswith("--")
    if has_file:
        shared = {name: value for name, value in environment.items() if not (torchrun and name in _PER_RANK)}
        launch = read_launch(Path(arguments[0]), shared)
    else:
        launch = Launch([], catalog.BUILT_IN.split())
    flags = Flags(launch.flags, arguments[has_file:])

    ranks = flags.get("ranks")
    if torchrun:
        world = int(environment["WORLD_SIZE"])
        if ranks not in (None, world):
            raise InputError(f"--ranks {ranks} disagrees with the {world} ranks that torchrun started")
        ranks = world
    spec = resolve(flags, ranks or _ranks_per_node(launch.launcher) or flags.get("expert-model-parallel-size", 1))
    record = flags.get("record")

    notes = []
    if not has_file:
        kept = (" ".join([f"--{flag.name}", *flag.values]) for flag in flags.inherited())
        notes.append(f"no launch file, so assuming: {' '.join(kept)}")
    if not flags.on("use-distributed-optimizer"):
        notes.append("the optimizer is sharded even without --use-distributed-optimizer")
    for word in launch.flags:
        if word and unknown.as_shell_sees(word) == "" and unknown.why(word):
            notes.append(f"read as empty: {unknown.why(word)}")
    for reason, names in flags.without_effect(inherited_too=has_file).items():
        notes.append(f"no effect ({reason}): {' '.join(f'--{name}' for name in names)}")
    return Job(spec, Path(record) if record else None, notes)
