"""Single changes that would make a job fit. Each is traced; none is judged for its speed."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from reftrain.config.flags import without
from reftrain.record.explanation import Suggestion
from reftrain.subjects.megatron.fit.allocator import not_replayed
from reftrain.subjects.megatron.fit.asking import Asker, Plan
from reftrain.subjects.megatron.fit.imbalance import condition
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.fit.traces import ALLOCATOR_VARIABLES
from reftrain.subjects.megatron.fit.verdict import JobFit, RankFit

_EXPANDABLE = "expandable_segments:True"
_LOAD_FIX = "torchrun ... -m reftrain.load_fix"
_FULL_RECOMPUTATION = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
_SMALLER_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"

# Ever stronger forms of one change. The first that works is suggested.
Ladder = list[list[str]]


def _recomputation(job: TracedJob) -> Ladder:
    flags = job.given
    if flags.get("recompute-granularity") == "full":
        is_every_layer = (flags.get("recompute-method"), flags.get("recompute-num-layers")) == ("uniform", 1)
        return [] if is_every_layer else [_FULL_RECOMPUTATION.split()]
    is_selective = flags.has("recompute-granularity") or flags.has("recompute-activations")
    modules = flags.get("recompute-modules", ["core_attn"]) if is_selective else []
    more = ["moe" if flags.has("num-experts") else "mlp"]
    more += ["mla_up_proj"] if flags.has("multi-latent-attention") else []
    selective = ["--recompute-granularity", "selective", "--recompute-modules", *dict.fromkeys([*modules, *more])]
    in_the_way = [name for name in ("recompute-activations", "recompute-modules") if flags.has(name)]
    full = [*_FULL_RECOMPUTATION.split(), *without(*in_the_way)]
    return [full] if set(more) <= set(modules) else [selective, full]


def _smaller(job: TracedJob, name: str) -> Ladder:
    """Divisors, so that the global batch stays whole. Each is at most half of the one before."""
    given = size = job.given.get(name, 1)
    ladder = []
    while size > 1:
        size = next(smaller for smaller in range(size // 2, 0, -1) if given % smaller == 0)
        ladder.append([f"--{name}", str(size)])
    return ladder


def _doubled(job: TracedJob, kind: str) -> Ladder:
    """On the same GPUs if they suffice, and then on twice as many."""
    flags = [f"--{kind}-parallel-size", str(2 * job.size(kind))]
    if kind == "tensor-model" and not job.given.has("sequence-parallel"):
        flags.append("--sequence-parallel")
    return [flags, [*flags, "--ranks", str(2 * job.ranks)]]


def ladders(job: TracedJob) -> Iterator[Ladder]:
    """The cheapest kind first: what changes the least about the job's numbers, work and machines."""
    is_sharded = job.given.has("use-distributed-optimizer")
    if not is_sharded and job.replicas > 1:
        yield [["--use-distributed-optimizer"]]
    if job.can_gather and not (job.gathers or job.why_no_gather):
        yield [list(job.gather_flags)]
    if is_sharded and job.given.value("optimizer") == "adam" and job.given.value("exp-avg-dtype") == "fp32":
        yield [_SMALLER_MOMENTS.split()]
    yield _recomputation(job)
    yield _smaller(job, "eval-micro-batch-size")
    yield _smaller(job, "micro-batch-size")
    experts = ["expert-model"] if job.given.has("num-experts") else []
    for kind in (*experts, "tensor-model", "pipeline-model", "context"):
        yield _doubled(job, kind)
    if is_sharded:
        yield [["--ranks", str(2 * job.ranks)]]


def _with_expandable_segments(found: JobFit) -> tuple[str, JobFit] | None:
    """It takes no new trace. Megatron refuses them beside NCCL's registered buffers."""
    first = found.ranks[0]
    options = [option for option in "".join(first.history.settings[:1]).split(",") if option]
    if _EXPANDABLE in options or first.job.given.has("use-nccl-ub") or not_replayed(first.history):
        return None
    setting = ",".join([*(option for option in options if "expandable_segments" not in option), _EXPANDABLE])
    ranks = [
        replace(rank, traced=replace(rank.traced, history=replace(rank.history, settings=(setting,))))
        for rank in found.ranks
    ]
    variable = next(filter((os.environ | first.job.environment).get, ALLOCATOR_VARIABLES), ALLOCATOR_VARIABLES[0])
    return f"{variable}={shlex.quote(setting)}", replace(found, ranks=ranks)


def _needs_one_connection(rank: RankFit) -> bool:
    """A trace sets that variable if nobody has."""
    is_set = "CUDA_DEVICE_MAX_CONNECTIONS" in {*os.environ, *rank.job.launch.exported}
    return not is_set and rank.machine.gpu.major < 10 and rank.job.size("tensor-model") * rank.job.size("context") > 1


def _is_better(changed: JobFit | None, found: JobFit) -> bool:
    """A change that adds a doubt does not work."""
    if changed is None or not set(changed.doubts) <= set(found.doubts):
        return False
    if found.deciding.fit == "fits":  # and yet its log ran out of memory
        return changed.deciding.room.low > found.deciding.room.low
    return changed.deciding.fit == "fits" or (changed.deciding.fit, found.deciding.fit) == ("tight", "does not fit")


def _try(asker: Asker, plans: dict[str, Plan], found: JobFit) -> dict[str, JobFit]:
    """Those that are better. The stage that decided comes first, since most that fail, fail there."""
    better: dict[str, JobFit] = {}
    for stages in ([found.deciding.stage], None):
        traces = {change: plan.select(plan.own_arms, stages) for change, plan in plans.items()}
        asker.run("suggestions", [trace for own in traces.values() for trace in own])
        fits = {change: asker.judge(plan, traces[change]) for change, plan in plans.items()}
        better = {change: fit for change, fit in fits.items() if fit and _is_better(fit, found)}
        plans = {change: plans[change] for change in better}
    return better


def suggest(asker: Asker, plan: Plan, found: JobFit, read: Callable[[Sequence[str]], TracedJob]) -> list[Suggestion]:
    """`read` gives the user's job with more flags."""
    job = plan.job
    kinds: list[list[tuple[str, Plan]]] = []
    if job.loads and not plan.load_fix:
        kinds.append([(_LOAD_FIX, replace(plan, load_fix=True))])
    for ladder in ladders(job):
        possible = ((flags, changed) for flags in ladder if not (changed := read(flags)).missing)
        jobs = ((flags, replace(job.with_flags(flags), given=changed.given)) for flags, changed in possible)
        kinds.append([(shlex.join(flags), replace(plan, job=changed)) for flags, changed in jobs])

    best: dict[int, tuple[str, JobFit]] = {}
    if (expandable := _with_expandable_segments(found)) and _is_better(expandable[1], found):
        best[-1] = expandable
    for rung in count():
        settled = {kind for kind, (_, fit) in best.items() if fit.deciding.fit == "fits"}
        tried = {kind: rungs[rung] for kind, rungs in enumerate(kinds) if rung < len(rungs) and kind not in settled}
        if not tried:
            break
        better = _try(asker, dict(tried.values()), found)
        for kind, (change, _) in tried.items():
            if change in better and (kind not in best or better[change].deciding.fit == "fits"):
                best[kind] = change, better[change]

    def suggestion(change: str, fit: JobFit) -> Suggestion:
        changed = fit.deciding.job
        before, after = (each.known_bugs(job.megatron.version) for each in (job, changed))
        bugs = [bug for bug in after if bug not in before]
        verdict = f"It {fit.briefly()}{condition(fit, replace(plan, job=changed))}."
        if _needs_one_connection(fit.deciding) and not _needs_one_connection(found.deciding):
            verdict += " Megatron then insists on CUDA_DEVICE_MAX_CONNECTIONS=1."
        return Suggestion(change, fit.fit, fit.deciding.room, verdict, bugs)

    return [suggestion(*best[kind]) for kind in sorted(best)]
