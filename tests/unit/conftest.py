import pytest

from reftrain.runner.supervisor import Supervisor


@pytest.fixture(autouse=True)
def no_ranks(monkeypatch):
    monkeypatch.setattr(Supervisor, "start", lambda *_: pytest.fail("it starts ranks, so move it to tests/integration"))
