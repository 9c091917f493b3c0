"""`reftrain explain` for Megatron, by formula: of a launch file, or of a run that already happened."""

from collections.abc import Sequence
from dataclasses import replace

from reftrain.config.arms import FOUR_ARMS
from reftrain.config.flags import left_out
from reftrain.config.launch_files.command import Launch
from reftrain.errors import InputError
from reftrain.record.explanation import NO_FP8, NOT_SHARDED, Explanation, Footprint
from reftrain.record.model import Record, in_mib
from reftrain.subjects.megatron.estimate import formulas
from reftrain.subjects.megatron.estimate.spec import MegatronSpec, memory_flags, resolve_megatron
from reftrain.subjects.megatron.job.launch import is_fine_tuning, ranks_of
from reftrain.subjects.megatron.logs.arguments import Arguments
from reftrain.subjects.megatron.releases.known import RELEASES, Release, release_of_dump, tells_its_release

_TRACE_IT = "What the formulas cannot answer, --megatron SOURCE can: it traces Megatron itself, activations included."
LOAD_FIX = "To keep the load near the bytes at rest: torchrun ... -m reftrain.load_fix pretrain_gpt.py FLAGS..."


def _launch_of(run: Record) -> Launch:
    if run.subject != "megatron" or not run.spec:
        raise InputError("there are no Megatron arguments to go by")
    arguments = Arguments(run.spec)
    if arguments.count("padded_vocab_size"):  # what the model really had, whichever tokenizer gave it
        arguments["vocab_size"] = "None"
    return arguments.as_launch()


def _spec_of(run: Record) -> MegatronSpec:
    launch = _launch_of(run)
    flags, _ = memory_flags(launch)
    return resolve_megatron(flags, release_of_dump(run.spec), ranks_of(flags, launch))


def explain_run(run: Record) -> Explanation | None:
    """None where the formulas have nothing to say."""
    try:
        return _explain(_launch_of(run), [], release_of_dump(run.spec), fixed=has_load_fix(run))
    except InputError:
        return None


def has_load_fix(run: Record) -> bool:
    return run.labels.get("load_fix") == "True" or bool(run.logged and run.logged.load_fix)


def predicted_savings(run: Record) -> dict[int | None, int]:
    """What gather should save on each rank with figures. Raises InputError if the formulas cannot say."""
    spec = _spec_of(run)
    return {rank: formulas.gather_saving(spec, rank) for rank in {peaks.rank for peaks in run.peaks}}


def predicted_load(run: Record) -> list[str]:
    """A sentence on what a resumed run's load holds, if the formulas know."""
    try:
        spec = _spec_of(run)
    except InputError:
        return []
    loading = formulas.predict(spec, gather=run.spec.get("fp8_param_gather") == "True").loading
    return [f"By formula, the load holds {_load_terms(loading)}."] if _load_terms(loading) else []


def _load_terms(loading: formulas.Terms | None) -> str:
    terms = {name.removeprefix("load: "): size for name, size in (loading or {}).items() if name.startswith("load: ")}
    *others, last = [f"{in_mib(size)} of {name}" for name, size in terms.items() if size] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def explain_megatron(launch: Launch, arguments: Sequence[str], release: Release) -> Explanation:
    """A log is explained as its own release, whichever --trainer names."""
    if launch.is_from_a_log and tells_its_release(launch.arguments):
        release = release_of_dump(launch.arguments)
    try:
        return _explain(launch, arguments, release, fixed=launch.applies_load_fix)
    except InputError as error:
        raise InputError(f"{error}\n{_TRACE_IT}") from error


def _explain(launch: Launch, arguments: Sequence[str], release: Release, *, fixed: bool) -> Explanation:
    flags, caveats = memory_flags(launch, arguments)
    spec = resolve_megatron(flags, release, ranks_of(flags, launch))
    if spec.positions and not flags.has("max-position-embeddings"):
        caveats.append("--max-position-embeddings is not given, so it is taken to be --seq-length.")
    fine_tunes = is_fine_tuning(flags)
    start = "a fine-tune" if fine_tunes else "resume"
    if fixed:
        spec = replace(spec, unknown_load="with the load fix, which keeps it near the bytes at rest")
    predictions = {gather: formulas.predict(spec, gather) for gather in (False, True)}
    arms = {}
    for name, arm in FOUR_ARMS.items():
        predicted = predictions[arm.gathers]
        loading = predicted.loading if arm.resumed else None
        arms[name] = Footprint(predicted.rank, predicted.resting, loading, library_bytes=predicted.dummy_gradients)
    off, on = arms["resume-off"], arms["resume-on"]
    figures, notes = (
        {"resident_bytes": "predicted"},
        ["Activations and cuBLAS's workspaces are not included: --megatron SOURCE traces those."],
    )
    if on.load_peak_bytes is None:
        notes.append(f"The load's peak is not predicted {spec.unknown_load}.")
    else:
        figures["load_peak_bytes"] = "predicted"
        if (room := on.load_peak_bytes - on.resident_bytes) > 0:
            notes.append(f"With gather, the load sets the run's peak unless they take more than {in_mib(room)}.")
    if _load_terms(on.loading):
        whose = "With gather, the" if formulas.can_gather(spec) else "The"
        notes.append(f"{whose} load holds {_load_terms(on.loading)}.")
    if launch.is_from_a_log and release_of_dump(launch.arguments).name == release.name:
        last = ", or is newer than any that this reftrain knows" if release.name == RELEASES[-1].name else ""
        notes.insert(0, f"By its arguments, this Megatron is nearest to {release.name}{last}.")
    if not formulas.can_gather(spec):
        verdict = NOT_SHARDED if spec.recipe else NO_FP8
    else:
        verdict = _at_rest(off, on, predictions[True].quantized_elements) + _on_a_load(off, on, start)
        if spec.recipe == "mxfp8":
            notes.append("Gather includes --reuse-grad-buf-for-mxfp8-param-ag, which Megatron needs for MXFP8.")
    notes = left_out(arguments) + launch.notes + notes + caveats
    advice = None if fixed else LOAD_FIX
    return Explanation(
        f"megatron-{release.name}", spec.ranks, figures, arms, verdict, notes, advice, fine_tunes=fine_tunes
    )


def _at_rest(off: Footprint, on: Footprint, quantized: int) -> str:
    saved = off.resident_bytes - on.resident_bytes
    clause = f"At rest, gather {'saves' if saved > 0 else 'costs'} {in_mib(abs(saved))} a rank: it drops "
    clause += f"{in_mib(2 * quantized)} of bf16 weights"
    if (dropped := off.resident["FP8 weights"] - on.resident["FP8 weights"]) > 0:
        clause += f" and, between steps, {in_mib(dropped)} of FP8 weights in their second orientation"
    if twice := on.resident["bf16 weights, a second time"]:
        clause += f", but holds {in_mib(twice)} of unquantized weights twice"
    return clause


def _on_a_load(off: Footprint, on: Footprint, start: str) -> str:
    if on.loading is None:
        return "."
    if (cost := sum(on.highest().values()) - sum(off.highest().values())) <= 0:
        return f"; on {start} it still pays, because the load stays below what gather off holds anyway."
    if on.resident_bytes >= sum(on.loading.values()):
        return f"; on {start} nothing changes, because the load stays below that."
    if not on.loading["load: FP8 weights dequantized"]:
        return (
            f"; on {start} it peaks {in_mib(cost)} higher, because without gather the FP8 weights come after the load."
        )
    return (
        f"; on {start} it does not pay, and peaks {in_mib(cost)} higher, "
        "because loading also holds a dequantized copy of every FP8 weight."
    )
