"""Files that earlier releases wrote still open whole. Never regenerate them: they stand for what users have stored.

`format-1/megatron` is from one emulated run of Megatron 0.21.0 with `--num-layers 1`. The rest of `format-1` is
the reference trainer's, on `flags.txt`.
"""

import gzip
import json

import pytest

from reftrain.checks.baselines import baseline_of, read_baseline
from reftrain.checks.known_failures import KnownFailure, read_known_failures
from reftrain.record.stored import read_record, write_record
from reftrain.report.for_programs import as_json
from reftrain.report.results import Finding, Results, Run
from reftrain.subjects.choice import read_run
from reftrain.subjects.megatron.suite.cases import cases_of, checks_of
from tests.helpers import DATA

FORMAT_1 = DATA / "format-1"
TESTS = [str(check) for check in checks_of(cases_of("on", (), parallel=True))]


@pytest.fixture
def records(tmp_path):
    """By the folder that has the same run's other files."""
    unpacked = tmp_path / "megatron.json"
    unpacked.write_bytes(gzip.decompress((FORMAT_1 / "megatron/record.json.gz").read_bytes()))
    return {".": FORMAT_1 / "record.json", "megatron": unpacked}


def only_keys_of(stored, now):
    """`now`, without the keys that came after `stored` was written."""
    if isinstance(stored, dict):
        return {key: only_keys_of(value, now[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [only_keys_of(*pair) for pair in zip(stored, now, strict=True)]
    return now


@pytest.mark.parametrize("folder", [".", "megatron"])
def test_a_record_loses_nothing_when_it_is_read_and_written(records, folder, tmp_path):
    write_record(read_record(records[folder]), tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (records[folder], tmp_path / "again.json"))
    assert only_keys_of(stored, again) == stored


@pytest.mark.parametrize("folder", [".", "megatron"])
def test_a_baseline_fits_its_record(records, folder):
    assert read_baseline(FORMAT_1 / folder / "baseline.json") == baseline_of(read_run(records[folder]))


def test_a_script_that_reads_a_report_finds_the_same_keys_and_figures(records):
    stored = json.loads((FORMAT_1 / "megatron/report.json").read_text())
    runs = [Run(run["group"], run["case"], read_run(records["megatron"])) for run in stored["runs"]]
    now = only_keys_of(stored, json.loads(as_json(Results(runs, [Finding(**one) for one in stored["findings"]]))))
    for report in (stored, now):
        del report["reftrain"], report["tested"], report["runs"][0]["label"]  # the release and the wording may change
    assert now == stored


@pytest.mark.parametrize("checkpoint", ["checkpoint", "with-checksums"])
def test_a_checkpoint_loads_the_state_that_its_record_has(matrix, checkpoint):
    flags = [*(FORMAT_1 / "flags.txt").read_text().split(), "--load", FORMAT_1 / checkpoint, "--device", "cpu"]
    resumed = matrix.runs.get(f"format-1-{checkpoint}", flags)
    assert resumed.state("load").tensors == read_record(FORMAT_1 / "record.json").state("load").tensors


def test_known_failures_of_format_1_insist_only_on_the_tests_that_they_could_know():
    known = read_known_failures(FORMAT_1 / "known-failures.toml", TESTS, "0.14.0", "gpu", built_in=True)
    assert len({failure.reason for failure in known.values()}) == 5
    assert known["memory-load-budget-resume-on-overlap"].strict
    assert known["pair-losses-scratch-on"].strict
    assert not known["memory-load-budget-resume-on-finetune"].strict
    assert not known["pair-bits-tp-on"].strict


def test_known_failures_of_format_2_keep_every_key():
    def known(device, **options):
        return read_known_failures(DATA / "format-2/known-failures.toml", TESTS, "0.21.0", device, **options)

    load = KnownFailure("The load dequantizes every FP8 weight up front.", bound=120_000_000, strict=True)
    both = known("emulated", built_in=True)
    assert both["memory-build-budget-resume-on"] == load
    assert (
        both["memory-load-budget-resume-on"]
        == both["pair-bits-scratch-on"]
        == KnownFailure("Now and then.", strict=False)
    )
    assert set(known("emulated").values()) == set(known("gpu", built_in=True).values()) == {load}
    assert not known("gpu", load_fix=True)
