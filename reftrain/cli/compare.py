"""`reftrain compare`: the suite's own plan and rules, on runs that already happened."""

import argparse
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from glob import glob
from itertools import combinations, groupby
from multiprocessing import get_context
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.checks.plan import Check, Judge, plan
from reftrain.checks.soundness import are_a_pair, mislabelled, shows_the_spread
from reftrain.checks.verdict import Verdict
from reftrain.config.arms import FOUR_ARMS
from reftrain.errors import InputError
from reftrain.files import make_folder
from reftrain.record.model import AUDITED_PARTS, PARTS, Record
from reftrain.report import for_programs, terminal
from reftrain.report.files import remove_reports, write_reports
from reftrain.report.results import Finding, Results, Run
from reftrain.report.text import shell_command
from reftrain.runner.supervisor import die_with_parent
from reftrain.subjects.choice import read_run
from reftrain.subjects.megatron.estimate.explain import explain_run
from reftrain.subjects.megatron.releases.bugs import table
from reftrain.subjects.megatron.suite.evidence import Recognizer

GROUP = "compared runs"
REPEAT = "repeat"
_LONG_LOGS = 2**23  # bytes
_PAIRS = [
    ("scratch-off", "scratch-on"),
    ("resume-off", "resume-on"),
    ("scratch-off", "resume-off"),
    ("scratch-on", "resume-on"),
]
# These need to know how the suite made a run: when it was meant to stop, and whose checkpoint it loaded.
_ONLY_IN_THE_SUITE = {("Active", "phases"), ("Neutral", "state"), ("Resume", "load")}


def run(options: argparse.Namespace) -> int:
    if options.report:
        remove_reports(options.report)
    paths = _paths(options)
    if not paths.keys() & FOUR_ARMS.keys():
        raise InputError(f"compare needs runs: give two or more of {', '.join(f'--{arm}' for arm in FOUR_ARMS)}")
    if options.report:
        make_folder(options.report, "--report")
    for (name, path), (other, other_path) in combinations(paths.items(), 2):
        if os.path.realpath(path) == os.path.realpath(other_path):
            raise InputError(f"--{name} and --{other} are both {path}; a run compared with itself shows nothing")

    records = dict(zip(paths, _read_runs([Path(path) for path in paths.values()]), strict=True))
    _refuse_copies(records)
    results = compare(records)
    if options.report:
        write_reports(results, options.report)
    print(for_programs.as_json(results).rstrip() if options.json else "\n".join(terminal.lines(results, full=True)))
    return {"passed": 0, "failed": 1, "no verdict": 3}[results.outcome]


def _paths(options: argparse.Namespace) -> dict[str, str]:
    paths = {}
    for name in (*FOUR_ARMS, REPEAT):
        given = getattr(options, name.replace("-", "_")) or []
        if len(given) > 1:
            raise InputError(f"--{name} is given {len(given)} times, and takes one run")
        if given and not given[0].strip():
            raise InputError(f"--{name} is empty. Is a variable unset?")
        if given:
            paths[name] = given[0]
    return paths


def _end_with_the_command() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    die_with_parent()


def _read_runs(paths: Sequence[Path]) -> list[Record]:
    """Reading takes nearly all of the time, so long logs are read side by side."""
    files = filter(os.path.isfile, (path / name for path in paths for name in ("", *glob("*", root_dir=path))))
    is_ours_alone = any(path.is_relative_to("/dev") for path in paths)  # as the standard input is
    if is_ours_alone or sum(map(os.path.getsize, files)) < _LONG_LOGS:
        return [read_run(path) for path in paths]
    with ProcessPoolExecutor(len(paths), get_context("fork"), _end_with_the_command) as pool:
        return list(pool.map(read_run, paths))


def _refuse_copies(records: Mapping[str, Record]) -> None:
    """Two runs' records may well be equal, but their logs tell the time."""
    logs = {name: record for name, record in records.items() if not record.has("steps")}
    for (name, run), (other_name, other) in combinations(logs.items(), 2):
        if {losses.digest for losses in run.losses} & {losses.digest for losses in other.losses}:
            raise InputError(
                f"--{name} {run.name} and --{other_name} {other.name} are copies of one file; "
                "a run compared with itself shows nothing"
            )


def compare(given: Mapping[str, Record]) -> Results:
    """Each record is named by its path, and keyed by its arm or as the repeat. Reads no file and prints nothing."""
    comparison = _Comparison(given)
    explanations = (explain_run(comparison.runs[name]) for name in reversed(comparison.arms))
    explanation = next(filter(None, explanations), None)
    runs = [Run(GROUP, name, comparison.runs[name]) for name in comparison.arms]
    return Results(runs, list(comparison.findings()), {GROUP: explanation} if explanation else {}, bugs=table())


class _Comparison:
    def __init__(self, given: Mapping[str, Record]) -> None:
        self._paths = {name: record.name for name, record in given.items()}
        self.runs = {name: replace(record, name=name) for name, record in given.items()}
        self.arms = [name for name in FOUR_ARMS if name in given]
        self._pairs = [pair for pair in _PAIRS if set(pair) <= given.keys()]
        cases = [self._case(name) for name in self.arms]
        if REPEAT in given:
            twins = [case for case in cases if not mislabelled(self.runs[REPEAT], case.arm)]
            cases += [Case(REPEAT, twin.arm, 0, repeats=twin.name) for twin in twins[:1]]
        self._judge = Judge(cases, self.runs.__getitem__)
        checks = plan(cases, PARTS - AUDITED_PARTS)
        self._checks = [check for check in checks if (check.kind, check.name) not in _ONLY_IN_THE_SUITE]

    def _case(self, name: str) -> Case:
        """With the phases that the run really had."""
        arm, record = FOUR_ARMS[name], self.runs[name]
        partners = [FOUR_ARMS[other] for other, judged in self._pairs if judged == name]
        off = next((str(other) for other in partners if other.gathers != arm.gathers), None)
        return Case(
            name,
            arm,
            record.last_step,
            saves=bool(record.phases("save")),
            loads=("", record.start) if record.phases("load") else None,
            same_bits_as=off,
            without_gather=off,
            uninterrupted=next((str(other) for other in partners if other.resumed != arm.resumed), None),
        )

    def findings(self) -> Iterator[Finding]:
        for name in self.arms:
            yield from self._alone(name)
        if REPEAT in self.runs:
            yield self._of_the_repeat()
        for pair in self._pairs:
            yield from self._of_pair(*pair)

    def _alone(self, name: str) -> Iterator[Finding]:
        for check in self._checks:
            if check.cases == (name,) and self.runs[name].has(*check.rule.needs):
                # A run's own bytes hold or not, whichever arm it was given as.
                verdict = check.rule(self.runs[name]) if check.kind == "Memory" else self._judge(check)
                yield self._recognized(check, name, verdict)
        if not any(name in pair for pair in self._pairs):
            partners = " or ".join(f"--{other}" for pair in _PAIRS if name in pair for other in pair if other != name)
            lonely = Verdict("no verdict", [f"give {partners} as well"], "the run has another to be compared with")
            yield _finding("Arms", name, lonely)

    def _of_the_repeat(self) -> Finding:
        verdict = Verdict(
            "no verdict", ["its start and gather setting are those of none of the other runs"], shows_the_spread.claim
        )
        for check in self._checks:
            if check.rule is shows_the_spread:
                twin = check.cases[0]
                verdict = shows_the_spread(self.runs[twin], self.runs[REPEAT], arm=FOUR_ARMS[twin])
        return _finding("Repeat", REPEAT, verdict)

    def _of_pair(self, other: str, name: str) -> Iterator[Finding]:
        case = f"{name} against {other}"
        comparable = are_a_pair(self.runs[other], self.runs[name], arms=(FOUR_ARMS[other], FOUR_ARMS[name]))
        yield _finding("Arms", case, comparable)
        if comparable.outcome == "no verdict":
            return
        rerun = [word for run in (other, name, REPEAT) if run in self._paths for word in _option(run, self._paths[run])]
        of_pair = (check for check in self._checks if check.cases == (other, name))
        for _, checks in groupby(of_pair, key=lambda check: check.kind):
            for check, verdict in self._telling(list(checks), name):
                command = shell_command(["reftrain", "compare", *rerun]) if verdict.outcome == "failed" else None
                yield replace(self._recognized(check, case, verdict), command=command)

    def _telling(self, checks: list[Check], name: str) -> list[tuple[Check, Verdict]]:
        """Bits where the runs can show them, and otherwise losses within a tolerance."""
        verdicts = {check.name: (check, self._judge(check)) for check in checks}
        if "bits" not in verdicts:
            return list(verdicts.values())
        shows_bits = verdicts["bits"][1].measured and len(self.runs[name].steps) > 1
        return [verdicts["bits" if shows_bits else "losses"]]

    def _recognized(self, check: Check, case: str, verdict: Verdict) -> Finding:
        """Of upstream's bugs, only those of memory show in runs that nobody audited."""
        finding = _finding(check.kind, case, verdict)
        if verdict.outcome != "failed":
            return finding
        bugs = []
        if check.kind == "Memory" and all(self.runs[name].subject == "megatron" for name in check.cases):
            bugs = Recognizer.of_records(self._judge, self._checks)(check, verdict)
        return replace(finding, size=verdict.size, norm_error=verdict.norm_error, upstream=[bug.name for bug in bugs])


def _finding(kind: str, case: str, verdict: Verdict) -> Finding:
    return Finding(GROUP, kind, case, verdict.claim, verdict.outcome, verdict.details)


def _option(name: str, path: str) -> list[str]:
    return [f"--{name}={path}"] if path.startswith("-") else [f"--{name}", path]
