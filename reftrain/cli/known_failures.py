"""`reftrain known-failures`: a file that excuses what one run failed, and nothing worse."""

import argparse
import json
import math
from pathlib import Path

from reftrain.checks.baselines import bounds_for
from reftrain.checks.known_failures import STILL_FAILS
from reftrain.errors import InputError, say
from reftrain.files import read_as, read_json_object, write_text
from reftrain.report.results import RED, Finding
from reftrain.report.text import one_line

_LONGEST_MESSAGE = 1000
_HEADER = """\
# Written by `reftrain known-failures`. The bounds hold for the job and the device of that run.
format = 3
"""


def _read_findings(path: Path) -> list[Finding]:
    stored = read_json_object(path).get("findings")
    if not isinstance(stored, list) or not all(isinstance(one, dict) and "test" in one for one in stored):
        raise InputError(f"{path} is not a report.json of this release's `pytest --reftrain-report`")
    # JSON has no infinity, so a report spells it out. Such a failure has no size to bound.
    sized = [one | {key: None for key in ("size", "norm_error") if isinstance(one.get(key), str)} for one in stored]
    return read_as(list[Finding], sized, f"{path} is not a whole report")


def _entry(finding: Finding) -> str:
    upstream = f"known upstream: {', '.join(finding.upstream)}" if finding.upstream else None
    reason = upstream or finding.expected_failure or f"It does not hold that {finding.claim}."
    keys: dict[str, object] = {"tests": finding.test, "versions": ">=0", "reason": one_line(reason)}
    bound, norm_bound = bounds_for(finding.size, finding.norm_error, in_bytes=finding.check == "Memory")
    if bound is None:
        keys["message"] = finding.first_line[:_LONGEST_MESSAGE]
    else:
        keys["bound"] = math.ceil(bound) if finding.check == "Memory" else float(f"{bound:.3g}")
    if finding.norm_error is not None:
        keys["norm_bound"] = float(f"{norm_bound:.3g}")
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return "".join(["\n[[failure]]\n", *lines])


def write_known_failures(options: argparse.Namespace) -> None:
    findings = _read_findings(options.report / "report.json" if options.report.is_dir() else options.report)
    if not any(finding.test for finding in findings):
        raise InputError(f"{options.report} has no check of the suite's, and only those can be known failures")
    red = [one for one in findings if one.standing in RED and one.claim != STILL_FAILS]
    failed = [finding for finding in red if finding.test and finding.standing != "no verdict"]
    try:
        write_text(options.output, _HEADER + "".join(map(_entry, failed)))
    except OSError as error:
        raise InputError(f"cannot write {options.output}: {error.strerror}") from error
    if left := len(red) - len(failed):
        say(f"{left} test(s) have no verdict or are not checks, and stay red unless a known NaN stopped them")
    print(f"wrote {len(failed)} known failure(s); give pytest --reftrain-known-failures={options.output}")
