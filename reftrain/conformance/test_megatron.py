"""The Megatron that --reftrain-megatron names. The plugin marks these tests with the tier that they run in."""

from pathlib import Path

import pytest

from reftrain.conformance import planned
from reftrain.conformance.options import megatron_tier, settings_of, settings_of_the_other
from reftrain.subjects.megatron.suite.subject import Megatron

test_check = planned.test_check
test_baseline = planned.test_baseline

PLANNED_FOR = "megatron"


@pytest.fixture(scope="session")
def megatron(pytestconfig: pytest.Config, shared_folder: Path) -> Megatron:
    return Megatron(shared_folder / "reftrain-megatron", megatron_tier(pytestconfig), settings_of(pytestconfig))


@pytest.fixture
def subject(megatron: Megatron) -> Megatron:
    return megatron


@pytest.fixture(scope="session")
def other(pytestconfig: pytest.Config, shared_folder: Path) -> Megatron | None:
    settings = settings_of(pytestconfig)
    if not settings.against:
        return None
    return Megatron(shared_folder / "reftrain-against", megatron_tier(pytestconfig), settings_of_the_other(settings))
