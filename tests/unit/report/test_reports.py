"""The five reports, drawn from results that are built by hand."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from reftrain.checks.baselines import CLAIM, needs_no_more_memory
from reftrain.checks.known_failures import STILL_FAILS, Bug
from reftrain.config.terms import Step
from reftrain.errors import InputError
from reftrain.record.expected import Expected
from reftrain.record.model import Phase, Rank, Record
from reftrain.report import for_programs, geometry, page, terminal
from reftrain.report.files import write_reports
from reftrain.report.for_programs import as_markdown
from reftrain.report.outline import figures_of
from reftrain.report.results import Finding, Results, Run

MIB = 2**20
GROUP = "scenario on cpu"
FACTS = {"device": "a CPU", "collectives": "gloo", "figures": "measured", "memory": "live tensor bytes"}
FACTS |= {"mxfp8": "emulated", "mxfp8_backend": "torch"}


def run(case, *, losses=(3.0, 2.0, 1.5), peak=8, gather="off", load=None, group=GROUP, **facts):
    def phase(name, iteration, size):
        owners = {"weights": MIB, "moments": 3 * MIB}
        return Phase(name, iteration, int(size * MIB), 4 * MIB, owners, None, None, [])

    def rank(number):
        loading = [phase("load", 0, load - number)] if load else []
        phases = [phase("build", 0, 4), *loading, phase("step", 1, peak - 1 + number)]
        return Rank(number, max(one.peak_bytes for one in phases), phases, {})

    spec, expected = {"precision": {"dtype": "fp32"}}, Expected(ranks=2, gather=gather, overlap_gather=False)
    steps = [Step(step, step, loss, None, 1.0, 1e-3) for step, loss in enumerate(losses, 1)]
    return Run(group, case, Record(spec, FACTS | facts, MIB, "", steps, [], [], [rank(0), rank(1)], expected=expected))


def finding(outcome, case="scratch-on", claim="gather costs nothing", **fields):
    return Finding(fields.pop("group", GROUP), fields.pop("check", "Memory"), case, claim, outcome, **fields)


MIXED = Results(
    [run("resume-on", gather="on", load=9), run("fp32", mxfp8=None), run("scratch-off"), run("scratch-on", peak=7)],
    [
        finding("passed"),
        finding("failed", "resume-on", details=["rank 0: too high\n  alive: a tensor", "rank 1"], command="rerun it"),
        finding("no verdict", "broken", details=["rank 1 was killed"]),
        *(finding("unchecked", f"case-{n}", "as the baseline", check="Drift", command="update") for n in range(13)),
        *(finding("skipped", f"case-{n}", f"claim {n}", group="on cuda", details=["no CUDA"]) for n in range(90)),
    ],
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, sorted(name for name, _ in attributes)))

    def handle_data(self, data):
        self.text += data


def as_github_shows(text):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


def strict_json(text):
    return json.loads(text.encode(), parse_constant=pytest.fail)


def test_the_table_has_each_runs_largest_figures_and_says_how_they_came_about():
    lines = terminal.lines(MIXED, every_run=True)
    lines = lines[next(index for index, line in enumerate(lines) if line.startswith("Case ")) :]
    assert [line.split() for line in lines[1:5]] == [
        ["scratch-off", "scratch", "off", "off", "8.000", "4.000", "-"],
        ["scratch-on", "scratch", "off", "off", "7.000", "4.000", "-"],
        ["resume-on", "checkpoint", "on", "off", "9.000", "4.000", "9.000"],
        ["fp32", "scratch", "off", "off", "8.000", "4.000", "-"],
    ]
    assert lines[5].endswith("measured; MXFP8 emulated with torch kernels.")
    assert re.fullmatch(r"But fp32: .* measured; fp32, no MXFP8\.", lines[6])


@pytest.mark.parametrize("render", [lambda r: "\n".join(terminal.lines(r)), as_markdown, page.render])
def test_traced_figures_are_never_called_measured(render):
    text = render(Results([run("scratch-off", losses=(), figures="traced")], []))
    assert "traced without values; MXFP8 emulated" in text
    assert "measured" not in text


def test_the_terminal_folds_what_is_alike_and_is_brief_unless_asked():
    brief, full = ("\n".join(terminal.lines(MIXED, full=full)) for full in (False, True))
    assert "UNCHECKED Drift [13 cases]: as the baseline\n    $ update" in brief
    assert "SKIPPED Memory [90 cases]\n    no CUDA" in brief
    assert "rank 0: too high\n    rank 1\n    $ rerun it" in brief
    assert brief.index("FAILED Memory") < brief.index("NO VERDICT") < brief.index("UNCHECKED")
    assert brief.endswith("FAILED: 1 failed, 1 no verdict, 13 unchecked, 90 skipped, 1 passed")
    for detail in ("alive: a tensor", "PASSED Memory [scratch-on]"):
        assert detail in full
        assert detail not in brief


@pytest.mark.parametrize(
    ("outcomes", "overall"),
    [
        (["passed", "no verdict", "failed"], "failed"),
        (["passed", "no verdict"], "no verdict"),
        (["passed", "unchecked", "skipped", "outdated"], "passed"),
        (["outdated"], "passed"),  # as pytest's exit status says
        (["skipped"], "no verdict"),
        ([], "no verdict"),
    ],
)
def test_every_report_leads_with_the_overall_outcome(outcomes, overall, tmp_path):
    write_reports(Results([], [finding(outcome) for outcome in outcomes]), tmp_path / "new")
    files = {path.name: path.read_text() for path in (tmp_path / "new").iterdir()}
    assert sorted(files) == ["junit.xml", "report.html", "report.json", "summary.md"]
    assert strict_json(files["report.json"])["outcome"] == overall
    assert files["summary.md"].startswith(f"# reftrain: {overall}\n")
    assert f"<h1>{overall.capitalize()}</h1>" in files["report.html"]
    assert ElementTree.fromstring(files["junit.xml"]).get("tests") == str(len(outcomes))


BUGS = {
    "copies": Bug("copies", "memory", "it holds copies", "0.14 on", "a load", "Use the fix.", "https://a/issues/7"),
    "twice": Bug("twice", "small", "it rounds twice", "0.14 on", "gather, a load", "None is needed.", ""),
}
KNOWN = [
    finding("passed", check="Pair"),
    finding("failed", "a", check="Coherent", upstream=["twice"], size=1e-7, command="rerun twice"),
    *(finding("failed", case, upstream=["copies"], size=2 * MIB, command=f"rerun {case}") for case in "bcd"),
]


def test_every_report_leads_with_the_same_answer():
    results = Results([run("scratch-off")], KNOWN, bugs=BUGS)
    answer = strict_json(for_programs.as_json(results))["answer"]
    assert answer.pop("headline") == "failed, only on known upstream bugs"
    assert re.fullmatch(
        r".* keeps the numbers, in 1 pair .* and 1 found only differences too small .*", answer["values"]
    )
    assert re.fullmatch(
        r"Too high with a checkpoint load, by up to 2.00 MiB \(copies\)\. .* 8.00 MiB .*", answer["memory"]
    )
    assert answer["causes"] == "None is new. 2 known upstream: copies (issue 7), twice."
    assert answer["to_do"] == "Use the fix."
    shown = (
        "\n".join(terminal.lines(results)),
        as_github_shows(as_markdown(results)).text,
        Page(page.render(results)).text,
    )
    for text in shown:
        places = [text.index(line) for line in (*answer.values(), "it holds copies", "it rounds twice")]
        assert places == sorted(places)
        assert re.findall(r"rerun [a-z]+", text) == ["rerun b", "rerun twice"]
    assert '<header class="known">' in page.render(results)


NAN = Bug("nan", "values", "weights become NaN", "0.18", "a save", "Upgrade.", "")
STOPPED = finding("skipped", expected_failure="a known NaN", details=["scratch-on did not pass the Run check"])
IN_GATHER = finding("failed", check="Equivalent", details=["in fp32: off", "in mxfp8 with gather: off"])


@pytest.mark.parametrize(
    ("findings", "line", "said"),
    [
        ([finding("passed", check="Run"), finding("passed", check="Active")], "values", "Not checked."),
        ([finding("passed", check="Baseline", claim=needs_no_more_memory.claim)], "values", "Not checked."),
        ([finding("passed", check="Pair", claim="losses are within tolerance: 1e-3")], "values", "With and without"),
        ([finding("passed", check="Pair"), IN_GATHER], "values", "Wrong in the check Equivalent"),
        ([finding("failed", check="Pair", claim=STILL_FAILS)], "values", "No fault found: 1 check passed."),
        ([finding("failed", claim=STILL_FAILS)], "memory", "No fault found: 1 check passed."),
        ([finding("failed", check="Baseline", claim=CLAIM, details=["rank 0: the rest fell"])], "memory", "Changed"),
        ([STOPPED], "memory", "No verdict from 1 check."),
        ([replace(STOPPED, upstream=["nan"])], "memory", "No verdict from 1 check."),
    ],
)
def test_the_answer_says_no_more_than_its_checks_show(findings, line, said):
    assert strict_json(for_programs.as_json(Results([], findings, bugs={"nan": NAN})))["answer"][line].startswith(said)


def test_one_spike_is_one_cause_and_its_largest_failure_leads():
    seen = {
        "rank 0: +0.50 MiB; it peaks at 481 MiB; the peak is in the load at step 3": 1,
        "rank 0, load at step 3 (after build): the peak of 9 bytes is 5 above the limit": 5,
        "rank 0, load at step 3 (after build): it kept 2 bytes on the host": 2,
        "rank 0, save at step 3 (after step 3): the peak of 9 bytes is 3 above the limit": 3,
    }
    failed = [finding("failed", claim="x" * n, details=[line], size=n, command=str(n)) for line, n in seen.items()]
    causes = strict_json(for_programs.as_json(Results([], failed)))["causes"]
    assert [(cause["command"], cause["checks"]) for cause in causes] == [("5", 2), ("3", 1), ("2", 1)]


def test_the_summary_keeps_the_count_of_the_problems_that_it_leaves_out():
    assert "and 34 more" in as_markdown(Results([], [finding("failed", details=[*"abcde", "and 34 more"])]))


def test_no_new_fault_is_hidden_behind_known_or_lesser_ones():
    lesser = [finding("failed", str(n), f"claim {'x' * n}", details=["too high"]) for n in range(40)]
    wrong = [
        finding("failed", case, check="Pair", details=[f"step {step}: the loss is {step}.5"], command=f"rerun {case}")
        for step, case in enumerate("yz")
    ]
    results = Results([], [*KNOWN, *lesser, *wrong], bugs=BUGS)
    report = strict_json(for_programs.as_json(results))
    assert report["answer"]["headline"] == "failed"
    assert report["answer"]["values"].startswith("Wrong in the check Pair [y, z] (new).")
    assert [cause["harm"] for cause in report["causes"]] == ["values", *["memory"] * 41, "small"]
    assert (report["causes"][0]["checks"], report["causes"][0]["command"]) == (2, "rerun y")
    assert sum(line.startswith("FAILED ") for line in terminal.lines(results)) == 41


def test_a_known_failure_is_an_expected_failure_and_not_a_skip():
    excused = finding("skipped", upstream=["copies"], expected_failure="known upstream: copies")
    results = Results([], [finding("passed"), excused], bugs=BUGS)
    lines, report = terminal.lines(results), strict_json(for_programs.as_json(results))
    assert (lines[0], lines[-1]) == ("PASSED, with expected failures", "PASSED: 1 expected to fail, 1 passed")
    assert Results([], [excused]).outcome == "passed", "as pytest's exit status says"
    assert (report["outcome"], report["counts"]["skipped"], len(report["counts"])) == ("passed", 1, 6)
    assert ElementTree.fromstring(for_programs.as_junit(results)).find(".//skipped").get("type") == "pytest.xfail"


def test_junit_counts_and_explains():
    root = ElementTree.fromstring(for_programs.as_junit(MIXED))
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["106", "1", "1", "103"]
    assert root.find(".//failure").text == "rank 0: too high\n  alive: a tensor\nrank 1\n$ rerun it"


def test_json_has_exact_bytes_and_each_phase_from_its_highest_rank():
    report = strict_json(for_programs.as_json(MIXED))
    resumed = next(one for one in report["runs"] if one["case"] == "resume-on")
    assert (report["format"], report["counts"]["outdated"], resumed["load_peak_bytes"]) == (1, 0, 9 * MIB)
    assert [phase["peak_bytes"] for phase in resumed["phases"]] == [4 * MIB, 9 * MIB, 8 * MIB]


def test_the_page_puts_failures_first_and_fetches_nothing():
    shown = Page(page.render(MIXED))
    assert shown.text.index("rank 0: too high") < shown.text.index("Peak memory")
    assert "4 runs coincide" in shown.text
    assert not [tag for tag, names in shown.tags if tag in ("script", "link") or {"src", "href"} & set(names)]
    assert not re.search(r"url\(|@import", shown.text)


@pytest.mark.parametrize("losses", [(1.0, math.nan, 2.0), (math.inf, math.nan), (0.0,), (1e308, -1e308, 5e-324)])
def test_odd_losses_are_drawn_and_stay_strict_json(losses):
    results = Results([run("scratch-off"), run("scratch-on", losses=losses)], [])
    coordinates = re.findall(r' (?:d|c?[xy][12]?)="([^"]*)"', page.render(results))
    assert coordinates
    assert not re.search("nan|inf", "".join(coordinates))
    steps = strict_json(for_programs.as_json(results))["runs"][1]["steps"]
    assert [repr(float(step["lm_loss"])) for step in steps] == list(map(repr, losses))


def test_a_last_bit_gets_its_own_curve_and_a_long_curve_keeps_its_spike_and_its_nan():
    runs = [run("a"), run("b", losses=(3.0, 2.0)), run("c", losses=(3.0, math.nextafter(2.0, 3), 1.5))]
    curves = geometry.curves([figures_of(one) for one in runs])
    assert [curve.cases for curve in curves] == [["a", "b"], ["c"]]
    assert geometry.relative_differences(curves)[1] == {1: 0, 2: 2**-52, 3: 0}
    (line,) = geometry.loss_chart([dict.fromkeys(range(50_000), 1.0) | {31_337: 2.0, 7: math.nan}]).lines
    assert line.path.count(",") < 1000
    assert (line.path.count(",0.0"), len(line.gaps)) == (1, 1)


def saying(text):
    runs = [run(text, group=text, device=text), run("other", group=text, losses=(1.0,))]
    failed = Finding(text, text, text, text, "failed", [text] * 6, text)
    return Results(runs, [failed, replace(failed, outcome="passed"), replace(failed, outcome="skipped")])


@pytest.mark.parametrize(
    "text",
    [
        "</pre></title></svg><script>alert(1)</script>",
        '" onmouseover="x',
        "a | b \\| c `d` ``` ~~e~~ *f* _g_ &amp; ]]> {{ 7 }}",
        "[link](page) ![image](x.png) <b>bold</b>",
        "- item",
        "1. item",
        "# heading",
    ],
)
def test_markup_stays_text(text):
    results, plain = saying(text), saying("Ordinary")
    for show in (lambda r: Page(page.render(r)), lambda r: as_github_shows(as_markdown(r))):
        assert show(results).tags == show(plain).tags
        assert show(results).text.count(text) == show(plain).text.count("Ordinary")
    assert ElementTree.fromstring(for_programs.as_junit(results)).find("testsuite").get("name") == text
    assert strict_json(for_programs.as_json(results))["findings"][0]["details"][0] == text


def test_lines_cannot_leave_their_block_and_addresses_do_not_become_links():
    text = "a\n```\n# heading\n\n| x |"
    assert as_github_shows(as_markdown(saying(text))).tags == as_github_shows(as_markdown(saying("a"))).tags
    assert r"## http\://a www\.b \@c" in as_markdown(saying("http://a www.b @c"))


def test_control_characters_are_spelled_out_everywhere(tmp_path):
    results = saying("a\x1b[2J\x00\r\x9b\udcff\uffff\u202e")
    write_reports(results, tmp_path)
    for shown in (
        "\n".join(terminal.lines(results)),
        "\n".join(terminal.lines(results, full=True)),
        Page((tmp_path / "report.html").read_text()).text,
        as_github_shows((tmp_path / "summary.md").read_text()).text,
        "".join(ElementTree.parse(tmp_path / "junit.xml").getroot().itertext()),
    ):
        assert r"a\x1b[2J\x00\r\x9b\udcff\uffff\u202e" in shown
        assert shown.replace("\n", "").isprintable()
    assert strict_json((tmp_path / "report.json").read_text())["findings"][0]["case"].encode().startswith(b"a\x1b")


def test_the_job_summary_stays_below_githubs_limit():
    text = as_markdown(Results([], [finding("failed", claim="x" * n, details=["é" * 9000]) for n in range(100)]))
    assert MIB / 2 < len(text.encode()) < MIB
    assert text.endswith("It is in `report.html`.\n")


def test_a_report_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "junit.xml").mkdir()
    with pytest.raises(InputError, match=r"cannot write .*junit\.xml"):
        write_reports(MIXED, tmp_path)


def test_reports_import_no_torch():
    code = "import sys, reftrain.report.files, reftrain.report.terminal; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
