"""A checkpoint loads into any layout, gather mode and recipe, and an interrupted job loses nothing."""

import pytest

from reftrain.checks import equality, memory, weights
from reftrain.config.arms import GATHER, Arm
from reftrain.conformance.planned import assert_passed
from reftrain.subjects.reference.cases import BASELINE, MXFP8, RESUME_AT
from reftrain.subjects.reference.scenario import layout
from reftrain.subjects.reference.subject import Reference

CHECK = "Resume"
ELSEWHERE = {
    "1-rank-fp32": layout(1, 1),
    "2-ranks-ep2-bf16": [*layout(2, 2), "--bf16"],
    "3-ranks-ep1-gather": [*layout(3, 1), *MXFP8, *GATHER["on"]],
    "4-ranks-ep4-hybrid-reuse": [*layout(4, 4), *MXFP8, *GATHER["reuse"], "--fp8-format", "hybrid"],
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_checkpoint_loads_into_another_layout_and_recipe(matrix: Reference, name: str) -> None:
    one_step = ["--use-checkpoint-opt-param-scheduler", "--exit-interval", RESUME_AT + 1]
    flags = [*matrix.resume_flags(BASELINE), *ELSEWHERE[name], *one_step, "--eval-iters", 0]
    resumed = matrix.run(f"load-{name}", *flags, audited=True)
    assert_passed(weights.weights_are_current(resumed))
    assert_passed(equality.loads_what_was_saved(matrix[BASELINE], resumed))
    assert_passed(memory.load_stays_near_rest(resumed))
    assert_passed(memory.rest_equals_ledger(resumed))


def test_job_that_saves_asynchronously_exits_and_changes_mode_equals_uninterrupted(matrix: Reference) -> None:
    folder = matrix.root / "interrupted-checkpoints"
    # Nothing audits these runs, so their collectives and saves keep their own timing.
    flags = [*MXFP8, "--save", folder, "--load", folder, "--async-save"]
    first = matrix.run("interrupted-1", *Arm("reuse", overlap=True).flags, *flags, "--exit-interval", 3)
    assert first.steps == matrix[BASELINE].steps[:3]

    # Step 3 was written on the way out.
    second = matrix.run("interrupted-2", *Arm("on", overlap=True).flags, *flags, "--exit-interval", 4)
    assert_passed(equality.loads_what_was_saved(first, second))
    assert second.steps == matrix[BASELINE].steps[3:4]
    last = matrix.run("interrupted-3", *flags)
    assert_passed(equality.resumes_exactly(matrix[BASELINE], last))
