"""`reftrain explain` for the reference trainer: its ledger, and a trace or a replay."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.progress import track

from reftrain.config.arms import FOUR_ARMS
from reftrain.config.flags import left_out
from reftrain.config.launch_files.command import Launch
from reftrain.config.resolve import resolve, trainer_flags
from reftrain.config.spec import Spec
from reftrain.record.explanation import NO_FP8, NOT_SHARDED, Explanation, Footprint
from reftrain.record.model import Record, in_mib
from reftrain.subjects.megatron.job.launch import ranks_of
from reftrain.subjects.reference import ledger

# Where the job's files are does not matter here, and the script's paths may not be known.
_NO_FILES = "--without save --without load --without tensorboard-dir --mock-data"
_EMULATED = "MXFP8 products are emulated: the peak includes their dequantized operands."
_NATIVE = "MXFP8 products are native: the peak includes Transformer Engine's workspaces."


def explain_reference(launch: Launch, arguments: Sequence[str], *, replayed: bool) -> Explanation:
    given, notes = trainer_flags(launch.flags, arguments), left_out(arguments) + launch.notes
    ranks, overrides = ranks_of(given, launch), _NO_FILES.split()
    if given.get("global-batch-size", 0) % (step := ranks * given.need("micro-batch-size")):
        overrides += ["--global-batch-size", str(step)]
        notes.append(f"--global-batch-size does not divide among {ranks:,} ranks, so each gets one microbatch.")
    spec = resolve(trainer_flags(launch.flags, [*arguments, *overrides]), ranks)
    can_gather, rank = given.on("use-distributed-optimizer"), ledger.fullest_rank(spec)
    specs = {name: (with_gather(spec, arm.gathers and can_gather), arm.resumed) for name, arm in FOUR_ARMS.items()}
    distinct = list(dict.fromkeys(specs.values()))
    if replayed:
        from reftrain.subjects.reference.dry_run import replay

        runs = replay(distinct, rank)
    else:
        from reftrain.subjects.reference.dry_run import trace

        runs = (trace(arm_spec, rank, resumed=resumed) for arm_spec, resumed in distinct)
    console = Console(stderr=True)
    shown = track(runs, "traces", len(distinct), console=console, transient=True, disable=not console.is_terminal)
    records = dict(zip(distinct, shown, strict=True))

    arms = {name: _reference_arm(arm[0], rank, records[arm]) for name, arm in specs.items()}
    facts = records[distinct[0]].environment
    how = "traced without values, with balanced routing"
    if replayed:
        how = f"measured on {facts['device']}, as {facts['memory']}, with stand-in peers"
    figures, verdict = {"resident_bytes": "predicted", "load_peak_bytes": how, "peak_bytes": how}, NO_FP8
    if spec.precision.fp8:
        verdict = _reference_verdict(arms) if can_gather else NOT_SHARDED
        notes.append(_NATIVE if facts["mxfp8"] == "native" else _EMULATED)
    return Explanation("reftrain", ranks, figures, arms, verdict, notes)


def with_gather(spec: Spec, on: bool) -> Spec:
    """A job that already gathers keeps its way of doing so. One without FP8 has nothing to turn on."""
    precision = spec.precision
    if on and (precision.gather != "off" or not precision.fp8):
        return spec
    return replace(spec, precision=replace(precision, gather="on" if on else "off"))


def _reference_arm(spec: Spec, rank: int, record: Record) -> Footprint:
    def terms(after_forward: bool) -> dict[str, int]:
        names = {"weights": f"{spec.precision.dtype} weights", "mxfp8": "MXFP8 weights"}
        resting = ledger.resting_bytes(spec, rank, after_forward=after_forward)
        return {names.get(owner, owner): size for owner, size in resting.items()}

    phases, loading = record.ranks[0].phases, None
    for phase in phases:
        if phase.name == "load":
            loading = terms(after_forward=False)
            loading["load: temporaries"] = phase.peak_bytes - sum(loading.values())
    return Footprint(rank, terms(after_forward=True), loading, phases)


def _reference_verdict(arms: dict[str, Footprint]) -> str:
    peaks = {name: arm.peak_bytes or 0 for name, arm in arms.items()}
    saved = min(peaks[f"{start}-off"] - peaks[f"{start}-on"] for start in ("scratch", "resume"))
    at_rest = arms["scratch-off"].resident_bytes - arms["scratch-on"].resident_bytes
    if saved <= 0:
        return (
            f"Gather does not pay: it saves {in_mib(at_rest)} a rank at rest, but the peak rises by {in_mib(-saved)}."
        )
    return (
        f"Gather pays: with no bf16 copy of the quantized weights, a rank holds {in_mib(at_rest)} less at rest and "
        f"peaks at least {in_mib(saved)} ({saved / peaks['scratch-off']:.1%}) lower, from scratch and resumed."
    )
