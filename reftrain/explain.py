"""`reftrain explain`: the ledger, and for our own trainer a trace or a replay, as one explanation."""

from collections.abc import Sequence

from reftrain.config import megatron as megatron_flags
from reftrain.config.flags import Flags
from reftrain.config.launch import Launch
from reftrain.config.megatron import Version, resolve_megatron
from reftrain.config.resolve import resolve
from reftrain.config.spec import Spec
from reftrain.ledger import megatron, reference
from reftrain.ledger.explanation import ARMS, Arm, Explanation
from reftrain.record import Record
from reftrain.standin.arms import with_gather

# Where the job's files are does not matter here, and the script's paths may not be known.
_NO_FILES = "--without save --without load --without tensorboard-dir --mock-data"
_NO_FP8 = "Gather has nothing to save: the job does not use FP8."


def _mib(size: float) -> str:
    return f"{abs(size) / 2**20:,.{0 if abs(size) >= 10 * 2**20 else 2}f} MiB"


def _ranks(flags: Flags, launch: Launch) -> int:
    """The whole job's, over all its nodes."""
    if not (ranks := flags.get("ranks")):
        per_node = launch.count("nproc-per-node")
        ranks = per_node * (launch.count("nnodes") or 1) if per_node else flags.need("ranks", "the script does not say")
    return int(ranks)


def explain_megatron(launch: Launch, arguments: Sequence[str], version: Version) -> Explanation:
    flags = Flags(launch.flags, arguments, megatron_flags.KINDS, megatron_flags.REFUSAL)
    spec = resolve_megatron(flags, version, _ranks(flags, launch))
    predictions = {gather: megatron.predict(spec, gather) for gather in (False, True)}
    arms = {
        name: Arm(
            predictions[gather].rank, predictions[gather].resting, predictions[gather].loading if resumed else None
        )
        for name, (resumed, gather) in ARMS.items()
    }
    off, on = arms["resume-off"], arms["resume-on"]
    notes = ["Activations and the libraries' workspaces are not included."]
    if on.loading is None:
        notes.append("The load's peak is not predicted under tensor or pipeline parallelism.")
    if spec.recipe == "mxfp8":
        notes.append("Gather includes --reuse-grad-buf-for-mxfp8-param-ag, without which Megatron cannot gather MXFP8.")
    if not megatron.can_gather(spec):
        verdict = "Gather cannot be turned on: it needs --use-distributed-optimizer." if spec.recipe else _NO_FP8
    else:
        verdict = _megatron_verdict(off, on, predictions[True].quantized_elements)
    figures = dict.fromkeys(("resident_bytes", "load_peak_bytes"), "predicted")
    return Explanation(f"megatron-{version}", spec.ranks, figures, arms, verdict, launch.notes + notes)


def _megatron_verdict(off: Arm, on: Arm, quantized: int) -> str:
    saved, twice = off.resident_bytes - on.resident_bytes, on.resident["bf16 weights, a second time"]
    sentence = f"At rest, gather {'saves' if saved > 0 else 'costs'} {_mib(saved)} a rank: it drops "
    sentence += f"{_mib(2 * quantized)} of bf16 weights"
    if (dropped := off.resident["FP8 weights"] - on.resident["FP8 weights"]) > 0:
        sentence += f" and, between steps, {_mib(dropped)} of FP8 weights in their second orientation"
    if twice:
        sentence += f", but holds {_mib(twice)} of unquantized weights twice"
    if on.load_peak_bytes is None or off.load_peak_bytes is None:
        return f"{sentence}."
    cost = on.load_peak_bytes - off.load_peak_bytes
    return (
        f"{sentence}; on resume it does not pay, and raises the load's peak by {_mib(cost)}, "
        "because every FP8 weight is held alongside its dequantized copy."
    )


def explain_reference(launch: Launch, arguments: Sequence[str], *, replayed: bool) -> Explanation:
    flags = Flags(launch.flags, [*arguments, *_NO_FILES.split()])
    spec = resolve(flags, _ranks(flags, launch))
    rank = reference.fullest_rank(spec)
    specs = {name: (with_gather(spec, gather), resumed) for name, (resumed, gather) in ARMS.items()}
    if replayed:
        from reftrain.standin.replay import replay

        records = replay(specs, rank)
        facts = records["scratch-on"].environment
        how = f"measured on {facts['device']}, as {facts['memory']}, with stand-in peers"
    else:
        from reftrain.standin.trace import trace

        records = {name: trace(arm_spec, rank, resumed=resumed) for name, (arm_spec, resumed) in specs.items()}
        how = "traced on fake tensors, with balanced routing"
    arms = {name: _reference_arm(specs[name][0], rank, records[name]) for name in ARMS}
    notes = ["MXFP8 products are emulated: the peak includes their dequantized operands."] if spec.precision.fp8 else []
    figures = {"resident_bytes": "predicted", "load_peak_bytes": how, "peak_bytes": how}
    verdict = _reference_verdict(arms) if spec.precision.fp8 else _NO_FP8
    return Explanation("reftrain", spec.parallel.ranks, figures, arms, verdict, launch.notes + notes)


def _reference_arm(spec: Spec, rank: int, record: Record) -> Arm:
    def terms(after_forward: bool) -> dict[str, int]:
        names = {"weights": f"{spec.precision.dtype} weights", "mxfp8": "MXFP8 weights"}
        ledger = reference.resting_bytes(spec, rank, after_forward=after_forward)
        return {names.get(owner, owner): size for owner, size in ledger.items()}

    phases, loading = record.ranks[0].phases, None
    for phase in phases:
        if phase.name == "load":
            loading = terms(after_forward=False)
            loading["load: temporaries"] = phase.peak_bytes - sum(loading.values())
    return Arm(rank, terms(after_forward=True), loading, phases)


def _reference_verdict(arms: dict[str, Arm]) -> str:
    peaks = {name: arm.peak_bytes or 0 for name, arm in arms.items()}
    saved = min(peaks[f"{start}-off"] - peaks[f"{start}-on"] for start in ("scratch", "resume"))
    at_rest = arms["scratch-off"].resident_bytes - arms["scratch-on"].resident_bytes
    if saved <= 0:
        return f"Gather does not pay: it saves {_mib(at_rest)} a rank at rest, but the peak rises by {_mib(saved)}."
    return (
        f"Gather pays: with no bf16 copy of the quantized weights, a rank holds {_mib(at_rest)} less at rest and peaks "
        f"at least {_mib(saved)} ({saved / peaks['scratch-off']:.1%}) lower, from scratch and resumed."
    )
