"""What the flags asked for really ran."""

import math
import re
from collections.abc import Iterator

from reftrain.checks.cases import Case
from reftrain.checks.verdict import Problem, Problems, Verdict, failed_if, on_each_audit, rule
from reftrain.record.expected import Expected
from reftrain.record.model import Audit, Collective, PhaseAudit, Rank, Record


@rule("the flags under test reached the run's spec", needs=["features"])
def flags_took_effect(run: Record, case: Case) -> Verdict:
    expected = run.expected
    asked_and_found = {
        "gather": (case.arm.gather, expected.gather),
        "overlap of reductions": (case.arm.overlap, expected.overlap_reduce),
        "overlap of gathers": (case.arm.overlap, expected.overlap_gather),
        "FP8": (case.precision == "fp8", bool(expected.fp8_format)),
        "saving": (case.saves, bool(expected.timeline and expected.timeline.saves)),
        "asynchronous saving": ("--async-save" in case.more_flags, expected.asynchronous_save),
        "the step to resume from": (case.loads and case.loads[1], expected.load_step),
    }
    return failed_if(
        f"{what} is {found}, not {asked}" for what, (asked, found) in asked_and_found.items() if asked != found
    )


@rule(
    "every load, step, evaluation and save that was due took place, with finite results",
    needs=["steps", "load", "evaluation", "save"],
)
def ran_every_phase(run: Record) -> Verdict:
    expected = run.expected
    if not expected.timeline:
        return Verdict("no verdict", ["the run's settings do not say when it stops"])
    planned = ["build"]
    start = 0
    if expected.load_folder:
        start = 0 if expected.finetunes else expected.load_step or run.start
        planned.append(f"load at step {start}")
    planned += expected.timeline.phases_after(start)

    problems = []
    for rank in run.ranks:
        for found, wanted in zip([*map(str, rank.phases), "the end"], [*planned, "the end"], strict=False):
            if found != wanted:
                problems.append(f"rank {rank.rank}: {found} came where {wanted} was due")
                break
    if len(run.ranks) != expected.ranks:
        problems.append(f"{len(run.ranks)} of {expected.ranks} ranks left figures")
    logged = [f"step {step.iteration}" for step in run.steps]
    if logged != [phase for phase in planned if phase.startswith("step")]:
        problems.append(f"it logged {', '.join(logged) or 'no step'}, which is not every step once")
    for results in map(vars, [*run.steps, *run.evaluations]):
        for name, value in results.items():
            if isinstance(value, float) and not math.isfinite(value):
                problems.append(f"step {results['iteration']}: {name} is {value}")
    return failed_if(problems)


@rule("masters, moments, gradients and the expert bias are as precise as the flags ask", needs=["features", "states"])
def state_is_wide_enough(run: Record) -> Verdict:
    """A narrow state rounds small updates away, and does so alike with and without gather."""

    def problems(rank: Rank, audit: Audit) -> Problems:
        for index, seen in enumerate(audit.phases):
            for kind, bits in seen.state_bits.items():
                expected = run.expected.state_bits.get(kind, 32)
                if bits < expected:
                    yield Problem(index, f"{kind} is kept in {bits} bits, not in {expected}")

    if not any(seen.state_bits for rank in run.ranks if rank.audit for seen in rank.audit.phases):
        return Verdict("skipped", ["the record does not say how the state is kept"])
    return on_each_audit(run, problems)


def _precision_problems(expected: Expected, seen: PhaseAudit, *, training: bool) -> Iterator[str]:
    def should_be_fp8(name: str) -> bool:
        return bool(expected.fp8_format and re.search(expected.fp8_layers, name))

    for name in seen.read_plain:
        if should_be_fp8(name):
            yield f"{name} reached its GEMM unquantized"
    for name in seen.read_mxfp8:
        if not should_be_fp8(name):
            yield f"{name} reached its GEMM as MXFP8"
    if expected.element_formats is not None:
        formats = sorted(set(expected.element_formats[: 2 if training else 1]))
        if seen.elements != formats:
            yield f"activations and gradients were quantized to {seen.elements}, not to {formats}"
    if expected.router_dtype and seen.router_dtype != expected.router_dtype:
        yield f"the router's logits were {seen.router_dtype}, not {expected.router_dtype}"
    if expected.row_multiple and seen.row_multiple % expected.row_multiple:
        yield f"experts were sent rows in multiples of {seen.row_multiple}, not of {expected.row_multiple}"


def _traffic_problems(expected: Expected, collectives: list[Collective], *, last: bool) -> Iterator[str]:
    """After the last step, there may be no forward pass for its gathers to overlap."""
    carried = {f"{collective.dtype} {collective.kind}" for collective in collectives}
    if expected.collectives is not None and carried != expected.collectives:
        yield f"its collectives were {sorted(carried)}, not {sorted(expected.collectives)}"
    if not carried:
        yield "it started no collective"
    overlapped = {f"{collective.dtype} {collective.kind}" for collective in collectives if collective.overlapped}
    for sort in sorted(carried):
        asked = expected.overlap_reduce if sort.endswith("reduce") else expected.overlap_gather
        if sort in overlapped and not asked:
            yield f"a {sort} was in flight while the model ran, without the flag for it"
        elif asked and sort not in overlapped and not (last and sort.endswith("gather")):
            yield f"no {sort} was in flight while the model ran"


@rule("quantization, overlap and asynchronous saves ran as the flags asked", needs=["features"])
def features_are_active(run: Record) -> Verdict:
    expected = run.expected

    def problems(rank: Rank, audit: Audit) -> Problems:
        for index, (phase, seen) in enumerate(zip(rank.phases, audit.phases, strict=True)):
            found: list[str] = []
            if phase.name in ("step", "evaluation"):
                found += _precision_problems(expected, seen, training=phase.name == "step")
            if phase.name == "step" and expected.overlaps_every_step and len(run.ranks) > 1:
                found += _traffic_problems(expected, seen.collectives, last=phase.iteration == run.steps[-1].iteration)
            if phase.name == "save" and seen.save_completed == expected.asynchronous_save:
                found.append("training waited for it" if seen.save_completed else "training went on before it was done")
            yield from (Problem(index, what) for what in found)
        if not expected.overlaps_every_step:
            whole_run = [collective for seen in audit.phases for collective in seen.collectives]
            yield from (
                Problem(0, f"in the run, {what}") for what in _traffic_problems(expected, whole_run, last=False)
            )

    claim = "quantization, padding, overlap and asynchronous saves ran as the flags asked"
    return on_each_audit(run, problems, claim if expected.row_multiple else "")
