"""A bash script's training command: the one that hands flags to a Python file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile, pairwise
from pathlib import Path

from reftrain.config import unknown
from reftrain.config.launch_files.command import LOAD_FIX_FILE, SLURM_SHORT, Launch
from reftrain.config.launch_files.shell import Command, read_script
from reftrain.errors import InputError

INSTEAD = (
    "Give the job's log instead, where Megatron prints its arguments; or Megatron's flags themselves; "
    "or write `reftrain explain` in place of `torchrun` in the script that starts it"
)
_MOST_COMMANDS = 50
_SWIFT_COMMANDS = ("pt", "sft", "rlhf")


def read_shell_launch(path: Path, text: str, environment: Mapping[str, str], arguments: Sequence[str]) -> Launch:
    # Inside a job, what Slurm gave it counts, since sbatch's command line overrides the script.
    environment = slurm_variables(text) | dict(environment)
    script, found = read_script(path, text, arguments, environment), []
    for command in script.commands:
        if (entry := entry_position(command.words)) is not None:
            before, (name, *flags) = command.words[:entry], command.words[entry:]
            # A program chosen under an unknown condition arrives as one doubted word for each branch.
            flags = list(dropwhile(lambda word: unknown.why(word) and _is_python(word), flags))
            _refuse_broken_continuation(command, flags)
            launch = Launch(before, flags, script.notes, name, command.exported, environment.get("SLURM_NTASKS"))
            found.append((command, launch))
    if not found and script.exit:
        raise InputError(f"the script exits on {script.exit}, before any training command. Does it need arguments?")
    if not found and any(_is_swift(command.words) for command in script.commands):
        raise InputError(
            f"{path} runs ms-swift, which takes the model's sizes from its Hugging Face configuration. "
            "Give the job's log instead: Megatron prints its arguments there"
        )
    lists = {name: words for name, words in script.variables.items() if "--num-layers" in words and name != "@"}
    if not found and not script.commands and len(lists) == 1:
        ((name, flags),) = lists.items()
        return Launch(
            [], flags, [*script.notes, f"{path} runs nothing, so its ${name} is taken for the flags"], "pretrain_gpt.py"
        )
    if not found:
        for command in script.commands:
            if any(map(_is_python, command.words)):
                _refuse_broken_continuation(command, command.words)
        causes = [*filter(None, (_hidden_flags(command.words) for command in script.commands)), *script.notes]
        cause = f": {causes[0]}" if causes else ""
        raise InputError(
            f"{path} has no training command, such as `torchrun pretrain_gpt.py --flags`{cause}. {INSTEAD}"
        )
    (first, launch), *others = found
    seen = {tuple(launch.flags)}
    for command, other in others:
        if tuple(other.flags) not in seen:
            seen.add(tuple(other.flags))
            if len(seen) > _MOST_COMMANDS:
                raise InputError(f"{path} may run over {_MOST_COMMANDS} different training commands; give one job's")
            if not (doubt := command.doubt or first.doubt):
                raise InputError(f"two different training commands: {first.place} and {command.place}")
            launch = replace(launch, flags=unknown.either(launch.flags, other.flags, doubt))
    return launch


def _refuse_broken_continuation(command: Command, words: Sequence[str]) -> None:
    if words and words[-1].isspace():
        raise InputError(f"{command.end}: a blank follows the `\\`, so in bash the command ends there")


def _is_swift(words: Sequence[str]) -> bool:
    programs = [os.path.basename(word) for word in words]
    return any(pair[0] in ("megatron", "swift") and pair[1] in _SWIFT_COMMANDS for pair in pairwise(programs))


def _is_python(word: str) -> bool:
    return unknown.known_part(word).endswith(".py")


def _hidden_flags(words: list[str]) -> str | None:
    """Why a command that runs a Python file has no flags to be seen."""
    after = list(dropwhile(lambda word: not _is_python(word), words))[1:]
    return unknown.why("".join(after))


def entry_position(words: list[str]) -> int | None:
    names = [unknown.known_part(word) for word in words]
    for i, name in enumerate(names):
        rest = " ".join(names[i + 1 :])
        if os.path.basename(name) == LOAD_FIX_FILE:
            continue
        if name.endswith(".py") and (
            re.search(r"--num.layers\b", rest) or (os.path.basename(name).startswith("pretrain") and "--" in rest)
        ):
            return i
    return None


def _directive(text: str, name: str) -> int | None:
    short = f"|{SLURM_SHORT[name]} *" if name in SLURM_SHORT else ""
    found = re.findall(rf"^#SBATCH\b[^#\n]*? (?:--{name}[= ]+{short})([1-9]\d{{0,8}})(?!\S)", text, re.MULTILINE)
    return int(found[-1]) if found else None


def slurm_variables(text: str) -> dict[str, str]:
    """Those that Slurm would give a script, as far as its #SBATCH lines say."""
    nodes, per_node = _directive(text, "nodes"), _directive(text, "ntasks-per-node")
    tasks = _directive(text, "ntasks") or (per_node and per_node * (nodes or 1))
    counts = {
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_NTASKS_PER_NODE": per_node,
        "SLURM_GPUS_PER_NODE": _directive(text, "gpus-per-node"),
    }
    return {name: str(count) for name, count in counts.items() if count}
