"""The table of releases, and the warning of one that it lacks."""

import pytest

from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.releases.known import (
    RELEASES,
    newer_than_known,
    release_of_dump,
    transformer_engine_for,
)
from tests.helpers import DATA

PRINTED = "Megatron-Core version .......... "


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_each_release_is_known_by_its_own_dump(release):
    assert release_of_dump(read_log(DATA / f"megatron-dumps/{release.name}.log").spec) == release


@pytest.mark.parametrize(
    ("megatron", "engine", "named"),
    [
        ("0.21.7", "2.21.3", []),
        ("0.9.0", None, []),
        (None, "unknown", []),
        ("0.100.0 (1a2b3c4)", "2.8.0", ["Megatron 0.100.0"]),
        ("1.0.0rc1", "3.0.0.dev0+1a2b", ["Megatron 1.0.0", "Transformer Engine 3.0.0"]),
    ],
)
def test_only_a_later_series_is_newer(megatron, engine, named):
    assert [warning.partition(" is newer")[0] for warning in newer_than_known(megatron, engine)] == named


@pytest.mark.parametrize(
    ("megatron", "pinned", "engine"),
    [
        ("0.18.2", "2.16.0", "2.12.0"),  # the release itself
        ("0.18.2", None, "2.12.0"),
        ("0.19.0", "2.14.0", "2.14.0"),  # the dev branch
        ("0.19.0", "2.15.0", "2.16.0"),
        ("0.21.0", "2.22.0", "2.22.0"),
        ("0.99.0", "2.18.0", "2.18.0"),
        ("0.99.0", "3.0.0", "2.22.0"),
        ("0.13.0", "1.13.0", "2.8.0"),
    ],
)
def test_a_release_keeps_its_engine_and_any_other_gets_the_nearest_to_its_pin(megatron, pinned, engine):
    assert transformer_engine_for(megatron, pinned) == engine


@pytest.mark.parametrize(("version", "warnings"), [("0.20.0+1a2b3c4", 0), ("0.99.0", 1)])
def test_a_report_warns_of_a_log_that_names_a_newer_release(compare, version, warnings):
    logs = {}
    for arm in ("resume-off", "resume-on"):
        text = (DATA / f"megatron-0.20/{arm}.log").read_text()
        earlier_start = text.replace(PRINTED + "0.20.0", PRINTED + "0.98.0")
        logs[arm] = earlier_start + text.replace(PRINTED + "0.20.0", PRINTED + version)
    ((tested, *others),) = compare(**logs).report["tested"].values()
    assert f"Megatron {version}, from its logs" in tested
    assert [other.partition(" than")[0] for other in others] == ["Warning: Megatron 0.99.0 is newer"] * warnings
