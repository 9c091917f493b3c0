"""One job of Megatron, emulated and on a real Hopper GPU.

    python -m benchmarks.emulated_against_real FOLDER MEGATRON [--recipe RECIPE] [--transformer-engine SOURCE]

It prints one run's losses step by step, and its bytes phase by phase. The run is in bf16, unless a recipe is given.
Then every check of values judges both sides too, and the exit status is 1 if any verdicts differ.

Give the emulator the release of Transformer Engine that is installed. The real run's bytes at rest include the
libraries' workspaces, which the suite's emulated runs shrink.
The runs are kept in FOLDER, so `--only gpu` can make the real ones on another machine.
"""

import re
import shlex
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.common import parser_for, print_table, verdict_of
from reftrain.checks.cases import Case
from reftrain.checks.verdict import Verdict
from reftrain.config.arms import Arm
from reftrain.record.model import Record
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.suite.cases import STEPS
from reftrain.subjects.megatron.suite.ranks import write_suite_corpus
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.scenarios import MEGATRON

COMMON = "--global-batch-size 4 --no-gradient-accumulation-fusion --without moe-permute-fusion"
IN_BF16 = """--hidden-size 256 --kv-channels 64 --ffn-hidden-size 256 --moe-ffn-hidden-size 512 --seq-length 256
    --without deterministic-mode --fp8-recipe blockwise"""
# A weight has several of blockwise scaling's tiles, and the last is cut short.
IN_FP8 = "--hidden-size 160 --moe-ffn-hidden-size 96"
# Weights are drawn on the host, so both sides start alike. With gather they cannot be.
SAME_START = Case("same-start", Arm("off", overlap=True), STEPS, ("--use-cpu-initialization",), saves=True)


def print_runs(real: Record, emulated: Record) -> None:
    print(real.environment, emulated.environment, sep="\n")
    for theirs, ours in zip(real.steps, emulated.steps, strict=True):
        loss_error, norm_error = ours.lm_loss / theirs.lm_loss - 1, ours.grad_norm / theirs.grad_norm - 1
        print(
            f"step {ours.iteration}: loss {theirs.lm_loss:.6f} real, {loss_error:+.1e} emulated; norm {norm_error:+.1e}"
        )
    print(f"{'MiB on rank 0':22}{'at rest: real':>14}{'emulated':>10}{'peak above rest: real':>24}{'emulated':>10}")
    for pair in zip(real.ranks[0].phases, emulated.ranks[0].phases, strict=True):
        rests = [phase.resting_bytes / 2**20 for phase in pair]
        spikes = [(phase.peak_bytes - phase.resting_bytes) / 2**20 for phase in pair]
        print(f"{pair[0]!s:22}{rests[0]:14.3f}{rests[1]:10.3f}{spikes[0]:24.3f}{spikes[1]:10.3f}")


def verdicts_of(megatron: Megatron, pattern: str) -> dict[str, Verdict]:
    verdicts = {}
    for check in megatron.all_checks:
        if check.kind != "Memory" and re.search(pattern, str(check)) and not megatron.why_impossible(check):
            verdicts[str(check)] = verdict_of(megatron, check)
            print(f"{megatron.tier}: {check} {verdicts[str(check)].outcome}", file=sys.stderr, flush=True)
    return verdicts


def have_the_same_outcomes(real: dict[str, Verdict], emulated: dict[str, Verdict]) -> bool:
    """Prints those that do not pass on both sides."""
    rows = [["Check", "Real", "Size", "Emulated", "Size"]]
    alike: Counter[str] = Counter()
    for name in real | emulated:
        pair = [side.get(name, Verdict("skipped", ["it is not planned"])) for side in (real, emulated)]
        alike[pair[0].outcome] += pair[0].outcome == pair[1].outcome
        if not all(verdict.passed for verdict in pair):
            rows.append(
                [name, *(cell for one in pair for cell in (one.outcome, f"{one.size:.2g}" if one.size else ""))]
            )
    print_table(rows, labels=5)
    print(f"{alike.total()} of {len(real | emulated)} checks have the same outcome: {dict(+alike)}")
    return alike.total() == len(real | emulated)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("megatron", metavar="MEGATRON")
    parser.add_argument("--recipe", choices=("blockwise", "tensorwise", "delayed"))
    parser.add_argument("--transformer-engine")
    parser.add_argument("--flags", default="", help="more flags for the job")
    parser.add_argument("--checks", default="", metavar="PATTERN", help="only checks with this in their id")
    parser.add_argument("--only", choices=("gpu", "cpu"), help="make one side's runs, and compare nothing")
    parser.add_argument("--runs-per-gpu", type=int)
    options = parser.parse_args()
    own = f"{IN_FP8} --fp8-recipe {options.recipe}" if options.recipe else IN_BF16
    corpus = options.folder.resolve() / "corpus"
    corpus.parent.mkdir(parents=True, exist_ok=True)
    write_suite_corpus(corpus)
    flags = f"{COMMON} --data-path {shlex.quote(str(corpus))} {own} {options.flags}"
    real = Settings(launch=MEGATRON, flags=flags, megatron=options.megatron, runs_per_gpu=options.runs_per_gpu)
    sides = {"gpu": real, "cpu": replace(real, transformer_engine=options.transformer_engine)}

    records, verdicts = [], []
    for tier in [options.only] if options.only else sides:
        megatron = Megatron(options.folder.resolve() / tier, tier, sides[tier])
        megatron.cases[SAME_START.name] = SAME_START if options.recipe else replace(SAME_START, precision="bf16")
        records.append(megatron[SAME_START.name])
        verdicts.append(verdicts_of(megatron, options.checks) if options.recipe else {})
    if options.only:
        return 0
    print_runs(*records)
    return 0 if not options.recipe or have_the_same_outcomes(*verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
