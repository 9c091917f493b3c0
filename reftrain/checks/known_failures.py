"""Failures that are expected of Megatron: upstream's bugs, and the entries of a user's file."""

import fnmatch
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from reftrain.checks.verdict import Verdict
from reftrain.errors import InputError
from reftrain.files import read_as, read_text

STILL_FAILS = "a known failure still fails"  # the claim that a strict entry makes
# The tests that there were in each earlier format.
_TESTS_OF_FORMAT = {
    1: re.compile(
        r"(run-\w+|pair-\w+|resume-(load|losses|bits)|memory-(gather-\w+|resume-cost|load-budget|growth))"
        r"-((scratch|resume)-(on|off)(-overlap)?|repeat)"
    ),
    2: re.compile(r"(?!equivalent-|oracle-update-|.*-resume-off-finetune).*"),
}


# The worst first. A crash spoils no weights, and "small" is a difference too small to matter.
Harm = Literal["values", "crash", "memory", "small"]
# Conditions that only our manual has a word for.
_SPELLED_OUT = {
    "gather": "--fp8-param-gather",
    "overlap": "--overlap-param-gather",
    "a load": "a checkpoint load",
    "a reshardable save": "--dist-ckpt-optim-fully-reshardable",
}


@dataclass(frozen=True)
class Bug:
    """One of upstream's, as reports tell of it."""

    name: str
    harm: Harm
    effect: str
    releases: str
    conditions: str
    cure: str
    link: str

    @property
    def needs(self) -> str:
        """The conditions, for a sentence."""
        spelled = re.sub(rf"\b({'|'.join(_SPELLED_OUT)})\b", lambda found: _SPELLED_OUT[found[0]], self.conditions)
        return " and ".join(spelled.rsplit(", ", 1))

    @property
    def reference(self) -> str:
        """Such as "issue 2063"."""
        *_, kind, number = f"/{self.link}".split("/")
        return f"{'issue' if kind == 'issues' else 'pull request'} {number}" if self.link else ""


@dataclass(frozen=True)
class _Entry:
    tests: str | list[str]
    versions: str
    reason: str
    scenario: Literal["built-in", "other"] | None = None
    device: Literal["emulated", "gpu"] | None = None
    bound: float | None = None
    load_fix: bool | None = None  # only for runs with the fix, or only for those without it
    strict: bool = True
    recipe: Literal["mxfp8", "blockwise", "tensorwise", "delayed"] | None = None
    norm_bound: float = math.inf
    message: str = ""

    @property
    def patterns(self) -> list[str]:
        return [self.tests] if isinstance(self.tests, str) else self.tests


def without_numbers(text: str) -> str:
    return re.sub(r"[-+]?\d[\d.,]*(e[-+]?\d+)?", "", text)


@dataclass(frozen=True)
class KnownFailure:
    reason: str
    bound: float | None = None  # the largest size that is excused, in the rule's own unit
    strict: bool = True
    norm_bound: float = math.inf  # the largest error of the gradient norm, for the rules that measure it
    message: str = ""  # which the failure's first line must hold, apart from its numbers

    def _says_otherwise(self, verdict: Verdict) -> bool:
        first_line = "".join(verdict.details[:1]).partition("\n")[0]
        return without_numbers(self.message) not in without_numbers(first_line)

    def _norm_is_beyond(self, verdict: Verdict) -> bool:
        return (verdict.norm_error or 0) > self.norm_bound

    def excuses(self, verdict: Verdict) -> bool:
        """With a bound, a failure that has no size is of another kind than the known one."""
        if verdict.outcome != "failed" or self._norm_is_beyond(verdict) or self._says_otherwise(verdict):
            return False
        return self.bound is None or (verdict.size is not None and verdict.size <= self.bound)

    def applied_to(self, verdict: Verdict) -> Verdict:
        """For a verdict that this does not excuse."""
        if verdict.passed and self.strict:
            problem = f"it passed, so strike out its entry: {self.reason}"
            return Verdict("failed", [problem], STILL_FAILS)
        if self._norm_is_beyond(verdict):
            errors = f"{verdict.norm_error:.1e}, and in the known failure by at most {self.norm_bound:.1e}"
            return replace(verdict, details=[f"the gradient norm is off by {errors}: {self.reason}", *verdict.details])
        if verdict.outcome == "failed" and (verdict.size is None or self._says_otherwise(verdict)):
            another = f"this failure is of another kind than the known one: {self.reason}"
            return replace(verdict, details=[*verdict.details[:1], another, *verdict.details[1:]])
        if verdict.outcome == "failed":
            sizes = f"{verdict.size:,.10g}, and the known one is at most {self.bound:,.10g}"
            return replace(verdict, details=[f"this failure is {sizes}: {self.reason}", *verdict.details])
        return verdict


def _read_entry(stored: object, where: str, tests: Sequence[str]) -> _Entry:
    """With the tests that its patterns match in their place."""
    entry = read_as(_Entry, stored, where)
    known = [field.name for field in fields(_Entry)]
    assert isinstance(stored, dict)
    texts = ("".join(entry.patterns), entry.versions, entry.reason)
    if stored.keys() - set(known) or not all(map(str.strip, texts)):
        raise InputError(f"{where}: it must have {', '.join(known[:3])}, and may have {', '.join(known[3:])}")
    for name, bound in {"bound": entry.bound, "norm_bound": entry.norm_bound}.items():
        if bound is not None and not bound >= 0:
            raise InputError(f"{where}: its {name} must be a number, 0 or more")
    try:
        SpecifierSet(entry.versions)
    except InvalidSpecifier as error:
        raise InputError(f"{where}: versions should be a range like '>=0.14,<0.15' ({error})") from error
    for pattern in entry.patterns:
        if not fnmatch.filter(tests, pattern):
            raise InputError(f"{where}: {pattern!r} matches no test, such as {tests[-3]}")
    return replace(entry, tests=[test for pattern in entry.patterns for test in fnmatch.filter(tests, pattern)])


def _migrated(entries: Sequence[_Entry], tests_then: re.Pattern[str]) -> Iterator[_Entry]:
    """A pattern excuses the tests that came after its format too, but does not insist that they fail."""
    for entry in entries:
        yield replace(entry, strict=False)
        yield replace(entry, tests=[test for test in entry.tests if tests_then.fullmatch(test)])


def _read_entries(path: Path, tests: Sequence[str]) -> list[_Entry]:
    """As format 3 has them."""
    try:
        stored = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    tables, file_format = stored.pop("failure", []), stored.pop("format", None)
    if stored or file_format not in (1, 2, 3) or not isinstance(tables, list):
        raise InputError(f"{path} must have `format = 3`, or an earlier one, then only [[failure]] tables")
    entries = [_read_entry(table, f"{path}, failure {number}", tests) for number, table in enumerate(tables, 1)]
    return entries if file_format == 3 else list(_migrated(entries, _TESTS_OF_FORMAT[file_format]))


def read_known_failures(
    path: Path,
    tests: Sequence[str],
    version: str,
    device: str,
    *,
    built_in: bool = False,
    load_fix: bool = False,
    recipe: str | None = None,
) -> dict[str, KnownFailure]:
    """By test. `built_in` says that the runs are the built-in scenario's, unchanged. A later entry wins."""
    known: dict[str, KnownFailure] = {}
    for entry in _read_entries(path, tests):
        same_set_up = entry.device in (None, device) and entry.load_fix in (None, load_fix)
        same_scenario = entry.scenario in (None, "built-in" if built_in else "other") and entry.recipe in (None, recipe)
        if version in SpecifierSet(entry.versions) and same_set_up and same_scenario:
            failure = KnownFailure(entry.reason.strip(), entry.bound, entry.strict, entry.norm_bound, entry.message)
            known |= dict.fromkeys(entry.tests, failure)
    return known
