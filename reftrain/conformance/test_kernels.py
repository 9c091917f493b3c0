"""The GPU's kernels against their plain torch twins on the CPU."""

from collections.abc import Callable
from functools import partial

import pytest

from reftrain.conformance import twins
from reftrain.conformance.trials import Batch
from reftrain.runner.settings import Tier
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer.kernels.choice import choose_backend

CHECK = "Codec"
pytestmark = pytest.mark.gpu


def _assert_matches(name: str, device: str) -> None:
    twins.assert_close_to_twin(choose_backend("triton", device), device, name)


def _assert_same_bits(device: str) -> None:
    backend = choose_backend("triton", device)
    twins.assert_adamw_ignores_its_destination(backend, device)
    # Large enough for a race between programs to show.
    twins.assert_adamw_stages_in_its_gradients(backend, device, rows=4000, columns=2048)


def _assert_same_operands(device: str) -> None:
    twins.assert_fused_operands_equal_the_quantizers(choose_backend("triton", device), device)


BATCH = Batch(
    "kernels",
    {name: partial(_assert_matches, name) for name in twins.CALLS}
    | {"adamw-destinations": _assert_same_bits, "fused-operands": _assert_same_operands},
)


@pytest.mark.parametrize("name", twins.CALLS)
def test_kernel_matches_its_twin(reference_on: Callable[[Tier], Reference], name: str) -> None:
    BATCH.check(name, reference_on("gpu"))


def test_adamw_gives_the_same_bits_in_every_gather_mode(reference_on: Callable[[Tier], Reference]) -> None:
    BATCH.check("adamw-destinations", reference_on("gpu"))


def test_fused_operands_equal_the_quantizers(reference_on: Callable[[Tier], Reference]) -> None:
    BATCH.check("fused-operands", reference_on("gpu"))
