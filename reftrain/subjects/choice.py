"""Which subject the options ask for, and which subject a record belongs to."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.checks.known_failures import Bug, KnownFailure
from reftrain.checks.oracle import too_large_for_oracle
from reftrain.checks.plan import Check
from reftrain.checks.verdict import Verdict
from reftrain.config.arms import Arm
from reftrain.config.spec import Gather, spec_from_dict
from reftrain.errors import RunError
from reftrain.record.model import Record
from reftrain.runner.settings import Settings, Tier
from reftrain.runner.subject import Subject
from reftrain.subjects.megatron.logs.folder import read_files
from reftrain.subjects.megatron.suite import cases as megatron_cases
from reftrain.subjects.megatron.suite import expectations as megatron_records
from reftrain.subjects.megatron.suite.evidence import Recognizer
from reftrain.subjects.megatron.suite.subject import STOCK, Megatron, known_failures_of
from reftrain.subjects.reference import cases as reference_cases
from reftrain.subjects.reference import records as reference_records
from reftrain.subjects.reference.subject import Reference

_WITH_EXPECTATIONS = {"reftrain": reference_records.with_expectations, "megatron": megatron_records.with_expectations}


def subject_of(settings: Settings, tier: Tier, root: Path) -> Subject:
    """Its runs will be made under `root`."""
    return Megatron(root, tier, settings) if settings.megatron else Reference(root, tier, settings)


def read_run(path: Path) -> Record:
    """From a record, Megatron's files, or a folder of them. Ready for the rules, and named by its path."""
    record = read_files(path)
    return _WITH_EXPECTATIONS[record.subject](record)


class Recorded(Subject):
    """The runs that pytest left in its report, to be judged again. `records` are by case, of one scenario and tier."""

    def __init__(self, records: Mapping[str, Record], known_failures: str | None) -> None:
        self._records = records
        self._known_failures: dict[str, KnownFailure] = {}
        self._too_large = None
        self.excuses_upstream_bugs = known_failures == STOCK
        first = next(iter(records.values()))
        self.tier, self.scenario_name = first.labels["tier"], first.labels["scenario"]
        if first.subject == "reftrain":
            cases, self.checks = reference_cases.cases_of(self.tier), reference_cases.checks_of(self.tier)
            self._too_large = too_large_for_oracle(spec_from_dict(first.spec))
        else:
            asynchronous = any(record.expected.asynchronous_save for record in records.values())
            gather: Gather = "reuse" if first.spec.get("fp8_recipe") == "mxfp8" else "on"
            cases = megatron_cases.cases_of(gather, megatron_cases.ASYNCHRONOUS * asynchronous, parallel=True)
            cases = [case if case.name in records else replace(case, repeats=None) for case in cases]
            cases = [case for case in cases if case.name in records or not case.control_of]
            self.checks = megatron_cases.checks_of(cases)
            version = str(first.environment.get("megatron")).partition(" ")[0]
            set_up = {name: first.labels.get(name) == "True" for name in ("built_in", "load_fix")}
            recipe = first.spec.get("fp8_recipe")
            self._known_failures = known_failures_of(known_failures, version, self.tier, recipe=recipe, **set_up)
        self.cases = {case.name: case for case in cases}

    def __getitem__(self, name: Arm | str) -> Record:
        if str(name) not in self._records:
            raise RunError(f"there is no record of {name}")
        return self._records[str(name)]

    def make(self, case: Case, record: Path) -> None:
        raise RunError(f"{case.name} cannot be run from records")

    def why_impossible(self, check: Check) -> str | None:
        return self._too_large if check.kind == "Oracle" else None

    def recognize(self, check: Check, verdict: Verdict) -> list[Bug]:
        is_megatrons = self[check.cases[-1]].subject == "megatron"
        return Recognizer.of_records(self._judge, self.checks)(check, verdict) if is_megatrons else []

    def known_failure(self, check: Check) -> KnownFailure | None:
        return self._known_failures.get(str(check))
