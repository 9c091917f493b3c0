"""`reftrain baselines diff` and `update`."""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from reftrain.checks.baselines import (
    Change,
    OtherFormatError,
    as_text,
    baseline_of,
    changes_between,
    environment_changes,
    name_of,
    path_of,
    platform_of,
    read_baseline,
)
from reftrain.checks.plan import Check, checks_behind
from reftrain.errors import CheckError, InputError, RunError
from reftrain.files import make_folder, replacing
from reftrain.record.model import Record
from reftrain.report.text import aligned, visible
from reftrain.runner.platforms import missing_hardware, refuse_where_megatron_cannot_run
from reftrain.runner.settings import TIERS, Settings
from reftrain.runner.subject import Subject
from reftrain.subjects.choice import Recorded, read_run, subject_of

_CHANGES_SHOWN = 12


def _selected(scenario: str, cases: Sequence[str], patterns: Sequence[str]) -> list[str]:
    def matches(case: str, pattern: str) -> bool:
        return fnmatchcase(case, pattern) or fnmatchcase(f"{scenario}.{case}", pattern.removesuffix(".json"))

    return [case for case in cases if not patterns or any(matches(case, pattern) for pattern in patterns)]


def _refuse_unmatched(names: Sequence[tuple[str, str]], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(_selected(scenario, [case], [pattern]) for scenario, case in names):
            raise InputError(f"{pattern!r} matches none of: {' '.join(dict.fromkeys(case for _, case in names))}")


def _gating(subject: Subject) -> list[Check]:
    checks = (check for check in subject.checks if subject.cases[check.cases[-1]].has_baseline)
    return [check for check in checks if not subject.why_impossible(check)]


def _failures(checks: Sequence[Check], subject: Subject) -> list[str]:
    """Failed checks come before those that had no verdict."""
    failures = []
    for check in checks:
        verdict = subject.judge(check)
        # What a known NaN left without a verdict must not become a baseline.
        if verdict.outcome == "no verdict" or (verdict.outcome == "failed" and not subject.excuse(check, verdict)):
            failures.append((verdict.outcome != "failed", f"{check} {verdict}"))
    return [failure for _, failure in sorted(failures, key=lambda pair: pair[0])]


def _from_fresh_runs(options: argparse.Namespace) -> tuple[list[Record], list[str]]:
    settings = Settings.from_options(options, "")
    refuse_where_megatron_cannot_run(settings.megatron)
    reason = None if settings.launcher else missing_hardware(options.tier, rehearsal=False)
    if reason:
        raise InputError(f"the {options.tier} tier {reason.partition(';')[0]}")
    with tempfile.TemporaryDirectory(prefix="reftrain-baselines-") as folder:
        subject = subject_of(settings, options.tier, Path(folder))
        subject.refuse_bad_input()
        cases = [case.name for case in subject.cases.values() if case.has_baseline]
        _refuse_unmatched([(subject.scenario_name, case) for case in cases], options.cases)
        chosen = _selected(subject.scenario_name, cases, options.cases)
        gate = checks_behind(_gating(subject), chosen) if options.action == "update" else []
        for case in subject.cases:
            if case in chosen or any(case in check.cases for check in gate):
                print(f"running {case}", flush=True)
                subject[case]
        return [subject[case] for case in chosen], _failures(gate, subject)


def _read_runs(folder: Path) -> dict[tuple[str, str, str], dict[str, Record]]:
    """By platform, scenario and tier, then by case. A report's folder will do, or the records' own."""
    groups: dict[tuple[str, str, str], dict[str, Record]] = defaultdict(dict)
    for path in sorted(folder.rglob("*.record.json")):
        record = read_run(path)
        scenario, tier, case = (record.labels.get(key, "") for key in ("scenario", "tier", "case"))
        if not record.labels or scenario.partition("+")[0] == "rehearsal":
            continue
        cases = Recorded({case: record}, None).cases if tier in TIERS else {}
        if case not in cases or Path(scenario).name != scenario:
            raise InputError(f"{path} is labelled as no case of this release: {record.labels}")
        if not cases[case].has_baseline:
            continue
        group = groups[platform_of(record), scenario, tier]
        if case in group:
            raise InputError(f"{folder} holds two records of {name_of(record)} on {platform_of(record)}")
        group[case] = replace(record, name=case)
    if not groups:
        raise InputError(f"{folder} holds no records from `pytest --reftrain-report`; a rehearsal's do not count")
    return groups


def _from_records(options: argparse.Namespace) -> tuple[list[Record], list[str]]:
    """Judged anew: nothing is taken on trust from the job's own verdicts."""
    groups, records, failures = _read_runs(options.records), [], []
    _refuse_unmatched([(scenario, case) for (_, scenario, _), runs in groups.items() for case in runs], options.cases)
    for (_, scenario, _), runs in groups.items():
        chosen = _selected(scenario, list(runs), options.cases)
        records += [runs[case] for case in chosen]
        if options.action == "update" and chosen:
            subject = Recorded(runs, options.known_failures)
            gate = checks_behind(_gating(subject), chosen)
            at_hand = [check for check in gate if runs.keys() >= set(check.cases)]
            failures += _failures(at_hand, subject)
            partners = {case for check in gate for case in check.cases}
            missing = sorted(partners - runs.keys())
            if missing and not failures:
                raise RunError(f"nothing was written: the paired checks also need records of {', '.join(missing)}")
    return records, failures


def _comparison(record: Record, path: Path, *, replacing_it: bool) -> tuple[str, list[Change]]:
    new = baseline_of(record)
    if not path.exists():
        return "new", []
    try:
        old = read_baseline(path)
    except InputError as error:
        # A damaged file is what `update` is for, but a later release's is not ours to overwrite.
        if not replacing_it or isinstance(error, OtherFormatError):
            raise
        return "unreadable", []
    changes = [change for change in changes_between(old, new) if change.standing != "same"]
    changes.sort(key=lambda change: ("failed", "outdated", "within tolerance").index(change.standing))
    return changes[0].standing if changes else "same", environment_changes(old, new) + changes


def _table(changes: Sequence[Change]) -> Iterator[str]:
    rows = [[change.what, change.standing, change.old, change.new, change.size] for change in changes[:_CHANGES_SHOWN]]
    yield from (f"    {line}" for line in aligned([["", "", "Old", "New", "Change"], *rows], labels=2) if rows)
    if len(changes) > _CHANGES_SHOWN:
        yield f"    and {len(changes) - _CHANGES_SHOWN} more"


def run(options: argparse.Namespace) -> int:
    records, failures = _from_records(options) if options.records else _from_fresh_runs(options)
    if failures:
        raise CheckError(f"nothing was written, because {len(failures)} check(s) failed. The first:\n{failures[0]}")
    standings, updating = {}, options.action == "update"
    for record in records:
        path = path_of(record, options.baselines)
        standings[path], changes = _comparison(record, path, replacing_it=updating)
        print(visible("\n".join([f"{path}: {standings[path]}", *_table(changes)])))
    if not updating:
        return 1 if "failed" in standings.values() else 3 if "new" in standings.values() else 0
    # Every file is written before any takes its place.
    try:
        with ExitStack() as files:
            for record, path in zip(records, standings, strict=True):
                make_folder(path.parent, "--baselines")
                file = files.enter_context(replacing(path))
                file.write(as_text(baseline_of(record)).encode())
                file.flush()
    except OSError as error:
        raise InputError(f"cannot write in {options.baselines}: {error.strerror}") from error
    print(f"wrote {len(records)} baseline(s)")
    return 0
