"""A run against independent answers: known FP8 vectors, and its plain, unsharded repeat.

The repeat is compared tensor by tensor, because Adam hides a wrong scale from the loss.
"""

from reftrain.checks.verdict import Problem, Problems, Verdict, on_each_audit, rule
from reftrain.config.spec import Spec
from reftrain.record.known_vectors import DEQUANTIZED, ORIENTATIONS, QUANTIZED, dequantizing, quantizing
from reftrain.record.model import Audit, Rank, Record
from reftrain.trainer.model.parameters import parameters

# Relative errors in fp32, and in bf16 or MXFP8. Only what passes through the model depends on the precision.
TOLERANCES = {
    "samples": (0.0, 0.0),
    "routing": (1e-5, 0.05),
    "loss": (1e-5, 5e-3),
    "balance loss": (1e-5, 0.03),
    "gradient": (1e-4, 0.3),
    "gradient's scale": (1e-4, 0.05),  # of matrices, whose rounding errors average out along the true gradient
    "gradient norm": (1e-5, 1e-5),
    "learning rate": (1e-9, 1e-9),
    "update": (1e-5, 1e-5),
}
# How far rounding moves these depends on the model, and their tolerances are known only for the built-in ones.
_OF_THE_DEFAULT_MODEL = ("routing", "loss", "balance loss", "gradient", "gradient's scale")
_IN_AN_EVALUATION = ("samples", "routing", "loss")
_MOST_PARAMETERS, _MOST_WORK, _MOST_SCORES = 10**7, 10**11, 10**8


def too_large_for_oracle(spec: Spec) -> str | None:
    """Every rank holds the whole state in float64, and every expert sees every token."""
    data = spec.data
    count = sum(parameter.rows * parameter.width for parameter in parameters(spec.model))
    scores = spec.model.layers * spec.model.heads * data.micro_batch * data.seq_length**2
    if count > _MOST_PARAMETERS or count * data.global_batch * data.seq_length > _MOST_WORK or scores > _MOST_SCORES:
        return f"too large for the oracle: {count:,} parameters, {data.global_batch} x {data.seq_length} tokens a step"
    return None


@rule("a plain, unsharded run has the same results", needs=["oracle"])
def matches_oracle(run: Record) -> Verdict:
    """The size of a failure is the relative error."""
    rounded = run.expected.rounded
    judged = [quantity for quantity in TOLERANCES if quantity not in run.expected.oracle_leaves_out]
    if rounded and not run.expected.has_oracle_tolerances:
        judged = [quantity for quantity in judged if quantity not in _OF_THE_DEFAULT_MODEL]

    def problems(rank: Rank, audit: Audit) -> Problems:
        for index, (phase, seen) in enumerate(zip(rank.phases, audit.phases, strict=True)):
            if rank.rank != 0 or phase.name not in ("step", "evaluation"):
                continue
            for quantity in judged:
                if phase.name == "evaluation" and quantity not in _IN_AN_EVALUATION:
                    continue
                if quantity not in seen.oracle:
                    yield Problem(index, f"the oracle did not see the {quantity}")
                tolerance = TOLERANCES[quantity][rounded]
                errors = seen.oracle.get(quantity, {})
                beyond = [(error, name) for name, error in errors.items() if not error <= tolerance]
                for error, name in sorted(beyond, reverse=True):
                    what = f"the {quantity} of {name}" if name else f"the {quantity}"
                    how_far = f"off by {error:.1e}, and {tolerance:g} is allowed"
                    yield Problem(index, f"{what}, over all ranks: {how_far}", error)

    return on_each_audit(run, problems, f"a plain, unsharded run has the same {', '.join(judged)}")


@rule("the quantizer and dequantizer give the known vectors, extreme scales included", needs=["codec"])
def gives_known_vectors(run: Record) -> Verdict:
    known: dict[str, str] = {}
    for way in ORIENTATIONS:
        known |= {quantizing(way, element, values): block for element, values, block in QUANTIZED}
        known |= {dequantizing(way, scale): repr(value) for scale, value in DEQUANTIZED.items()}

    def problems(rank: Rank, audit: Audit) -> Problems:
        for trial, expected in known.items():
            found = audit.codec.get(trial, "nothing")
            if found != expected:
                yield Problem(0, f"{trial} gives {found}, not {expected}")

    return on_each_audit(run, problems)
