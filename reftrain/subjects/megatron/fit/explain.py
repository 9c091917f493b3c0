"""Traces the job as given, and then what else it could be, and makes one answer of them."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from reftrain.config.arms import FOUR_ARMS
from reftrain.config.flags import Flags, group
from reftrain.config.launch_files.command import Launch
from reftrain.emulator.gpus import GPUS
from reftrain.errors import ReftrainError, RunError, say
from reftrain.record.explanation import NO_FP8, NOT_SHARDED, Explanation, Footprint, Suggestion
from reftrain.record.logged import Logged, OutOfMemory
from reftrain.record.model import in_mib
from reftrain.subjects.megatron.estimate.explain import LOAD_FIX
from reftrain.subjects.megatron.fit.asking import FIXED_LOAD, Asker, Plan, error_for, is_refusal
from reftrain.subjects.megatron.fit.beside_the_log import on_the_log
from reftrain.subjects.megatron.fit.imbalance import (
    condition,
    imbalance_limit,
    most_imbalance,
    on_the_limit,
    possible_imbalance,
)
from reftrain.subjects.megatron.fit.job import TracedJob, read_job
from reftrain.subjects.megatron.fit.outside import Machine
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.fit.suggestions import suggest
from reftrain.subjects.megatron.fit.traces import Failure, Trace
from reftrain.subjects.megatron.fit.verdict import JobFit, RankFit, headline
from reftrain.subjects.megatron.releases.known import newer_than_known
from reftrain.subjects.megatron.releases.sources import (
    Source,
    linear_attention_path,
    megatron_source,
    optimizers_path,
    python_path,
    transformer_engine_source,
    why_no_async_save,
)

_FOR_BLACKWELL = ("mxfp8", "nvfp4")
_FIGURES = {
    **dict.fromkeys(("resident_bytes", "load_peak_bytes", "peak_bytes", "reserved_bytes"), "traced"),
    "outside_bytes": "predicted",
}
_SAME_GPU = 0.005  # drivers move CUDA's total by less


@dataclass(frozen=True)
class Question:
    megatron: str
    transformer_engine: str | None = None
    gpu: str | None = None
    gpu_memory: int | None = None
    outside: int | None = None
    load_fix: bool = False
    imbalance: float | None = None
    quick: bool = False
    suggest: bool = False
    logged: Logged = field(default_factory=Logged)  # if the job was read from a log


def _folders_for(job: TracedJob, megatron: Source, engine: Source) -> list[Path]:
    async_save = job.given.has("async-save")
    if async_save and (why_not := why_no_async_save(megatron, emulated=True)):
        raise RunError(f"reftrain cannot trace this job here: {why_not}. Upgrade torch, or give --without async-save")
    folders = python_path(megatron, engine, say, async_save=async_save)
    if job.has_other_mixers:
        folders += linear_attention_path(megatron, say)
    return folders + optimizers_path(job.given.get("optimizer", "adam"), say)


def _is_like(gpu: str, capacity: int) -> bool:
    return abs(GPUS[gpu].total_memory / capacity - 1) < _SAME_GPU


def machine_for(job: TracedJob, question: Question) -> tuple[str, Machine]:
    """The GPU whose kernels are traced, and the one that is judged. A log's capacity counts unless another is named."""
    error = question.logged.out_of_memory or OutOfMemory()
    name = question.gpu or ("gb200" if job.recipe in _FOR_BLACKWELL else "h100")
    is_the_logs = error.capacity and (not question.gpu or _is_like(question.gpu, error.capacity))
    capacity = question.gpu_memory or (error.capacity if is_the_logs else None) or GPUS[name].total_memory
    if not question.gpu:
        name = next((other for other in (name, *GPUS) if _is_like(other, capacity)), name)
    gpu = replace(GPUS[name], total_memory=capacity)
    logged_outside = error.outside if capacity == error.capacity else None
    return name, Machine(gpu, _is_like(name, capacity), question.outside, logged_outside)


def _as_given(asker: Asker, plan: Plan) -> tuple[Plan, JobFit]:
    """Or with the value of a flag that Megatron's refusal names. Only the stages that may need most are traced."""
    traces = plan.select(plan.own_arms, asker.leading_stages(plan))
    refusal = asker.run("the job as given", traces)[0].failure
    if refusal and is_refusal(refusal) and (advice := plan.job.advised_by(refusal.message)):
        why = f"it is traced with {shlex.join(advice)}, since Megatron refuses it as given ({refusal.message})"
        plan = replace(plan, job=plan.job.with_flags(advice).doubted(why))
        asker.run("the job as advised", traces := plan.select(plan.own_arms, asker.leading_stages(plan)))
    return plan, _judged(asker, plan, traces)


def _judged(asker: Asker, plan: Plan, traces: Sequence[Trace]) -> JobFit:
    if found := asker.judge(plan, traces):
        return found
    broken = next(trace for trace in traces if not asker.outcomes[trace].footprint)
    failure = asker.outcomes[broken].failure or Failure("emulator", "the trace ended without an outcome")
    raise error_for(failure, plan.job.megatron, asker.log(broken))


def _is_as_logged(arguments: Sequence[str], question: Question, machine: Machine) -> bool:
    """Whether the question is about the log's own run, and not about a way to mend it."""
    logged = question.logged
    changes = [flag for flag in group(arguments, {}) if flag.name != "vocab-size"]
    capacity = logged.out_of_memory and logged.out_of_memory.capacity
    is_another_gpu = capacity != machine.gpu.total_memory if capacity else question.gpu or question.gpu_memory
    return not (changes or is_another_gpu or (question.load_fix and not logged.load_fix))


def _plan(asker: Asker, job: TracedJob, question: Question) -> Plan:
    job = asker.accepted(job)
    load_fix = question.load_fix or job.launch.applies_load_fix or question.logged.load_fix
    return Plan(job, min(question.imbalance or 1.0, possible_imbalance(job)), load_fix)


def _shows_the_error(tracing: Tracing, read: Callable[[], TracedJob], question: Question, error: OutOfMemory) -> bool:
    """Whether a log's own job, which `read` gives, may run out of memory by its trace too."""
    question = replace(question, load_fix=False)
    if error.capacity:
        question = replace(question, gpu=None, gpu_memory=None)
    try:
        job = read()
        asker = Asker(tracing, machine_for(job, question)[1])
        return _as_given(asker, _plan(asker, job, question))[1].deciding.fit != "fits"
    except ReftrainError:  # the user's flags may mend that
        return False


def _first_paragraph(
    asker: Asker, plan: Plan, found: JobFit, question: Question, announce: Callable[[str], None], *, ran_out: bool
) -> tuple[str, float | None]:
    """And the imbalance up to which the job fits. That takes more traces, so the verdict is announced before it."""
    announce(verdict := headline(found, plan.imbalance, condition(found, plan), ran_out=ran_out))
    fits = (found.deciding.fit if ran_out else found.fit) == "fits"
    is_open = fits and question.imbalance is None and most_imbalance(plan.job) > 1
    if not (limit := imbalance_limit(asker, plan, found) if is_open else None):
        return verdict, None
    announce(sentence := on_the_limit(limit, plan.job, "What was traced" if ran_out else "The job"))
    return f"{verdict} {sentence}", limit


def explain_by_tracing(
    launch: Launch, arguments: Sequence[str], question: Question, announce: Callable[[str], None]
) -> Explanation:
    """`announce` hears the answer's first paragraph in parts, as soon as each is known."""
    megatron = megatron_source(question.megatron, say)
    engine = transformer_engine_source(question.transformer_engine, megatron, say)
    newer = newer_than_known(megatron.version, engine.version)
    for warning in newer:  # at once too, since it may be why the trace breaks
        say(warning)
    job, logged = read_job(launch, arguments, megatron), question.logged
    gpu, machine = machine_for(job, question)
    is_as_logged = _is_as_logged(arguments, question, machine)
    ran_out = bool(logged.out_of_memory) and is_as_logged
    with Tracing(_folders_for(job, megatron, engine), gpu, job.environment) as tracing:
        unchanged = partial(read_job, launch, Flags([], arguments).words_of("vocab-size"), megatron)
        if logged.out_of_memory and not _shows_the_error(tracing, unchanged, question, logged.out_of_memory):
            job = job.doubted("no trace shows why the log's run ran out of memory")
        asker = Asker(tracing, machine)
        plan, first = _as_given(asker, _plan(asker, job, question))
        job = plan.job
        verdict, limit = _first_paragraph(asker, plan, first, question, announce, ran_out=ran_out)
        asker.run("the other stages", own := plan.select(plan.own_arms))
        found = _judged(asker, plan, own)
        if headline(found, plan.imbalance) != headline(first, plan.imbalance):
            announce("\nA stage that was traced later changes that.")
            verdict, limit = _first_paragraph(asker, plan, found, question, announce, ran_out=ran_out)
        paragraphs = [verdict]
        paragraphs += on_the_log(logged, found, is_as_logged=is_as_logged)

        suggestions: list[Suggestion] | None = None
        if question.suggest and (ran_out or found.deciding.fit != "fits"):
            suggestions = suggest(asker, plan, found, lambda more: read_job(launch, [*arguments, *more], megatron))
            paragraphs += [] if suggestions else ["None of the single changes that were traced makes it fit."]
        elif question.suggest:
            suggestions = []
        if not question.quick:
            asker.run("other arms", plan.select(list(plan.traces)))

    fits = _fits_by_arm(asker, plan)
    others, saved = _on_other_arms(asker, plan, fits, found)
    untold = [] if found.fit == "unknown" and not ran_out else found.doubts  # by the headline
    is_resumed = found.deciding.is_resumed and plan.arm("resume") in fits  # a column needs every stage
    arms = {name: _column(fits[name]) for name in FOUR_ARMS if name in fits}
    if arms[own_arm := plan.arm("resume" if is_resumed else "scratch")].peak_bytes != _peak(fits[own_arm]):
        untold.append("The table's peak is in a save. The job has no --save, so the verdict leaves that out.")
    return Explanation(
        trainer=f"{megatron} with {engine}",
        ranks=job.ranks,
        figures=dict(_FIGURES),
        arms=arms,
        verdict="\n".join(paragraphs + others),
        notes=job.notes + untold + _assumptions(asker, plan, question, gpu),
        advice=LOAD_FIX if saved else None,
        fit="does not fit" if ran_out else found.fit,
        gpu=gpu,
        capacity_bytes=machine.gpu.total_memory,
        own_arm=own_arm,
        room_bytes=found.deciding.room,
        outside_bytes=found.deciding.outside,
        imbalance_limit=limit and round(limit, 2),
        suggestions=suggestions,
        load_fix_saves_bytes=saved,
        warnings=[*newer, *job.cautions, *job.known_bugs(megatron.version), *_failures(asker, plan)],
        fine_tunes=job.fine_tunes,
    )


def _fits_by_arm(asker: Asker, plan: Plan) -> dict[str, JobFit]:
    """Of those whose every stage was traced."""
    fits = {}
    for name, traces in plan.traces.items():
        is_whole = all(trace in asker.outcomes and asker.outcomes[trace].footprint for trace in traces)
        if is_whole and (found := asker.judge(plan, traces)):
            fits[name] = found
    return fits


def _column(found: JobFit) -> Footprint:
    stages = [rank.with_reserved() for rank in found.ranks]
    return replace(max(stages, key=lambda stage: stage.peak_phase.peak_bytes), stages=stages)


def _peak(found: JobFit) -> int:
    return max(rank.peak.peak_bytes for rank in found.ranks)


def _failures(asker: Asker, plan: Plan) -> list[str]:
    arms_by_cause: dict[Failure, list[str]] = {}
    for name, traces in plan.traces.items():
        failures = (asker.outcomes[trace].failure for trace in traces if trace in asker.outcomes)
        if failure := next(filter(None, failures), None):
            arms_by_cause.setdefault(failure, []).append(name)
    return [
        f"The trace of {', '.join(names)} stopped in the {failure.phase}: {failure.message}."
        for failure, names in arms_by_cause.items()
    ]


def _on_other_arms(asker: Asker, plan: Plan, fits: Mapping[str, JobFit], own: JobFit) -> tuple[list[str], int | None]:
    """Paragraphs, and what the load fix would save."""
    job, paragraphs, saved = plan.job, [], None
    other = fits.get(plan.arm("scratch" if own.deciding.is_resumed else "resume"))
    if other and (abs(_peak(other) - _peak(own)) >= _peak(own) / 100 or other.deciding.fit != own.deciding.fit):
        start = "From scratch" if own.deciding.is_resumed else "Resumed from a checkpoint,"
        paragraphs.append(f"{start} it peaks at {in_mib(_peak(other))} and {other.briefly()}.")
    if "scratch-on" in fits and "scratch-off" in fits:
        paragraphs.append(_on_gather({name: _peak(found) for name, found in fits.items()}, job.start))
    elif not (job.gathers or job.can_gather):
        paragraphs.append(NOT_SHARDED if job.recipe else NO_FP8)
    outcomes = (asker.outcomes[trace] for trace in plan.select(list(plan.traces)) if trace in asker.outcomes)
    left_out = [*dict.fromkeys(why for outcome in outcomes for why in outcome.left_out)]
    if (stock := fits.get(plan.arm("resume"))) and FIXED_LOAD in fits:
        pairs = zip(stock.ranks, fits[FIXED_LOAD].ranks, strict=True)
        fixed = replace(stock, ranks=[_with_load(rank, load.traced) for rank, load in pairs])
        saved = max(0, _peak(stock) - _peak(fixed))
        paragraphs.append(_on_the_load_fix(stock, fixed, job.start, is_whole=not left_out))
    if left_out:
        paragraphs.append(f"The load fix does not know all of this Megatron: {'; '.join(left_out)}.")
    return paragraphs, saved


def _with_load(rank: RankFit, load: Footprint) -> RankFit:
    """The run, as if it had begun with that other build and load."""
    assert load.history
    rest = slice(len(load.phases), None)
    history = replace(rank.history, phases=load.history.phases + rank.history.phases[rest])
    phases = load.phases + rank.traced.phases[rest]
    return replace(rank, traced=replace(rank.traced, loading=load.loading, phases=phases, history=history))


def _assumptions(asker: Asker, plan: Plan, question: Question, gpu: str) -> list[str]:
    vocabulary = asker.outcomes[plan.traces[plan.arm("scratch")][0]].vocabulary
    notes = [f"The vocabulary is {vocabulary:,} with its padding."] if vocabulary else []
    if not (asker.machine.is_named or question.gpu):
        notes.append(f"Kernels and their workspaces are those of the {GPUS[gpu].name}; --gpu chooses another's.")
    if plan.job.is_from_a_log:
        notes.append("A log does not show PYTORCH_CUDA_ALLOC_CONF, so it is taken from your environment.")
    if plan.imbalance < (question.imbalance or 1):
        notes.append(f"This job's imbalance cannot be above {plan.imbalance:g}.")
    if plan.imbalance > 1:
        notes.append("The figures are those of a rank that has the imbalance in every layer. Others then get less.")
    elif most_imbalance(plan.job) > 1:
        notes.append("The figures are for balanced routing, and --imbalance gives others.")
    if plan.load_fix:
        notes.append("Loads are traced with the load fix.")
    return notes


def _on_gather(peaks: Mapping[str, int], start: str) -> str:
    savings = {
        when: peaks[f"{kind}-off"] - peaks[f"{kind}-on"]
        for kind, when in (("scratch", "from scratch"), ("resume", f"on a {start}"))
        if f"{kind}-off" in peaks and f"{kind}-on" in peaks
    }
    pays = [saved > 0 for saved in savings.values()]
    amounts = [f"by {in_mib(abs(saved))} {when}" for when, saved in savings.items()]
    verbs = ["lowers" if saved >= 0 else "raises" for saved in savings.values()]
    outcome = "pays" if all(pays) else "pays only in part" if any(pays) else "does not pay"
    if len(set(verbs)) == 1:
        return f"Gather {outcome}: it {verbs[0]} the peak {' and '.join(amounts)}."
    return f"Gather {outcome}: it {verbs[0]} the peak {amounts[0]}, but {verbs[1]} it {amounts[1]}."


def _on_the_load_fix(stock: JobFit, fixed: JobFit, start: str, *, is_whole: bool) -> str:
    before, after = (max(rank.traced.load_peak_bytes or 0 for rank in found.ranks) for found in (stock, fixed))
    if after >= before:
        why = "this load holds none of the copies that it removes" if is_whole else "not all of its repairs apply"
        return f"--load-fix would save nothing: {why}."
    sentence = f"--load-fix would lower the load's peak from {in_mib(before)} to {in_mib(after)}"
    if _peak(fixed) >= _peak(stock):
        return f"{sentence}, but the job's peak is elsewhere."
    return f"{sentence}. A {start} then peaks {in_mib(_peak(stock) - _peak(fixed))} lower, and {fixed.briefly()}."
