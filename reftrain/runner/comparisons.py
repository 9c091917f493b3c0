"""Makes the runs behind Equivalent. One run tries several settings, and is split only if it does not pass."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from reftrain.checks.equivalence import (
    BF16_ROUNDING,
    TOLERANCES,
    differing_gradients,
    is_equivalent,
    is_rounding,
    same_numbers,
    tensor_by_tensor,
)
from reftrain.checks.plan import Check
from reftrain.checks.variants import Setting, Variant, each_once, every_pair, fewest
from reftrain.checks.verdict import Verdict
from reftrain.errors import CheckError, InputError, RunError
from reftrain.record.model import Record
from reftrain.runner.runs import Runs

# Two steps, since overlap begins only in the second. The first changes no weight, and Adam forgets it.
# With a larger epsilon, the update does not turn the rounding of a tiny gradient into a whole step.
TWO_STEPS = """--train-iters 10 --exit-interval 2 --lr 1e-3 --min-lr 0 --lr-decay-style constant --lr-decay-iters 10
    --lr-warmup-iters 1 --lr-warmup-init 0 --adam-beta1 0 --adam-beta2 0 --adam-eps 1e-5 --eval-iters 0""".split()  # noqa: SIM905
_WORST_FIRST = ("failed", "no verdict", "passed", "skipped")


def checks_of_settings(models: Mapping[str, Iterable[Setting]]) -> list[Check]:
    return [
        Check("Equivalent", "gradients", is_equivalent, (f"{model}-{setting.name}",))
        for model, settings in models.items()
        for setting in settings
    ]


class Comparisons(ABC):
    """`models` gives the settings that each model can take."""

    def __init__(self, root: Path, models: Mapping[str, Sequence[Setting]], *, thorough: bool) -> None:
        self.models, self._thorough = models, thorough
        self.checks = checks_of_settings(models)
        self.runs = Runs(root, lambda record: record)
        self._culprits: list[Variant] = []
        self.variants, self._findings = cache(self._variants), cache(self._split)

    @abstractmethod
    def make(self, variant: Variant, record: Path) -> None:
        """Raises InputError if the trainer refuses the variant, and CheckError if it accepts it and then crashes."""

    def fits(self, variant: Variant, *, thorough: bool) -> bool:
        """Whether its layout is possible, on few enough ranks."""
        return True

    def name_of(self, variant: Variant) -> str:
        """Of its folder, which is short enough for any file system."""
        digest = hashlib.sha256(" ".join([str(variant), *variant.flags]).encode()).hexdigest()[:6]
        return f"{variant.model}-{variant.precision}{'-all' * variant.uses_all_experts}-{str(variant)[:120]}-{digest}"

    def __getitem__(self, variant: Variant) -> Record:
        return self.runs.once(self.name_of(variant), partial(self.make, variant))

    def _variants(self, model: str) -> list[Variant]:
        variants = each_once(model, self.models[model], partial(self.fits, thorough=False))
        if self._thorough:
            # One that does not pass by itself would only spoil the runs of others.
            found = [found for variant in variants for found in self._findings(variant)]
            alone = {part.settings for part, verdict in found if not verdict.passed}
            sound = [setting for setting in self.models[model] if (setting,) not in alone and not setting.in_fp8]
            variants += every_pair(model, sound, partial(self.fits, thorough=True))
        return variants

    def _tried_by(self, check: Check) -> tuple[Setting, list[Variant]]:
        model, _, name = check.cases[0].partition("-")
        (setting,) = (setting for setting in self.models[model] if setting.name == name)
        return setting, [variant for variant in self.variants(model) if setting in variant.settings]

    def needed_by(self, checks: Iterable[Check]) -> Iterator[Variant]:
        """A failure needs more."""
        for check in checks:
            for variant in self._tried_by(check)[1] if check.rule is is_equivalent else ():
                yield from (variant, variant.plain)

    def findings_on(self, check: Check) -> dict[Variant, Verdict]:
        """Of every variant, or part of one, that has the check's setting."""
        setting, variants = self._tried_by(check)
        findings = (found for variant in variants for found in self._findings(variant))
        return {variant: verdict for variant, verdict in findings if setting in variant.settings}

    def judge(self, check: Check) -> Verdict:
        """A setting fails if it is among the fewest settings with which some variant fails."""
        verdicts = self.findings_on(check).values()
        worst = _worst(verdicts)
        others = [verdict.details[0] for verdict in verdicts if verdict.outcome == "failed" and verdict is not worst]
        return replace(worst, claim=check.rule.claim, details=[*worst.details[:1], *others, *worst.details[1:]])

    def _split(self, variant: Variant) -> list[tuple[Variant, Verdict]]:
        """The smallest parts of the variant that do not pass, and the largest that do."""
        verdict = self._but_for_last_bits(variant)
        if verdict.passed:
            return [(variant, verdict)]
        plain = self.compare(variant.plain)
        if not plain.passed:
            return [(variant, self.second_opinion(variant, plain))]
        kind = _kind_of(verdict)
        culprit = self._culprit_in(variant, lambda smaller: _kind_of(self._but_for_last_bits(smaller)) == kind)
        found = [(culprit, self.second_opinion(culprit, self.compare(culprit)))]
        # Each of the culprit's settings may have another fault, with the settings that are left.
        rests = [variant.without([setting]) for setting in culprit.settings]
        return found + [one for rest in rests if rest.settings for one in self._findings(rest)]

    def _but_for_last_bits(self, variant: Variant) -> Verdict:
        """A sum in another order moves a bf16 result by its last bit. In fp32 that cannot hide a fault."""
        verdict = self.compare(variant)
        is_small = variant.precision == "recipe" and (verdict.size or math.inf) <= BF16_ROUNDING
        # A whole update is as small as that, so the difference must begin in a gradient.
        if verdict.passed or not is_small or not self._differing(variant, TOLERANCES["recipe"]):
            return verdict
        # fp32 can speak only for the settings that it can run, so the difference must be theirs.
        wide = variant.without(setting for setting in variant.settings if setting.needs_16_bits)
        if self.compare(wide).passed:
            return verdict
        in_fp32 = self.compare(replace(wide, precision="fp32"))
        return in_fp32 if in_fp32.passed else verdict

    def _culprit_in(self, variant: Variant, still_shows: Callable[[Variant], bool]) -> Variant:
        """One that was found before is tried first, which saves a search."""
        known = (one.settings for one in self._culprits if set(one.settings) <= set(variant.settings))
        suspects = (replace(variant, settings=settings) for settings in known)
        culprit = fewest(next(filter(still_shows, suspects), variant), still_shows)
        self._culprits.append(culprit)
        return culprit

    def second_opinion(self, variant: Variant, first: Verdict) -> Verdict:
        """Some kernels have no fp32 form, and some faults show only in fp32, in which nobody trains."""
        would_not_show = first.size is not None and first.size <= 2 * TOLERANCES["bf16"]
        if variant.precision != "fp32" or would_not_show:
            return first
        routed = replace(variant, precision="bf16")
        in_bf16 = replace(routed, uses_all_experts=True)
        second = self.compare(routed)
        if second.passed or second.size is None:
            is_open = first.size is None and second.outcome == "no verdict"
            return second if second.passed or is_open or first.outcome == "skipped" else first
        # Rounding may have changed a route. That leaves most gradients alone, and cannot if all experts are used.
        is_another_error = first.size is None or (
            self._differing(variant, 2 * TOLERANCES["bf16"]) - self._differing(routed, TOLERANCES["bf16"])
        )
        return self.compare(in_bf16) if is_another_error else first

    def _differing(self, variant: Variant, tolerance: float) -> set[str]:
        return differing_gradients(self[variant.plain], self[variant], tolerance)

    def compare(self, variant: Variant) -> Verdict:
        try:
            verdict = is_equivalent(self[variant.plain], self[variant], tolerance=TOLERANCES[variant.precision])
        except RunError as error:
            verdict = verdict_on(error)
        if verdict.outcome == "failed" and verdict.size and variant.settings:
            verdict = self._unless_it_is_rounding(variant, self[variant], verdict)
        about = f"with {variant if verdict.passed else variant.in_full()}, in {self.precision_of(variant)}"
        return replace(verdict, details=[f"{about}: {verdict.details[0]}", *verdict.details[1:]])

    def _unless_it_is_rounding(self, variant: Variant, run: Record, failure: Verdict) -> Verdict:
        if not variant.uses_all_experts:  # which is so in the sharp precisions
            return failure
        fine = replace(variant.plain, precision="bf16" if variant.precision == "fp8" else "fp32")
        with suppress(RunError):
            if is_rounding(self[fine], self[variant.plain], run, TOLERANCES[variant.precision]):
                why = (
                    f"rounding alone moves the plainest form so far that an error of {failure.size:.1e} proves nothing"
                )
                return Verdict("skipped", [why], size=failure.size)
        return failure

    def against(self, other: "Comparisons", model: str) -> Verdict:
        """Two trainers' plainest forms. They may round differently, which FP8 makes much of."""
        finest = self._same_as(other, Variant(model, (), "fp32"))
        if finest.outcome == "skipped":
            finest = self._same_as(other, Variant(model, (), "bf16", uses_all_experts=True))
        in_fp8 = self._same_as(other, Variant(model, (), "fp8", uses_all_experts=True))
        # A pass in FP8 is too loose to stand alone.
        return replace(finest if in_fp8.passed else _worst([finest, in_fp8]), claim=same_numbers.claim)

    def _same_as(self, other: "Comparisons", variant: Variant) -> Verdict:
        try:
            theirs = other[variant]
        except RunError as error:
            return Verdict("skipped", [f"the other has no such run: {error}"])
        try:
            verdict = same_numbers(theirs, self[variant], tolerance=TOLERANCES[variant.precision])
        except RunError as error:
            verdict = verdict_on(error)
        if verdict.outcome == "skipped":
            verdict = replace(verdict, outcome="no verdict")
        elif verdict.outcome == "failed" and verdict.size:
            verdict = other._unless_it_is_rounding(variant, self[variant], verdict)
        return replace(verdict, details=[f"in {self.precision_of(variant)}: {detail}" for detail in verdict.details])

    def beside(self, other: "Comparisons", check: Check) -> Iterator[tuple[Verdict, Verdict]]:
        """Each variant that did not pass, with the other trainer's verdict on it. One must not excuse another."""
        for variant, ours in sorted(self.findings_on(check).items(), key=lambda found: _rank(found[1])):
            if not ours.passed:
                parts = dict(other._findings(variant))
                pair = replace(ours, claim=check.rule.claim), parts.get(variant) or _worst(parts.values())
                yield pair
                yield from tensor_by_tensor(*pair, TOLERANCES[variant.precision], f"with {variant.in_full()}")

    def precision_of(self, variant: Variant) -> str:
        return "MXFP8 with gather" if variant.precision == "recipe" else variant.precision


def _kind_of(verdict: Verdict) -> str:
    """Megatron may refuse a part of a variant that it runs whole. That does not explain the whole's rounding."""
    return "refused" if verdict.outcome == "skipped" and verdict.size is None else verdict.outcome


def _rank(verdict: Verdict) -> tuple[int, float]:
    """A failure without a size is a crash, which no bound should excuse."""
    return _WORST_FIRST.index(verdict.outcome), -(math.inf if verdict.size is None else verdict.size)


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_rank)


def verdict_on(error: RunError) -> Verdict:
    """On a run that left no record."""
    if isinstance(error.__cause__, InputError | CheckError):
        return Verdict("skipped" if isinstance(error.__cause__, InputError) else "failed", [str(error.__cause__)])
    return Verdict("no verdict", [str(error)])
