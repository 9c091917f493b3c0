"""Megatron's runs, on real GPUs or emulated."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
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
from reftrain.config.flags import Flags
from reftrain.config.resolve import resolve
from reftrain.config.spec import Spec
from reftrain.errors import InputError, RunError
from reftrain.record.model import PROBED_PARTS, Record
from reftrain.record.stored import read_record, write_record
from reftrain.runner.commands import Start, local_ranks, run_processes, start_command
from reftrain.runner.fork_server import ForkServer
from reftrain.runner.leases import lease, visible_gpus
from reftrain.runner.runs import Runs, Subject
from reftrain.runner.settings import Settings, Tier, split_words
from reftrain.subjects.megatron.cache import cache_folder, emulated_environment, environment_with
from reftrain.subjects.megatron.cases import ASYNCHRONOUS, STEPS, UNFUSED, cases_of, checks_of
from reftrain.subjects.megatron.job import Hardware, MegatronJob
from reftrain.subjects.megatron.logs.folder import read_files
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.orders import PROBED, Orders
from reftrain.subjects.megatron.records import with_expectations
from reftrain.subjects.megatron.releases import release_of, series
from reftrain.subjects.megatron.sources import OUR_ENTRY_SCRIPT, megatron_source, python_path, transformer_engine_source
from reftrain.trainer.checkpoint.folders import iteration_folder
from reftrain.trainer.data.corpus import builtin_corpus, write_corpus

STOCK = Path(__file__).with_name("stock.toml")
_PACKAGE = Path(reftrain.__file__).parent
_BOOT = Path(__file__).with_name("boot.py")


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
        """`observer` is a Python file that every rank runs first. It finds the run's folder in `FOLDER`."""
        self._observer = str(observer) if observer else None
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
        self.job = MegatronJob(self.source, script, custom, _hardware(tier))
        self._settings = settings = replace(settings, load_fix=settings.load_fix or self.job.applies_load_fix)
        release = ".".join(map(str, series(self.source.version)))
        name = ["megatron", release, *(["load-fix"] if settings.load_fix else []), *([script.stem] if script else [])]
        self.scenario_name = scenario_name("-".join(name), custom)
        # A launcher without {ranks} starts the same number every time.
        parallel = self.job.is_built_in and (not settings.launcher or "{ranks}" in settings.launcher)
        self.cases = {case.name: case for case in cases_of(self.job.gather, self._saver_flags(), parallel=parallel)}
        self.checks = checks_of(list(self.cases.values()))
        self._known_failures = known_failures_of(
            settings.known_failures,
            self.source.version,
            tier,
            built_in=self.job.is_built_in,
            load_fix=settings.load_fix,
        )
        self._entry = self.job.entry
        self.job.flags(self.cases["repeat"])  # refuses a flag whose value only running the script could give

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
        return self._why_no_oracle(self.cases[check.cases[-1]]) if check.kind == "Oracle" else None

    def _why_no_oracle(self, case: Case) -> str | None:
        if self._entry != OUR_ENTRY_SCRIPT and self._entry.name != "pretrain_gpt.py":
            return f"the oracle does not know what {self._entry.name} trains"
        try:
            return too_large_for_oracle(self._oracle_spec(case))
        except InputError as error:
            return f"the oracle knows only what the reference trainer can run: {error}"

    def _oracle_spec(self, case: Case) -> Spec:
        """The oracle rounds nothing, so any FP8 recipe will do."""
        corpus = ["--data-path", str(self._shared / "corpus")] if self.job.needs_a_corpus else []
        flags = self.job.flags(replace(case, precision="bf16"), corpus)
        return resolve(Flags(flags, []), self.job.ranks(case))

    def make(self, case: Case, record: Path) -> None:
        folder = record.parent
        logs = folder / "logs"
        logs.mkdir(exist_ok=True)
        orders = Orders(
            str(folder), case.start, self.job.recipe, self._settings.load_fix, case.watches_host, self._observer
        )
        if case.with_oracle and not self._why_no_oracle(case):
            orders = replace(orders, oracle_spec=asdict(self._oracle_spec(case)))
        entry = self._shared / "entry.py" if self._entry == OUR_ENTRY_SCRIPT else self._entry
        arguments = [json.dumps(asdict(orders)), str(entry), *self.job.flags(case, self._places(case, folder))]
        with self._starting(case, arguments, folder) as (start, environments):
            try:
                run_processes(start, environments, logs, self._settings.timeout or (120 if self._emulated else 900))
            except RunError as error:
                # A launcher's own last words seldom give the cause.
                endings = (read_log(log).logged for log in sorted(logs.glob("*.log")))
                causes = dict.fromkeys(ending.crash for ending in endings if ending and ending.crash)
                raise RunError("\n".join([*causes, str(error)])) from None
        # The last checkpoint is of no use, and may be very large.
        shutil.rmtree(iteration_folder(self.checkpoints(case.name), STEPS), ignore_errors=True)
        write_record(self._record_of(case, folder), record)

    def _places(self, case: Case, folder: Path) -> list[str]:
        places = {"--tensorboard-dir": folder / "logs/tensorboard", "--data-cache-path": folder / "data-cache"}
        if self.job.needs_a_corpus:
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
            if not (folder / _BOOT.name).exists():
                shutil.copytree(_PACKAGE, folder / "reftrain", dirs_exist_ok=True)
                corpus = builtin_corpus(vocabulary=255, mean_length=64, seed=1)
                write_corpus(str(folder / "corpus"), map(corpus.document, range(len(corpus.lengths))), 255)
                shutil.copy(OUR_ENTRY_SCRIPT, folder / "entry.py")
                shutil.copy(_BOOT, folder)
        return folder

    @property
    def _cache(self) -> Path:
        """A launcher's ranks may be on machines that do not see the user's cache."""
        return self._shared / "cache" if self._launcher else cache_folder()

    @cached_property
    def _environment(self) -> dict[str, str]:
        if not self._emulated:
            return environment_with(self._folders, self.job.environment, self._cache)
        return emulated_environment(self._folders, self.job.environment) | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}

    @cached_property
    def _server(self) -> ForkServer:
        command = [sys.executable, str(self._shared / _BOOT.name), "--emulate", str(cache_folder())]
        return ForkServer(command, os.environ | self._environment, self.runs.root / f"imports-{os.getpid()}.log")

    @contextmanager
    def _starting(
        self, case: Case, arguments: list[str], folder: Path
    ) -> Iterator[tuple[Start, dict[str, dict[str, str]]]]:
        """How to start a process, and each process's environment."""
        ranks = self.job.ranks(case)
        launcher = [word.replace("{ranks}", str(ranks)) for word in self._launcher]
        command = [*(launcher or [sys.executable]), str(self._shared / _BOOT.name), str(self._cache), *arguments]
        (folder / "command").write_text(shlex.join(arguments[1:] if self._emulated else command) + "\n")
        start = partial(self._server.start, arguments) if self._emulated else partial(start_command, command)
        gpus = () if self._emulated else visible_gpus()
        with lease(gpus, ranks, self._settings.runs_per_gpu or 1) as leased, local_ranks(ranks, len(gpus)) as local:
            processes = {"the launcher": dict(os.environ)} if launcher else local
            yield start, {name: own | self._environment | leased for name, own in processes.items()}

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
            "flags": shlex.join(self.job.flags(case)),
            "built_in": str(self.job.is_built_in),
            "load_fix": str(self._settings.load_fix),
            "changes": "\n".join(self.job.changes),
        }
        return replace(record, environment=record.environment | facts, labels=labels)
