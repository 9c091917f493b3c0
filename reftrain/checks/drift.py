"""How far rounding may move a run with gather from the run without it.

Gather gives Megatron's ranks other shards, which changes the order of two sums: the gradient norm's, which clipping
passes on to the update, and each gradient's, if more than two replicas add to it. That moves a step's state by 1e-7.
Sooner or later a weight then rounds the other way, and FP8 carries that at once to its own level of noise.
So a step that begins from equal bits is judged sharply, and any other against a control that always has that noise.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from reftrain.checks.differences import ROUNDING_OF_A_SUM, Tolerance, has_other_shards, moment
from reftrain.record.model import Record, State, relative_error, sketch_error

Drift = dict[str, float]  # relative differences, by quantity

LOSS, NORM = "lm_loss", "grad_norm"
_KINDS = ("master", "exp_avg", "exp_avg_sq")
# Over five seeds, rounding came to at most 1.1, 0.33 and 0.6 times the control's loss, norm and state.
# A few losses or norms can all lie close by chance. A kind of state is measured in hundreds of projections.
MULTIPLES: Drift = {LOSS: 8, NORM: 8, **dict.fromkeys(_KINDS, 3)}
WITHOUT_CONTROL: Drift = {LOSS: Tolerance().relative}
_ROUNDING_IN_16_BITS = 2**-6
_CLIP_MARGIN = 1e-6  # which Megatron adds to the norm


def sums_in_another_order(reference: Record, run: Record, norm: float = math.inf) -> bool:
    """In a way that reaches the weights. `norm` is the step's gradient norm, if that is known."""
    clips = 0 < run.expected.clip < norm + _CLIP_MARGIN
    return has_other_shards(reference, run) and (clips or run.expected.replicas > 2)


def _twin(state: State, reference: Record) -> State | None:
    return reference.state(state.event, state.iteration) or reference.state("step", state.iteration)


def parting(reference: Record, run: Record) -> State | None:
    """The run's first state that differs from the reference's, if the order of a sum can be the cause."""
    norms = {step.iteration: step.grad_norm for step in run.steps}
    for state in run.states:
        twin = _twin(state, reference)
        if twin and twin.tensors != state.tensors:
            norm = norms.get(state.iteration, math.inf)
            explained = state.event in ("load", "step") and sums_in_another_order(reference, run, norm)
            return state if explained else None
    return None


def without_numbers(run: Record, first: int) -> Record:
    """Without what rounding in step `first` can move. The samples, counters, rates and names are left."""
    steps = [replace(step, grad_norm=0.0) if step.iteration >= first else step for step in run.steps]
    steps = [replace(step, lm_loss=0.0, balance_loss=None) if step.iteration > first else step for step in steps]
    evaluations = [replace(seen, lm_loss=0.0) if seen.iteration >= first else seen for seen in run.evaluations]
    states = [
        replace(state, tensors=dict.fromkeys(state.tensors, "")) if state.iteration >= first else state
        for state in run.states
    ]
    ranks = [replace(rank, weights=dict.fromkeys(rank.weights, "")) for rank in run.ranks]
    return replace(run, steps=steps, evaluations=evaluations, states=states, ranks=ranks)


def state_drift(expected: State, found: State) -> Drift:
    """All tensors of a kind count as one: alone, a bias near zero or an expert with few tokens would swing widely."""
    drift = {}
    for kind in _KINDS:
        names = [name for name in expected.sketches if name.startswith(f"{kind}.") and name in found.sketches]
        theirs, ours = ([value for name in names for value in state.sketches[name]] for state in (expected, found))
        drift[kind] = sketch_error(ours, theirs)
    return drift


def step_drifts(reference: Record, run: Record) -> dict[int, Drift]:
    """Of the loss and the gradient norm, in each step that both runs have."""
    theirs = {step.iteration: step for step in reference.steps}
    return {
        step.iteration: {
            name: relative_error(getattr(step, name), getattr(theirs[step.iteration], name)) for name in (LOSS, NORM)
        }
        for step in run.steps
        if step.iteration in theirs
    }


def drifts(reference: Record, run: Record) -> Iterator[tuple[State, Drift]]:
    """Of each load, step and evaluation that both runs have, with the state after it."""
    of_steps = step_drifts(reference, run)
    for state in run.states:
        twin = _twin(state, reference)
        if twin is None or state.event not in ("load", "step", "evaluation"):
            continue
        drift = state_drift(twin, state)
        if state.event == "step":
            drift = of_steps.get(state.iteration, {}) | drift
        elif state.event == "evaluation":
            seen = ([each for each in one.evaluations if each.iteration == state.iteration] for one in (reference, run))
            drift = {
                LOSS: max((relative_error(b.lm_loss, a.lm_loss) for a, b in zip(*seen, strict=False)), default=0.0)
            }
        yield state, drift


def allowed_by(twin: Record, control: Record) -> Drift:
    """A job that makes its first weights in a way of its own may leave the control equal to its twin."""
    seen = [drift for _, drift in drifts(twin, control)]
    allowed = {name: times * max(drift.get(name, 0.0) for drift in seen) for name, times in MULTIPLES.items()}
    return allowed if allowed[LOSS] else WITHOUT_CONTROL


def beyond_rounding(reference: Record, run: Record, parted: State, allowed: Callable[[], Drift]) -> Iterator[str]:
    """From where the runs parted. `allowed` is for the steps after that, and may have to make the control's run."""
    in_16_bits = min(run.expected.state_bits.values(), default=32) < 32
    sharp = dict.fromkeys((NORM, *_KINDS), _ROUNDING_IN_16_BITS if in_16_bits else ROUNDING_OF_A_SUM)
    for state, drift in drifts(reference, run):
        if state.iteration < parted.iteration:
            continue
        limits = sharp if state is parted and state.event == "step" else allowed()
        for name, error in drift.items():
            if name in limits and not error <= limits[name]:
                where = moment(run, state.event, state.iteration)
                yield f"{where}: {name} is off by {error:.1e}, and rounding explains {limits[name]:.1e}"
