import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from reftrain.checks import baselines as stored
from reftrain.cli import baselines as command
from reftrain.cli import main
from reftrain.subjects.reference.cases import BASELINE, cases_of
from reftrain.subjects.reference.records import _chosen, with_expectations

COMMITTED = Path(__file__).parents[3] / "baselines"


@pytest.fixture
def records(matrix, tmp_path):
    """As a CI job leaves them."""
    (folder := tmp_path / "job").mkdir()
    for case in matrix.scenario.cases:
        matrix[case]
        shutil.copy(matrix.runs.path(case), folder / f"{case}.record.json")
    return folder


@pytest.fixture
def baselines(records, tmp_path, capsys):
    def run(*arguments):
        status = main(["baselines", *arguments, "--records", str(records), "--baselines", str(tmp_path / "kept")])
        return status, "".join(capsys.readouterr())

    return run


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def standings(old, new):
    return [(change.what, change.standing) for change in stored.changes_between(old, new) if change.standing != "same"]


@pytest.mark.parametrize(
    ("table", "factor", "standing"),
    [
        ("peak_bytes", 1 + 1.1 * stored.PEAK_TOLERANCE, "failed"),
        ("peak_bytes", 1 + 0.9 * stored.PEAK_TOLERANCE, "within tolerance"),
        ("peak_bytes", 1 - 0.9 * stored.PEAK_TOLERANCE, "within tolerance"),
        ("peak_bytes", 1 - 1.1 * stored.PEAK_TOLERANCE, "outdated"),
        ("resting_bytes", 1 + 1e-6, "failed"),
        ("resting_bytes", 1 - 1e-6, "failed"),
    ],
)
def test_one_phase_of_one_rank_decides(matrix, table, factor, standing):
    old, new = (stored.baseline_of(matrix[BASELINE]) for _ in range(2))
    by_rank = getattr(new, table)["02 step 2"]
    by_rank[3] = round(by_rank[3] * factor)
    assert standings(old, new) == [(f"rank 3, step 2: the {table[:4]}", standing)]


def test_a_peak_that_routing_cannot_move_may_not_grow_at_all(matrix):
    old, new = (stored.baseline_of(matrix[BASELINE]) for _ in range(2))
    new.peak_bytes["03 save at step 2"][0] += 1
    assert standings(old, new) == [("rank 0, save at step 2: the peak", "failed")]


@pytest.mark.parametrize("factor", [1 + 1.1 * stored.LOSS_TOLERANCE, 1 - 1.1 * stored.LOSS_TOLERANCE, math.nan, None])
def test_one_loss_decides(matrix, factor):
    old, new = (stored.baseline_of(matrix[BASELINE]) for _ in range(2))
    loss = new.losses.pop("step 3")
    new.losses.update({"step 3": loss * factor} if factor else {})
    assert standings(old, new) == [("step 3: the loss", "failed")]


def test_the_digest_follows_the_settings_but_not_folders_or_new_defaults(matrix):
    record = matrix[BASELINE]

    def digest(part, **fields):
        changed = replace(record, spec=record.spec | {part: record.spec[part] | fields})
        return with_expectations(changed).expected.spec_digest

    assert digest("checkpoint", save="elsewhere") == digest("log", interval=7) == record.expected.spec_digest
    assert len({digest("schedule", lr=1.0), digest("checkpoint", save=None), record.expected.spec_digest}) == 3

    @dataclass
    class Later:
        old: int
        added: bool = False

    assert _chosen(Later(1)) == {"old": 1} != _chosen(Later(1, added=True))


@pytest.mark.parametrize(
    ("device", "platform"),
    [
        ("aarch64 CPU", "cpu"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GeForce RTX 4090", "nvidia-geforce-rtx-4090"),
    ],
)
def test_platform_names(matrix, device, platform):
    assert stored.platform_of(replace(matrix[BASELINE], environment={"device": device})) == platform


def test_update_then_diff_shows_old_beside_new(baselines, tmp_path):
    assert baselines("diff")[0] == 3
    assert baselines("update", "resume-on*", "default.fp32")[0] == 0
    kept = tmp_path / "kept/cpu"
    assert sorted(files(kept)) == [f"default.{case}.json" for case in ("fp32", "resume-on-overlap", "resume-on")]
    assert baselines("diff", "fp32") == (0, f"{kept}/default.fp32.json: same\n")

    before = files(kept)
    edit(kept / "default.fp32.json", lambda baseline: baseline["resting_bytes"]["00 build"].__setitem__(1, 1234567))
    status, output = baselines("diff", "fp32")
    due = json.loads(before["default.fp32.json"])["resting_bytes"]["00 build"][1]
    assert (status, f"1,234,567 {due:,}" in " ".join(output.split())) == (1, True)
    assert "1,234,567" in baselines("update", "fp32")[1]
    assert files(kept) == before


def test_update_refuses_when_a_paired_check_failed(baselines, records, tmp_path):
    edit(records / "scratch-on.record.json", lambda record: record["steps"][2].update(lm_loss=5.0))
    status, output = baselines("update", "scratch-off")
    assert (status, "pair-bits-scratch-on does not hold" in output) == (1, True)
    assert not (tmp_path / "kept").exists()


def test_update_is_not_blocked_by_a_case_that_the_named_ones_do_not_need(baselines, records):
    edit(records / "scratch-on.record.json", lambda record: record["steps"][2].update(lm_loss=5.0))
    assert (baselines("update", "fp32")[0], baselines("update")[0]) == (0, 1)


def test_update_refuses_without_the_other_half_of_a_pair(baselines, records, tmp_path):
    (records / "resume-off.record.json").unlink()
    status, output = baselines("update", "resume-on")
    assert (status, "also need records of resume-off" in output) == (3, True)
    assert not (tmp_path / "kept").exists()


def test_a_damaged_record_is_named(baselines, records):
    edit(records / "fp32.record.json", lambda record: record["ranks"][1]["phases"][0].update(peak_bytes="many"))
    status, output = baselines("diff")
    assert (status, "fp32.record.json is not a whole record: Expected `int`, got `str` - at `$.ranks[1]" in output) == (
        2,
        True,
    )


def test_a_failed_write_changes_no_baseline(baselines, tmp_path, monkeypatch):
    baselines("update")
    before, texts = files(tmp_path / "kept"), iter(["one", "two"])

    def until_the_disk_is_full(baseline):
        for text in texts:
            return text
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(command, "as_text", until_the_disk_is_full)
    assert "No space left" in baselines("update")[1]
    assert files(tmp_path / "kept") == before


@pytest.mark.parametrize(
    ("damage", "message", "mended"),
    [
        (lambda text: text[:200], "not valid JSON", True),
        (lambda text: text.replace('"losses"', '"gains"'), "missing required field `losses`", True),
        (lambda text: text.replace('"step 1": ', '"step 1": NaN, "x": '), "not all finite", True),
        (lambda text: text.replace('"format": 1', '"format": 2'), "baseline format 2", False),
    ],
)
def test_a_damaged_baseline_is_named(baselines, tmp_path, damage, message, mended):
    baselines("update", "fp32")
    path = tmp_path / "kept/cpu/default.fp32.json"
    path.write_text(damage(path.read_text()))
    status, output = baselines("diff", "fp32")
    assert (status, message in output, path.name in output) == (2, True, True)
    assert baselines("update", "fp32")[0] == (0 if mended else 2)


def test_an_unknown_case_is_refused(baselines):
    status, output = baselines("update", "fp32", "resume-of")
    assert (status, "'resume-of' matches none of" in output) == (2, True)


def test_committed_baselines_are_whole_sorted_and_from_their_platform():
    assert sorted(path.name for path in COMMITTED.iterdir()) == ["cpu", "h100", "h200"]
    for folder in COMMITTED.iterdir():
        assert sorted(files(folder)) == sorted(
            f"default.{case.name}.json" for case in cases_of("cpu") if case.has_baseline
        )
        for path in folder.iterdir():
            baseline = stored.read_baseline(path)
            assert stored.as_text(baseline) == path.read_text()
            assert folder.name.upper() in baseline.environment["device"]
