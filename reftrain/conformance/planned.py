"""The two tests that every subject takes: each check of the plan, and each case against its baseline.

A module that adopts them says, through its `subject` fixture, who takes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pytest

from reftrain.checks.baselines import (
    CLAIM,
    baseline_of,
    changes_between,
    environment_changes,
    needs_no_more_memory,
    path_of,
    platform_of,
    read_baseline,
    shipped_baseline,
    unless_no_worse,
    unless_the_other_is_measured,
)
from reftrain.checks.equivalence import same_numbers
from reftrain.checks.known_failures import KnownFailure
from reftrain.checks.plan import Check
from reftrain.checks.verdict import Verdict, failed_if
from reftrain.conformance.findings import FindingDraft
from reftrain.conformance.options import settings_of
from reftrain.errors import RunError
from reftrain.report.text import shell_command
from reftrain.runner.subject import Subject
from reftrain.subjects.megatron.suite.subject import STOCK
from reftrain.subjects.scenarios import SHIPPED_BASELINES


def assert_passed(verdict: Verdict) -> None:
    """It fails in the verdict's own words, rather than with a dump of two records."""
    if not verdict.passed:
        pytest.fail(str(verdict), pytrace=False)


def _hand_in(verdict: Verdict, draft: FindingDraft, excuse: KnownFailure | None = None) -> None:
    draft.note(claim=verdict.claim, details=verdict.first_details)
    if verdict.outcome == "failed":
        draft.note(size=verdict.size, norm_error=verdict.norm_error)
    if excuse:
        draft.note(expected_failure=excuse.reason)
        pytest.xfail(excuse.reason)
    if verdict.outcome == "no verdict":
        raise RunError(str(verdict))
    if verdict.outcome == "skipped":
        pytest.skip(verdict.details[0])
    assert_passed(verdict)


@contextmanager
def _naming_known_crashes(subject: Subject, check: Check, draft: FindingDraft) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        draft.note(upstream=[bug.name for bug in subject.recognize(check, Verdict("no verdict", [str(error)]))])
        raise


def test_check(subject: Subject, other: Subject | None, check: Check, draft: FindingDraft) -> None:
    draft.scope = subject.scope_of(check)
    impossible = subject.why_impossible(check)
    if impossible:
        draft.note(claim=check.rule.claim)
        pytest.skip(impossible)
    if check.rule is same_numbers:
        assert other
        _hand_in(subject.comparisons.against(other.comparisons, check.cases[0]), draft)
        return
    with _naming_known_crashes(subject, check, draft):
        for case in filter(subject.cases.__contains__, check.cases):
            subject[case]
            draft.show(case, subject.runs.path(case))
        verdict, known = subject.judge(check), subject.known_failure(check)
    upstream = [bug.name for bug in subject.bugs_behind(check, verdict)]
    excuse = subject.excuse(check, verdict)
    if other and not excuse:
        verdict, excuse = unless_no_worse(verdict, subject.beside(other, check, verdict), check.rule, other.title)
    if known and not excuse and (verdict.passed or not other):
        verdict = known.applied_to(verdict)
    if upstream and (other or known) and not excuse and verdict.outcome == "failed":
        # It is worse than the base, or than its entry allows, and so it is new whichever bug it is.
        hint = f"it looks like upstream's {' and '.join(upstream)}"
        verdict, upstream = replace(verdict, details=[*verdict.details[:2], hint, *verdict.details[2:]]), []
    draft.note(upstream=upstream)
    _hand_in(verdict, draft, excuse)


def test_baseline(
    subject: Subject, other: Subject | None, case: str, draft: FindingDraft, pytestconfig: pytest.Config
) -> None:
    settings, here = settings_of(pytestconfig), pytestconfig.invocation_params.dir
    draft.scope = subject.scope_of(None)
    draft.note(claim=CLAIM)
    if subject.tier == "gb200" and settings.rehearsal:
        pytest.skip("a rehearsal has no baselines")
    of_this_case = next(check for check in subject.checks if check.cases[-1] == case)
    with _naming_known_crashes(subject, of_this_case, draft):
        record = subject[case]
    draft.show(case, subject.runs.path(case))
    if other:
        verdict = needs_no_more_memory(replace(other[case], name=other.title), record)
        if verdict.outcome == "skipped":
            verdict = unless_the_other_is_measured(verdict, other[case].has("memory"), other.title)
        _hand_in(verdict, draft)
        return
    if not record.has("steps", "memory"):
        pytest.skip("a baseline needs the probe's figures")

    near = [root / "baselines" for root in (here, pytestconfig.rootpath) if (root / "baselines").is_dir()]
    folder = here / (pytestconfig.getoption("reftrain_baselines") or next(iter(near), "baselines"))
    # No stock Megatron passes every check, and a baseline is refused for a failure that is not known.
    known = settings.known_failures or (STOCK if settings.megatron else None)
    for_update = replace(settings, rehearsal=False, thorough=False, known_failures=known)
    options = [f"--tier={subject.tier}", *for_update.as_options("")]
    if folder != here / "baselines":
        options.append(f"--baselines={folder}")
    update = shell_command(["reftrain", "baselines", "update", *options])
    path = path_of(record, folder)
    old = read_baseline(path) if path.exists() else shipped_baseline(record, SHIPPED_BASELINES)
    if old is None:
        reason = f"there is no {platform_of(record)} baseline for the scenario {subject.scenario_name}"
        draft.note(outcome="unchecked", details=[reason], command=update)
        pytest.skip(f"unchecked: {reason}; `{update}` makes it")

    new = baseline_of(record)
    changes = changes_between(old, new)
    failures = [str(change) for change in changes if change.standing == "failed"]
    if failures:
        advice = [*map(str, environment_changes(old, new)), f"if the change is meant: {update}"]
        failures.insert(1, "\n    ".join(reversed(advice)))
    _hand_in(failed_if(failures, CLAIM), draft)
    outdated = failed_if(str(change) for change in changes if change.standing == "outdated")
    if outdated.details:
        draft.note(outcome="outdated", details=outdated.first_details, command=update)
