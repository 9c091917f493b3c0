"""How unevenly a real router may spread the tokens before a job stops fitting."""

from contextlib import suppress
from dataclasses import replace

from reftrain.subjects.megatron.fit.asking import Asker, Plan
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.fit.verdict import JobFit, RankFit

_FIRST_TRY = 2.0
_LEAST_TRY = 1.1  # nearer to 1, the allocator's rounding would drown the slope


def possible_imbalance(job: TracedJob) -> float:
    """That of a rank which is sent all that it can be."""
    flags = job.given
    most = min(job.size("expert-model"), flags.get("num-experts", 1) / flags.value("moe-router-topk"))
    with suppress(ValueError):  # which Megatron's parser will report
        if (capacity := float(flags.get("moe-expert-capacity-factor", most))) >= 0:  # a negative one means none
            most = min(most, capacity)
    return max(1.0, float(most))


def most_imbalance(job: TracedJob) -> float:
    """It is 1 if the router has no say."""
    is_fixed = any(map(job.given.has, ("moe-router-force-load-balancing", "moe-pad-expert-input-to-capacity")))
    return 1.0 if is_fixed else possible_imbalance(job)


def _highest_step(rank: RankFit) -> int:
    return max(phase.peak_bytes for phase in rank.traced.phases if phase.name == "step")


class _Stage:
    """Its need grows with the imbalance, almost in a straight line."""

    def __init__(self, ranks: list[RankFit]) -> None:
        self.balanced = ranks[0]
        # Only runs from scratch are traced again, and a resumed one may hold more in its steps.
        self._budget = self.balanced.budget.low - (max(map(_highest_step, ranks)) - _highest_step(self.balanced))

    @property
    def safe_until(self) -> float:
        """Even if all that a step adds to the bytes at rest grew with the imbalance."""
        need = self.balanced.need
        return 1 + (self._budget - need) / max(need - self.balanced.traced.resident_bytes, 1)

    def limit(self, tried: float, need: int) -> float:
        slope = max(need - self.balanced.need, 1) / (tried - 1)
        return 1 + max(self._budget - self.balanced.need, 0) / slope


def imbalance_limit(asker: Asker, plan: Plan, balanced: JobFit) -> float | None:
    """Of a job that fits when balanced. It is at most `most_imbalance`, and None if a trace broke.

    One stage gives an estimate, at which all stages are traced that could stop fitting before it.
    """
    most = most_imbalance(plan.job)
    numbers = dict.fromkeys(rank.stage for rank in balanced.ranks)
    stages = [_Stage([rank for rank in balanced.ranks if rank.stage == number]) for number in numbers]
    stages.sort(key=lambda stage: stage.safe_until)
    limit, tried = most, min(_FIRST_TRY, most)
    for at_most in (1, len(stages)):
        chosen = {stage.balanced.stage: stage for stage in stages[:at_most] if stage.safe_until < limit}
        if not chosen:
            break
        uneven = replace(plan, imbalance=tried)
        traces = uneven.select([plan.arm("scratch")], chosen)
        asker.run(f"imbalance {tried:g}", traces)
        if not (found := asker.judge(uneven, traces)):
            return None
        limits = [chosen[rank.stage].limit(tried, rank.need) for rank in found.ranks]
        if at_most > 1:
            limits += [stage.safe_until for stage in stages if stage not in chosen.values()]
        limit = min(most, *limits)
        tried = min(most, round(max(limit, _LEAST_TRY), 2))
    return limit


def condition(found: JobFit, plan: Plan) -> str:
    """It follows "the job fits, with ... to spare", or another verdict."""
    if plan.imbalance > 1 or most_imbalance(plan.job) == 1:
        return ""
    return f", {'even if' if found.deciding.fit == 'does not fit' else 'if'} routing is balanced"


def on_the_limit(limit: float, job: TracedJob, subject: str) -> str:
    if limit >= most_imbalance(job):
        return f"{subject} still fits however the router spreads the tokens."
    return (
        f"{subject} stops fitting at an imbalance of about {limit:.2f}: "
        "when one rank's experts get that many times their share in every layer."
    )
