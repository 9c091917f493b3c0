"""Tries every GPT launch file of a Megatron-LM checkout: its example scripts and its functional tests' YAML.

    python benchmarks/megatron_launch_files.py MEGATRON_CHECKOUT [--list]

A file is read if all its flags are found. It resolves if they make a spec, for `train` or for `explain` of Megatron.
Each gets what its user would have to bring, and no more: paths, and the size of a tokenizer that is not in the
checkout. No flag is removed. `--list` also prints each file's reasons.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path

from reftrain.config.flags import Flags
from reftrain.errors import InputError
from reftrain.report.text import aligned
from reftrain.subjects.megatron.estimate.memory_flags import memory_flags
from reftrain.subjects.megatron.estimate.spec import resolve_megatron
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.releases.known import release_of
from reftrain.subjects.reference.job import read_job

PATHS = "DATA_PATH DATA_BLEND DATA_CACHE_PATH CHECKPOINT_SAVE_PATH CHECKPOINT_LOAD_PATH TENSORBOARD_PATH OUTPUT_PATH"
ENVIRONMENT = dict.fromkeys(PATHS.split(), "given") | {"REPEAT": "1"}
VOCABULARY = ["--vocab-size", "50257"]
ARGUMENTS = {"modelopt": ["Qwen/Qwen3-8B"]}  # by folder: this script must be told a model
MOST_REASONS = 6


def scripts(checkout: Path) -> Iterator[Path]:
    for path in sorted(checkout.glob("examples/**/*.sh")):
        if re.search(r"(pretrain|finetune)_gpt\.py|/SBATCH\.sh", path.read_text()):
            yield path


def configurations(checkout: Path) -> Iterator[Path]:
    """Those that train, with Megatron's own flags. The rest serve a model, or are NeMo's."""
    for family in ("gpt", "moe", "mixtral"):
        for path in sorted(checkout.glob(f"tests/functional_tests/test_cases/{family}/*/model_config.yaml")):
            if "inference" not in path.parent.name and not re.search(r"(?m)^MODE: (inference|rl)", path.read_text()):
                yield path


def arguments(path: Path) -> list[str]:
    return ARGUMENTS.get(path.parent.name, [])


def read(path: Path) -> None:
    Flags(read_launch(path, ENVIRONMENT, arguments(path)).flags, [], refusal=None)


def for_train(path: Path) -> None:
    read_job([str(path), *arguments(path), *VOCABULARY], ENVIRONMENT)


def for_explain(path: Path) -> None:
    launch = read_launch(path, ENVIRONMENT, arguments(path))
    resolve_megatron(memory_flags(launch, VOCABULARY)[0], release_of("0.20"), launch.ranks() or 8)


def refusal(attempt: Callable[[Path], None], path: Path) -> str | None:
    try:
        with chdir(path.parent):
            attempt(path)
    except InputError as error:
        return str(error)
    return None


def reasons(message: str) -> list[str]:
    """Each refused flag is a reason. Other messages lose their paths and numbers, so that they can be counted."""
    if re.search("not supported:|not modelled,", message):
        return re.findall(r"(?<=[:,] )--[\w-]+", message)
    return [re.sub(r"\S*/\S+|\b\d+\b", "_", message)[:100]]


def main(checkout: Path, listed: bool) -> None:
    kinds = {"Example scripts": list(scripts(checkout)), "Functional tests": list(configurations(checkout))}
    if not any(kinds.values()):
        sys.exit(f"no GPT launch files under {checkout}")
    stages = {"Read": read, "Resolve for train": for_train, "Resolve for explain": for_explain}
    rows, counted = [["", "Files", *stages]], {stage: Counter[str]() for stage in stages}
    for kind, paths in kinds.items():
        passed = Counter[str]()
        for path in paths:
            for stage, attempt in stages.items():
                if (message := refusal(attempt, path)) is None:
                    passed[stage] += 1
                    continue
                counted[stage].update(reasons(message))
                if listed:
                    print(f"{path.relative_to(checkout)}: {stage}: {message}")
                if attempt is read:
                    break
        rows.append([kind, str(len(paths)), *(str(passed[stage]) for stage in stages)])
    print("\n".join(aligned(rows, labels=1)))
    for stage, found in counted.items():
        print(f"\n{stage}, commonest refusals:")
        for reason, count in found.most_common(None if listed else MOST_REASONS):
            print(f"  {count:4} {reason}")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--list"]):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), listed=bool(sys.argv[2:]))
