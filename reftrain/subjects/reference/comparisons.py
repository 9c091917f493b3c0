"""The settings that Equivalent tries on the reference trainer."""

from collections.abc import Callable, Sequence
from pathlib import Path

from reftrain.checks.oracle import too_large_for_oracle
from reftrain.checks.variants import Setting, Variant
from reftrain.config.arms import GATHER, OVERLAP
from reftrain.config.flags import without
from reftrain.errors import InputError
from reftrain.runner.comparisons import TWO_STEPS, Comparisons
from reftrain.subjects.reference.scenario import Scenario

_LAYOUT = frozenset({"ranks"})
MODELS = {
    "moe": [
        Setting("dp3", ("--ranks", "3"), rounds_otherwise=False, premise=("--global-batch-size", "12"), claims=_LAYOUT),
        Setting("ep", ("--ranks", "4", "--expert-model-parallel-size", "2"), claims=_LAYOUT),
        Setting("ep4", ("--ranks", "4", "--expert-model-parallel-size", "4"), claims=_LAYOUT),
        Setting("microbatch", ("--micro-batch-size", "1")),
        Setting("overlap", tuple(OVERLAP), rounds_otherwise=False),
    ]
}
# The other balance loss is a function of the microbatch.
_PLAIN = """--ranks 1 --expert-model-parallel-size 1 --micro-batch-size 2 --global-batch-size 8
    --moe-router-load-balancing-type seq_aux_loss"""


class ReferenceComparisons(Comparisons):
    def __init__(
        self, root: Path, scenario: Scenario, train: Callable[[Sequence[str], Path], None], *, thorough: bool
    ) -> None:
        """`train` is given flags beside the scenario's, and writes the record."""
        super().__init__(root, MODELS, thorough=thorough)
        self._scenario, self._train = scenario, train

    def make(self, variant: Variant, record: Path) -> None:
        if too_large_for_oracle(self._scenario.spec):
            raise InputError("the model is too large to be run on one rank")
        in_fp8 = [*self._scenario.mxfp8_flags, *GATHER["on"]]
        precision = in_fp8 if variant.precision == "recipe" else without("bf16", "fp8-format")
        self._train([*_PLAIN.split(), *TWO_STEPS, *precision, *variant.flags], record)
