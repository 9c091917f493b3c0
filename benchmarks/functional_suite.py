"""Shrinks each GPT and MoE training test of Megatron's own functional suite, and asks for a verdict on it, emulated.

    python -m benchmarks.functional_suite MEGATRON_CHECKOUT FOLDER [PATTERN...]

A test with FP8 runs three steps with gather off and on, for Run, Coherent and Pair. Any other is compared with its
plainest form, with all its settings at once. No test gets a flag of its own. Equal jobs are run once, and the runs are
kept in FOLDER, so the same command goes on where it stopped. Read each failure: the fault may be reftrain's.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from benchmarks.common import fetch, is_training_test, parser_for, ranks_of_test
from reftrain.checks.cases import Case
from reftrain.checks.equality import same_bits
from reftrain.checks.soundness import is_sound
from reftrain.checks.variants import Variant, variant_of
from reftrain.checks.verdict import Verdict
from reftrain.checks.weights import weights_are_current
from reftrain.config.arms import Arm
from reftrain.errors import InputError, RunError
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.rank.hooks import Listener
from reftrain.subjects.megatron.releases.sources import python_path, transformer_engine_source
from reftrain.subjects.megatron.suite.comparisons import MegatronComparisons
from reftrain.subjects.megatron.suite.ranks import Ranks
from reftrain.subjects.megatron.suite.subject import Megatron

STEPS = 3
# Neither kind of run saves or loads, so jobs that differ only in these count as equal.
OF_CHECKPOINTS = re.compile(
    r"use-checkpoint-opt-param-scheduler|use-persistent-ckpt-worker|verify-integrity|dist-ckpt-.*"
    r"|(no-)?ckpt-(fully-parallel-(load|save)|assume-constant-structure)"
)
# Any other variable is given to each run, and needs no fork server of its own.
OF_THE_SERVER = re.compile(r"NVTE_(?!ALLOW_NONDETERMINISTIC_ALGO).*|CUDA_DEVICE_MAX_CONNECTIONS")


def of_the_server(job: Job) -> dict[str, str]:
    return {name: value for name, value in job.environment.items() if OF_THE_SERVER.fullmatch(name)}


def folder_name(job: Job) -> str:
    flags = sorted(job.flags.words_of(name) for name in job.flags.names() if not OF_CHECKPOINTS.fullmatch(name))
    return hashlib.sha256(repr([flags, sorted(job.environment.items())]).encode()).hexdigest()[:12]


class SharedRanks(Ranks):
    def run(
        self,
        job: Job,
        listeners: Sequence[Callable[[Path], Listener]],
        folder: Path,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        own = dict(job.environment.items() - of_the_server(job).items())
        super().run(job, listeners, folder, own | dict(variables or {}))


class SharedComparisons(MegatronComparisons):
    def name_of(self, variant: Variant) -> str:
        return folder_name(self.job_of(variant))


def training_tests(checkout: Path, patterns: Sequence[str]) -> Iterator[Path]:
    for kind in ("gpt", "moe"):
        for config in sorted(checkout.glob(f"tests/functional_tests/test_cases/{kind}/*/model_config.yaml")):
            is_chosen = any(fnmatch(f"{kind}/{config.parent.name}", pattern) for pattern in patterns)
            if is_chosen and is_training_test(config):
                yield config


def subject_of(checkout: Path, config: Path, folder: Path) -> Megatron:
    ranks = (
        None if "GPUS_PER_NODE" in config.read_text() else ranks_of_test(checkout, config.parent.name, "h100", "gb200")
    )
    return Megatron(folder, "cpu", Settings(megatron=str(checkout), launch=config, ranks=ranks))


def has_fp8(config: Path) -> bool:
    return bool(re.search(r"(?m)^ *--fp[84]-format", config.read_text()))


def gather_off_and_on(subject: Megatron, overlap: bool) -> Verdict:
    records, verdicts = [], []
    for arm in (Arm("off", overlap), Arm(subject.job.gather, overlap)):
        case = Case(str(arm), arm, STEPS, ("--exit-interval", str(STEPS), "--eval-iters", "0"))
        name = folder_name(subject.scenario.job_of(case))
        records.append(subject.runs.once(name, partial(subject.make, case)))
        verdicts += [is_sound(records[-1], arm=arm), weights_are_current(records[-1])]
    return next((verdict for verdict in verdicts if not verdict.passed), None) or same_bits(*records)


def against_plainest(subject: Megatron, ranks: Ranks, folder: Path) -> Verdict:
    comparisons = SharedComparisons(folder, subject.scenario, ranks, thorough=False, against=False)
    whole = variant_of("script", comparisons.models["script"])
    verdict = comparisons.compare(whole)
    return verdict if verdict.passed else comparisons.second_opinion(whole, verdict)


def reported(config: Path, verdict: Verdict) -> str:
    outcome = verdict.outcome if verdict.outcome in ("passed", "failed") else "no verdict"
    why = "" if verdict.passed else f": {verdict.details[0].splitlines()[0]}"
    print(f"{outcome:10} {config.parent.name}{why}", flush=True)
    return outcome


def judge_all(checkout: Path, configs: Sequence[Path], folder: Path) -> list[str]:
    """These share a fork server, which ends with the process."""
    megatron, subjects = fetch(checkout), [subject_of(checkout, config, folder) for config in configs]
    folders = python_path(megatron, transformer_engine_source(None, megatron, print), print, async_save=True)
    first = subjects[0].scenario
    ranks = SharedRanks(folder, folders, of_the_server(first.job), Settings(), [], emulated_gpu=first.emulated_gpu)
    outcomes = []
    for config, subject in zip(configs, subjects, strict=True):
        try:
            if has_fp8(config):
                verdict = gather_off_and_on(subject, subject.job.flags.has("overlap-param-gather"))
            else:
                verdict = against_plainest(subject, ranks, folder)
        except (InputError, RunError) as error:
            verdict = Verdict("no verdict", [str(error)])
        outcomes.append(reported(config, verdict))
    return outcomes


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("checkout", type=Path, metavar="MEGATRON_CHECKOUT")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN", help="such as 'moe/*_ep8*'")
    options = parser.parse_args()
    checkout, folder = options.checkout.resolve(), options.folder.resolve()

    outcomes: Counter[str] = Counter()
    by_server = defaultdict(list)
    for config in training_tests(checkout, options.patterns):
        try:
            job = subject_of(checkout, config, folder).job
        except (InputError, RunError) as error:
            outcomes[reported(config, Verdict("no verdict", [str(error)]))] += 1
        else:
            by_server[config if has_fp8(config) else frozenset(of_the_server(job).items())].append(config)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
        for configs in by_server.values():
            outcomes.update(process.submit(judge_all, checkout, configs, folder).result())
    if not outcomes:
        parser.error("no training test matches")
    judged, total = outcomes["passed"] + outcomes["failed"], outcomes.total()
    print(f"\n{judged} of {total} have a verdict ({judged / total:.0%}), and {outcomes['failed']} fail")


if __name__ == "__main__":
    main()
