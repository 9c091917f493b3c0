"""Times whole steps of the one-GPU slice, for the reference trainer, transformers and Megatron, in one run.

    python -m benchmarks.speed [VARIANT ...] [--steps N] [--profile] [--flags="Megatron flags"]

Needs a GPU with 60 GiB. `peer` needs transformers, and `megatron` Transformer Engine.
docs/measurements.md has the figures.
"""

import shlex
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import parser_for, print_table
from benchmarks.speed import floor, megatron, ours, peer
from benchmarks.speed.clock import WARM_UP
from benchmarks.speed.process import in_a_fresh_process
from reftrain.config.flags import without
from reftrain.config.spec import Spec
from reftrain.subjects.reference.job import read_job
from reftrain.subjects.scenarios import GB200
from reftrain.trainer.data.corpus import write_corpus

# What one of the GB200 job's four ranks does.
SLICE = [
    *without("moe-router-num-groups", "moe-router-group-topk"),
    *shlex.split("--ranks 1 --num-experts 16 --expert-model-parallel-size 1 --global-batch-size 1"),
]
REUSE = "reuse-grad-buf-for-mxfp8-param-ag"
BF16 = without(REUSE, "fp8-param-gather", "fp8-format", "fp8-recipe", "moe-router-padding-for-fp8")
ARMS = {
    "peer": BF16,
    "megatron": [*BF16, "--moe-router-fusion"],
    "bf16": BF16,
    "mxfp8-off": without(REUSE, "fp8-param-gather"),
    "mxfp8-gather": without(REUSE),
    "mxfp8-reuse": [],
    "bf16-deterministic": [*BF16, "--deterministic-mode"],
    "mxfp8-gather-deterministic": [*without(REUSE), "--deterministic-mode"],
}
TARGETS = [
    ("bf16", "peer", 0.49),
    ("mxfp8-gather", "peer", 0.55),
    ("mxfp8-gather", "mxfp8-off", 1.02),
    ("mxfp8-reuse", "peer", 0.70),
    ("mxfp8-reuse", "mxfp8-off", 1.02),
    ("bf16-deterministic", "bf16", 1.15),
    ("mxfp8-gather-deterministic", "mxfp8-gather", 1.15),
]
MOST_MIB, LEAST_OF_COPY = 42_700, 0.9


def _spec_on_random_tokens(flags: list[str], steps: int, folder: Path) -> Spec:
    data = [*without("mock-data"), "--data-path", str(folder / "random"), "--split", "1,0,0"]
    schedule = ["--train-samples", "1000", "--eval-iters", "0"]
    spec = read_job([str(GB200), *SLICE, *data, *schedule, "--device", "cuda", *flags], environment={}).spec
    tokens = np.random.default_rng(0).integers(spec.data.tokens, size=(2 * steps, spec.data.seq_length))
    write_corpus(str(folder / "random"), tokens, spec.data.tokens)
    return replace(spec, exit_interval=steps)


def _report(results: dict[str, Any], machine: dict[str, Any], floor_ms: float) -> None:
    medians = {arm: statistics.median(result["ms"]) for arm, result in results.items()}
    rows = [["Arm", "Median ms", "Fastest", "Slowest", "x floor", "Peak MiB", "Last loss"]]
    for arm, result in results.items():
        times = (f"{ms:.1f}" for ms in (medians[arm], min(result["ms"]), max(result["ms"])))
        rows.append([arm, *times, f"{medians[arm] / floor_ms:.2f}", f"{result['mib']:,.0f}", f"{result['loss']:.3f}"])
    print_table(rows, labels=1)

    def judge(met: bool, text: str) -> None:
        print(f"{'met   ' if met else 'MISSED'} {text}")

    for arm, other, most in TARGETS:
        if arm in medians and other in medians:
            judge((ratio := medians[arm] / medians[other]) <= most, f"{arm} / {other}: {ratio:.3f}, at most {most}")
    for arm in sorted(results.keys() & {"mxfp8-gather", "mxfp8-reuse"}):
        judge((mib := results[arm]["mib"]) <= MOST_MIB, f"{arm} peak: {mib:,.0f} MiB, at most {MOST_MIB:,}")
    share = machine["quantize"] / machine["copy"]
    judge(share >= LEAST_OF_COPY, f"quantizing / copy bandwidth: {share:.3f}, at least {LEAST_OF_COPY}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("arms", nargs="*", metavar="VARIANT", help=f"of {', '.join(ARMS)} (default: all)")
    parser.add_argument("--steps", type=int, default=20, help=f"timed, after {WARM_UP} that are not")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one more step")
    parser.add_argument("--flags", type=shlex.split, default=[], help="to change the model or the backend")
    options = parser.parse_args()
    if unknown := [arm for arm in options.arms if arm not in ARMS]:
        parser.error(f"there is no arm {unknown[0]}")

    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), {}
        machine = in_a_fresh_process(floor.measure_machine, folder)
        for arm in options.arms or ARMS:
            steps = WARM_UP + options.steps + options.profile
            flags = [*ARMS[arm], *options.flags]
            if arm == "megatron":
                results[arm] = megatron.measure([str(GB200), *SLICE, *flags], options.steps, folder)
            else:
                spec = _spec_on_random_tokens(flags, steps, folder)
                measure = partial((peer if arm == "peer" else ours).measure, spec, options.steps)
                results[arm] = in_a_fresh_process(measure, folder)
            if options.profile:
                print(arm, *results[arm]["profile"], "", sep="\n", flush=True)
        spec = _spec_on_random_tokens(options.flags, steps, folder)
    print(floor.described(spec, machine))
    _report(results, machine, sum(floor.milliseconds(spec, machine)))


if __name__ == "__main__":
    main()
