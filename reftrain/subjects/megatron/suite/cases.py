"""The runs that the suite makes of Megatron."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from reftrain.checks.cases import STORED_SCHEDULE, Case
from reftrain.checks.plan import Check, plan
from reftrain.config.arms import Arm
from reftrain.config.spec import Gather
from reftrain.record.model import PARTS

STEPS, RESUME_AT, EVALUATE_AT = 6, 3, 4
ASYNCHRONOUS = ("--async-save", "--use-persistent-ckpt-worker")
LOADS_MASTERS = "--load-main-params-from-ckpt"
UNFUSED = ("--no-gradient-accumulation-fusion",)
# Clipping lets a pair part by rounding. With two replicas, the pair that has this must keep equal bits to its end.
_NEVER_CLIPS = ("--clip-grad", "1000")
# That forces a gather, as a save and an evaluation do. It gets a step of its own, or a save would be charged
# for what it allocates.
HASHES_WEIGHTS = ("--check-weight-hash-across-dp-replicas-interval", str(STEPS - 1))
# Each takes four ranks, which leaves two replicas of every weight, the experts' too.
PARALLEL_RANKS = 4
_PARALLEL = {
    "tp": ("--tensor-model-parallel-size", "2", "--sequence-parallel"),
    "pp": ("--pipeline-model-parallel-size", "2"),
}
# Megatron's bytes have no exact ledger, and its kernels are Transformer Engine's.
_PARTS = PARTS - {"ledger", "codec", "microbatches"}


def _name(arm: Arm) -> str:
    """Gather and reuse are one mode in Megatron: the recipe decides whether it needs the second flag."""
    return str(replace(arm, gather="on") if arm.gathers else arm)


def _paired(off: Case, name: str, gather: Gather) -> Case:
    return replace(off, name=name, arm=replace(off.arm, gather=gather), same_bits_as=off.name, without_gather=off.name)


def _matrix(gather: Gather) -> list[Case]:
    cases = []
    for overlap, resumed in product((True, False), (False, True)):
        arm = Arm("off", overlap, resumed)
        # A resumed run saves too, so that the arms differ in nothing else.
        off = Case(_name(arm), arm, STEPS, saves=True)
        for case in (off, _paired(off, _name(replace(arm, gather=gather)), gather)):
            if resumed:
                saver = _name(case.arm.from_scratch)
                case = replace(case, loads=(saver, RESUME_AT), uninterrupted=saver)
                case = replace(case, watches_host=case.arm.gathers and not overlap)
            elif case.arm.gathers and overlap:
                case = replace(case, quiet="quiet")
            elif not overlap:
                case = replace(case, with_oracle=not case.arm.gathers, repeats_updates=True)
            cases.append(case)
    return [
        *cases,
        replace(cases[0], name="repeat", repeats=cases[0].name),
        replace(cases[0], name="control", control_of=cases[0].name, has_baseline=False),
        Case("quiet", Arm(gather, overlap=True), STEPS, ("--eval-iters", "0")),
    ]


def _flipped(gather: Gather, flags: tuple[str, ...]) -> list[Case]:
    """A checkpoint that was saved without gather is loaded with it, and the other way round."""
    flags += _NEVER_CLIPS
    off = Case("saver-off", Arm("off", overlap=True), STEPS, flags, saves=True)
    on = _paired(off, "saver-on", gather)
    cases = [off, on]
    for saver, other in ((off, on), (on, off)):
        arm = replace(other.arm, resumed=True)
        name = f"resume-{'on' if arm.gathers else 'off'}-flipped"
        case = Case(name, arm, STEPS, flags, saves=True, loads=(saver.name, RESUME_AT), uninterrupted=saver.name)
        cases.append(replace(case, same_peak_as=other.name, watches_host=arm.gathers))
    return cases


def _other_loads(gather: Gather) -> list[Case]:
    """Without the optimizer, masters can be exact only to bf16, and only if a run without gather saved the weights."""
    arm = Arm(gather, overlap=False, resumed=True)
    weights_only = ("--no-load-optim", LOADS_MASTERS)
    finetune = ("--finetune", "--exit-interval", "2")
    on, off = ("scratch-on", RESUME_AT), ("scratch-off", RESUME_AT)
    cases = [
        Case("resume-on-schedule", arm, STEPS, STORED_SCHEDULE, saves=True, loads=on, uninterrupted=on[0]),
        Case("resume-on-no-optim", arm, STEPS, weights_only, loads=off),
        Case("resume-on-finetune", arm, 2, (*finetune, *weights_only), loads=off),
        Case("resume-off-finetune", arm.without_gather, 2, finetune, loads=off),
    ]
    return [replace(case, has_baseline=False) for case in cases]


def _parallel(gather: Gather) -> list[Case]:
    cases = []
    for name, flags in _PARALLEL.items():
        layout = (*flags, "--expert-model-parallel-size", "1", "--ranks", str(PARALLEL_RANKS))
        off = Case(f"{name}-off", Arm("off", overlap=True), STEPS, layout, saves=True)
        cases += [replace(off, repeats_updates=True), _paired(off, f"{name}-on", gather)]
    return cases


def cases_of(gather: Gather, saver_flags: Sequence[str], *, parallel: bool) -> list[Case]:
    """The savers, and the runs that resume them, also try what the others leave out: `saver_flags`."""
    cases = [*_matrix(gather), *_other_loads(gather), *_flipped(gather, tuple(saver_flags))]
    return cases + (_parallel(gather) if parallel else [])


def never_gathering(cases: Sequence[Case]) -> list[Case]:
    gathering = {case.name for case in cases if case.arm.gathers}
    return [case for case in cases if case.name not in gathering and not (case.loads and case.loads[0] in gathering)]


def checks_of(cases: Sequence[Case]) -> list[Check]:
    # Routing moves a few bytes at rest, and over fewer steps those could well grow every time by chance.
    return plan(cases, _PARTS, steps_for_growth=STEPS)
