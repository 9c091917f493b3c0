"""Asks Megatron whether it takes a job, and then traces the job's arms."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from reftrain.config.arms import FOUR_ARMS
from reftrain.config.flags import without
from reftrain.errors import InputError, ReftrainError, RunError
from reftrain.record.explanation import Footprint
from reftrain.report.terminal import showing_progress
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.fit.outside import Machine
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.fit.traces import Failure, Outcome, Trace
from reftrain.subjects.megatron.fit.verdict import JobFit, RankFit
from reftrain.subjects.megatron.logs.tracebacks import with_engine_hint
from reftrain.subjects.megatron.releases.sources import Source, entry_script

FIXED_LOAD = "load-fix"
_FEWEST_STAGES_TO_COMPARE = 6  # with fewer, comparing takes about as long as it saves
_IMPORT_ERRORS = ("ModuleNotFoundError", "ImportError")
_ASKS_FOR_A_PACKAGE = re.compile(r"\binstall(ed|ing|ation)?\b", re.IGNORECASE)


@dataclass(frozen=True)
class Plan:
    job: TracedJob
    imbalance: float
    load_fix: bool

    def arm(self, start: str) -> str:
        """Of "scratch" or "resume", with the job's own setting of gather."""
        return f"{start}-{'on' if self.job.gathers else 'off'}"

    @property
    def own_arms(self) -> list[str]:
        """A job that loads starts from scratch while there is no checkpoint."""
        return [self.arm("scratch"), *([self.arm("resume")] if self.job.loads else [])]

    @cached_property
    def traces(self) -> dict[str, list[Trace]]:
        """For each arm, a trace of each stage."""
        job = self.job
        traces: dict[str, list[Trace]] = {}
        for arm in sorted(FOUR_ARMS.values(), key=lambda arm: arm.resumed):
            if arm.gathers and not (job.gathers or job.can_gather):
                continue
            traces[str(arm)] = []
            for stage in range(job.stages):
                saver = traces[str(arm.from_scratch)][stage] if arm.resumed else None
                title = f"{arm} of stage {stage}" if job.stages > 1 else str(arm)
                trace = job.trace(title, stage, gathers=arm.gathers, saver=saver, imbalance=self.imbalance)
                traces[str(arm)].append(replace(trace, load_fix=self.load_fix and arm.resumed))
        if not self.load_fix:
            traces[FIXED_LOAD] = [_with_only_the_fixed_load(trace) for trace in traces[self.arm("resume")]]
        return traces

    def select(self, arms: Sequence[str], stages: Collection[int] | None = None) -> list[Trace]:
        traces = (trace for arm in arms for trace in self.traces[arm])
        return [trace for trace in traces if stages is None or trace.settings.stage in stages]


def _with_only_the_fixed_load(trace: Trace) -> Trace:
    settings = replace(trace.settings, until="load")
    return replace(trace, title=f"{trace.title}, load fix", load_fix=True, settings=settings)


def _with_communicators_of(fresh: Footprint, resumed: Footprint) -> Footprint:
    """A resumed rank is traced only until it goes on as a fresh one does, which may use more groups."""
    by_group = {(used.group, *used.nearby): used for used in (*resumed.communicators, *fresh.communicators)}
    return replace(resumed, communicators=list(by_group.values()))


class Asker:
    def __init__(self, tracing: Tracing, machine: Machine) -> None:
        self._tracing, self.machine = tracing, machine
        self.outcomes: dict[Trace, Outcome] = {}

    def run(self, what: str, traces: Sequence[Trace]) -> list[Outcome]:
        with showing_progress(what, len(traces)) as show:
            outcomes = self._tracing.run(traces, show)
        self.outcomes.update(zip(traces, outcomes, strict=True))
        return outcomes

    def leading_stages(self, plan: Plan) -> list[int]:
        """Without those whose layers allocate what an earlier stage's do. They have fewer microbatches in flight."""
        stages = list(range(plan.job.stages))
        # Offloading may leave more on the GPU in one stage than in the next.
        if len(stages) < _FEWEST_STAGES_TO_COMPARE or plan.job.given.has("fine-grained-activation-offloading"):
            return stages
        inner = plan.select([plan.arm("scratch")], stages[1:-1])
        passes = [replace(trace, settings=replace(trace.settings, until="forward")) for trace in inner]
        seen = []
        for trace, outcome in zip(passes, self.run("first passes", passes), strict=True):
            if outcome.footprint and outcome.footprint.history:
                # Only the build's total counts, since Megatron builds in the order of a set.
                layers = outcome.footprint.phases[0].resting_bytes, outcome.footprint.history.phases[-1]
                if layers in seen:
                    stages.remove(trace.settings.stage)
                seen.append(layers)
        return stages

    def judge(self, plan: Plan, traces: Sequence[Trace]) -> JobFit | None:
        """Of traces that have run. None if a stage broke before it had trained."""
        ranks, doubts = [], []
        for trace in traces:
            footprint, failure = self.outcomes[trace].footprint, self.outcomes[trace].failure
            if footprint and trace.saver and (fresh := self.outcomes[trace.saver].footprint):
                footprint = _with_communicators_of(fresh, footprint)
            if footprint:
                ranks.append(RankFit(plan.job, self.machine, footprint, trace.settings.stage, bool(trace.saver)))
            elif not trace.saver:
                return None
            if failure and not footprint:
                doubts.append(f"its {plan.job.start} could not be traced")
            elif failure and (failure.phase != "save" or plan.job.given.has("save")):
                doubts.append(f"its {failure.phase} could not be traced")
        return JobFit(ranks, [*dict.fromkeys(doubts)])

    def accepted(self, job: TracedJob) -> TracedJob:
        """Asks Megatron first, so that one error names everything that the user has to supply."""
        megatron = job.megatron
        (parsed,) = self.run("first look", [trace := job.parsing()])
        if parsed.failure and parsed.failure.message.startswith(_IMPORT_ERRORS) and job.entry != entry_script(megatron):
            job = job.as_stock_model(f"{job.entry.name} does not start here ({parsed.failure.message})")
            (parsed,) = self.run("first look", [trace := job.parsing()])
        if parsed.failure and not job.missing:
            if parsed.failure.phase != "build":
                raise error_for(parsed.failure, megatron, self.log(trace))
            raise RunError(f"{job.entry} does not start: {parsed.failure.message}\nThe log is {self.log(trace)}")
        unknown = ", ".join(parsed.unrecognized)
        names = [flag.split()[0].removeprefix("--") for flag in parsed.unrecognized]
        job = job.without(names)
        problems = []
        if job.missing:
            problems.append(job.what_to_give())
        if unknown and job.is_from_a_log:
            job = job.doubted(f"the log's {unknown} have no flag in {megatron}, and are left out")
        elif unknown:
            problems.append(
                f"{megatron} does not know {unknown}. Give --megatron the release or the fork that the job runs on. "
                f"Or, if they change no memory, leave them out with\n  {shlex.join(without(*names))}"
            )
        if problems and not job.missing:
            (built,) = self.run("first look", [job.trace("Megatron's checks", 0, gathers=job.gathers, until="build")])
            if built.failure and is_refusal(built.failure):
                problems.append(f"Without them, it refuses the job: {built.failure.message}")
        if problems:
            raise InputError("\n".join([*problems, *job.cautions]))
        return job

    def log(self, trace: Trace) -> Path:
        return self._tracing.log(trace)


def _lacks_a_package(failure: Failure) -> bool:
    return failure.message.startswith(_IMPORT_ERRORS) or bool(_ASKS_FOR_A_PACKAGE.search(failure.message))


def is_refusal(failure: Failure) -> bool:
    """Whether Megatron would say the same on the user's own machine."""
    return failure.phase == "parser" or (failure.phase == "build" and not _lacks_a_package(failure))


def error_for(failure: Failure, megatron: Source, log: Path) -> ReftrainError:
    message = f"{failure.message}\nThe log is {log}"
    if log.exists():
        message = with_engine_hint(message, log.read_text(errors="replace"), "--transformer-engine")
    if is_refusal(failure):
        return InputError(f"{megatron} refuses this job: {message}")
    if failure.phase == "emulator":
        return RunError(f"reftrain cannot trace this job: {message}")
    if _lacks_a_package(failure):
        return RunError(f"reftrain cannot trace this job, which needs a package that the emulator lacks: {message}")
    return RunError(f"{megatron} broke in the traced {failure.phase}: {message}")
