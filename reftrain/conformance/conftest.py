from collections.abc import Callable
from functools import cache
from pathlib import Path

import pytest

from reftrain.conformance.findings import FINDING_DRAFT, FindingDraft
from reftrain.conformance.options import megatron_tier, settings_of
from reftrain.runner.comparisons import checks_of_settings
from reftrain.runner.platforms import missing_hardware
from reftrain.runner.ranks import start_server
from reftrain.runner.settings import Tier
from reftrain.runner.subject import Subject
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.reference.cases import cases_of, checks_of
from reftrain.subjects.reference.comparisons import MODELS
from reftrain.subjects.reference.subject import Reference


def pytest_make_collect_report(collector: pytest.Collector) -> None:
    """The ranks' server imports torch while pytest does."""
    config = collector.config
    if isinstance(collector, pytest.File) and not (settings_of(config).megatron or config.option.collectonly):
        start_server()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that takes a `check` or a `case` is run for each that its module's subject has."""
    wanted = {"check", "case"} & set(metafunc.fixturenames)
    settings, planned_for = settings_of(metafunc.config), getattr(metafunc.module, "PLANNED_FOR", None)
    if not wanted or not planned_for or (planned_for == "megatron") != bool(settings.megatron):
        return
    if settings.megatron:
        subject = Megatron(Path(), megatron_tier(metafunc.config), settings)
        checks, cases = subject.all_checks, list(subject.cases.values())
    else:
        checks, cases = checks_of(planned_for), cases_of(planned_for)
        checks += checks_of_settings(MODELS) if planned_for != "gb200" else []
    with_baselines = [case.name for case in cases if case.has_baseline]
    for name in wanted:
        metafunc.parametrize(name, checks if name == "check" else with_baselines, ids=str)


@pytest.fixture(scope="session")
def shared_folder(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Path:
    base = tmp_path_factory.getbasetemp()
    # An xdist worker's folder lies inside the session's.
    return base.parent if hasattr(pytestconfig, "workerinput") else base


@pytest.fixture(scope="session")
def reference_on(pytestconfig: pytest.Config, shared_folder: Path) -> Callable[[Tier], Reference]:
    settings = settings_of(pytestconfig)

    @cache
    def reference_on(tier: Tier) -> Reference:
        reason = missing_hardware(tier, rehearsal=settings.rehearsal)
        if reason:
            pytest.skip(reason)
        return Reference(shared_folder / f"reftrain-{tier}", tier, settings)

    return reference_on


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("gpu", marks=pytest.mark.gpu)])
def subject(request: pytest.FixtureRequest, reference_on: Callable[[Tier], Reference]) -> Reference:
    """The reference trainer in the user's scenario, if they gave one."""
    return reference_on(request.param)


@pytest.fixture
def other() -> Subject | None:
    """Whom the subject is compared with."""
    return None


@pytest.fixture
def matrix(subject: Reference) -> Reference:
    """For tests that count on the default scenario's sizes."""
    if not subject.scenario.is_default:
        pytest.skip("needs the default scenario")
    return subject


@pytest.fixture
def draft(request: pytest.FixtureRequest) -> FindingDraft:
    item: pytest.Item = request.node
    return item.stash.setdefault(FINDING_DRAFT, FindingDraft())
