import math
from dataclasses import replace

import pytest

from reftrain.checks.known_failures import KnownFailure, read_known_failures
from reftrain.checks.verdict import Verdict
from reftrain.cli import main
from reftrain.errors import InputError
from reftrain.report.files import write_reports
from reftrain.report.results import Finding, Results
from reftrain.subjects.megatron.suite.cases import cases_of, checks_of
from tests.helpers import DATA

TESTS = [str(check) for check in checks_of(cases_of("on", (), parallel=True))]
ENTRY = """format = 2
[[failure]]
tests = "memory-*-resume-on*"
versions = ">=0.14,<0.15"
reason = "The load."
"""


def known_in(tmp_path, text, version="0.14.0", device="gpu", **options):
    (tmp_path / "known.toml").write_text(text)
    return read_known_failures(tmp_path / "known.toml", TESTS, version, device, **options)


def test_known_failures_hold_only_for_their_versions_scenario_and_device(tmp_path):
    assert "memory-gather-cost-resume-on" in known_in(tmp_path, ENTRY, "0.14.1")
    assert not known_in(tmp_path, ENTRY, "0.13.0")
    assert not known_in(tmp_path, f'{ENTRY}scenario = "built-in"')
    assert known_in(tmp_path, f'{ENTRY}scenario = "built-in"', built_in=True)
    assert not known_in(tmp_path, f'{ENTRY}scenario = "other"', built_in=True)
    assert not any(known.strict for known in known_in(tmp_path, f"{ENTRY}strict = false").values())
    assert not known_in(tmp_path, f'{ENTRY}device = "emulated"')
    assert known_in(tmp_path, f'{ENTRY}device = "emulated"', device="emulated")
    assert not known_in(tmp_path, f'{ENTRY}recipe = "mxfp8"', recipe="delayed")
    assert known_in(tmp_path, f'{ENTRY}recipe = "delayed"', recipe="delayed")


@pytest.mark.parametrize(("file_format", "is_strict"), [(2, False), (3, True)])
def test_a_pattern_does_not_insist_on_a_test_that_came_after_its_format(tmp_path, file_format, is_strict):
    entry = ENTRY.replace("format = 2", f"format = {file_format}").replace("memory-*-resume-on*", "oracle-*")
    known = known_in(tmp_path, entry)
    assert known["oracle-repeat-scratch-off"].strict
    assert known["oracle-update-scratch-off"].strict == is_strict


def test_an_entry_may_list_its_tests_and_hold_only_without_the_load_fix(tmp_path):
    tests = ["pair-bits-tp-on", "pair-bits-pp-on"]
    entry = ENTRY.replace('"memory-*-resume-on*"', str(tests)) + "load_fix = false"
    assert list(known_in(tmp_path, entry)) == tests
    assert not known_in(tmp_path, entry, load_fix=True)


@pytest.mark.parametrize(("size", "excused"), [(100, True), (101, False), (None, False), (float("nan"), False)])
def test_a_failure_beyond_its_bound_is_still_red(size, excused):
    known, verdict = KnownFailure("The load.", bound=100), Verdict("failed", ["too high"], size=size)
    assert known.excuses(verdict) == excused
    assert KnownFailure("The load.").excuses(verdict)
    assert not known.excuses(Verdict("no verdict", size=size))
    if not excused:
        said = "of another kind than the known one" if size is None else "the known one is at most 100"
        assert f"{said}: The load." in "\n".join(known.applied_to(verdict).details)


def test_a_file_that_is_written_from_a_run_excuses_it_and_nothing_worse(tmp_path, capsys, refusal):
    failures = {
        "memory-load-budget-resume-on": Verdict("failed", ["too high"], size=1000),
        "pair-bits-tp-on": Verdict("failed", ["it differs"], size=1e-3, norm_error=0.1),
        "pair-bits-pp-on": Verdict("failed", ["step 4: lm_loss is nan"], size=math.inf, norm_error=math.inf),
        "run-sound-pp-on": Verdict("failed", ['step 4: a "KeyError" in a\\b.py:12\nits stack']),
    }
    findings = [
        Finding(
            "", test.partition("-")[0].title(), "", "", "failed", one.details, None, 0, test, one.size, one.norm_error
        )
        for test, one in failures.items()
    ]
    findings.append(Finding("", "Pair", "", "", "no verdict", test="pair-bits-scratch-on"))
    write_reports(Results([], findings), tmp_path)
    assert main(["known-failures", str(tmp_path), "--output", str(tmp_path / "known.toml")]) == 0
    assert "1 test(s) have no verdict" in capsys.readouterr().err

    known = read_known_failures(tmp_path / "known.toml", TESTS, "0.99.0", "gpu")
    assert list(known) == list(failures)
    assert all(known[test].excuses(failure) for test, failure in failures.items())
    assert known["run-sound-pp-on"].excuses(Verdict("failed", ['step 5: a "KeyError" in a\\b.py:99']))
    for test, worse in [
        ("memory-load-budget-resume-on", {"size": 1100}),
        ("pair-bits-tp-on", {"size": 3e-3}),
        ("pair-bits-tp-on", {"norm_error": 0.3}),
        ("pair-bits-pp-on", {"details": ["step 4: the samples differ"]}),
        ("run-sound-pp-on", {"details": ["step 4: another crash"]}),
    ]:
        assert not known[test].excuses(replace(failures[test], **worse)), worse
    older = DATA / "format-1/megatron/report.json"
    assert "not a report.json of this release" in refusal("known-failures", older, "--output", tmp_path / "other")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 2", "format = 4", "must have `format = 3`, or"),
        ("memory-", "memroy-", "failure 1: 'memroy-.*' matches no test"),
        ('versions = "', 'versions = "0.14 ', "a range like"),
        ("reason =", 'scenario = "mine"\nreason =', "failure 1: .*'mine'.*scenario"),
        ("reason =", "why =", "missing required field `reason`"),
        ("reason =", "bond = 1\nreason =", "may have scenario, device, bound"),
        ("reason =", "bound = nan\nreason =", "its bound must be a number"),
        ("reason =", "norm_bound = -1\nreason =", "its norm_bound must be a number"),
        ("[[failure]]", "[[failure]", "not valid TOML"),
    ],
)
def test_a_bad_known_failures_file_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        known_in(tmp_path, ENTRY.replace(old, new))
