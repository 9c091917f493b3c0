"""What the suite tells through pytest: its progress, findings, summary, report files and exit status."""

import os
import re
import threading
import time
from collections.abc import Generator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from reftrain.conformance.options import PREFIX, megatron_tier, report_folder, settings_of, why_not_here
from reftrain.errors import InputError, ReftrainError, RunError, cause_in, tells_of_a_broken_run
from reftrain.files import write_text
from reftrain.record.scope import Scope
from reftrain.report.files import write_reports
from reftrain.report.results import Finding, Outcome, Results, Run
from reftrain.report.text import shell_command
from reftrain.runner.settings import TIERS

_SUITE = Path(__file__).resolve().parent
_NO_VERDICT = 3
_DEFAULT_REPORT_CHARACTERS = "fE"  # of pytest's -r


@dataclass
class FindingDraft:
    """What a test adds to its finding. The rest comes from the test's name, module, marker and outcome."""

    changes: dict[str, Any] = field(default_factory=dict)
    records: dict[str, str] = field(default_factory=dict)  # paths, by case
    scope: Scope = field(default_factory=Scope)

    def note(self, **changes: object) -> None:
        """Set fields of the test's finding."""
        self.changes |= changes

    def show(self, case: str, record: Path) -> None:
        """Put a record in the reports."""
        self.records[case] = str(record)


FINDING_DRAFT = pytest.StashKey[FindingDraft]()


def _is_ours(item: pytest.Item) -> bool:
    """Another project's tests may well have a `gpu` marker of their own."""
    return item.path.resolve().parent == _SUITE


def _rerun_command(item: pytest.Item) -> str:
    here, config = item.config.invocation_params.dir, item.config
    # pytest would misread a longer path that has brackets or colons in it.
    inside = here.resolve() == _SUITE.parents[1]
    where = (
        [f"reftrain/conformance/{item.path.name}"] if inside else ["--pyargs", f"reftrain.conformance.{item.path.stem}"]
    )
    where[-1] += f"::{item.name}"
    baselines = [f"--{PREFIX}baselines={folder}"] if (folder := config.getoption("reftrain_baselines")) else []
    tier = ["-m", megatron_tier(config)] if settings_of(config).megatron else []
    return shell_command(["pytest", *where, *tier, *settings_of(config).as_options(PREFIX), *baselines])


def _finding(item: pytest.Function, tier: str, call: pytest.CallInfo[None], report: pytest.TestReport) -> Finding:
    parameters: dict[str, Any] = item.callspec.params if hasattr(item, "callspec") else {}
    check = parameters.get("check")
    error = call.excinfo.value if call.excinfo else None
    # A planned test fails only through `pytest.fail`, which raises no Exception. Anything else is a fault of ours.
    undecided = Exception if check or "case" in parameters else RunError | InputError
    outcome: Outcome = "no verdict" if isinstance(error, undecided) else report.outcome
    topic = check.name if check else item.originalname.removeprefix("test_").replace("_", " ")
    finding = Finding(
        group=settings_of(item.config).group(tier),
        check=check.kind if check else "Baseline" if "case" in parameters else item.module.CHECK,
        case=check.cases[-1] if check else parameters.get("case") or item.name.partition("[")[2][:-1],
        claim=f"the {tier} tier" if report.skipped else topic,
        outcome=outcome,
        details=[str(error) or repr(error)] if error else [],
        command=_rerun_command(item) if report.failed or hasattr(report, "wasxfail") else None,
        seconds=report.duration,
        test=str(check) if check else None,
    )
    return replace(finding, **item.stash.get(FINDING_DRAFT, FindingDraft()).changes)


class Collector:
    """Under xdist the workers make the findings, which cross to the controller on their reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._findings: list[tuple[str, str, Finding]] = []  # with the test's id and its tier
        self._ran: set[str] = set()  # tiers
        self._records: dict[tuple[str, str], str] = {}
        self._scopes: dict[str, Scope] = {}  # by group
        self._first_with: dict[str, str] = {}  # a test's id, by the cause that broke its run
        self._results = Results([], [])
        self._closing_lines: list[str] = []
        self._cut_short: str | None = None  # why some tests may have left no finding

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """The suite has one subject at a time. `-m` and `-k` are applied at the `yield`."""
        wanted = bool(settings_of(self._config).megatron)
        items[:] = [item for item in items if not _is_ours(item) or (item.path.stem == "test_megatron") == wanted]
        for item in filter(_is_ours, items if wanted else []):
            item.add_marker(megatron_tier(self._config))
        yield
        if not self._config.option.collectonly:
            for tier in TIERS:
                self._skip_as_one(tier, items)

    def _skip_as_one(self, tier: str, items: list[pytest.Item]) -> None:
        """If this machine cannot run a tier, one of its tests stays to say so."""
        of_the_tier = [item for item in items if _is_ours(item) and item.get_closest_marker(tier)]
        reason = why_not_here(tier, settings_of(self._config)) if of_the_tier else None
        if reason:
            first, *others = of_the_tier
            first.add_marker(pytest.mark.skip(reason=reason))
            self._config.hook.pytest_deselected(items=others)
            dropped = set(others)
            items[:] = [item for item in items if item not in dropped]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        tier = next((tier for tier in TIERS if item.get_closest_marker(tier)), None)
        if tier and _is_ours(item) and isinstance(item, pytest.Function) and (call.when == "call" or not report.passed):
            finding = _finding(item, tier, call, report)
            if finding.outcome == "no verdict" and call.excinfo and call.excinfo.errisinstance(ReftrainError):
                # pytest's own traceback says nothing of the ranks. In CI its summary repeats all of `longrepr`.
                report.longrepr, _, stacks = str(call.excinfo.value).partition("\n")
                report.sections += [("stacks and logs", stacks)] if stacks else []
            if report.failed:
                report.sections.append(("to rerun just this case", finding.command or ""))
            draft = item.stash.get(FINDING_DRAFT, FindingDraft())
            carried = {"finding": asdict(finding), "records": draft.records, "scope": asdict(draft.scope)}
            # Of any other error, only pytest has the traceback.
            is_told = bool(call.excinfo and call.excinfo.errisinstance((ReftrainError, pytest.fail.Exception)))
            vars(report)["reftrain"] = {"tier": tier, "is_told": is_told, **carried}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := getattr(report, "reftrain", None):
            finding = Finding(**carried["finding"])
            self._findings.append((report.nodeid, carried["tier"], finding))
            if not report.skipped or hasattr(report, "wasxfail"):
                self._ran.add(carried["tier"])
            self._records |= {(finding.group, case): path for case, path in carried["records"].items()}
            self._scopes[finding.group] = self._scopes.get(finding.group, Scope()) + Scope(**carried["scope"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """pytest prints each cause of a broken run once. The other tests that it stopped fail unprinted."""
        finding = getattr(report, "reftrain", {}).get("finding")
        if not (finding and finding["outcome"] == "no verdict" and report.failed):
            return None
        message = "".join(finding["details"][:1])
        first = self._first_with.setdefault(cause_in(message), report.nodeid)
        return ("no verdict", "F", "NO VERDICT") if tells_of_a_broken_run(message) and first != report.nodeid else None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """pytest also ends this way after an error in collection, and on `pytest.exit`."""
        self._cut_short = f"pytest was interrupted: {str(excinfo.value) or 'Ctrl-C'}"

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._cut_short = f"pytest broke: {excinfo.exconly()}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self._cut_short = f"a pytest worker died in {crashitem}"

    def _idle_tiers(self) -> list[str]:
        """Those that `-m` names and that ran no test; or all, if none ran any."""
        selected = {tier for _, tier, _ in self._findings}
        idle = selected - self._ran
        return sorted(idle if idle == selected else idle & set(re.findall(r"\w+", self._config.option.markexpr)))

    def _selection(self) -> str:
        option = self._config.option
        if option.deselect or getattr(option, "lf", False) or any("::" in path for path in self._config.args):
            return "your choice of tests"
        return shell_command(["-k", option.keyword]) if option.keyword else ""

    # Before pytest may delete its temporary folder, where the records are.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        folder = report_folder(self._config)
        if hasattr(self._config, "workerinput") or not (self._findings or folder):
            return
        findings = [finding for *_, finding in sorted(self._findings, key=lambda found: found[0])]
        broken = sum(finding.outcome == "no verdict" for finding in findings)
        gaps = [f"the {tier} tier was selected, and none of it ran" for tier in self._idle_tiers()]
        stopped = self._cut_short or session.shouldfail or session.shouldstop
        if stopped:
            gaps.append(str(stopped))
        if gaps:
            findings.append(Finding("pytest", "Run", "", "every selected test ran", "no verdict", gaps))
        self._results = replace(self._runs_shown(), findings=findings, scopes=self._scopes, selection=self._selection())
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and session.testsfailed == broken:
            session.exitstatus = _NO_VERDICT
        if gaps:
            session.exitstatus = session.exitstatus or _NO_VERDICT
        if folder:
            try:
                self._write(self._config.invocation_params.dir / folder)
                self._closing_lines.append(f"Reports and records are in {folder}")
            except (OSError, ReftrainError) as error:
                self._closing_lines.append(f"Cannot write the reports in {folder}: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _runs_shown(self) -> Results:
        from reftrain.subjects.choice import read_run
        from reftrain.subjects.megatron.estimate.explain import explain_run
        from reftrain.subjects.megatron.releases.bugs import table

        runs = [Run(group, case, read_run(Path(path))) for (group, case), path in sorted(self._records.items())]
        # The formulas know neither tensor nor pipeline parallelism's loads, so they explain a run of the plain matrix.
        explanations = {run.group: explain_run(run.record) for run in runs if run.case.startswith("scratch-on")}
        return Results(runs, [], {group: found for group, found in explanations.items() if found}, bugs=table())

    def _write(self, folder: Path) -> None:
        """The reports come last, so that they stand only if everything was written."""
        (folder / "records").mkdir(exist_ok=True)
        for run in self._results.runs:
            if labels := run.record.labels:
                name = f"{labels['tier']}.{labels['scenario']}.{labels['case']}.record.json"
                write_text(folder / "records" / name, Path(self._records[run.group, run.case]).read_text())
        write_reports(self._results, folder)

    # In quotes, since pytest exports that class only from 8.4 on.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> Generator[None]:
        """The answer tells each cause once, so pytest lists our failures one by one only if -v or -r asks for that."""
        option, stats = self._config.option, terminalreporter.stats
        failures = {kind: reports for kind, reports in stats.items() if kind in ("failed", "error")}
        if option.verbose <= 0 and option.reportchars == _DEFAULT_REPORT_CHARACTERS:
            for kind, reports in failures.items():
                stats[kind] = [report for report in reports if not getattr(report, "reftrain", {}).get("is_told")]
        try:
            yield
        finally:
            stats.update(failures)  # for the counts in pytest's last line
        if self._results.findings:
            from reftrain.report import terminal

            lines = terminal.lines(self._results, every_run=option.verbose > 0)
            terminalreporter.section("reftrain")
            terminalreporter.line("\n".join([*lines, *self._closing_lines]))


_PATIENCE_SECONDS = 15.0
# Under xdist only a test's id is known here, and where that begins depends on the root folder.
_MODULES = {path.name for path in _SUITE.glob("test_*.py")}


class Progress:
    """Names the suite's tests that are taking long: pytest says nothing while one makes its several runs."""

    def __init__(self) -> None:
        # A copy, because pytest redirects the original while a test runs.
        self._terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        self._started: dict[str, float] = {}
        self._done = 0
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid.partition("::")[0].rpartition("/")[2] in _MODULES:
            self._started[nodeid] = time.monotonic()
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, daemon=True)
                self._watcher.start()

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._started.pop(nodeid, None)
        self._done += 1

    def pytest_unconfigure(self) -> None:
        self._ended.set()
        if self._watcher:
            self._watcher.join()
        self._terminal.close()

    def line(self, now: float) -> str | None:
        slow = [
            f"{nodeid.rpartition('::')[2]} for {now - start:.0f} s"
            for nodeid, start in self._started.copy().items()
            if now - start >= _PATIENCE_SECONDS
        ]
        total = self._session.testscollected
        return f"reftrain: running {', '.join(slow)}; {total - self._done} of {total} tests are left" if slow else None

    def _watch(self) -> None:
        while not self._ended.wait(_PATIENCE_SECONDS):
            line = self.line(time.monotonic())
            if line:
                print(f"\n{line}", file=self._terminal)
