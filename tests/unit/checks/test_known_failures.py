import pytest

from reftrain.checks.known_failures import KnownFailure, read_known_failures
from reftrain.checks.verdict import Verdict
from reftrain.errors import InputError
from reftrain.subjects.megatron.suite.cases import cases_of, checks_of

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
        assert "the known one is at most 100: The load." in known.applied_to(verdict).details[0]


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
