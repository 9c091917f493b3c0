"""The manual's commands, options, test ids, JSON keys and exit statuses are the product's."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

from reftrain.checks.baselines import as_text, baseline_of
from reftrain.cli import main
from reftrain.record.explanation import Explanation, Footprint
from reftrain.record.model import Audit, PhaseAudit
from reftrain.record.stored import read_record, write_record
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.suite import cases as megatron
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.reference import cases as reference
from tests.helpers import DATA

ROOT = DATA.parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
MANUAL = "\n".join(PAGES.values())
RECORD = DATA / "format-1/record.json"


def options_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def table(page, heading, header):
    """The cells of the first table below `heading` whose header begins so."""
    _, after = re.split(rf"(?m)^#+ {heading}\n", PAGES[page])
    _, _, *rows = after[after.index(f"| {header} |") :].partition("\n\n")[0].splitlines()
    return [row.strip("| ").split(" | ") for row in rows]


def names_in(cell):
    return set(re.findall(r"`([^`]+)`", cell))


def keys_under(heading, header="Key"):
    return {key for first, *_ in table("formats.md", heading, header) for key in names_in(first)}


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.chdir(DATA)

    def run(command):
        with suppress(SystemExit):  # as --help ends
            main(command.split())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", ["train", "explain", "compare", "baselines", "known-failures", "data build"])
def test_a_command_has_the_options_that_the_manual_gives_it(command, printed):
    offered = options_in(printed(f"{command} --help"))
    if command == "explain":
        offered |= options_in(printed("train --help"))  # Megatron's flags
    shown = options_in(" ".join(re.findall(rf"reftrain {command}\b((?:[^`#\n]|\n +\[)*)", MANUAL)))
    assert shown
    assert shown <= offered | {"--help"}


@pytest.mark.parametrize(
    ("command", "page"), [("explain", "fit.md"), ("data build", "training.md"), ("compare", "compare.md")]
)
def test_a_commands_page_has_its_options_and_no_others(command, page, printed):
    offered = options_in(printed(f"{command} --help"))
    assert offered - {"--help"} <= options_in(MANUAL)
    listed = re.findall(r"\| Option \| Meaning \|\n((?:\|.*\n)+)", PAGES[page])
    first_cells = re.findall(r"(?m)^\| `[^`]*`", "".join(listed))
    assert options_in(" ".join(first_cells)) <= offered | options_in(printed("train --help"))


def test_pytests_options_and_markers(run_pytest):
    _, offered = run_pytest("--help")
    assert set(re.findall(r"--reftrain-[\w-]+", MANUAL)) == set(re.findall(r"(?m)^  (--reftrain-[\w-]+)", offered))
    _, markers = run_pytest("--markers")
    tiers = {tier for first, *_ in table("suite.md", "Tiers", "`-m`") for tier in names_in(first)}
    assert tiers <= set(re.findall(r"@pytest\.mark\.(\w+):", markers))


def test_the_checks_rules_and_test_ids(tmp_path):
    checks = [*reference.checks_of("cpu"), *megatron.checks_of(megatron.cases_of("on", (), parallel=True))]
    checks += Megatron(tmp_path, "cpu", Settings(megatron="0.21.0", against="0.21.0")).comparisons.checks
    ids = set(map(str, checks))
    rows = dict(table("checks.md", "Test ids", "Check"))
    rows["`memory`"] = " ".join(first for first, *_ in table("checks.md", "Memory", "Rule"))
    kinds, rules = names_in(" ".join(rows)), names_in(" ".join(rows.values()))
    assert {check.kind.lower() for check in checks} == kinds
    assert {check.name for check in checks} == rules
    shown = set(re.findall(rf"\b(?:{'|'.join(kinds)})-(?:{'|'.join(rules)})-(?:scratch|resume)[\w-]*", MANUAL))
    assert shown
    assert shown <= ids


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_table_of_bugs_is_the_products():
    command = [sys.executable, "-m", "benchmarks.megatron_verdicts"]
    made = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert made.startswith("| Bug |")
    assert f"\n\n{made}\n" in MANUAL, "paste what that command prints"


def test_a_reports_keys(printed):
    arms = "--scratch-off megatron-0.14/scratch-off --scratch-on megatron-0.14/scratch-on"
    report = json.loads(printed(f"compare --json {arms}"))
    assert set(report) == keys_under("report.json")
    assert set(report["runs"][0]) == keys_under("report.json", "Key of a run")
    assert set(report["counts"]) == keys_under("Outcomes", "Outcome")
    rows = {first: names_in(holds) for first, holds in table("formats.md", "report.json", "Key")}
    assert set(report["findings"][0]) == rows["`findings`"]
    assert set(report["answer"]) == rows["`answer`"]


def test_an_explanations_keys(printed):
    by_formula = json.loads(printed("explain megatron-0.20/resume-on.log --json --trainer megatron-0.20"))
    assert set(by_formula) == keys_under("Explanations")
    # Only a trace gives a column all its keys, and making one takes long.
    stage = Footprint(0, {}, {}, read_record(RECORD).ranks[0].phases, library_bytes=0, at_peak={"gradients": 1})
    stage = replace(stage, reserved_bytes=1)
    traced = Explanation("megatron", 1, {}, {"resume-on": replace(stage, stages=[stage])}, "", []).as_json()
    assert set(traced["arms"]["resume-on"]) == keys_under("Explanations", "Key of a column")


def test_a_records_and_a_baselines_keys(tmp_path):
    record = read_record(RECORD)
    audited = replace(record.ranks[0], audit=Audit([PhaseAudit()], {}))
    write_record(replace(record, ranks=[audited]), tmp_path / "record.json")
    written = json.loads((tmp_path / "record.json").read_text())
    assert set(written) == keys_under("Records")
    assert set(written["ranks"][0]["phases"][0]) == keys_under("Records", "Key of a phase")
    assert set(written["ranks"][0]["audit"]["phases"][0]) == keys_under("Records", "Key of an audit's phase")
    assert set(json.loads(as_text(baseline_of(record)))) == keys_under("Baselines")


@pytest.mark.parametrize(
    ("meaning", "arguments"),
    [
        ("if everything passed", "--scratch-off scratch-off --scratch-on scratch-on"),
        ("if a check failed", "--resume-off resume-off --resume-on resume-on"),
        ("for bad input", "--scratch-on missing"),
        ("for no verdict", "--scratch-off scratch-off"),
    ],
)
def test_compares_exit_statuses(meaning, arguments, monkeypatch):
    monkeypatch.chdir(DATA / "megatron-0.14")
    assert f"{main(['compare', *arguments.split()])} {meaning}" in " ".join(PAGES["compare.md"].split())


@pytest.mark.parametrize(
    ("page", "sentence", "command"),
    [
        ("fit.md", "The exit status is {}", "explain megatron-0.20/resume-on.log --trainer megatron-0.20"),
        ("fit.md", "{} for bad input", "explain missing.sh"),
        ("training.md", "{} bad input", "train --no-such-flag"),
    ],
)
def test_the_other_commands_exit_statuses(page, sentence, command, monkeypatch):
    monkeypatch.chdir(DATA)
    assert sentence.format(main(command.split())) in " ".join(PAGES[page].split())
