"""The GPU's kernels against their plain torch twins on the CPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from reftrain.backend.choice import choose_backend
from reftrain.conformance.twins import CALLS, assert_adamw_ignores_its_destination, assert_close_to_twin
from reftrain.suite.matrix import Matrix
from reftrain.suite.scenario import Tier

CHECK = "Codec"
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CALLS)
def test_kernel_matches_its_twin(matrix_of: Callable[[Tier], Matrix], tmp_path: Path, name: str) -> None:
    matrix_of("gpu").call(partial(_assert_matches, name), tmp_path)


def _assert_matches(name: str, device: str) -> None:
    assert_close_to_twin(choose_backend("triton", device), device, name)


def test_adamw_gives_the_same_bits_in_every_gather_mode(matrix_of: Callable[[Tier], Matrix], tmp_path: Path) -> None:
    matrix_of("gpu").call(_assert_same_bits, tmp_path)


def _assert_same_bits(device: str) -> None:
    assert_adamw_ignores_its_destination(choose_backend("triton", device), device)
