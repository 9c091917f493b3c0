"""Whole-run peaks side by side.

A peak counts only against the same rank's, and only once Adam's moments have met the activations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from reftrain.record.logged import Peaks, last_in_common
from reftrain.record.model import Record, in_mib

# A log's "allocated" counts whole blocks. The allocator does not split off a remainder below 1 MiB, so that figure
# depends on which blocks were free, and so on the run's history. It asks CUDA for mid-sized blocks 20 MiB at a time,
# and a difference within one such segment is not told from rounding. In a small job, the share is the limit.
_SEGMENT_BYTES, _LARGEST_SHARE = 20 * 2**20, 0.05
ADVICE = "--log-memory-to-tensorboard gives a peak for every step"


@dataclass(frozen=True)
class Reading:
    peaks: Peaks
    step: int
    bytes: float

    def __str__(self) -> str:
        return f"{in_mib(self.bytes)} {self.peaks.moment(self.step)} in {self.peaks.source}"


def _rank(run: Record, peaks: Peaks) -> int | None:
    """None for the last, since some files do not give its number."""
    return None if peaks.rank == (run.expected.ranks or 0) - 1 else peaks.rank


def same_ranks(reference: Record, run: Record) -> Iterator[tuple[Peaks, Peaks]]:
    for theirs, ours in product(reference.peaks, run.peaks):
        same = theirs.rank == ours.rank or _rank(reference, theirs) == _rank(run, ours)
        if same and theirs.after_save == ours.after_save:
            yield theirs, ours


def first_telling_step(run: Record) -> int:
    """The moments are made at the end of the first step, unless a checkpoint brings them."""
    return run.start + (1 if run.continues and run.expected.loads_moments else 2)


def _last(peaks: Peaks) -> Reading:
    return Reading(peaks, peaks.values.last_step, peaks.values.last_value)


def readings(reference: Record, run: Record) -> list[tuple[Reading, Reading]]:
    """For each rank that both report, the latest two peaks that can be set against each other."""
    found = {}
    for theirs, ours in same_ranks(reference, run):
        latest = last_in_common(theirs.values, ours.values)
        if latest:
            step, their_bytes, our_bytes = latest
            pair = Reading(theirs, step, their_bytes), Reading(ours, step, our_bytes)
        elif reference.continues != run.continues:  # a log reports memory only in its own first steps
            pair = _last(theirs), _last(ours)
        else:
            continue
        if pair[0].step >= first_telling_step(reference) and pair[1].step >= first_telling_step(run):
            found[ours.rank, ours.after_save, theirs.source, ours.source] = pair
    return list(found.values())


def rounding(run: Record, theirs: Reading, ours: Reading) -> float:
    """How far apart two readings of the same tensors can be. The probe counts requested bytes, which are exact."""
    in_the_allocator = 0 if run.has("memory") else min(_SEGMENT_BYTES, _LARGEST_SHARE * theirs.bytes)
    return max(in_the_allocator, theirs.peaks.rounding, ours.peaks.rounding)


def reserve_warnings(reference: Record, run: Record) -> Iterator[str]:
    """Reserved bytes depend too much on history to fail a run, but they are what a GPU runs out of."""
    for theirs, ours in same_ranks(reference, run):
        limit, reserved = theirs.reserved_bytes, ours.reserved_bytes
        if limit and reserved and reserved - limit > max(_SEGMENT_BYTES, _LARGEST_SHARE * limit):
            yield (
                f"warning: {ours.rank_name} of {run.name} reserves {in_mib(reserved - limit)} more than in "
                f"{reference.name}; PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True reduces fragmentation"
            )


def why_no_readings(*runs: Record) -> list[str]:
    early = [run.name for run in runs if all(peaks.values.last_step < first_telling_step(run) for peaks in run.peaks)]
    if early:
        return [
            f"{' and '.join(early)} reported memory only after the first step, when Adam's moments "
            "have not yet met the activations; that proves nothing about the run's peak",
            ADVICE,
        ]
    seen = (
        f"{run.name} has {peaks.rank_name} {peaks.moment(peaks.values.last_step)} in {peaks.source}"
        for run in runs
        for peaks in run.peaks[:3]
    )
    return ["figures from different ranks or steps are not a pair, and a fresh run's first step proves nothing", *seen]


def described(reference: Record, theirs: Reading, run: Record, ours: Reading) -> str:
    alike = (theirs.step, theirs.peaks.source) == (ours.step, ours.peaks.source)
    return (
        f"{ours.peaks.rank_name}: {in_mib(ours.bytes - theirs.bytes, '+')}; "
        f"{run.name} peaks at {in_mib(ours.bytes) if alike else ours} and {reference.name} at {theirs}"
    )
