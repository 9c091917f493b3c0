"""From a command line, with or without a launch script, to a spec and what the user should be told."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from reftrain.config import catalog, unknown
from reftrain.config.flags import Flags
from reftrain.config.resolve import resolve
from reftrain.config.shell import read_script
from reftrain.config.spec import Spec
from reftrain.errors import InputError

# torchrun sets these for each rank, and every rank must read the script alike.
_PER_RANK = {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE"}


@dataclass(frozen=True)
class Launch:
    launcher: list[str]  # the words before the entry script
    flags: list[str]
    notes: list[str]
    entry: str = ""
    exported: dict[str, str] = field(default_factory=dict)

    def option(self, wanted: str) -> str | None:
        for word, following in zip(self.launcher, [*self.launcher[1:], ""], strict=False):
            name, equals, value = word.partition("=")
            if name.replace("_", "-") == f"--{wanted}":
                return value if equals else following
        return None

    def count(self, name: str) -> int | None:
        """The launcher's --nproc-per-node or --nnodes."""
        if (value := self.option(name)) is None:
            return None
        if not re.fullmatch(r"[1-9][0-9]*", value):
            raise InputError(f"give --ranks: the script's --{name} is not a number ({unknown.why(value) or value})")
        return int(value)


@dataclass(frozen=True)
class Job:
    spec: Spec
    record: Path | None
    notes: list[str]
    # The suite's runs are audited from inside, and their records say which case they are.
    audited: bool = False
    with_oracle: bool = False
    labels: dict[str, str] = field(default_factory=dict)


def under_torchrun(environment: Mapping[str, str] = os.environ) -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys()


def read_launch(path: Path, environment: Mapping[str, str], script_arguments: Sequence[str] = ()) -> Launch:
    """Find the script's training command: the one that hands flags to a Python file."""
    script, found = read_script(path, script_arguments, environment), []
    for command in script.commands:
        if (entry := _entry_script(command.words)) is not None:
            before, (name, *flags) = command.words[:entry], command.words[entry:]
            found.append((command, Launch(before, flags, script.notes, name, command.exported)))
    if not found and script.exit:
        raise InputError(f"the script exits on {script.exit}, before any training command. Does it need arguments?")
    if not found:
        raise InputError(f"{path} has no training command, such as `torchrun pretrain_gpt.py --flags`")
    (first, launch), *others = found
    for command, other in others:
        if other.flags != launch.flags:
            if not (doubt := command.doubt or first.doubt):
                raise InputError(f"two different training commands: {first.place} and {command.place}")
            launch = replace(launch, flags=unknown.either(launch.flags, other.flags, doubt))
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


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    """The launch file with its own arguments, and the flags that follow."""
    positional = list(takewhile(lambda word: not word.startswith("--"), arguments))
    return positional, arguments[len(positional) :]


def read_job(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Job:
    """`arguments` are those of `reftrain train`: an optional launch file and its arguments, then flags."""
    torchrun = under_torchrun(environment)
    positional, command_line = split_arguments(arguments)
    if has_file := bool(positional):
        shared = {name: value for name, value in environment.items() if not (torchrun and name in _PER_RANK)}
        launch = read_launch(Path(positional[0]), shared, positional[1:])
    else:
        launch = Launch([], catalog.BUILT_IN.split(), [])
    flags = Flags(launch.flags, command_line)

    ranks = flags.get("ranks")
    if torchrun:
        world = int(environment["WORLD_SIZE"])
        if ranks not in (None, world):
            raise InputError(f"--ranks {ranks} disagrees with the {world} ranks that torchrun started")
        ranks = world
    spec = resolve(flags, ranks or launch.count("nproc-per-node") or flags.get("expert-model-parallel-size", 1))
    record = flags.get("record")

    notes = list(launch.notes)
    if not ranks and launch.option("nnodes") not in (None, "1"):
        notes.append(f"the script's --nnodes is not 1: running only one node's {spec.parallel.ranks} rank(s)")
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
