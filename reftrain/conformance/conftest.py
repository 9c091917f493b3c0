import os

import pytest
import torch

from reftrain.conformance.matrix import Matrix

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("cpu", marks=pytest.mark.cpu),
        pytest.param("cuda", marks=[pytest.mark.gpu, _NO_GPU]),
    ],
)
def device(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="session")
def matrix(device: str, pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Matrix:
    base = tmp_path_factory.getbasetemp()
    # An xdist worker's folder lies inside the session's.
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return Matrix(shared / f"reftrain-{device}", device, pytestconfig.getoption("reftrain_ranks"))
