"""A run against a baseline: stored figures, or a run of another Megatron.

Every step and phase of every rank is held to the tolerance on its own.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from reftrain.checks.known_failures import KnownFailure, without_numbers
from reftrain.checks.memory import on_each_measured_rank, problem_in
from reftrain.checks.verdict import CRASH, Problems, Rule, Verdict, rule
from reftrain.errors import InputError
from reftrain.files import read_as, read_json_object
from reftrain.record.model import Rank, Record, in_mib, relative

FORMAT = 1

# Another processor rounds differently, some tokens then go to other experts, and losses and peaks follow.
# In the default scenario, one token can add a block of padded rows, which is nearly 2% of a step's peak.
LOSS_TOLERANCE = 5e-4
PEAK_TOLERANCE = 0.04
_ROUTED = ("step", "evaluation")

Standing = Literal["same", "within tolerance", "outdated", "failed"]
CLAIM = (
    f"bytes at rest equal the baseline's, no peak is higher (by {PEAK_TOLERANCE:.0%}, where routing moves it), "
    f"and every loss is within {LOSS_TOLERANCE:g}"
)

# Two Megatrons may round differently. That moves an error's size a good deal, and bytes only as routing does.
_ERROR_MAY_GROW = 2.0
# Errors of 1e-7 are at the limit of what a sketch can estimate, and any of them may come out as another.
_LEAST_COMPARED = 1e-5
_NOISE_OF_A_NORM = 2e-2  # FP8's rounding alone was seen to move a gradient norm by up to 8.7e-3


class OtherFormatError(InputError):
    """Another release wrote the file."""


@dataclass(frozen=True)
class Baseline:
    """Bytes are listed by rank, without cuBLAS's workspaces, whose size is the library's own affair."""

    spec_digest: str
    environment: dict[str, str | None]
    losses: dict[str, float]
    peak_bytes: dict[str, list[int]]
    resting_bytes: dict[str, list[int]]


def platform_of(record: Record) -> str:
    if record.environment.get("figures") == "emulated":
        return "emulated"
    device = record.environment.get("device") or "unknown"
    if device.endswith("CPU"):
        return "cpu"
    model = re.search(r"\b[A-Z]{1,2}\d+[A-Z]?\b", device)
    return re.sub(r"[^a-z0-9]+", "-", (model[0] if model else device).lower()).strip("-")


def scenario_name(stem: str, changes: Sequence[str]) -> str:
    """For files. A changed scenario has a name, and so baselines, of its own."""
    suffix = f"+{hashlib.sha256(json.dumps(changes).encode()).hexdigest()[:6]}" if changes else ""
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", stem) + suffix


def name_of(record: Record) -> str:
    return f"{record.labels['scenario']}.{record.labels['case']}"


def path_of(record: Record, folder: Path) -> Path:
    return folder / platform_of(record) / f"{name_of(record)}.json"


def shipped_baseline(record: Record, folder: Path) -> Baseline | None:
    """Other hardware or other libraries may rightly give other figures, so it counts only where those are the same."""
    path = path_of(record, folder)
    if not path.exists():
        return None
    baseline = read_baseline(path)
    deciding = (baseline.environment.keys() | record.environment.keys()) - {"python", "reftrain"}
    matches = all(baseline.environment.get(fact) == record.environment.get(fact) for fact in deciding)
    return baseline if matches else None


def baseline_of(record: Record) -> Baseline:
    losses = {f"step {step.iteration}": step.lm_loss for step in record.steps}
    for evaluation in record.evaluations:
        name = f"{'closing ' if evaluation.final else ''}{evaluation.part} at step {evaluation.iteration}"
        losses[name] = evaluation.lm_loss
    peaks, rests = {}, {}
    # Numbered, so that sorted keys are in the order of events.
    for index, phases in enumerate(zip(*(rank.phases for rank in record.ranks), strict=True)):
        key = f"{index:02} {phases[0]}"
        peaks[key] = [phase.peak_bytes - phase.owners["workspaces"] for phase in phases]
        rests[key] = [phase.resting_bytes - phase.owners["workspaces"] for phase in phases]
    return Baseline(record.expected.spec_digest, record.environment, losses, peaks, rests)


def as_text(baseline: Baseline) -> str:
    text = json.dumps({"format": FORMAT, **asdict(baseline)}, indent=1, sort_keys=True, allow_nan=False)
    return re.sub(r"\[\n[\d\s,]+\]", lambda ranks: json.dumps(json.loads(ranks[0])), text) + "\n"


def read_baseline(path: Path) -> Baseline:
    stored = read_json_object(path)
    version = stored.pop("format", None)
    if version != FORMAT:
        raise OtherFormatError(f"{path} has baseline format {version!r}; this release reads {FORMAT}")
    baseline = read_as(Baseline, stored, f"{path} is not a whole baseline")
    for key, loss in baseline.losses.items():
        if not math.isfinite(loss):
            raise InputError(f"{path}: the figures for {key!r} are not all finite numbers")
    return baseline


@dataclass(frozen=True)
class Change:
    what: str
    old: str
    new: str
    size: str
    standing: Standing

    def __str__(self) -> str:
        return f"{self.what} is {self.new}, and the baseline has {self.old}{self.size and f' ({self.size})'}"


def _loss(what: str, old: float | None, new: float | None) -> Change:
    if old is None or new is None:
        return Change(what, str(old).lower(), str(new).lower(), "", "failed")
    error = relative(new - old, abs(old))
    standing: Standing = "same" if new == old else "within tolerance" if abs(error) <= LOSS_TOLERANCE else "failed"
    return Change(what, f"{old:.6f}", f"{new:.6f}", f"{error:+.1e}", standing)


def _bytes(what: str, old: int | None, new: int | None, *, most_growth: float | None) -> Change:
    """Without `most_growth`, the figure must not move at all."""
    shown_old, shown_new = ("none" if size is None else f"{size:,}" for size in (old, new))
    if old is None or new is None:
        return Change(what, shown_old, shown_new, "", "failed")
    growth = relative(new - old, old)
    standing: Standing = "within tolerance"
    if new == old:
        standing = "same"
    elif most_growth is None or growth > most_growth:
        standing = "failed"
    elif growth < -PEAK_TOLERANCE:
        standing = "outdated"
    return Change(what, shown_old, shown_new, f"{new - old:+,} bytes, {growth:+.2%}", standing)


def _phase(key: str, old: Baseline, new: Baseline) -> Iterator[Change]:
    phase = key.partition(" ")[2]
    for what, then, now, most_growth in (
        ("rest", old.resting_bytes, new.resting_bytes, None),
        ("peak", old.peak_bytes, new.peak_bytes, PEAK_TOLERANCE if phase.startswith(_ROUTED) else 0.0),
    ):
        for rank, sizes in enumerate(zip_longest(then.get(key, []), now.get(key, []))):
            yield _bytes(f"rank {rank}, {phase}: the {what}", *sizes, most_growth=most_growth)


def changes_between(old: Baseline, new: Baseline) -> list[Change]:
    """Losses, then memory, each in the order of events."""
    found = [] if old.spec_digest == new.spec_digest else [_respecified(old, new)]
    found += [_loss(f"{key}: the loss", old.losses.get(key), new.losses.get(key)) for key in new.losses | old.losses]
    for key in sorted(old.peak_bytes | old.resting_bytes | new.peak_bytes):
        found += _phase(key, old, new)
    return found


def _respecified(old: Baseline, new: Baseline) -> Change:
    return Change("the spec's digest", old.spec_digest, new.spec_digest, "the scenario has changed", "failed")


def environment_changes(old: Baseline, new: Baseline) -> list[Change]:
    """Never a failure in themselves, but often the reason for one."""
    pairs = ((key, old.environment.get(key), new.environment.get(key)) for key in old.environment | new.environment)
    return [Change(key, str(then), str(now), "", "within tolerance") for key, then, now in pairs if then != now]


def bounds_for(size: float | None, norm_error: float | None, *, in_bytes: bool) -> tuple[float | None, float]:
    """How large a known failure of this size may get, and its error in the gradient norm."""
    if size is not None:
        size = (1 + PEAK_TOLERANCE) * size if in_bytes else max(_ERROR_MAY_GROW * size, _LEAST_COMPARED)
    return size, max(_ERROR_MAY_GROW * (norm_error or 0), _NOISE_OF_A_NORM)


def no_worse_than(theirs: Verdict, judged_by: Rule, other: str) -> KnownFailure | None:
    """The other's failure, as a known one."""
    if theirs.outcome != "failed":
        return None
    in_bytes = bool(judged_by.needs & {"memory", "peaks", "saving"})
    bound, norm_bound = bounds_for(theirs.size, theirs.norm_error, in_bytes=in_bytes)
    return KnownFailure(f"{other} fails this too", bound, norm_bound=norm_bound)


def unless_the_other_is_measured(skipped: Verdict, is_measured: bool, other: str) -> Verdict:
    """A change that blinds a check could hide anything from it."""
    if not is_measured:
        return skipped
    return replace(
        skipped, outcome="no verdict", details=[f"it is measured on {other}, but not here", *skipped.details]
    )


def _kind_of(problem: str) -> str:
    """Without what differs between equal trees: their folders, and the rank that was first to crash."""
    first_line = problem.partition("\n")[0]
    return "a crash" if CRASH.search(first_line) else without_numbers(re.sub(r"\S*/\S*", "", first_line))


def _new_problems(ours: Verdict, theirs: Verdict) -> list[str]:
    """A failure without a size sets no bound, so it excuses only its own kinds of problem."""
    known = set(map(_kind_of, theirs.details))
    return [problem for problem in ours.details if theirs.size is None and _kind_of(problem) not in known]


def unless_no_worse(
    verdict: Verdict, parts: Iterable[tuple[Verdict, Verdict]], judged_by: Rule, other: str
) -> tuple[Verdict, KnownFailure | None]:
    """The first of our parts that is worse than the other's; or else the verdict, with the other as its excuse."""
    excuse = None
    for ours, theirs in parts:
        if ours.outcome == "skipped":
            if theirs.measured:
                return unless_the_other_is_measured(ours, True, other), None
            continue
        excuse = no_worse_than(theirs, judged_by, other)
        if not (excuse and excuse.excuses(ours)):
            return excuse.applied_to(ours) if excuse else ours, None
        if new := _new_problems(ours, theirs):
            return replace(ours, details=[new[0], f"{other} fails this too, but in another way", *new[1:]]), None
    return verdict, excuse


@rule(f"no phase needs over {PEAK_TOLERANCE:.0%} more memory than in the other Megatron", needs=["memory"])
def needs_no_more_memory(other: Record, run: Record) -> Verdict:
    their_phases = {(rank.rank, str(phase)): phase for rank in other.ranks for phase in rank.phases}

    def problems(rank: Rank) -> Problems:
        for phase in rank.phases:
            theirs = their_phases.get((rank.rank, str(phase)))
            if theirs is None:
                continue
            sizes = {"peak": (phase.peak_bytes, theirs.peak_bytes), "rest": (phase.resting_bytes, theirs.resting_bytes)}
            for what, (ours, limit) in sizes.items():
                if ours > (1 + PEAK_TOLERANCE) * limit:
                    seen = f"the {what} is {in_mib(ours)}, and {in_mib(limit)} in {other.name}"
                    yield problem_in(rank, phase, seen, ours - limit)

    return on_each_measured_rank(run, problems)
