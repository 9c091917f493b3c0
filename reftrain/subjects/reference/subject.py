"""The reference trainer's runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from reftrain.checks.cases import Case
from reftrain.checks.oracle import too_large_for_oracle
from reftrain.checks.plan import Check
from reftrain.config.arms import Arm
from reftrain.config.spec import Spec
from reftrain.record.model import Record
from reftrain.runner.leases import lease, visible_gpus
from reftrain.runner.platforms import device_of
from reftrain.runner.ranks import RankMain, run_ranks
from reftrain.runner.runs import Runs
from reftrain.runner.settings import Settings, Tier
from reftrain.runner.subject import Subject
from reftrain.subjects.reference.capacity import check_free_gpu_memory
from reftrain.subjects.reference.cases import RESUME_AT
from reftrain.subjects.reference.comparisons import ReferenceComparisons
from reftrain.subjects.reference.job import Job, read_job
from reftrain.subjects.reference.records import with_expectations
from reftrain.subjects.reference.scenario import scenario_of
from reftrain.subjects.reference.start import prepare
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.data.corpus import builtin_corpus, write_corpus

if TYPE_CHECKING:
    from reftrain.trainer.events import Listener

# Each is called inside every rank.
Observers = Sequence[Callable[[], "Listener"]]


class ReferenceRuns(Runs):
    def __init__(self, root: Path, timeout: float = 600, runs_per_gpu: int = 1) -> None:
        """`timeout` is in seconds without progress."""
        super().__init__(root, with_expectations)
        self._timeout, self._runs_per_gpu = timeout, runs_per_gpu

    def train(self, job: Job, observers: Observers, record: Path) -> None:
        prepared = prepare(replace(job, record=record), observers)
        self.launch(prepared, job.spec.parallel.ranks, job.spec.device, record.parent, job.spec)

    def get(self, name: str, arguments: Sequence[object], *observers: Callable[[], "Listener"]) -> Record:
        """`arguments` are those of `reftrain train`."""
        words = list(map(str, arguments))
        return self.once(name, lambda record: self.train(read_job(words, environment={}), observers, record))

    def launch(self, main: RankMain, ranks: int, device: str, logs: Path, spec: Spec | None = None) -> None:
        gpus = () if device == "cpu" else visible_gpus()
        with lease(gpus, ranks, self._runs_per_gpu) as environment:
            if spec and gpus:
                leased = environment["CUDA_VISIBLE_DEVICES"].split(",")
                check_free_gpu_memory(spec, [gpu for gpu in gpus if gpu.visible_as in leased])
            run_ranks(main, ranks, logs=logs, timeout=self._timeout, environment=environment)


class Reference(Subject):
    runs: ReferenceRuns

    def __init__(self, root: Path, tier: Tier, settings: Settings, observers: Observers = ()) -> None:
        self.root, self.tier, self.device = root, tier, device_of(tier)
        self.scenario = scenario_of(settings, tier)
        self.scenario_name, self.cases, self.checks = self.scenario.name, self.scenario.cases, self.scenario.checks
        small = self.scenario.script == SCENARIO
        self.runs = ReferenceRuns(root, settings.timeout or (120 if small else 900), settings.runs_per_gpu or 1)
        self._observers = observers
        self._corpus = self._write_corpus() if small else None
        self.comparisons = ReferenceComparisons(
            root / "equivalent", self.scenario, self._train, thorough=settings.thorough
        )

    def _write_corpus(self) -> Path:
        """About three steps' worth of training text, so that every run, resumed or not, meets an epoch's end."""
        self.root.mkdir(parents=True, exist_ok=True)
        data = self.scenario.spec.data
        with FileLock(self.root / "corpus.lock"):
            if not (self.root / "corpus.idx").exists():
                corpus = builtin_corpus(data.tokens, data.seq_length, seed=1, documents=4 * data.global_batch)
                write_corpus(str(self.root / "corpus"), map(corpus.document, range(len(corpus.lengths))), data.tokens)
        return self.root / "corpus"

    def make(self, case: Case, record: Path) -> None:
        flags = self._place(case.name)
        if case.loads:
            flags += self.resume_flags(*case.loads)
        if case.saves:
            flags += ["--save", self.checkpoints(case.name)]
        self.runs.train(self.scenario.job_of(case, flags, self._corpus), self._observers, record)

    def _train(self, flags: Sequence[str], record: Path) -> None:
        self.runs.train(self.scenario.job(["--device", self.device, *flags], self._corpus), self._observers, record)

    def refuse_bad_input(self) -> None:
        self.scenario.check()

    def why_impossible(self, check: Check) -> str | None:
        return too_large_for_oracle(self.scenario.spec) if check.kind == "Oracle" else None

    def resume_flags(self, saver: Arm | str, step: int = RESUME_AT) -> list[object]:
        self[saver]
        return ["--load", self.checkpoints(saver), "--ckpt-step", step]

    def run(
        self,
        name: str,
        *flags: object,
        observer: Callable[[Path], "Listener"] | None = None,
        audited: bool = False,
        with_oracle: bool = False,
    ) -> Record:
        """A run outside the plan: the script with more flags. An observer is given the run's folder."""
        job = self.scenario.job([*self._place(name), *flags], self._corpus)
        job = replace(job, audited=audited, with_oracle=with_oracle)
        observers = [partial(observer, self.root / name)] if observer else []
        return self.runs.once(name, partial(self.runs.train, job, observers))

    def _place(self, name: str) -> list[object]:
        snapshot = self.root / name / "snapshot.pickle"
        return ["--device", self.device, "--record-memory-history", "--memory-snapshot-path", snapshot]
