"""What the job's own log measured, beside what was traced."""

from reftrain.record.logged import Logged, OutOfMemory, Peaks
from reftrain.record.model import in_mib
from reftrain.subjects.megatron.fit.verdict import JobFit


def _on_the_error(error: OutOfMemory, run: str) -> str:
    figures = {
        "torch asked for {}": error.wanted,
        "on a GPU of {}": error.capacity,
        "with {} allocated": error.allocated,
        "{} reserved": error.reserved,
        "and {} outside its allocator": error.outside,
    }
    said = ", ".join(words.format(in_mib(size)) for words, size in figures.items() if size is not None)
    return f"{run} ran out of memory{said and ': '}{said}."


def _on_the_peak(peaks: Peaks, logged: Logged, found: JobFit, run: str) -> str:
    reserved = f", and reserved {in_mib(peaks.reserved_bytes)}" if peaks.reserved_bytes else ""
    moment = peaks.moment(peaks.values.last_step)
    sentence = f"{run} had peaked at {in_mib(peaks.values.last_value)}{reserved} on {peaks.rank_name} {moment}."
    alike = [rank for rank in found.ranks if rank.is_resumed == bool(logged.resumed)]
    if not alike or found.ranks[0].job.given.has("use-tp-pp-dp-mapping"):
        return sentence
    job = alike[0].job
    stage = job.stages - 1 if peaks.rank is None else peaks.rank * job.stages // job.ranks
    rank = next((rank for rank in alike if rank.stage == stage), None)
    if not rank:
        return sentence
    is_first_step = peaks.values.last_step == (logged.loaded_step or 0) + 1 and not peaks.after_save
    phases = rank.traced.phases
    first = next(number for number, phase in enumerate(phases) if phase.name == "step")
    traced = max(phase.peak_bytes for phase in phases[: first + 1]) if is_first_step else rank.peak.peak_bytes
    return f"{sentence} The trace has {in_mib(traced)} there."


def on_the_log(logged: Logged, found: JobFit, *, is_as_logged: bool) -> list[str]:
    """A paragraph, if the log has any figure."""
    run = "The log's run" if is_as_logged else "The log's run, which lacked your changes,"
    sentences = [_on_the_error(logged.out_of_memory, run)] if logged.out_of_memory else []
    if highest := max(logged.peaks, key=lambda peaks: peaks.values.last_value, default=None):
        sentences.append(_on_the_peak(highest, logged, found, "It" if sentences else run))
    return [" ".join(sentences)] if sentences else []
