"""Which rules judge which runs, and the judge that applies them.

pytest, `reftrain compare`, `reftrain baselines` and the planted faults all follow this plan, for every subject.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from inspect import signature

from reftrain.checks import active, differences, drift, equality, memory, oracle, savings, soundness, weights
from reftrain.checks.cases import Case
from reftrain.checks.soundness import NO_REPEAT, Spread
from reftrain.checks.verdict import Rule, Verdict
from reftrain.errors import RunError
from reftrain.record.model import PARTS, Part, Record

KINDS = ("Pair", "Coherent", "Clean", "Neutral", "Resume", "Oracle", "Codec", "Active", "Memory")


@dataclass(frozen=True)
class Check:
    """One rule on particular runs. Its text is the test's id."""

    kind: str
    name: str
    rule: Rule
    cases: tuple[str, ...]  # the rule's arguments; the last is the one judged

    def __str__(self) -> str:
        return f"{self.kind.lower()}-{self.name}-{self.cases[-1]}"


def _checks_of(case: Case, steps_for_growth: int) -> Iterator[Check]:
    def check(kind: str, name: str, rule: Rule, *others: str) -> Check:
        return Check(kind, name, rule, (*others, case.name))

    if case.control_of:
        return
    yield check("Run", "sound", soundness.is_sound)
    if case.repeats:
        yield check("Run", "spread", soundness.shows_the_spread, case.repeats)
        return
    yield check("Active", "flags", active.flags_took_effect)
    yield check("Active", "phases", active.ran_every_phase)
    yield check("Active", "features", active.features_are_active)
    yield check("Active", "precision", active.state_is_wide_enough)
    yield check("Coherent", "weights", weights.weights_are_current)
    yield check("Clean", "buffers", weights.buffers_are_clean)
    yield check("Neutral", "state", equality.interludes_keep_the_state)
    yield check("Memory", "ledger", memory.rest_equals_ledger)
    yield check("Memory", "microbatches", memory.microbatches_leave_nothing)
    yield check("Memory", "build-budget", memory.build_stays_near_rest)
    if case.loads:
        yield check("Memory", "load-budget", memory.load_stays_near_rest)
    if case.saves:
        yield check("Memory", "save-budget", memory.save_stays_near_rest)
    if case.watches_host:
        yield check("Memory", "host", memory.host_keeps_nothing)
    if case.steps >= steps_for_growth:
        yield check("Memory", "growth", memory.nothing_accumulates)
    if case.precision == "fp8" and not case.loads:
        yield check("Codec", "vectors", oracle.gives_known_vectors)
    if case.with_oracle:
        yield check("Oracle", "repeat", oracle.matches_oracle)
    if case.repeats_updates:
        yield check("Oracle", "update", oracle.updates_as_the_flags_ask)

    if case.same_start_as:
        yield check("Oracle", "start", equality.same_start, case.same_start_as)
    if case.same_bits_as:
        yield check("Pair", "bits", equality.same_bits, case.same_bits_as)
    if case.quiet:
        yield check("Neutral", "later", equality.unmoved_by_interludes, case.quiet)
    if case.without_gather:
        yield check("Pair", "losses", differences.within_tolerance, case.without_gather)
        yield check("Memory", "gather-cost", savings.gather_costs_no_memory, case.without_gather)
        yield check("Memory", "gather-saving", savings.gather_saves_memory, case.without_gather)
    if case.loads and case.loads_optimizer:
        yield check("Resume", "load", equality.loads_what_was_saved, case.loads[0])
    elif case.loads:
        yield check("Resume", "weights", equality.loads_only_the_weights, case.loads[0])
    if case.uninterrupted:
        yield check("Resume", "bits", equality.resumes_exactly, case.uninterrupted)
        yield check("Resume", "losses", differences.within_tolerance, case.uninterrupted)
        yield check("Memory", "resume-cost", savings.resume_costs_no_memory, case.same_peak_as or case.uninterrupted)


def plan(cases: Iterable[Case], parts: Collection[Part] = PARTS, steps_for_growth: int = 2) -> list[Check]:
    """Without the rules that need more than the `parts` that the subject's probe can give."""
    checks = (check for case in cases for check in _checks_of(case, steps_for_growth))
    return [check for check in checks if check.rule.needs <= set(parts)]


def checks_behind(checks: Sequence[Check], cases: Collection[str]) -> list[Check]:
    """Those that these cases take part in, and in turn those on every run that they are measured against."""
    needed = {case for check in checks if set(check.cases) & set(cases) for case in check.cases}
    while True:
        behind = [check for check in checks if check.cases[-1] in needed]
        partners = {case for check in behind for case in check.cases}
        if partners <= needed:
            return behind
        needed |= partners


class Judge:
    """`record_of` may make a run when it is first asked for, so only what a check needs is asked for."""

    def __init__(self, cases: Iterable[Case], record_of: Callable[[str], Record]) -> None:
        self.cases = {case.name: case for case in cases}
        self.record_of = record_of
        self._is_sound = cache(lambda name: soundness.as_far_as_seen(record_of(name), self.cases[name].arm).passed)

    @cached_property
    def _spread(self) -> Spread:
        spread = NO_REPEAT
        for case in self.cases.values():
            if case.repeats:
                twin, repeat = self.record_of(case.repeats), self.record_of(case.name)
                spread = soundness.measure_spread(twin, repeat, case.arm)[0]
        return replace(spread, drift=cache(self._allowed_drift))

    def _allowed_drift(self) -> drift.Drift:
        """The control is run only if two runs have parted."""
        for case in self.cases.values():
            if case.control_of:
                if not (self._is_sound(case.control_of) and self._is_sound(case.name)):
                    raise RunError(f"{case.control_of} or {case.name} is not sound, so rounding cannot be measured")
                return drift.allowed_by(self.record_of(case.control_of), self.record_of(case.name))
        return drift.WITHOUT_CONTROL

    def __call__(self, check: Check, change: Callable[[Record], Record] = lambda record: record) -> Verdict:
        """`change` is for asking what the verdict would be if the runs had gone otherwise."""
        records = [change(self.record_of(name)) for name in check.cases]
        case = self.cases[check.cases[-1]]
        # Besides records, a rule may take any of these, by name.
        offered: dict[str, Callable[[], object]] = {
            "case": lambda: case,
            "arm": lambda: case.arm,
            "spread": lambda: self._spread,
            "tolerance": lambda: self._spread.tolerance_for(*records),
        }
        wanted = offered.keys() & signature(check.rule.function).parameters.keys()
        verdict = check.rule(*records, **{name: offered[name]() for name in wanted})

        # What a broken run shows can still fail. It cannot pass, for the failure might have come next.
        broken = [name for name in check.cases if not self._is_sound(name)]
        if verdict.passed and broken:
            reason = f"{' and '.join(broken)} did not pass the Run check"
            return replace(verdict, outcome="no verdict", details=[reason])
        return verdict
