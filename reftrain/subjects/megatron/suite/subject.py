"""Megatron's runs, on real GPUs or emulated."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

import reftrain
from reftrain.checks.baselines import scenario_name
from reftrain.checks.cases import Case
from reftrain.checks.known_failures import KnownFailure, read_known_failures
from reftrain.checks.oracle import too_large_for_oracle
from reftrain.checks.plan import Check
from reftrain.config.resolve import resolve, trainer_flags
from reftrain.config.spec import Spec
from reftrain.errors import InputError, RunError
from reftrain.record.model import PROBED_PARTS, Record
from reftrain.record.stored import read_record, write_record
from reftrain.runner.leases import lease, visible_gpus
from reftrain.runner.ranks import local_ranks
from reftrain.runner.runs import Runs, Subject
from reftrain.runner.settings import Settings, Tier, split_words
from reftrain.runner.supervisor import LAUNCHER, Start, Supervisor, start_command
from reftrain.subjects.megatron.job.update import update_of
from reftrain.subjects.megatron.logs.folder import read_files
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.rank.hooks import Listener
from reftrain.subjects.megatron.rank.main import PROBED, InRank, Orders, ProbeSettings, observer_in
from reftrain.subjects.megatron.rank.start import BOOT, Emulation, environment_with, native_command
from reftrain.subjects.megatron.releases.known import newer_than_known, release_of, series
from reftrain.subjects.megatron.releases.sources import (
    OUR_ENTRY_SCRIPT,
    cache_folder,
    megatron_source,
    python_path,
    transformer_engine_source,
)
from reftrain.subjects.megatron.suite.cases import ASYNCHRONOUS, STEPS, UNFUSED, cases_of, checks_of
from reftrain.subjects.megatron.suite.expectations import with_expectations
from reftrain.subjects.megatron.suite.scenario import Hardware, Scenario
from reftrain.trainer.checkpoint.folders import iteration_folder
from reftrain.trainer.data.corpus import builtin_corpus, write_corpus

STOCK = Path(__file__).parents[1] / "releases/stock.toml"
_PROBING = "reftrain.subjects.megatron.rank.probing"
_PACKAGE = Path(reftrain.__file__).parent


def _say(message: str) -> None:
    print(f"reftrain: {message}", file=sys.stderr, flush=True)


def _hardware(tier: Tier) -> Hardware:
    if tier == "cpu":
        return Hardware(emulated=True)
    capability = min((gpu.capability for gpu in visible_gpus()), default=None)
    return Hardware(capability=capability, has_apex=bool(find_spec("fused_weight_gradient_mlp_cuda")))


def known_failures_of(
    file: str | None, version: str, tier: str, *, built_in: bool, load_fix: bool
) -> dict[str, KnownFailure]:
    if not file:
        return {}
    tests = [str(check) for check in checks_of(cases_of("on", (), parallel=True))]
    device = "emulated" if tier == "cpu" else "gpu"
    path = STOCK if file == "stock" else Path(file)
    return read_known_failures(path, tests, version, device, built_in=built_in, load_fix=load_fix)


class Megatron(Subject):
    """The cpu tier is emulated. Making one fetches what it needs, and refuses whatever can be refused before a run."""

    def __init__(self, root: Path, tier: Tier, settings: Settings, observer: Path | None = None) -> None:
        """`observer` is a Python file with a listener named `Observer`, which comes between Megatron and the probe."""
        self._observers = [partial(observer_in, observer)] if observer else []
        self.tier, self.runs = tier, Runs(root, with_expectations)
        self._settings, self._emulated = settings, tier == "cpu"
        self._launcher = split_words(settings.launcher or "", "launcher")
        self._refuse_bad_options()
        self.source = megatron_source(settings.megatron or "", _say)
        self.title = str(self.source) + (f" in {settings.megatron}" if Path(str(settings.megatron)).is_dir() else "")
        self.engine = (
            transformer_engine_source(settings.transformer_engine, self.source, _say) if self._emulated else None
        )
        # Real GPUs are used with whatever their environment has.
        self._folders = (
            python_path(self.source, self.engine, _say, async_save=True) if self.engine else [self.source.folder]
        )

        custom = settings.words + (("--ranks", str(settings.ranks)) if settings.ranks else ())
        script = settings.launch and settings.launch.absolute()
        self.scenario = Scenario(self.source, script, custom, _hardware(tier))
        self.job = self.scenario.job
        self._settings = settings = replace(settings, load_fix=settings.load_fix or self.job.launch.applies_load_fix)
        release = ".".join(map(str, series(self.source.version)))
        name = ["megatron", release, *(["load-fix"] if settings.load_fix else []), *([script.stem] if script else [])]
        self.scenario_name = scenario_name("-".join(name), custom)
        # A launcher without {ranks} starts the same number every time.
        parallel = self.scenario.is_built_in and (not settings.launcher or "{ranks}" in settings.launcher)
        self.cases = {case.name: case for case in cases_of(self.job.gather, self._saver_flags(), parallel=parallel)}
        self.checks = checks_of(list(self.cases.values()))
        self._known_failures = known_failures_of(
            settings.known_failures,
            self.source.version,
            tier,
            built_in=self.scenario.is_built_in,
            load_fix=settings.load_fix,
        )
        self._entry = self.job.entry
        _ = self.scenario.job_of(self.cases["repeat"]).words  # refuses a value that only running the script could give

    def _refuse_bad_options(self) -> None:
        if self._emulated and self._launcher:
            raise InputError("a launcher starts ranks on real GPUs, and the cpu tier is emulated here")
        if not self._emulated and self._settings.transformer_engine:
            raise InputError("on real GPUs, Megatron uses the Transformer Engine that is installed; -m cpu emulates")
        if self._settings.launcher and not shutil.which("".join(self._launcher[:1])):
            raise InputError(f"cannot find the launcher {''.join(self._launcher[:1])!r}")

    def _saver_flags(self) -> list[str]:
        release = release_of(self.source.version)
        can_save_asynchronously = self._emulated or not release.resiliency or find_spec("nvidia_resiliency_ext")
        return [*UNFUSED, *release.portable_checkpoints, *(ASYNCHRONOUS if can_save_asynchronously else ())]

    def known_failure(self, check: Check) -> KnownFailure | None:
        return self._known_failures.get(str(check))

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
        corpus = ["--data-path", str(self._shared / "corpus")] if self.scenario.needs_a_corpus else []
        job = self.scenario.job_of(replace(case, precision="bf16")).with_flags(corpus)
        return resolve(trainer_flags(job.words), job.ranks)

    def make(self, case: Case, record: Path) -> None:
        folder = record.parent
        logs = folder / "logs"
        logs.mkdir(exist_ok=True)
        oracle_spec = self._oracle_spec(case) if case.with_oracle and not self._why_no_oracle(case) else None
        probe = ProbeSettings(case.start, str(self.job.recipe), self._emulated, case.watches_host, oracle_spec)
        if case.repeats_updates and not self._why_no_update(case):
            probe = replace(probe, update=update_of(self.scenario.job_of(case)))
        entry = self._shared / "entry.py" if self._entry == OUR_ENTRY_SCRIPT else self._entry
        job = self.scenario.job_of(case).with_flags(self._places(case, folder))
        (folder / "command").write_text(shlex.join([str(entry), *job.words]) + "\n")
        listeners: list[Callable[[Path], Listener]] = [*self._observers, InRank(f"{_PROBING}:Probing", (probe,))]
        try:
            self._run(Orders(str(entry), job.words, listeners, self._settings.load_fix), job.ranks, folder, logs)
        except RunError as error:
            newer = newer_than_known(self.source.version, self.engine.version if self.engine else None)
            # A launcher's own last words seldom give the cause.
            endings = (read_log(log).logged for log in sorted(logs.glob("*.log")) if self._launcher)
            causes = dict.fromkeys(ending.crash for ending in endings if ending and ending.crash)
            raise RunError("\n".join([*causes, str(error), *newer])) from None
        # The last checkpoint is of no use, and may be very large.
        shutil.rmtree(iteration_folder(self.checkpoints(case.name), STEPS), ignore_errors=True)
        write_record(self._record_of(case, folder), record)

    def _places(self, case: Case, folder: Path) -> list[str]:
        places = {"--tensorboard-dir": folder / "logs/tensorboard", "--data-cache-path": folder / "data-cache"}
        if self.scenario.needs_a_corpus:
            places["--data-path"] = self._shared / "corpus"
        if case.saves:
            places["--save"] = self.checkpoints(case.name)
        if case.loads:
            places["--load"] = self.checkpoints(case.loads[0])
        return [word for flag, path in places.items() for word in (flag, str(path))]

    @cached_property
    def _shared(self) -> Path:
        """What every rank needs of ours, in a folder that other machines can see."""
        folder = self.runs.root / "shared"
        self.runs.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.runs.root / "shared.lock"):
            if not (folder / BOOT.name).exists():
                shutil.copytree(_PACKAGE, folder / "reftrain", dirs_exist_ok=True)
                corpus = builtin_corpus(vocabulary=255, mean_length=64, seed=1)
                write_corpus(str(folder / "corpus"), map(corpus.document, range(len(corpus.lengths))), 255)
                shutil.copy(OUR_ENTRY_SCRIPT, folder / "entry.py")
                shutil.copy(BOOT, folder)
        return folder

    @cached_property
    def _emulation(self) -> Emulation:
        exported = {**self.job.environment, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        return Emulation(self.runs.root, self._folders, exported, [InRank(f"{_PROBING}:prepare_emulation")])

    def _starter(self, orders: Orders, ranks: int, folder: Path, logs: Path) -> tuple[Start, dict[str, str]]:
        """How to start a process, and what to add to its environment."""
        if self._emulated:
            return self._emulation.starter(orders, folder, logs), self._emulation.environment
        launcher = [word.replace("{ranks}", str(ranks)) for word in self._launcher]
        # A launcher's ranks may be on machines that do not see the user's cache.
        cache = self._shared / "cache" if launcher else cache_folder()
        command = native_command(orders, folder, logs, cache, launcher, self._shared / BOOT.name)
        return partial(start_command, command), environment_with(self._folders, self.job.environment, cache)

    def _run(self, orders: Orders, ranks: int, folder: Path, logs: Path) -> None:
        start, environment = self._starter(orders, ranks, folder, logs)
        gpus = () if self._emulated else visible_gpus()
        with (
            lease(gpus, ranks, self._settings.runs_per_gpu or 1) as leased,
            local_ranks(ranks, len(gpus)) as local,
            Supervisor(logs, self._settings.timeout or (120 if self._emulated else 900)) as supervisor,
        ):
            processes = {LAUNCHER: dict(os.environ)} if self._launcher else local
            supervisor.start(start, {name: own | environment | leased for name, own in processes.items()})
            supervisor.wait()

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
