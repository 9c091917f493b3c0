"""The suite on Megatron 0.21.0 under the emulator, as a user runs it."""

import json
import re

from reftrain.cli import main

SUITE = ["--pyargs", "reftrain.conformance", "-m", "cpu", "--reftrain-report=out"]
# `tox -e megatron` runs these cases too. They would more than double this file's longest test.
LEFT_TO_TOX = ["overlap", "quiet", "saver", "flipped", "schedule", "no-optim", "finetune", "tp-"]


def test_stock_fails_only_what_is_known_and_every_report_says_emulated(run_pytest, tmp_path, capsys):
    stock = ["--reftrain-megatron=0.21.0", "--reftrain-known-failures=stock"]
    status, output = run_pytest(*SUITE, *stock, "-rA", "-k", f"not ({' or '.join(LEFT_TO_TOX)})")
    assert status == 0, output
    for name in ("oracle-repeat-scratch-off", "active-precision-scratch-off", "memory-host-resume-on"):
        assert re.search(rf"^PASSED .*\[{name}\]", output, re.MULTILINE), name
    assert re.search(r"^XFAIL .*\[memory-gather-cost-resume-on\]", output, re.MULTILINE)
    for name in ("report.json", "junit.xml", "summary.md", "report.html"):
        assert "emulated" in (tmp_path / "out" / name).read_text(), name
    findings = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    budget = next("\n".join(found["details"]) for found in findings if found["claim"].startswith("the load peaks"))
    assert re.search(r"(?s)optimizer/distrib_optimizer\.py:\d+.*-m reftrain\.load_fix", budget)

    stored = ["resume-on", "--records", str(tmp_path / "out"), "--baselines", str(tmp_path / "baselines")]
    assert main(["baselines", "update", *stored]) == 1, "its failures must be known ones"
    assert main(["baselines", "update", *stored, "--known-failures", "stock"]) == 0
    assert main(["baselines", "diff", *stored]) == 0
    assert "megatron-0.21.resume-on.json: same" in capsys.readouterr().out
