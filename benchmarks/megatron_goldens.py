"""Compares the predicted bytes at rest with those in Megatron's own functional-test golden files.

    python -m benchmarks.megatron_goldens MEGATRON_CHECKOUT 0.14|0.20

Takes every GPT and MoE case that has an H100 golden file and uses only modelled flags. A case has 8 ranks
unless it says otherwise. The golden figure is the last rank's `mem-allocated-bytes` at the last step.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

import yaml

from benchmarks.common import golden_bytes, golden_files, parser_for, print_table
from reftrain.config.flags import Flags
from reftrain.config.launch_files.command import Launch
from reftrain.errors import InputError
from reftrain.record.model import mib
from reftrain.subjects.megatron.estimate.formulas import predict_stage
from reftrain.subjects.megatron.estimate.spec import memory_flags, resolve_megatron
from reftrain.subjects.megatron.releases.known import Release, release_of

RANKS = 8
GPT2_VOCABULARY = ["--vocab-size", "50257"]  # the cases name a vocabulary file that is not in the checkout
# These shape only the load, which the golden files do not show.
LOAD_ONLY = (
    "ckpt-format",
    "no-ckpt-fully-parallel-save",
    "ckpt-fully-parallel-load",
    "dist-ckpt-optim-fully-reshardable",
)


def flags_of(config: dict[str, Any]) -> Flags:
    words = []
    for flag, value in config["MODEL_ARGS"].items():
        if value is not False and flag.removeprefix("--") not in LOAD_ONLY:
            words += [flag] if value is True else [flag, str(value)]
    return memory_flags(Launch([], words, [], "pretrain_gpt.py"), GPT2_VOCABULARY if "--vocab-file" in words else [])[0]


def compare(golden: Path, version: Release) -> tuple[int, int] | None:
    """The predicted and the recorded bytes."""
    recorded = list(golden_bytes(golden, "mem-allocated-bytes").values())
    try:
        config = yaml.safe_load(golden.with_name("model_config.yaml").read_text())
        flags, overrides = flags_of(config), config.get("MODEL_ENV_VARS", {}).get("MODEL_ARGS", {})
        spec = resolve_megatron(flags, version, overrides.get("GPUS_PER_NODE", RANKS))
    except InputError:
        return None
    *_, last = predict_stage(spec, len(spec.stages) - 1, flags.on("fp8-param-gather"))
    return (sum(last.resting.values()) + last.dummy_gradients, recorded[-1]) if recorded else None


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("checkout", type=Path, metavar="MEGATRON_CHECKOUT")
    parser.add_argument("release", choices=["0.14", "0.20"])
    options = parser.parse_args()
    files, version = golden_files(options.checkout, "h100"), release_of(options.release)
    found = {path.parent.name: pair for path in files if (pair := compare(path, version))}
    if not found:
        sys.exit(f"no golden files that can be predicted in {options.checkout}")
    rows = [["Case", "Predicted MiB", "Golden MiB", "Not predicted", "Error"]]
    for name, (predicted, golden) in found.items():
        rows.append(
            [
                name,
                *(mib(size, 1) for size in (predicted, golden, golden - predicted)),
                f"{predicted / golden - 1:+.1%}",
            ]
        )
    print_table(rows, labels=1)
    gaps = [golden - predicted for predicted, golden in found.values()]
    errors = [predicted / golden - 1 for predicted, golden in found.values()]
    print(f"\n{len(found)} of {len(files)} files. Least, median and most:")
    for label, values, show in (
        ("MiB not predicted", gaps, lambda size: mib(size, 1)),
        ("error", errors, "{:+.1%}".format),
    ):
        print(f"  {label}: {', '.join(show(pick(values)) for pick in (min, statistics.median, max))}")


if __name__ == "__main__":
    main()
