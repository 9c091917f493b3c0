"""From a command line, with or without a launch file, to a spec and what the user should be told."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reftrain.config import unknown
from reftrain.config.launch_files.command import Launch
from reftrain.config.resolve import NO_EFFECT, resolve, trainer_flags
from reftrain.config.spec import Spec
from reftrain.errors import InputError
from reftrain.subjects.megatron.job.launch import read_launch, split_arguments

# torchrun sets these for each rank, and every rank must read the script alike.
_PER_RANK = {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE"}
_MOST_LOCAL_RANKS = 128
# Stands in for a launch file. It holds only what Megatron has no usable default for.
BUILT_IN = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --num-experts 8 --seq-length 64
    --micro-batch-size 2 --train-iters 100 --lr 3e-3 --eval-iters 2 --log-interval 10
    --mock-data --split 90,5,5 --tokenizer-type NullTokenizer --vocab-size 255
    --fp8-recipe mxfp8 --use-distributed-optimizer
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --normalization RMSNorm
    --position-embedding-type rope --attention-dropout 0 --hidden-dropout 0
"""


@dataclass(frozen=True)
class Job:
    spec: Spec
    record: Path | None
    notes: list[str]
    # The suite's runs are audited from inside, and their records say which case they are.
    audited: bool = False
    with_oracle: bool = False
    watches_host: bool = False
    labels: dict[str, str] = field(default_factory=dict)


def under_torchrun(environment: Mapping[str, str] = os.environ) -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys()


def read_job(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Job:
    """`arguments` are those of `reftrain train`: an optional launch file and its arguments, then flags."""
    torchrun = under_torchrun(environment)
    positional, command_line = split_arguments(arguments)
    if has_file := bool(positional):
        shared = {name: value for name, value in environment.items() if not (torchrun and name in _PER_RANK)}
        launch = read_launch(Path(positional[0]), shared, positional[1:])
    else:
        launch = Launch([], BUILT_IN.split(), [])
    flags = trainer_flags(launch.flags, command_line)

    ranks = flags.get("ranks")
    if torchrun:
        world = int(environment["WORLD_SIZE"])
        if ranks not in (None, world):
            raise InputError(f"--ranks {ranks} disagrees with the {world} ranks that torchrun started")
        ranks = world
    count = ranks or launch.count("nproc-per-node") or flags.value("expert-model-parallel-size")
    if count > _MOST_LOCAL_RANKS and not torchrun:
        raise InputError(
            f"{count:,} ranks are above the {_MOST_LOCAL_RANKS} that reftrain starts on one machine: "
            "give a smaller --ranks, or use torchrun"
        )
    spec = resolve(flags, count)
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
    for reason, names in flags.without_effect(NO_EFFECT, inherited_too=has_file).items():
        notes.append(f"no effect ({reason}): {' '.join(f'--{name}' for name in names)}")
    return Job(spec, Path(record) if record else None, notes)
