"""Runs the emulated suite on each Megatron, and prints every check that does not pass, with the size of its failure.

    python -m benchmarks.megatron_verdicts FOLDER SOURCE [SOURCE ...] [--recipe RECIPE] [--checks PATTERN]

The runs are kept in FOLDER, so the same command judges them again without running them. The last column says how
`--reftrain-known-failures=stock` takes the verdict, and the exit status is 1 if it would leave any test red.
docs/verdicts.md and the bounds in stock.toml are made from this output.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.common import parser_for, print_table, verdict_of
from reftrain.checks.plan import Check
from reftrain.checks.verdict import Verdict
from reftrain.errors import InputError, RunError
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.suite.subject import Megatron

RED = "RED"


def figure(size: float | None) -> str:
    if size is None:
        return ""
    return f"{size:,.0f}" if size >= 100 else f"{size:.3g}"


def standing(megatron: Megatron, check: Check, verdict: Verdict) -> str:
    known = megatron.known_failure(check)
    with suppress(RunError):
        if megatron.excuse(check, verdict):
            return "known"
    judged = known.applied_to(verdict) if known else verdict
    return RED if judged.outcome in ("failed", "no verdict") else ""


def is_green(megatron: Megatron, *, details: bool) -> bool:
    """Prints the table for one Megatron."""
    rows = [["Check", "Verdict", "Size", "Bound", "Stock"]]
    explanations = []
    passed = 0
    for check in megatron.all_checks:
        verdict, known = verdict_of(megatron, check), megatron.known_failure(check)
        passed += verdict.passed
        has_notes = any(detail.startswith("note:") for detail in verdict.details)
        if not verdict.passed or known or has_notes:
            bound, mark = known.bound if known else None, standing(megatron, check, verdict)
            rows.append([str(check), verdict.outcome, figure(verdict.size), figure(bound), mark])
            explanations.append(f"\n{check} {verdict}")

    subject = f"{megatron.title} with {megatron.engine}, {megatron.job.recipe}, emulated"
    print(f"\n{subject}: {passed} of {len(megatron.all_checks)} checks pass")
    print_table(rows, labels=2)
    if details:
        print("\n".join(explanations), flush=True)
    return all(row[-1] != RED for row in rows)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the runs are kept")
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a Megatron: a folder or a release number")
    parser.add_argument("--details", action="store_true", help="also print what each listed check saw")
    parser.add_argument("--load-fix", action="store_true", help="with the fix, and only the checks of resumed runs")
    parser.add_argument("--recipe", help="an FP8 recipe in place of the built-in job's")
    parser.add_argument("--flags", default="", help="more flags for the job")
    parser.add_argument(
        "--checks", type=re.compile, default="", metavar="PATTERN", help="only checks with this in their id"
    )
    options = parser.parse_args()
    flags = " ".join([*(["--fp8-recipe", options.recipe] if options.recipe else []), *options.flags.split()])

    names = [Path(source).resolve().name for source in options.sources]
    if len(set(names)) < len(names):
        parser.error("two sources have the same name, so they would share their runs")
    green = []
    for name, source in zip(names, options.sources, strict=True):
        try:
            settings = Settings(megatron=source, flags=flags or None, known_failures="stock", load_fix=options.load_fix)
            folder = "-".join([name, *re.findall(r"[\w.]+", flags), *["load-fix"] * options.load_fix])
            megatron = Megatron(options.folder.resolve() / folder, "cpu", settings)
        except InputError as error:
            parser.error(str(error))
        if options.load_fix:
            megatron.checks = [check for check in megatron.checks if megatron.cases[check.cases[-1]].loads]
            megatron.comparisons.checks = []
        for checks in (megatron.checks, megatron.comparisons.checks):
            checks[:] = [check for check in checks if options.checks.search(str(check))]
        green.append(is_green(megatron, details=options.details))
    return 0 if all(green) else 1


if __name__ == "__main__":
    sys.exit(main())
