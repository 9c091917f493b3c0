"""A run's figures beside its baseline's. Every step and phase of every rank is held to the tolerance on its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from reftrain.baselines.stored import Baseline
from reftrain.record import relative

# Another processor rounds differently, some tokens then go to other experts, and losses and peaks follow.
LOSS_TOLERANCE = 1e-3
PEAK_TOLERANCE = 0.02
MUCH_LESS = 0.05

Standing = Literal["same", "within tolerance", "outdated", "failed"]
CLAIM = (
    f"bytes at rest equal the baseline's, no peak is more than {PEAK_TOLERANCE:.0%} higher, "
    f"and every loss is within {LOSS_TOLERANCE:g}"
)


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


def _bytes(what: str, old: int | None, new: int | None, *, exact: bool) -> Change:
    shown_old, shown_new = ("none" if size is None else f"{size:,}" for size in (old, new))
    if old is None or new is None:
        return Change(what, shown_old, shown_new, "", "failed")
    growth = relative(new - old, old)
    standing: Standing = "within tolerance"
    if new == old:
        standing = "same"
    elif exact or growth > PEAK_TOLERANCE:
        standing = "failed"
    elif growth < -MUCH_LESS:
        standing = "outdated"
    return Change(what, shown_old, shown_new, f"{new - old:+,} bytes, {growth:+.2%}", standing)


def _phase(key: str, what: str, old: Mapping[str, list[int]], new: Mapping[str, list[int]]) -> Iterator[Change]:
    for rank, (then, now) in enumerate(zip_longest(old.get(key, []), new.get(key, []))):
        yield _bytes(f"rank {rank}, {key.partition(' ')[2]}: the {what}", then, now, exact=what == "rest")


def changes(old: Baseline, new: Baseline) -> list[Change]:
    """Losses, then memory, each in the order of events."""
    found = [] if old.spec_digest == new.spec_digest else [_respecified(old, new)]
    found += [_loss(f"{key}: the loss", old.losses.get(key), new.losses.get(key)) for key in new.losses | old.losses]
    for key in sorted(old.peak_bytes | old.resting_bytes | new.peak_bytes):
        found += _phase(key, "rest", old.resting_bytes, new.resting_bytes)
        found += _phase(key, "peak", old.peak_bytes, new.peak_bytes)
    return found


def _respecified(old: Baseline, new: Baseline) -> Change:
    return Change("the spec's digest", old.spec_digest, new.spec_digest, "the scenario has changed", "failed")


def environment_changes(old: Baseline, new: Baseline) -> list[Change]:
    """Never a failure in themselves, but often the reason for one."""
    pairs = ((key, old.environment.get(key), new.environment.get(key)) for key in old.environment | new.environment)
    return [Change(key, str(then), str(now), "", "within tolerance") for key, then, now in pairs if then != now]
