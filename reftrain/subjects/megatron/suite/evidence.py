"""Recognizes upstream's bugs in a failure. They explain it only if nothing of it is left over."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Self, get_args

from reftrain.checks.known_failures import Bug, Harm
from reftrain.checks.plan import Check, Judge
from reftrain.checks.verdict import Verdict
from reftrain.config.flags import Flags
from reftrain.config.terms import Owner
from reftrain.errors import InputError
from reftrain.record.model import Phase, Rank, Record, first_forward
from reftrain.subjects.megatron.estimate.explain import explain_run, has_load_fix
from reftrain.subjects.megatron.logs.arguments import Arguments
from reftrain.subjects.megatron.releases.bugs import Row, Symptom, are_met, facts_of, table
from reftrain.subjects.megatron.releases.known import release_of_dump

_LOAD_COPIES = "load-copies"
_FORMULAS_ERROR = 0.01  # of a logged peak, which has the allocator's rounding and the libraries' first caches

# Each bug that a job meets, with those of its symptoms that the job can have.
Suspects = dict[Row, list[Symptom]]


def _suspects(jobs: Iterable[Sequence[str]], version: str, torch: str | None = None) -> Suspects:
    """The least harmful first, so that a failure is not taken for more than it shows."""
    facts = []
    for flags in (Flags([], words) for words in jobs):
        gathered = flags.value("fp8-recipe") if flags.has("fp8-param-gather") else None
        facts.append(facts_of(flags, version, gathered, ranks=flags.get("ranks"), torch=torch))

    def are_met_by_a_job(conditions: str) -> bool:
        return any(are_met(conditions, of_a_job) for of_a_job in facts)

    return {
        bug: [symptom for symptom in bug.symptoms if are_met_by_a_job(symptom.conditions)]
        for bug in sorted(table().values(), key=lambda bug: -get_args(Harm).index(bug.harm))
        if bug.is_in(version, or_its_branch=True) and are_met_by_a_job(bug.conditions)
    }


def _needed(bugs: Sequence[Row], explain_it: Callable[[Sequence[Row]], bool]) -> list[Bug]:
    """Without each that the others make needless, from the last to the first."""
    if not (bugs and explain_it(bugs)):
        return []
    for bug in reversed(bugs):
        if (others := [other for other in bugs if other is not bug]) and explain_it(others):
            bugs = others
    return [*bugs]


def _is_shown(symptom: Symptom, problem: str, size: float | None) -> bool:
    if not re.search(symptom.shows, problem.partition("\n")[0]):
        return False
    has_size = size is not None and math.isfinite(size)
    return not has_size if symptom.bound is None else size is not None and size <= symptom.bound


def _by_symptoms(check: Check, verdict: Verdict, suspects: Suspects, is_seen: Callable[[Row], bool]) -> list[Bug]:
    """`is_seen` says whether the check's runs show a bug itself, and not just what may follow from it."""
    problems = verdict.problems.items()

    def showing(bug: Row) -> Iterator[Symptom]:
        for symptom in suspects[bug] if verdict.outcome == "failed" or bug.harm == "crash" else ():
            is_of_this_test = any(fnmatchcase(str(check), pattern) for pattern in symptom.tests.split())
            if is_of_this_test and any(_is_shown(symptom, *problem) for problem in problems):
                yield symptom

    shown: Suspects = {}
    for bug in suspects:
        symptoms = list(showing(bug))
        if symptoms and (any(not symptom.follows for symptom in symptoms) or is_seen(bug)):
            shown[bug] = symptoms

    def explain_it(bugs: Sequence[Row]) -> bool:
        symptoms = [symptom for bug in bugs for symptom in shown[bug]]
        elsewhere = max(symptom.elsewhere for symptom in symptoms)
        # A symptom without a bound is a NaN or a crash, and then the norm has no size either.
        norm_bound = max(math.inf if symptom.bound is None else symptom.norm_bound for symptom in symptoms)
        return (verdict.norm_error or 0) <= norm_bound and all(
            any(_is_shown(symptom, problem, size) for symptom in symptoms) or (size is not None and size <= elsewhere)
            for problem, size in problems
        )

    # A bug with wide bounds would explain nearly anything, so it is named only if the narrower ones do not.
    narrowest_first = sorted(shown, key=lambda bug: max(max(one.bound or 0, one.elsewhere) for one in shown[bug]))
    return _needed(narrowest_first, explain_it)


def bugs_in(check: Check, failures: Iterable[tuple[Sequence[str], Verdict]], version: str) -> list[Bug]:
    """For a check of Equivalent, which may fail in several jobs. Each is given by its flags."""
    found = [_by_symptoms(check, verdict, _suspects([job], version), lambda bug: False) for job, verdict in failures]
    return list(dict.fromkeys(bug for bugs in found for bug in bugs)) if all(found) else []


def _sizes(run: Record, rank: Rank) -> dict[str, int]:
    """What each kind of copy should take, by the names in the table."""
    owners: tuple[Owner, ...] = ("moments", "masters", "gradients")
    moments, masters, gradients = (max(phase.owners.get(owner, 0) for phase in rank.phases) for owner in owners)
    # Stored records may lack the count. A gradient has two bytes at least.
    elements = (rank.audit and rank.audit.elements) or {"quantized": gradients // 2}
    return {
        "nothing": 0,
        "moments": moments,
        "moments in fp32, and again": 5 * moments,  # they may have one byte an element
        "FP8 weights in bf16": 2 * elements.get("quantized", 0),
        "FP8 weights, while dequantizing": 2 * elements.get("quantized", 0) + 4 * run.largest_parameter_bytes,
        "padded scales": elements.get("quantized", 0) // 4,
        "weights and state": 2 * sum(elements.values()) + masters + moments,
        "two fp32 copies": 8 * sum(elements.values()),
        "whole fp32 state": 12 * sum(elements.values()),
    }


def _in_bytes(symptom: Symptom, run: Record) -> Symptom:
    if not (symptom.bound and symptom.unit):
        return symptom
    return replace(symptom, bound=symptom.bound * max(_sizes(run, rank)[symptom.unit] for rank in run.ranks))


def _peak_without(bugs: Sequence[Row], run: Record, rank: Rank, index: int) -> Phase:
    """Only lines that held nothing before the phase count, each once, and only up to the size that they should have.

    In the step after a load, so do the load's own lines: its copies may outlive it.
    """
    phase, sizes = rank.phases[index], _sizes(run, rank)
    name: str = phase.name
    start = index
    if name == "step" and index > 0 and rank.phases[index - 1].name == "load":
        name, start = "step after a load", index - 1
    if rank.phases[start].name == "load" and has_load_fix(run):  # copies would mean that the fix did not work
        return phase
    earlier = rank.phases[: min(start, first_forward(rank.phases) + 1)]
    taken = {alive.line for one in earlier for alive in one.alive_at_peak}
    freed = 0
    for holding in (holding for bug in bugs for holding in bug.holds if holding.phase == name):
        lines = [alive for alive in phase.alive_at_peak if alive.line not in taken]
        lines = [alive for alive in lines if re.match(holding.lines, alive.line)]
        held = sum(alive.bytes for alive in lines) - sizes[holding.beyond]
        if held > 0:
            freed += min(held, sizes[holding.size])
            taken |= {alive.line for alive in lines}
    return replace(phase, peak_bytes=phase.peak_bytes - freed)


def _without(bugs: Sequence[Row], run: Record) -> Record:
    """The record that a Megatron without these bugs would have left."""
    phases = ([_peak_without(bugs, run, rank, index) for index in range(len(rank.phases))] for rank in run.ranks)
    return replace(run, ranks=[replace(rank, phases=own) for rank, own in zip(run.ranks, phases, strict=True)])


def _peaks_as_its_load_should(run: Record) -> bool:
    """A log does not say who holds the bytes, but the formulas know how high the load's copies take the peak."""
    explanation = explain_run(run)
    arm = explanation and explanation.arms["resume-off" if run.expected.gather == "off" else "resume-on"]
    peak = max((peaks.values.last_value for peaks in run.peaks), default=0)
    return bool(arm and arm.load_peak_bytes and math.isclose(peak, arm.load_peak_bytes, rel_tol=_FORMULAS_ERROR))


class Recognizer:
    """For the checks of cases. `job_of` gives a case's flags, and Megatron's version."""

    def __init__(self, judge: Judge, checks: Sequence[Check], job_of: Callable[[str], tuple[list[str], str]]) -> None:
        self._judge, self._checks, self._job_of = judge, checks, job_of

    @classmethod
    def of_records(cls, judge: Judge, checks: Sequence[Check]) -> Self:
        def job_of(case: str) -> tuple[list[str], str]:
            run = judge.record_of(case)
            words = shlex.split(run.labels.get("flags", "")) or Arguments(run.spec).as_launch().flags
            if run.expected.ranks:
                words = [*words, "--ranks", str(run.expected.ranks)]
            version = re.match(r"\d{1,9}\.\d{1,9}(\.\d{1,9})?", run.environment.get("megatron") or "")
            return words, version[0] if version else release_of_dump(run.spec).newest

        return cls(judge, checks, job_of)

    def _cases_behind(self, check: Check) -> list[str]:
        """Its own, and those whose checkpoints they load."""
        loads = (self._judge.cases[name].loads for name in check.cases)
        return [*check.cases, *(load[0] for load in loads if load and load[0] in self._judge.cases)]

    def _suspects(self, check: Check, torch: str | None = None) -> Suspects:
        jobs = []
        try:
            for name in self._cases_behind(check):
                case, (words, version) = self._judge.cases[name], self._job_of(name)
                jobs.append([*words, *["--save", "DIR"] * case.saves, *["--load", "DIR"] * bool(case.loads)])
            return _suspects(jobs, version, torch)
        except InputError:  # a log's arguments may be unreadable, and the failure stands all the same
            return {}

    def __call__(self, check: Check, verdict: Verdict) -> list[Bug]:
        if verdict.outcome in ("passed", "skipped"):
            return []
        is_seen = partial(self._is_seen, check)
        if check.kind != "Memory" or verdict.outcome != "failed":  # a run that broke has no record
            return _by_symptoms(check, verdict, self._suspects(check), is_seen)
        run = self._judge.record_of(check.cases[-1])
        if not run.has("memory"):
            is_of_a_load = run.resumed and not has_load_fix(run) and check.name in ("gather-cost", "resume-cost")
            return [table()[_LOAD_COPIES]] if is_of_a_load and _peaks_as_its_load_should(run) else []
        suspects = self._suspects(check, run.environment.get("torch"))
        suspects = {bug: [_in_bytes(symptom, run) for symptom in symptoms] for bug, symptoms in suspects.items()}
        return self._by_bytes(check, suspects) or _by_symptoms(check, verdict, suspects, is_seen)

    def _is_seen(self, check: Check, bug: Row) -> bool:
        cases = self._cases_behind(check)
        direct = (one for one in self._checks if one.kind in ("Coherent", "Clean") and one.cases[0] in cases)
        return any(bug in self(one, self._judge(one)) for one in direct)

    def _by_bytes(self, check: Check, suspects: Suspects) -> list[Bug]:
        def passes_without(bugs: Sequence[Row]) -> bool:
            """Where two runs share a save's copies, taking those away too can bare a difference that was no failure."""
            in_loads = [replace(bug, holds=tuple(one for one in bug.holds if one.phase != "save")) for bug in bugs]
            return any(self._judge(check, partial(_without, some)).outcome != "failed" for some in (bugs, in_loads))

        return _needed([bug for bug in suspects if bug.holds], passes_without)
