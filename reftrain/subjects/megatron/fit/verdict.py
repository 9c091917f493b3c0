"""Whether a job fits: each traced rank's allocations are replayed in what the GPU leaves to torch's allocator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reftrain.record.allocations import History
from reftrain.record.explanation import Fit, Footprint, Range, total
from reftrain.record.model import Phase, in_mib, mib
from reftrain.subjects.megatron.fit.allocator import least_budget, not_replayed, replay
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.fit.outside import Machine, outside
from reftrain.subjects.megatron.fit.replaced import most_saved


@dataclass(frozen=True)
class RankFit:
    job: TracedJob
    machine: Machine
    traced: Footprint
    stage: int
    is_resumed: bool = False

    def _happens(self, phase: str) -> bool:
        return phase != "save" or self.job.given.has("save")

    @cached_property
    def history(self) -> History:
        assert self.traced.history
        phases = tuple(phase for phase in self.traced.history.phases if self._happens(phase.name))
        return replace(self.traced.history, phases=phases)

    @property
    def peak(self) -> Phase:
        phases = (phase for phase in self.traced.phases if self._happens(phase.name))
        return max(phases, key=lambda phase: phase.peak_bytes)

    @cached_property
    def outside(self) -> dict[str, Range]:
        return outside(self.traced, self.job, self.machine)

    @cached_property
    def budget(self) -> Range:
        """What the real job may save counts as more room for the traced one."""
        capacity, (least, most) = self.machine.gpu.total_memory, total(self.outside.values())
        return Range(capacity - most, capacity - least + most_saved(self.job.given, self.traced))

    @cached_property
    def runs(self) -> dict[int, bool]:
        """By budget, all over the range: a job may run in one and fail in a larger one."""
        low, high = self.budget
        return {budget: self.runs_in(budget) for budget in (low + (high - low) * part // 4 for part in range(5))}

    @cached_property
    def need(self) -> int:
        return least_budget(self.history, known_to_run=next(filter(self.runs.get, self.runs), None))

    @property
    def room(self) -> Range:
        return Range(self.budget.low - self.need, self.budget.high - self.need)

    def runs_in(self, budget: int) -> bool:
        return budget >= self.peak.peak_bytes and replay(self.history, budget).runs

    @property
    def fit(self) -> Fit:
        if all(self.runs.values()):
            return "fits"
        return "tight" if self.room.high >= 0 else "does not fit"

    def with_reserved(self) -> Footprint:
        """In the middle of the range if the job runs there, and otherwise on a GPU that is large enough."""
        middle = self.machine.gpu.total_memory - sum(total(self.outside.values())) // 2
        replayed = replay(self.history, middle) if self.runs_in(middle) else replay(self.history)
        return replace(self.traced, reserved_bytes=replayed.reserved_bytes, reserved_timeline=replayed.timeline)


def _deciding(ranks: list[RankFit]) -> RankFit:
    """The one with the worst verdict, and then the least room. Replays take long, so most ranks get only a few."""
    failing = [rank for rank in ranks if not any(rank.runs.values())]
    doubtful = [rank for rank in ranks if not all(rank.runs.values())]
    end = 1 if failing else 0
    worst, *others = sorted(failing or doubtful or ranks, key=lambda rank: rank.budget[end] - rank.peak.peak_bytes)
    for rank in others:
        if not rank.runs_in(rank.budget[end] - worst.room[end]) and rank.room[end] < worst.room[end]:
            worst = rank
    return worst


@dataclass(frozen=True)
class JobFit:
    ranks: list[RankFit]
    untraced: Sequence[str] = ()  # a doubt for each phase that broke

    @cached_property
    def deciding(self) -> RankFit:
        return _deciding(self.ranks)

    @property
    def _fails_by_placement_alone(self) -> bool:
        has_room = all(rank.peak.peak_bytes <= rank.budget.high for rank in self.ranks)
        return has_room and self.deciding.fit == "does not fit"

    @property
    def _doubts_on_the_allocator(self) -> list[str]:
        first = self.ranks[0]
        if settings := not_replayed(first.history):
            return [f"reftrain cannot replay torch's allocator with {', '.join(settings)}"]
        if first.job.is_from_a_log and not first.history.settings and self._fails_by_placement_alone:
            return ["that depends on PYTORCH_CUDA_ALLOC_CONF, which a log does not show"]
        return []

    @property
    def doubts(self) -> list[str]:
        """Why the real job may need more than these ranks. With another allocator, it may also need less."""
        return [*self.ranks[0].job.unbounded, *self.untraced, *self._doubts_on_the_allocator]

    @property
    def fit(self) -> Fit:
        if self.deciding.fit == "does not fit":
            return "unknown" if self._doubts_on_the_allocator and self._fails_by_placement_alone else "does not fit"
        return "unknown" if self.doubts else self.deciding.fit

    def as_traced(self) -> str:
        """It follows "the job"."""
        least, most = self.deciding.room
        if self.deciding.fit == "fits":
            return f"fits, with {in_mib(least)} to spare"
        if self.deciding.fit == "does not fit":
            return f"does not fit, by {in_mib(-most)}"
        if least < 0 < most:
            return f"is tight: it may lack {in_mib(-least)}, or have {in_mib(most)} to spare"
        return "is tight: whether it runs depends on how torch's segments happen to fall"

    def briefly(self) -> str:
        return f"{self.as_traced()}{', as far as it is traced' if self.fit == 'unknown' else ''}"


def in_mib_between(size: Range) -> str:
    return in_mib(size.low) if size.low == size.high else f"{mib(size.low, 0)} to {mib(size.high, 0)} MiB"


def _place(rank: RankFit, imbalance: float) -> str:
    when = f"step {rank.peak.iteration}" if rank.peak.name == "step" else f"the {rank.peak.name}"
    when += f" of a {rank.job.start}" if rank.is_resumed else ""
    where = []
    if rank.job.stages > 1:
        where.append(f"pipeline stage {rank.stage} (rank {rank.traced.rank:,})")
    elif rank.traced.rank:
        where.append(f"rank {rank.traced.rank:,}")
    if imbalance > 1:
        where.append(f"a rank whose experts get {imbalance:g} times their share")
    return f"on {', on '.join(where)}, in {when}" if where else f"in {when}"


def headline(found: JobFit, imbalance: float, condition: str = "", *, ran_out: bool = False) -> str:
    """`condition` says when the verdict holds. `ran_out` says that this very job was seen to run out of memory."""
    rank = found.deciding
    gpu, traced = rank.machine.gpu, f"{found.as_traced()}{condition}"
    on_gpus = f"On {f'{gpu.name} ' if rank.machine.is_named else ''}GPUs of {in_mib(gpu.total_memory)}"
    verdict = f"{on_gpus}, the job {traced}."
    if ran_out and found.fit != "does not fit":
        verdict = f"{on_gpus}, the job does not fit: the log's run ran out of memory. What was traced {traced}."
    elif found.fit == "unknown":
        verdict = f"{on_gpus}, it is unknown whether the job fits: {'; '.join(found.doubts)}. What was traced {traced}."
    return (
        f"{verdict} Its peak is {in_mib(rank.peak.peak_bytes)}, {_place(rank, imbalance)}. "
        f"torch's allocator needs {in_mib(rank.need)} for that, "
        f"and {in_mib_between(total(rank.outside.values()))} lie outside it."
    )
