"""Settings that must not change a job's maths, and how to try them all in few runs.

A *variant* is a model with some settings. It is compared with the model's *plainest form*, which has none: one rank,
no recomputation, no fusion, no overlap.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

# "recipe" is the job's own, with gather on, and is for settings that round alike.
# "fp8" is the same without gather, and judges the others loosely.
Precision = Literal["fp32", "bf16", "recipe", "fp8"]


@dataclass(frozen=True)
class Setting:
    name: str
    flags: tuple[str, ...]  # over the plainest form's
    # It changes the shape of a GEMM, or what is rounded. In 8 or 16 bits that alone would move the gradients.
    rounds_otherwise: bool = True
    needs_16_bits: bool = False
    in_fp8: bool = False
    replicas: int = 1  # the fewest data-parallel ones
    premise: tuple[str, ...] = ()  # flags without which it cannot run, and which the plainest form so gets too
    claims: frozenset[str] = frozenset()  # two settings that claim the same cannot share a run


@dataclass(frozen=True)
class Variant:
    model: str
    settings: tuple[Setting, ...]
    precision: Precision
    premise: tuple[str, ...] = ()
    uses_all_experts: bool = False  # for each token, so that rounding cannot change a route

    def __str__(self) -> str:
        return "+".join(setting.name for setting in self.settings) or "plain"

    def in_full(self) -> str:
        """With its flags. Of several that it removes in a row, the first stands for all."""
        flags = re.sub(r"(--without \S+)( --without \S+)+", r"\1 ...", shlex.join(self.flags))
        return f"{self} ({flags})" if flags else str(self)

    @property
    def plain(self) -> "Variant":
        return replace(self, settings=())

    @property
    def flags(self) -> list[str]:
        return [*self.premise, *(word for setting in self.settings for word in setting.flags)]

    def without(self, settings: Iterable[Setting]) -> "Variant":
        left_out = set(settings)
        return replace(self, settings=tuple(setting for setting in self.settings if setting not in left_out))


def variant_of(model: str, settings: Sequence[Setting]) -> Variant:
    """In the precision that judges these settings most sharply."""
    precision: Precision = "recipe"
    if any(setting.rounds_otherwise for setting in settings):
        precision = "bf16" if any(setting.needs_16_bits for setting in settings) else "fp32"
    if any(setting.in_fp8 for setting in settings):
        precision = "fp8"
    premises = dict.fromkeys(setting.premise for setting in settings)
    premise = tuple(word for premise in premises for word in premise)
    return Variant(model, tuple(settings), precision, premise, uses_all_experts=precision in ("bf16", "fp8"))


Fits = Callable[[Variant], bool]


def _can_share(model: str, settings: Sequence[Setting], fits: Fits) -> bool:
    clash = any(first.claims & second.claims for first, second in combinations(settings, 2))
    return not clash and fits(variant_of(model, settings))


def each_once(model: str, settings: Sequence[Setting], fits: Fits) -> list[Variant]:
    """Every setting is in one variant, whose precision is the one that it would have alone."""
    runs: list[list[Setting]] = []
    for setting in settings:
        precision = variant_of(model, [setting]).precision
        alike = (run for run in runs if variant_of(model, run).precision == precision)
        shared = next((run for run in alike if _can_share(model, [*run, setting], fits)), None)
        if shared is None:
            runs.append([setting])
        else:
            shared.append(setting)
    return [variant_of(model, run) for run in runs]


def every_pair(model: str, settings: Sequence[Setting], fits: Fits) -> list[Variant]:
    """Every two settings that can share a run are in one variant at least, in the precision that they would have."""

    def is_covered_by(pair: Sequence[Setting], variant: Variant) -> bool:
        return set(pair) <= set(variant.settings) and variant_of(model, pair).precision == variant.precision

    pairs = [pair for pair in combinations(settings, 2) if _can_share(model, pair, fits)]
    variants = []
    while pairs:
        run, precision = list(pairs[0]), variant_of(model, pairs[0]).precision
        while True:
            larger = [variant_of(model, [*run, setting]) for setting in settings if setting not in run]
            gains = {one: sum(is_covered_by(pair, one) for pair in pairs if one.settings[-1] in pair) for one in larger}
            useful = sorted(
                (one for one in larger if gains[one] and one.precision == precision), key=lambda one: -gains[one]
            )
            best = next((one for one in useful if _can_share(model, one.settings, fits)), None)
            if best is None:
                break
            run = list(best.settings)
        variants.append(variant_of(model, [setting for setting in settings if setting in run]))
        pairs = [pair for pair in pairs if not is_covered_by(pair, variants[-1])]
    return variants


def fewest(variant: Variant, still_shows: Callable[[Variant], bool]) -> Variant:
    """A part of the variant from which no setting can be taken. Halves go first, so one culprit takes few runs."""
    size = len(variant.settings)
    while size > 1:
        size = (size + 1) // 2
        settings = variant.settings
        for start in range(0, len(settings), size):
            smaller = variant.without(settings[start : start + size])
            if smaller.settings and still_shows(smaller):
                variant = smaller
    return variant
