"""A run against independent answers: known FP8 vectors, and its plain, unsharded repeat.

The repeat is compared tensor by tensor, because Adam hides a wrong scale from the loss.
"""

import math

from reftrain.checks.verdict import Problem, Problems, Verdict, on_each_audit, rule
from reftrain.config.spec import Spec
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
_CLIPPED_IN_16_BITS = 2**-6  # clipping may round the gradients where they lie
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


def _beyond(phase: int, quantity: str, errors: dict[str, float], tolerance: float, where: str = "") -> Problems:
    beyond = [(error, name) for name, error in errors.items() if not error <= tolerance]
    for error, name in sorted(beyond, reverse=True):
        what = f"the {quantity} of {name}" if name else f"the {quantity}"
        yield Problem(phase, f"{what}{where}: off by {error:.1e}, and {tolerance:g} is allowed", error)


@rule("the learning rate, the gradient norm, clipping and AdamW follow the flags", needs=["update"])
def updates_as_the_flags_ask(run: Record) -> Verdict:
    """The size of a failure is the relative error."""
    tolerances = {quantity: exact for quantity, (exact, _) in TOLERANCES.items()}
    if run.expected.state_bits.get("gradients", 32) < 32:
        tolerances["update"] = _CLIPPED_IN_16_BITS

    def problems(rank: Rank, audit: Audit) -> Problems:
        for index, (phase, seen) in enumerate(zip(rank.phases, audit.phases, strict=True)):
            if phase.name == "step" and not seen.update:
                yield Problem(index, "the oracle did not see the update")
            for quantity, errors in seen.update.items():
                yield from _beyond(index, quantity, errors, tolerances.get(quantity, 0.0))

    return on_each_audit(run, problems)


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
                errors = seen.oracle.get(quantity, {})
                yield from _beyond(index, quantity, errors, TOLERANCES[quantity][rounded], ", over all ranks")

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


# A block's first values (the rest are zero), and the scale and bytes that Transformer Engine makes of them.
QUANTIZED: list[tuple[str, list[float], str]] = [
    ("e4m3", [0.0, -0.0], "00: 00 80"),
    ("e4m3", [1, -1, 0.5], "77: 78 f8 70"),
    ("e4m3", [448, 1], "7f: 7e 38"),
    ("e4m3", [450, 1], "80: 76 30"),
    ("e4m3", [510, 1], "80: 78 30"),
    ("e4m3", [448, 17, 19, -17], "7f: 7e 58 5a d8"),
    ("e4m3", [448, 2**-9, 2**-10, 3 * 2**-10], "7f: 7e 01 00 02"),
    ("e4m3", [1.75 * 2**-119, 2**-127], "00: 7e 38"),
    ("e4m3", [math.inf, 1, 2.0**127], "fe: 7e 00 38"),
    ("e4m3", [math.nan, 448], "7f: 7f 7e"),
    ("e5m2", [57600, 1], "80: 77 38"),
]
# What an element of 1.0 is worth under each scale byte.
DEQUANTIZED = {0: 2.0**-127, 1: 2.0**-126, 127: 1.0, 254: 2.0**127, 255: math.nan}
ORIENTATIONS = ("rowwise", "columnwise")


def quantizing(way: str, element: str, values: list[float]) -> str:
    """The name under which a record has what a run made of a known vector."""
    return f"quantizing {values} to {element}, {way},"


def dequantizing(way: str, scale: int) -> str:
    return f"dequantizing 1.0 at scale byte {scale}, {way},"
