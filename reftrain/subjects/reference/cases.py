"""The runs that the suite makes of the reference trainer."""

from dataclasses import replace
from functools import partial
from itertools import product

from reftrain.checks.cases import STORED_SCHEDULE, Case
from reftrain.checks.differences import within_tolerance
from reftrain.checks.plan import Check, plan
from reftrain.checks.soundness import is_sound
from reftrain.config.arms import GATHER, Arm

MXFP8 = ["--bf16", "--fp8-format", "e4m3", "--fp8-recipe", "mxfp8", "--moe-router-padding-for-fp8"]
STEPS, RESUME_AT = 5, 2
# At full size steps are dear. Three leave two after a resume, and the real peak comes in a run's second.
STEPS_AT_FULL_SIZE = 3

ARMS = [Arm(gather, overlap, resumed) for resumed, gather, overlap in product((False, True), GATHER, (False, True))]
BASELINE = Arm("off", overlap=False)
# Megatron's way to gather MXFP8, and the mode with the most that can go wrong.
BUSIEST = Arm("reuse", overlap=True)
# Both load, and one saves asynchronously.
_WATCHED = (Arm("on", overlap=False, resumed=True), replace(BUSIEST, resumed=True))
REPORTERS_ARMS = [
    Arm(gather, overlap, resumed)
    for resumed, overlap in ((False, True), (True, False), (True, True))
    for gather in ("off", "reuse")
]


def _of_arm(arm: Arm, last_step: int) -> Case:
    return Case(str(arm), arm, last_step, without_gather=str(arm.without_gather) if arm.gathers else None)


def _other_loads() -> list[Case]:
    case = partial(Case, arm=replace(BUSIEST, resumed=True), loads=(str(BUSIEST), RESUME_AT), has_baseline=False)
    return [
        case("resume-schedule", last_step=STEPS, more_flags=STORED_SCHEDULE, uninterrupted=str(BUSIEST)),
        case("resume-no-optim", last_step=4, more_flags=("--no-load-optim", "--exit-interval", "4")),
        case("resume-finetune", last_step=2, more_flags=("--finetune", "--exit-interval", "2")),
    ]


def _matrix_cases() -> list[Case]:
    """Gather mode x overlap x scratch/resume, and some runs for what those cannot show."""
    cases = []
    for arm in ARMS:
        case = replace(_of_arm(arm, STEPS), saves=True, more_flags=("--async-save",) if arm.overlap else ())
        if arm.resumed:
            case = replace(case, loads=(str(arm.from_scratch), RESUME_AT), uninterrupted=str(arm.from_scratch))
        elif arm == BASELINE:
            case = replace(case, with_oracle=True, same_start_as="fp32")
        else:
            case = replace(case, same_bits_as=str(BASELINE), quiet="quiet" if arm == BUSIEST else None)
        cases.append(replace(case, watches_host=arm in _WATCHED))
    resumed = replace(BUSIEST, resumed=True)
    return [
        *cases,
        Case("resume-again", resumed, STEPS, loads=(str(resumed), 2 * RESUME_AT), uninterrupted=str(BUSIEST)),
        *_other_loads(),
        Case("quiet", BUSIEST, STEPS, ("--eval-iters", "0")),
        # Clipping bites in the other runs, and must do nothing in this one.
        Case("fp32", Arm("off", overlap=True), STEPS, ("--clip-grad", "1000"), precision="fp32", with_oracle=True),
    ]


def _reporters_cases() -> list[Case]:
    """The six experiments. As in the report, all resume one checkpoint, which a run without gather wrote."""
    cases = [Case("saver", BASELINE, 1, ("--exit-interval", "1"), saves=True)]
    for arm in REPORTERS_ARMS:
        case = _of_arm(arm, STEPS_AT_FULL_SIZE)
        if arm.resumed:
            cases.append(replace(case, loads=("saver", 1), uninterrupted=str(Arm(arm.gather, overlap=True))))
        else:
            cases.append(replace(case, same_bits_as=case.without_gather))
    return cases


def cases_of(tier: str) -> list[Case]:
    return _reporters_cases() if tier == "gb200" else _matrix_cases()


def checks_of(tier: str) -> list[Check]:
    """Its phases and bits are all judged, which leaves nothing to find for the rules that make do with a log."""
    return [check for check in plan(cases_of(tier)) if check.rule not in (is_sound, within_tolerance)]
