"""The reporter's six experiments at full size, and the equalities between them. A rehearsal runs the same code."""

from collections.abc import Callable

import pytest

from reftrain.conformance.judge import Judge
from reftrain.suite.matrix import Matrix
from reftrain.suite.plan import Judgement
from reftrain.suite.scenario import Tier

pytestmark = pytest.mark.gb200
PLANNED_FOR = "gb200"


@pytest.fixture
def experiments(matrix_of: Callable[[Tier], Matrix]) -> Matrix:
    return matrix_of("gb200")


def test_check(experiments: Matrix, judgement: Judgement, judge: Judge) -> None:
    judge.by_plan(experiments, judgement)


def test_baseline(experiments: Matrix, case: str, judge: Judge) -> None:
    judge.by_baseline(experiments, case)
