"""Runs the emulated suite on each Megatron, and prints every check that does not pass, with the size of its failure.

    python -m benchmarks.megatron_verdicts FOLDER SOURCE [SOURCE ...] [--recipe RECIPE] [--checks PATTERN]

The runs are kept in FOLDER, so the same command judges them again without running them. The last column has the
upstream bugs that explain each verdict, and the exit status is 1 if any is left unexplained. The bounds in
reftrain/subjects/megatron/releases/bugs.toml come from this output. Without arguments, it prints the table of bugs
for docs/verdicts.md.
"""

import re
import sys
from pathlib import Path

from benchmarks.common import parser_for, print_table, verdict_of
from reftrain.errors import InputError, RunError
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.releases.bugs import table
from reftrain.subjects.megatron.suite.subject import Megatron

RED = "RED"


def figure(size: float | None) -> str:
    if size is None:
        return ""
    return f"{size:,.0f}" if size >= 100 else f"{size:.3g}"


def manual_table() -> str:
    rows = [["Bug", "Releases", "With", "What happens", "Cure"], ["---"] * 5]
    for bug in table().values():
        name = f"[`{bug.name}`]({bug.link})" if bug.link else f"`{bug.name}`"
        cure = re.sub(r"torchrun .*|--[\w-]+", r"`\g<0>`", bug.cure)
        rows.append([name, bug.releases, bug.conditions, bug.effect, cure])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def is_green(megatron: Megatron, *, details: bool) -> bool:
    """Prints the table for one Megatron."""
    rows = [["Check", "Verdict", "Size", "Norm", "Upstream"]]
    explanations = []
    passed = 0
    for check in megatron.all_checks:
        verdict = verdict_of(megatron, check)
        passed += verdict.passed
        has_notes = any(detail.startswith("note:") for detail in verdict.details)
        if not verdict.passed or has_notes:
            try:
                bugs = megatron.bugs_behind(check, verdict)
            except RunError:  # the run itself crashed
                bugs = megatron.recognize(check, verdict)
            mark = " ".join(bug.name for bug in bugs) or RED * (verdict.outcome in ("failed", "no verdict"))
            rows.append([str(check), verdict.outcome, figure(verdict.size), figure(verdict.norm_error), mark])
            explanations.append(f"\n{check} {verdict}")

    subject = f"{megatron.title} with {megatron.engine}, {megatron.job.recipe}, emulated"
    print(f"\n{subject}: {passed} of {len(megatron.all_checks)} checks pass")
    print_table(rows, labels=2)
    if details:
        print("\n".join(explanations), flush=True)
    return all(row[-1] != RED for row in rows)


def main() -> int:
    if not sys.argv[1:]:
        print(manual_table())
        return 0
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
            settings = Settings(megatron=source, flags=flags or None, load_fix=options.load_fix)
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
