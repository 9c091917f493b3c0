"""What the model read, and what its gradients were added to."""

from dataclasses import replace

from reftrain.checks.verdict import Problem, Problems, Verdict, off_by, on_each_audit, rule
from reftrain.record.model import Audit, Rank, Record

_CLEAN_GRADIENTS = "nothing from before a step ends up in its gradients"
_CLEAN_COLLECTIVES = {
    "waits": "every reduction and gather is awaited",
    "writes": "nothing writes to the buffer of a collective in flight",
}


@rule(
    "whenever weights are read, their bytes in both orientations equal a fresh quantization of the masters",
    needs=["reads"],
)
def weights_are_current(run: Record) -> Verdict:
    """The size of a failure is the relative error."""
    notes = []

    def problems(rank: Rank, audit: Audit) -> Problems:
        names = run.expected.parameters or audit.parameters
        for index, (phase, seen) in enumerate(zip(rank.phases, audit.phases, strict=True)):
            for tensor, error in seen.stale.items():
                source = "rank 0's" if "expert_bias" in tensor else "what the masters give"
                yield Problem(index, f"{tensor} differs from {source} {off_by(error)}", error)
            if seen.reencoded:
                more = f"; so do {len(seen.reencoded) - 1} more" if seen.reencoded[1:] else ""
                what = f"{seen.reencoded[0]} has the right values in other bytes{more}"
                if run.expected.quantizes_only_masters:
                    yield Problem(index, what, 0.0)
                notes.append(f"note: rank {rank.rank}, {rank.moment(index)}: {what}")
            unread = [name for name in names if name not in seen.read_plain + seen.read_mxfp8]
            if phase.name in ("step", "evaluation") and (unread or not names):
                yield Problem(index, f"the model never asked for {unread[0] if unread else 'a weight'}")

    verdict = on_each_audit(run, problems)
    if verdict.passed and notes:
        return replace(verdict, claim="whenever weights are read, they have the masters' values", details=notes)
    return verdict


@rule("; ".join([_CLEAN_GRADIENTS, *_CLEAN_COLLECTIVES.values()]), needs=["gradients"])
def buffers_are_clean(run: Record) -> Verdict:
    """The size of a failure is the largest magnitude that a gradient held."""

    def problems(rank: Rank, audit: Audit) -> Problems:
        names = run.expected.parameters or audit.parameters
        for index, (phase, seen) in enumerate(zip(rank.phases, audit.phases, strict=True)):
            if phase.name == "step" and not seen.first_gradients:
                yield Problem(index, "no parameter got a gradient")
            for name in names if seen.first_gradients else ():
                largest = seen.first_gradients.get(name)
                if largest is None:
                    yield Problem(index, f"{name} got no gradient")
                elif largest != 0:
                    what = f"the gradient of {name} held values up to {largest:.3g} from before the step"
                    yield Problem(index, what, largest)
            for collective in seen.collectives:
                started = f"a {collective.dtype} {collective.kind} that it started"
                if not collective.awaited:
                    yield Problem(index, f"{started} was never awaited")
                elif collective.disturbed:
                    yield Problem(index, f"the buffer of {started} was written while in flight")

    verdict = on_each_audit(run, problems)
    if not verdict.passed:
        return verdict
    claims, notes = [_CLEAN_GRADIENTS], []
    for sight, claim in _CLEAN_COLLECTIVES.items():
        if all(rank.audit and sight in rank.audit.watched for rank in run.ranks):
            claims.append(claim)
        else:
            notes.append(f"not measured: whether {claim}")
    return Verdict("passed", notes, "; ".join(claims))
