"""Megatron's runs, on real GPUs or emulated."""

import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from threading import Event

from reftrain.checks.baselines import scenario_name
from reftrain.checks.cases import Case
from reftrain.checks.known_failures import Bug, KnownFailure, read_known_failures
from reftrain.checks.oracle import too_large_for_oracle
from reftrain.checks.plan import Check
from reftrain.checks.verdict import Verdict
from reftrain.config.arms import Arm
from reftrain.config.catalog import Tag
from reftrain.config.resolve import resolve, trainer_flags
from reftrain.config.spec import Spec
from reftrain.errors import EVERY_RUN, InputError, RunError, cause_in, say
from reftrain.record.model import PROBED_PARTS, Record
from reftrain.record.scope import Scope
from reftrain.record.stored import read_record, write_record
from reftrain.runner.leases import visible_gpus
from reftrain.runner.runs import Runs
from reftrain.runner.settings import Settings, Tier
from reftrain.runner.subject import Subject
from reftrain.subjects.megatron.job.update import update_of
from reftrain.subjects.megatron.logs.folder import read_files
from reftrain.subjects.megatron.rank.hooks import Listener
from reftrain.subjects.megatron.rank.main import PROBED, InRank, ProbeSettings, observer_in
from reftrain.subjects.megatron.releases.known import newer_than_known, release_of, series
from reftrain.subjects.megatron.releases.sources import (
    OUR_ENTRY_SCRIPT,
    megatron_source,
    optimizers_path,
    python_path,
    transformer_engine_source,
    why_no_async_save,
)
from reftrain.subjects.megatron.suite.broken_start import BrokenStart
from reftrain.subjects.megatron.suite.cases import (
    ASYNCHRONOUS,
    LOADS_MASTERS,
    STEPS,
    UNFUSED,
    cases_of,
    checks_of,
    never_gathering,
)
from reftrain.subjects.megatron.suite.comparisons import MegatronComparisons
from reftrain.subjects.megatron.suite.evidence import Recognizer, bugs_in
from reftrain.subjects.megatron.suite.expectations import with_expectations
from reftrain.subjects.megatron.suite.ranks import Ranks
from reftrain.subjects.megatron.suite.scenario import Hardware, Scenario
from reftrain.subjects.megatron.suite.settings import possible_checks
from reftrain.trainer.checkpoint.folders import iteration_folder

STOCK = "stock"  # in place of a file of known failures: whatever upstream's bugs explain
_PROBING = "reftrain.subjects.megatron.rank.probing:Probing"
_EQUIVALENTS_RUNS = "The check Equivalent compares each layout to a run on one rank, mostly without FP8."


def _hardware(tier: Tier) -> Hardware:
    if tier == "cpu":
        return Hardware(emulated=True)
    capability = min((gpu.capability for gpu in visible_gpus()), default=None)
    return Hardware(capability=capability, has_apex=bool(find_spec("fused_weight_gradient_mlp_cuda")))


def known_failures_of(
    file: str | None, version: str, tier: str, *, built_in: bool, load_fix: bool, recipe: str | None
) -> dict[str, KnownFailure]:
    if not file or file == STOCK:
        return {}
    tests = [str(check) for check in checks_of(cases_of("on", (), parallel=True))] + possible_checks()
    device = "emulated" if tier == "cpu" else "gpu"
    return read_known_failures(Path(file), tests, version, device, built_in=built_in, load_fix=load_fix, recipe=recipe)


class Megatron(Subject):
    """The cpu tier is emulated. Making one fetches what it needs, and refuses whatever can be refused before a run."""

    comparisons: MegatronComparisons

    def __init__(self, root: Path, tier: Tier, settings: Settings, observer: Path | None = None) -> None:
        """`observer` is a Python file with a listener named `Observer`, which comes between Megatron and the probe."""
        self._observers = [partial(observer_in, observer)] if observer else []
        self.tier, self.runs = tier, Runs(root, with_expectations)
        self._settings, self._emulated = settings, tier == "cpu"
        if not self._emulated and settings.transformer_engine:
            raise InputError("on real GPUs, Megatron uses the Transformer Engine that is installed; -m cpu emulates")
        self.source = megatron_source(settings.megatron or "", say)
        self.title = str(self.source) + (f" in {settings.megatron}" if Path(str(settings.megatron)).is_dir() else "")
        self.engine = (
            transformer_engine_source(settings.transformer_engine, self.source, say) if self._emulated else None
        )

        custom = settings.words + (("--ranks", str(settings.ranks)) if settings.ranks else ())
        script = settings.launch and settings.launch.absolute()
        self.scenario = Scenario(self.source, script, custom, _hardware(tier))
        self.job = self.scenario.job
        if self._emulated and (sharded := self.job.flags.tagged(Tag.FSDP)):
            raise RunError(f"--{sharded[0]}: the emulator cannot run FSDP, whose gather is other code")
        self._why_no_async_save = why_no_async_save(self.source, emulated=self._emulated)
        folders = [self.source.folder]
        if self.engine:  # real GPUs are used with whatever their environment has
            folders = python_path(self.source, self.engine, say, async_save=not self._why_no_async_save)
            folders += optimizers_path(self.job.flags.value("optimizer"), say)
        self._settings = settings = replace(settings, load_fix=settings.load_fix or self.job.launch.applies_load_fix)
        release = ".".join(map(str, series(self.source.version)))
        name = ["megatron", release, *(["load-fix"] if settings.load_fix else []), *([script.stem] if script else [])]
        self.scenario_name = scenario_name("-".join(name), custom)
        newer = newer_than_known(self.source.version, self.engine.version if self.engine else None)
        gpu = self.scenario.emulated_gpu if self._emulated else None
        self._ranks = Ranks(root, folders, self.scenario.environment, settings, newer, emulated_gpu=gpu)
        self.comparisons = MegatronComparisons(
            root / "equivalent", self.scenario, self._ranks, thorough=settings.thorough, against=bool(settings.against)
        )
        parallel = self.scenario.is_built_in and self._ranks.can_vary
        cases = cases_of(self.job.gather, self._saver_flags(), parallel=parallel)
        cases = [case for case in cases if self.job.can_load_masters or LOADS_MASTERS not in case.more_flags]
        self.cases = {case.name: case for case in (never_gathering(cases) if self.job.why_no_gather else cases)}
        self.checks = checks_of(list(self.cases.values()))
        self._known_failures = known_failures_of(
            settings.known_failures,
            self.source.version,
            tier,
            built_in=self.scenario.is_built_in,
            load_fix=settings.load_fix,
            recipe=self.job.recipe,
        )
        self.excuses_upstream_bugs = settings.known_failures == STOCK
        self._entry = self.job.entry
        varied = [*self._unfused, *(self.cases["tp-on"].more_flags if parallel else ())]
        gather = "off" if self.job.why_no_gather else self.job.gather
        self._broken_start = BrokenStart(root, self.make, self.job.flags, gather, varied)
        _ = self.scenario.job_of(self.cases["repeat"]).words  # refuses a value that only running the script could give

    @property
    def _unfused(self) -> Sequence[str]:
        """Megatron can defer the embedding's gradient only with the fusion."""
        return () if self.job.flags.has("defer-embedding-wgrad-compute") else UNFUSED

    def _saver_flags(self) -> list[str]:
        release = release_of(self.source.version)
        return [*self._unfused, *release.portable_checkpoints, *(() if self._why_no_async_save else ASYNCHRONOUS)]

    @cached_property
    def _scope(self) -> Scope:
        untested = [*self.scenario.untested(self.cases.values()), *self._not_varied()]
        on_saves = [f"{self._why_no_async_save}, so every case saves synchronously."] if self._why_no_async_save else []
        return Scope([*self.scenario.notices, *on_saves], self.scenario.changes, untested)

    def _not_varied(self) -> Iterator[str]:
        """What the built-in scenario stands for, or the options ask for, and these runs lack."""
        scenario = self.scenario
        if not scenario.script and "tp-on" not in self.cases:
            lost = [f"{kind} parallelism" for kind in ("tensor", "pipeline") if self.job.size(f"{kind}-model") == 1]
            if scenario.is_built_in:
                yield f"{' and '.join(lost)}, since the launcher has no {{ranks}}"
            else:
                lost.append("Equivalent's built-in models and settings")
                yield f"{', '.join(lost)}, since a job with your flags or ranks runs only in its own layout"
        if self._why_no_async_save and scenario.is_built_in:
            yield "--async-save"
        if self._settings.thorough and not scenario.is_built_in:
            yield "every pair of settings, which is only for the built-in models"

    def scope_of(self, check: Check | None) -> Scope:
        if check and check.kind == "Equivalent":
            left_out = ", ".join(self.comparisons.left_out)
            notice = _EQUIVALENTS_RUNS + f" It compares gradients without {left_out}." * bool(left_out)
            notice += " Its model is small on real GPUs too." * (not self._emulated)
            return self._scope + Scope([notice], untested=self.comparisons.untested(check))
        return self._scope

    def run_ahead(self, checks: Sequence[Check], stop: Event) -> None:
        """For a second thread. It makes Equivalent's runs from the last one back, once any run has ended well."""
        while not (self.runs.any_has_ended_well() or self.comparisons.runs.any_has_ended_well()):
            if stop.wait(0.2):
                return
        with suppress(Exception):  # the test that needs the run meets the same error
            for variant in takewhile(lambda _: not stop.is_set(), self.comparisons.needed_by(reversed(checks))):
                with suppress(RunError):
                    self.comparisons[variant]

    def __getitem__(self, name: Arm | str) -> Record:
        self._broken_start.raise_if_found()
        try:
            return super().__getitem__(name)
        except RunError as error:
            self._broken_start.raise_if_shared(self.cases[str(name)], error)
            raise

    def judge(self, check: Check) -> Verdict:
        """Equivalent's jobs are plainer, and may well run when no case does. If they break alike, that is no news."""
        verdict = super().judge(check)
        is_red = check.kind == "Equivalent" and verdict.outcome in ("failed", "no verdict")
        if is_red and not self.comparisons.runs.any_has_ended_well():
            try:
                self["scratch-off"]
            except RunError as error:
                words = re.sub(r"^\w+: ", "", cause_in(str(error)))  # Equivalent may leave out the exception's kind
                if str(error).startswith(EVERY_RUN) and words[:100] in verdict.details[0]:
                    raise
        return verdict

    def known_failure(self, check: Check) -> KnownFailure | None:
        return self._known_failures.get(str(check))

    def recognize(self, check: Check, verdict: Verdict) -> list[Bug]:
        version = self.source.version
        if check.kind == "Equivalent":
            return bugs_in(check, self.comparisons.failures(check, verdict), version)

        def job_of(case: str) -> tuple[list[str], str]:
            """From the scenario, since a run that crashed has no record."""
            return self.scenario.job_of(self.cases[case]).flags.words(), version

        return Recognizer(self._judge, self.checks, job_of)(check, verdict)

    def why_impossible(self, check: Check) -> str | None:
        if check.kind != "Oracle":
            return None
        why_not = self._why_no_update if check.name == "update" else self._why_no_oracle
        return why_not(self.cases[check.cases[-1]])

    def _why_no_update(self, case: Case) -> str | None:
        try:
            update_of(self.scenario.job_of(case))
        except InputError as error:
            return f"the oracle cannot follow the update: {error}"
        return None

    def _why_no_oracle(self, case: Case) -> str | None:
        if self._entry != OUR_ENTRY_SCRIPT and self._entry.name != "pretrain_gpt.py":
            return f"the oracle does not know what {self._entry.name} trains"
        try:
            return too_large_for_oracle(self._oracle_spec(case))
        except InputError as error:
            return f"the oracle knows only what the reference trainer can run: {error}"

    def _oracle_spec(self, case: Case) -> Spec:
        """The oracle rounds nothing, so any FP8 recipe will do."""
        corpus = ["--data-path", str(self._ranks.corpus)] if self.scenario.needs_a_corpus else []
        job = self.scenario.job_of(replace(case, precision="bf16")).with_flags(corpus)
        return resolve(trainer_flags(job.words), job.ranks)

    def make(self, case: Case, record: Path) -> None:
        folder = record.parent
        oracle_spec = self._oracle_spec(case) if case.with_oracle and not self._why_no_oracle(case) else None
        probe = ProbeSettings(case.start, str(self.job.recipe), self._emulated, case.watches_host, oracle_spec)
        if case.repeats_updates and not self._why_no_update(case):
            probe = replace(probe, update=update_of(self.scenario.job_of(case)))
        listeners: list[Callable[[Path], Listener]] = [*self._observers, InRank(_PROBING, (probe,))]
        self._ranks.run(self.scenario.job_of(case).with_flags(self._places(case, folder)), listeners, folder)
        # The last checkpoint is of no use, and may be very large.
        shutil.rmtree(iteration_folder(self.checkpoints(case.name), STEPS), ignore_errors=True)
        write_record(self._record_of(case, folder), record)

    def _places(self, case: Case, folder: Path) -> list[str]:
        places = {"--tensorboard-dir": folder / "logs/tensorboard", "--data-cache-path": folder / "data-cache"}
        if self.scenario.needs_a_corpus:
            places["--data-path"] = self._ranks.corpus
        if case.saves:
            places["--save"] = self.checkpoints(case.name)
        if case.loads:
            places["--load"] = self.checkpoints(case.loads[0])
        return [word for flag, path in places.items() for word in (flag, str(path))]

    def _record_of(self, case: Case, folder: Path) -> Record:
        """The logs' parts, and the probe's if it left any."""
        record = read_files(folder / "logs")
        if (folder / PROBED).exists():
            probed = read_record(folder / PROBED)
            record = replace(probed, spec=record.spec | probed.spec, logged=record.logged)
        else:
            reason = "the probe left nothing: no step went through megatron.training.training"
            record = replace(record, absent=dict.fromkeys(sorted(PROBED_PARTS), reason))
        why_no_oracle = self._why_no_oracle(case) if case.with_oracle else None
        if why_no_oracle:
            record = replace(record, absent=record.absent | {"oracle": why_no_oracle})
        facts: dict[str, str | None] = {"megatron": str(self.source).removeprefix("Megatron ")}
        if self._emulated:
            facts["figures"] = "emulated"
        labels = {
            "scenario": self.scenario_name,
            "tier": self.tier,
            "case": case.name,
            "flags": shlex.join(self.scenario.job_of(case).words),
            "built_in": str(self.scenario.is_built_in),
            "load_fix": str(self._settings.load_fix),
            "changes": "\n".join(self.scenario.changes),
        }
        return replace(record, environment=record.environment | facts, labels=labels)
