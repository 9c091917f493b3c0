"""The Megatron that --reftrain-megatron names. The plugin marks these tests with the tier that they run in."""

from collections.abc import Iterator
from pathlib import Path
from threading import Event, Thread

import pytest

from reftrain.conformance import planned
from reftrain.conformance.options import megatron_tier, settings_of, settings_of_the_other
from reftrain.subjects.megatron.suite.subject import Megatron

test_check = planned.test_check
test_baseline = planned.test_baseline

PLANNED_FOR = "megatron"


@pytest.fixture(scope="session")
def megatron(request: pytest.FixtureRequest, pytestconfig: pytest.Config, shared_folder: Path) -> Iterator[Megatron]:
    subject = Megatron(shared_folder / "reftrain-megatron", megatron_tier(pytestconfig), settings_of(pytestconfig))
    stop = Event()
    # One emulated run at a time leaves cores idle, since its ranks wait for each other.
    if subject.tier == "cpu" and not hasattr(pytestconfig, "workerinput"):
        selected = {item.name for item in request.session.items}
        checks = [check for check in subject.all_checks if f"test_check[{check}]" in selected]
        # A daemon, so that Ctrl-C does not wait for it. Its ranks end with their server.
        Thread(target=subject.run_ahead, args=(checks, stop), daemon=True).start()
    yield subject
    stop.set()


@pytest.fixture
def subject(megatron: Megatron) -> Megatron:
    return megatron


@pytest.fixture(scope="session")
def other(pytestconfig: pytest.Config, shared_folder: Path) -> Megatron | None:
    settings = settings_of(pytestconfig)
    if not settings.against:
        return None
    return Megatron(shared_folder / "reftrain-against", megatron_tier(pytestconfig), settings_of_the_other(settings))
