"""The emulator's stand-ins against the kernels that they stand in for, on a real GPU.

A case is run twice from one seed: with Transformer Engine's kernels, and with stand-ins that work on host copies.
The emulator is not installed.
"""

from collections.abc import Callable
from functools import partial

import pytest
import torch

from reftrain.conformance.kernel_cases import CASES, Results, Side
from reftrain.conformance.trials import Batch
from reftrain.runner.settings import Tier
from reftrain.subjects.reference.subject import Reference
from reftrain.trainer.hardware import missing_library

pytestmark = pytest.mark.gpu
CHECK = "Codec"


def _compare(real: Results, emulated: Results, tolerances: dict[torch.dtype, float]) -> str:
    if real.keys() != emulated.keys():
        pytest.fail(f"the real kernel gave {list(real)}, and the stand-in {list(emulated)}")
    lines, passed = [], True
    for name, expected in real.items():
        forms = [(tuple(tensor.shape), tensor.dtype) for tensor in (expected, emulated[name])]
        if forms[0] != forms[1]:
            lines.append(f"{name}: the real one is {forms[0]}, and the stand-in's {forms[1]}")
            passed = False
        elif expected.numel():
            difference = (emulated[name].double() - expected.double()).abs().max()
            error = float(difference / expected.double().abs().max().clamp(min=1e-30))
            allowed = tolerances.get(expected.dtype, 0.0)
            lines.append(f"{name}: error {error:.2e} of the largest value, allowed {allowed:.2e}")
            passed = passed and error <= allowed
    if not passed:
        pytest.fail("\n".join(lines))
    return "\n".join(lines)


def _on_both_sides(name: str, device: str) -> str:
    case, tolerances = CASES[name]
    results = []
    for side in (Side(emulated=False), Side(emulated=True)):
        torch.manual_seed(0)
        results.append(case(side))
    return _compare(results[0], results[1], tolerances)


BATCH = Batch("emulator-kernels", {name: partial(_on_both_sides, name) for name in CASES})


@pytest.mark.parametrize("kernel", CASES)
def test_stand_in_matches_the_real_kernel(reference_on: Callable[[Tier], Reference], kernel: str) -> None:
    subject = reference_on("gpu")
    if missing := missing_library():
        pytest.skip(f"needs {missing}")
    BATCH.check(kernel, subject)
