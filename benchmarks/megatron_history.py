"""Runs the emulated suite on Megatron just before and just after the fix of each of nineteen real bugs.

    python -m benchmarks.megatron_history CLONE FOLDER [BUG ...]

CLONE is a clone of Megatron-LM with its history, and is only read. The runs are kept in FOLDER, so the same command
judges them again without running them. In a tree with other bugs a check can flip by chance, or fail both times. So a
bug is caught if the check shows its own effect before the fix, and not after it.
The commits around 4609 import omegaconf, which must be installed.
"""

import io
import re
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import fetch, parser_for, verdict_of
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.releases.known import release_of, series
from reftrain.subjects.megatron.suite.subject import Megatron


@dataclass(frozen=True)
class Bug:
    name: str  # the number of its pull request, where it has one
    fix: str
    summary: str
    check: str  # one of the default suite's
    effect: str  # a regular expression for what that check says of this bug
    flags: str | None = None  # what it needs beyond the built-in scenario, as for --reftrain-flags


BUGS = (
    Bug(
        "c2c36f7",
        "c2c36f77cf",
        "clearing one bucket's staged weights wipes another's",
        "coherent-weights-quiet",
        "differs from",
    ),
    Bug(
        "2802",
        "33224ccb75",
        "staged weights are still in the gradient buffer at the first backward pass",
        "clean-buffers-quiet",
        "step 1.* held values",
    ),
    Bug(
        "3007",
        "a3ec4b02ed",
        "the copy back from the buffer ignores the padding between parameters",
        "coherent-weights-quiet",
        "differs from",
    ),
    Bug(
        "3461",
        "f91c4bb376",
        "with buffer reuse, weights that are not FP8 are held twice",
        "memory-gather-saving-scratch-on-overlap",
        "saves",
    ),
    Bug(
        "4562",
        "08bad7a48f",
        "an evaluation reads weights that are one step old",
        "coherent-weights-resume-on-flipped",
        "evaluation.* differs from",
    ),
    Bug(
        "4800",
        "5f791187ee",
        "without overlap, a second gather reads the cleared buffer",
        "coherent-weights-scratch-on",
        r"differs from .* 1\.0e\+00",
    ),
    Bug(
        "4982",
        "b80a85472e",
        "the chained optimizer defers its gather on the wrong setting",
        "coherent-weights-scratch-on",
        "differs from",
    ),
    Bug(
        "5067",
        "72171c0d53",
        "a logged attention statistic keeps each step's graph alive",
        "memory-growth-scratch-on",
        "grow",
    ),
    Bug(
        "5236",
        "0552f29307",
        "the gather that a save forces reads stale staged weights",
        "coherent-weights-scratch-on-overlap",
        "save.* differs from",
    ),
    Bug(
        "5487",
        "8d16c67295",
        "after an evaluation, the next step skips its gather and clean-up",
        "clean-buffers-resume-on-overlap",
        "step 5.* held values",
    ),
    Bug(
        "5916",
        "cd4afffa64",
        "with expert and tensor parallelism, the gradient norm leaves some experts out",
        "equivalent-gradients-moe-etp",
        "the gradient norm is",
    ),
    Bug(
        "4451",
        "866efa4993",
        "a load dequantizes every FP8 weight up front",
        "memory-gather-cost-resume-on",
        "the peak is in the load",
    ),
    Bug(
        "5047",
        "9ef8a2a420",
        "with a per-token loss, the router's loss gradients are too small by TP x CP",
        "equivalent-gradients-moe-per-token-loss",
        "tp-.*router.weight",
    ),
    Bug(
        "5798",
        "e3fe5508c9",
        "with a per-token loss, the sequence auxiliary loss carries 1 / microbatch size",
        "equivalent-gradients-moe-microbatch",
        "microbatch.per-token-loss.*router.weight",
    ),
    Bug(
        "5077",
        "32a03b77c5",
        "a fully reshardable save ignores the padding at a bucket's end",
        "equivalent-checkpoint-gpt",
        "load at step 2: exp_avg",
    ),
    Bug(
        "2237",
        "f6e0d425a5",
        "the auxiliary loss's gradient is too small by the context-parallel size",
        "equivalent-gradients-moe-cp",
        "with cp .*router.weight",
    ),
    Bug(
        "4593",
        "2b77d32b1e",
        "full recomputation in FP8 drops the gradients of MTP's inputs",
        "equivalent-gradients-deepseek-recompute-uniform",
        "the gradient of mtp",
    ),
    Bug(
        "4609",
        "b25a76e000",
        "Muon's gather leaves weights in the gradient buffer",
        "clean-buffers-scratch-off-overlap",
        "held values",
        "--optimizer muon",
    ),
    Bug(
        "2658",
        "2485495a89",
        "expert-parallel ranks resume on one rank's random state",
        "equivalent-resume-moe",
        "expert-parallel-rng",
    ),
)


def checked_out(clone: Path, commit: str, folder: Path) -> Path:
    if not folder.exists():
        archive = subprocess.check_output(["git", "-C", clone, "archive", commit, "megatron", ":(glob)*.py"])
        partial = folder.with_suffix(".partial")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial, filter="data")
        partial.rename(folder)
    return folder


def megatron_at(clone: Path, commit: str, flags: str | None, folder: Path) -> Megatron:
    source = checked_out(clone, commit, folder / "source")
    # These commits call themselves 0.19, but come before it, and cannot yet save with its Transformer Engine.
    is_early = series(fetch(source).version) == (0, 19)
    engine = release_of("0.18").transformer_engine if is_early else None
    return Megatron(folder / "runs", "cpu", Settings(megatron=str(source), flags=flags, transformer_engine=engine))


def shows(bug: Bug, commit: str, clone: Path, folder: Path) -> bool:
    """Prints the check's verdict."""
    megatron = megatron_at(clone, commit, bug.flags, folder)
    (check,) = (check for check in megatron.all_checks if str(check) == bug.check)
    verdict = verdict_of(megatron, check)
    effects = [detail for detail in verdict.details if verdict.outcome == "failed" and re.search(bug.effect, detail)]
    first = [*effects, *verdict.details, ""][0].partition("\n")[0]
    print(f"  {folder.name}: {verdict.outcome}{' with its effect' * bool(effects)}: {first}", flush=True)
    return bool(effects)


def is_caught(bug: Bug, clone: Path, folder: Path) -> bool:
    print(f"\n{bug.name}: {bug.summary} ({bug.check})", flush=True)
    before = shows(bug, f"{bug.fix}^", clone, folder / bug.name / "before")
    return before and not shows(bug, bug.fix, clone, folder / bug.name / "after")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("clone", type=Path, metavar="CLONE")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("bugs", nargs="*", metavar="BUG", help=f"some of {', '.join(bug.name for bug in BUGS)}")
    options = parser.parse_args()
    unknown = set(options.bugs) - {bug.name for bug in BUGS}
    if unknown:
        parser.error(f"there is no bug {min(unknown)}")

    chosen = [bug for bug in BUGS if bug.name in options.bugs or not options.bugs]
    caught = [bug.name for bug in chosen if is_caught(bug, options.clone, options.folder.resolve())]
    print(f"\ncaught {len(caught)} of {len(chosen)}: {', '.join(caught)}")


if __name__ == "__main__":
    main()
