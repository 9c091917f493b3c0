"""Decides which ranks to trace, and makes one answer of them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reftrain.config.arms import FOUR_ARMS
from reftrain.config.flags import without
from reftrain.config.launch_files.command import Launch
from reftrain.emulator.gpus import GPUS, Properties
from reftrain.errors import InputError, ReftrainError, RunError, say
from reftrain.record.explanation import NO_FP8, NOT_SHARDED, Explanation, Footprint
from reftrain.record.model import in_mib
from reftrain.report.terminal import showing_progress
from reftrain.subjects.megatron.estimate.explain import LOAD_FIX
from reftrain.subjects.megatron.fit.job import TracedJob, read_job
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.fit.traces import Failure, Outcome, Trace
from reftrain.subjects.megatron.logs.tracebacks import with_engine_hint
from reftrain.subjects.megatron.releases.known import newer_than_known
from reftrain.subjects.megatron.releases.sources import (
    Source,
    entry_script,
    linear_attention_path,
    megatron_source,
    optimizers_path,
    python_path,
    transformer_engine_source,
)

_FIXED_LOAD = "load-fix"
_FOR_BLACKWELL = ("mxfp8", "nvfp4")


@dataclass(frozen=True)
class Question:
    megatron: str
    transformer_engine: str | None = None
    gpu: str | None = None
    load_fix: bool = False
    imbalance: float = 1.0


def _folders_for(job: TracedJob, megatron: Source, engine: Source) -> list[Path]:
    folders = python_path(megatron, engine, say, async_save=job.given.has("async-save"))
    if job.has_other_mixers:
        folders += linear_attention_path(megatron, say)
    return folders + optimizers_path(job.given.get("optimizer", "adam"), say)


def explain_by_tracing(launch: Launch, arguments: Sequence[str], question: Question) -> Explanation:
    megatron = megatron_source(question.megatron, say)
    engine = transformer_engine_source(question.transformer_engine, megatron, say)
    newer = newer_than_known(megatron.version, engine.version)
    for warning in newer:  # at once too, since it may be why the trace breaks
        say(warning)
    job = read_job(launch, arguments, megatron)
    gpu = question.gpu or ("gb200" if job.recipe in _FOR_BLACKWELL else "h100")
    question = replace(question, gpu=gpu, load_fix=question.load_fix or launch.applies_load_fix)
    with Tracing(_folders_for(job, megatron, engine), gpu, job.environment) as tracing:
        job = _accepted(job, tracing, megatron, is_from_a_log=launch.is_from_a_log)
        warnings = [*newer, *job.cautions, *job.known_bugs(megatron.version)]
        traces, found = _trace_all(job, question, tracing)
        refusal = found[_name(job, "scratch")][0].failure
        advice = job.advised_by(refusal.message) if refusal and refusal.phase in ("parser", "build") else []
        if refusal and advice:
            warnings.append(f"This is the job with {shlex.join(advice)}. As given, it is refused: {refusal.message}")
            job = job.with_flags(advice)
            traces, found = _trace_all(job, question, tracing)
    own = _name(job, "scratch")
    for trace, outcome in zip(traces[own], found[own], strict=True):
        if outcome.failure and not outcome.footprint:
            raise _error_for(outcome.failure, megatron, tracing.log(trace))
    return _answer(job, question, found, f"{megatron} with {engine}", warnings)


def _trace_all(
    job: TracedJob, question: Question, tracing: Tracing
) -> tuple[dict[str, list[Trace]], dict[str, list[Outcome]]]:
    traces = _plan(job, question)
    in_order = [trace for stages in traces.values() for trace in stages]
    with showing_progress("traces", len(in_order)) as show:
        outcomes = iter(tracing.run(in_order, show))
    return traces, {name: [next(outcomes) for _ in stages] for name, stages in traces.items()}


def _first_look(tracing: Tracing, trace: Trace) -> tuple[Outcome, Path]:
    with showing_progress("first look", 1) as show:
        return tracing.run([trace], show)[0], tracing.log(trace)


def _accepted(job: TracedJob, tracing: Tracing, megatron: Source, *, is_from_a_log: bool) -> TracedJob:
    """Asks Megatron first, so that one error names everything that the user has to supply."""
    parsed, log = _first_look(tracing, job.parsing())
    lacks_a_package = parsed.failure and parsed.failure.message.startswith(("ModuleNotFoundError", "ImportError"))
    if parsed.failure and lacks_a_package and job.entry != entry_script(megatron):
        job = job.as_stock_model(f"{job.entry.name} does not start here ({parsed.failure.message})")
        parsed, log = _first_look(tracing, job.parsing())
    if parsed.failure and not job.missing:
        if parsed.failure.phase != "build":
            raise _error_for(parsed.failure, megatron, log)
        raise RunError(f"{job.entry} does not start: {parsed.failure.message}\nThe log is {log}")
    unknown = ", ".join(parsed.unrecognized)
    names = [flag.split()[0].removeprefix("--") for flag in parsed.unrecognized]
    job = job.without(names)
    problems = []
    if job.missing:
        problems.append(job.what_to_give())
    if unknown and is_from_a_log:
        job = replace(job, notes=[*job.notes, f"The log's arguments that have no flag here are left out: {unknown}."])
    elif unknown:
        problems.append(
            f"{megatron} does not know {unknown}. Give --megatron the release or the fork that the job runs on. "
            f"Or, if they change no memory, leave them out with\n  {shlex.join(without(*names))}"
        )
    if problems and not job.missing:
        refusal = _first_look(tracing, job.trace("Megatron's checks", 0, gathers=job.gathers, until="build"))[0].failure
        problems += [f"Without them, it refuses the job: {refusal.message}"] if refusal else []
    if problems:
        raise InputError("\n".join([*problems, *job.cautions]))
    return job


def _error_for(failure: Failure, megatron: Source, log: Path) -> ReftrainError:
    message = f"{failure.message}\nThe log is {log}"
    if log.exists():
        message = with_engine_hint(message, log.read_text(errors="replace"), "--transformer-engine")
    if failure.phase == "emulator":
        return RunError(f"cannot trace this job: {message}")
    if failure.phase in ("parser", "build"):
        return InputError(f"{megatron} refuses this job: {message}")
    return RunError(f"{megatron} broke in the traced {failure.phase}: {message}")


def _name(job: TracedJob, start: str) -> str:
    return f"{start}-{'on' if job.gathers else 'off'}"


def _plan(job: TracedJob, question: Question) -> dict[str, list[Trace]]:
    """For each arm, a trace of each stage. The job's own arms come first."""
    traces: dict[str, list[Trace]] = {}
    arms = sorted(FOUR_ARMS.values(), key=lambda arm: (arm.resumed, arm.gathers != job.gathers))
    for arm in arms:
        if arm.gathers and not (job.gathers or job.can_gather):
            continue
        traces[str(arm)] = []
        for stage in range(job.stages):
            saver = traces[str(arm.from_scratch)][stage] if arm.resumed else None
            title = f"{arm} of stage {stage}" if job.stages > 1 else str(arm)
            trace = job.trace(title, stage, gathers=arm.gathers, saver=saver, imbalance=question.imbalance)
            traces[str(arm)].append(replace(trace, load_fix=question.load_fix and arm.resumed))
    if not question.load_fix:
        traces[_FIXED_LOAD] = [
            replace(
                trace, title=f"{trace.title}, load fix", load_fix=True, settings=replace(trace.settings, until="load")
            )
            for trace in traces[_name(job, "resume")]
        ]
    return traces


def _stages(outcomes: Sequence[Outcome]) -> list[Footprint]:
    """Empty unless every stage was traced."""
    footprints = [outcome.footprint for outcome in outcomes if outcome.footprint]
    return footprints if len(footprints) == len(outcomes) else []


def _failures(found: dict[str, list[Outcome]]) -> list[str]:
    arms_by_cause: dict[Failure, list[str]] = {}
    for name, outcomes in found.items():
        failure = next((outcome.failure for outcome in outcomes if outcome.failure), None)
        if failure:
            arms_by_cause.setdefault(failure, []).append(name)
    return [
        f"The trace of {', '.join(names)} stopped in the {failure.phase}: {failure.message}."
        for failure, names in arms_by_cause.items()
    ]


def _answer(
    job: TracedJob, question: Question, found: dict[str, list[Outcome]], trainer: str, warnings: list[str]
) -> Explanation:
    arms = {}
    for name in FOUR_ARMS:
        stages = _stages(found.get(name, []))
        if stages:
            arms[name] = replace(max(stages, key=peak_of), stages=stages)
    gpu, start = GPUS[str(question.gpu)], "fine-tune" if job.fine_tunes else "resume"
    scratch, resumed = arms[_name(job, "scratch")], arms.get(_name(job, "resume"))
    is_load_higher = job.loads and resumed is not None and peak_of(resumed) > peak_of(scratch)
    own_arm = _name(job, "resume" if is_load_higher else "scratch")
    fits: bool | None = peak_of(arms[own_arm]) <= gpu.total_memory

    fitting = on_fitting(arms[own_arm], gpu, start if is_load_higher else None)
    if is_load_higher:
        fitting += on_the_other_start(scratch, arms[own_arm], gpu, "From scratch")
    elif resumed and not job.loads:
        fitting += on_the_other_start(resumed, scratch, gpu, "Resumed from a checkpoint,")
    elif not resumed and job.loads and fits:
        fits, fitting = (
            None,
            f"There is no verdict on the job's {start}, which could not be traced. From scratch: {fitting}",
        )
    paragraphs = [fitting]
    if "scratch-on" in arms and "scratch-off" in arms:
        paragraphs.append(on_gather(arms, start))
    elif not (job.gathers or job.can_gather):
        paragraphs.append(NOT_SHARDED if job.recipe else NO_FP8)
    left_out = [*dict.fromkeys(why for outcomes in found.values() for outcome in outcomes for why in outcome.left_out)]
    saved, fixed_loads = None, _stages(found.get(_FIXED_LOAD, []))
    if resumed and fixed_loads:
        saved = max(0, peak_of(resumed) - with_fixed_loads(resumed, fixed_loads))
        paragraphs.append(on_the_load_fix(resumed, fixed_loads, gpu, start, is_whole=not left_out))
    if left_out:
        paragraphs.append(f"The load fix does not know all of this Megatron: {'; '.join(left_out)}.")

    return Explanation(
        trainer=trainer,
        ranks=job.ranks,
        figures=dict.fromkeys(("resident_bytes", "load_peak_bytes", "peak_bytes"), "traced"),
        arms=arms,
        verdict="\n".join(paragraphs),
        notes=job.notes + job.unbounded + _assumptions(job, question, found[_name(job, "scratch")][0].vocabulary),
        advice=LOAD_FIX if saved else None,
        fits=fits,
        gpu=question.gpu,
        capacity_bytes=gpu.total_memory,
        own_arm=own_arm,
        load_fix_saves_bytes=saved,
        warnings=warnings + _failures(found),
        fine_tunes=job.fine_tunes,
    )


def _assumptions(job: TracedJob, question: Question, vocabulary: int | None) -> list[str]:
    notes = [f"The vocabulary is {vocabulary:,} with its padding."] if vocabulary else []
    if job.given.has("num-experts") and question.imbalance == 1:
        notes.append("Routing is balanced. A real router sends some ranks more, which --imbalance can show.")
    elif job.given.has("num-experts"):
        notes.append(
            f"In every layer, this rank's experts get {question.imbalance:g} times their share, if there is that much."
        )
    if question.load_fix:
        notes.append("Loads are traced with the load fix.")
    return notes


ON_TOP = "Fragmentation, NCCL's buffers and the CUDA context come on top, and often take several GiB."


def peak_of(arm: Footprint) -> int:
    return arm.peak_phase.peak_bytes


def _place(arm: Footprint) -> str:
    phase = arm.peak_phase
    when = f"step {phase.iteration}" if phase.name == "step" else f"the {phase.name}"
    if len(arm.stages) == 1:
        return f"on every rank, in {when}"
    stage = next(number for number, stage in enumerate(arm.stages) if stage.rank == arm.rank)
    return f"on pipeline stage {stage} (rank {arm.rank:,}), in {when}"


def _room(peak: int, gpu: Properties) -> str:
    room = gpu.total_memory - peak
    return f"fits, with {in_mib(room)} to spare" if room >= 0 else f"does not fit, by {in_mib(-room)}"


def on_fitting(own: Footprint, gpu: Properties, start: str | None) -> str:
    """`start` is "resume" or "fine-tune" if a run that began with a load sets the peak."""
    sentence = f"On {gpu.name} GPUs of {in_mib(gpu.total_memory)}, the job {_room(peak_of(own), gpu)}."
    when = f" of a {start}" if start else ""
    return f"{sentence} Its peak is {in_mib(peak_of(own))}, {_place(own)}{when}. {ON_TOP}"


def on_the_other_start(other: Footprint, own: Footprint, gpu: Properties, start: str) -> str:
    """Nothing, unless that start is more than 1% apart."""
    if abs(peak_of(other) - peak_of(own)) < peak_of(own) / 100:
        return ""
    return f" {start} it peaks at {in_mib(peak_of(other))} and {_room(peak_of(other), gpu)}."


def on_gather(arms: Mapping[str, Footprint], start: str) -> str:
    savings = {
        when: peak_of(arms[f"{kind}-off"]) - peak_of(arms[f"{kind}-on"])
        for kind, when in (("scratch", "from scratch"), ("resume", f"on a {start}"))
        if f"{kind}-off" in arms and f"{kind}-on" in arms
    }
    pays = [saved > 0 for saved in savings.values()]
    amounts = [f"by {in_mib(abs(saved))} {when}" for when, saved in savings.items()]
    verbs = ["lowers" if saved >= 0 else "raises" for saved in savings.values()]
    outcome = "pays" if all(pays) else "pays only in part" if any(pays) else "does not pay"
    if len(set(verbs)) == 1:
        return f"Gather {outcome}: it {verbs[0]} the peak {' and '.join(amounts)}."
    return f"Gather {outcome}: it {verbs[0]} the peak {amounts[0]}, but {verbs[1]} it {amounts[1]}."


def with_fixed_loads(stock: Footprint, loads: list[Footprint]) -> int:
    """The run's peak, if each stage's load were the repaired one."""
    others = [phase.peak_bytes for stage in stock.stages for phase in stage.phases if phase.name != "load"]
    return max(*others, *map(peak_of, loads))


def on_the_load_fix(stock: Footprint, loads: list[Footprint], gpu: Properties, start: str, *, is_whole: bool) -> str:
    before, after = (max(stage.load_peak_bytes or 0 for stage in stages) for stages in (stock.stages, loads))
    peak = with_fixed_loads(stock, loads)
    if after >= before:
        why = "this load holds none of the copies that it removes" if is_whole else "not all of its repairs apply"
        return f"--load-fix would save nothing: {why}."
    sentence = f"--load-fix would lower the load's peak from {in_mib(before)} to {in_mib(after)}"
    if peak >= peak_of(stock):
        return f"{sentence}, but the job's peak is elsewhere."
    return f"{sentence}. A {start} then peaks {in_mib(peak_of(stock) - peak)} lower, and {_room(peak, gpu)}."
