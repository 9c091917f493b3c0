"""Compares traced peaks with those in the golden files of Megatron's own functional tests.

    python -m benchmarks.traced_goldens MEGATRON_CHECKOUT [PATTERN...]

Takes every GPT, MoE and hybrid training test that has `mem-max-allocated-bytes` from an H100 or a GB200. That is the
last rank's, so the last pipeline stage is traced, from scratch. Its save counts if the test saves before its last step.
No flag is changed, except that a tokenizer which is not in the checkout is given its size.
"""

import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.common import (
    fetch,
    golden_bytes,
    golden_files,
    is_training_test,
    parser_for,
    print_table,
    ranks_of_test,
    run_traces,
)
from reftrain.errors import InputError
from reftrain.record.model import mib
from reftrain.subjects.megatron.fit.job import TracedJob, read_job
from reftrain.subjects.megatron.fit.traces import Outcome
from reftrain.subjects.megatron.job.launch import read_launch

# The tests' own models: Mistral NeMo's tokenizer, and Nemotron's or Mixtral's by the file's name.
VOCABULARIES = {"tiktoken|tekken|TikTok": 131_072, "nemotron": 256_000, "mixtral": 32_000}


@dataclass(frozen=True)
class Golden:
    case: Path
    ranks: int
    peak_bytes: int
    last_step: int


def goldens(checkout: Path, gpu: str, patterns: list[str]) -> Iterator[Golden]:
    for file in golden_files(checkout, gpu, ("gpt", "moe", "hybrid")):
        if not is_training_test(file.with_name("model_config.yaml")):
            continue
        peaks = golden_bytes(file, "mem-max-allocated-bytes")
        if peaks and any(fnmatch(f"{file.parent.name} {gpu}", pattern) for pattern in patterns):
            yield Golden(file.parent, ranks_of_test(checkout, file.parent.name, gpu), max(peaks.values()), max(peaks))


def arguments_for(golden: Golden) -> list[str]:
    config = (golden.case / "model_config.yaml").read_text()
    tokenizer = "".join(re.findall(r"--tokenizer-(?:type|model):.*", config))
    sizes = [str(size) for pattern, size in VOCABULARIES.items() if re.search(pattern, tokenizer)]
    given = ["--vocab-size", sizes[0]] if sizes and "--vocab-size" not in config else []
    return given if "GPUS_PER_NODE" in config else ["--ranks", str(golden.ranks), *given]


def traced_peak(job: TracedJob, outcome: Outcome, last_step: int) -> int | str:
    if outcome.unrecognized:
        return f"Megatron does not know {outcome.unrecognized}"
    if outcome.failure or not outcome.footprint:
        return str(outcome.failure)
    saves = job.given.has("save") and int(job.given.get("save-interval", last_step)) < last_step
    happens = {"save": saves, "evaluation": int(job.given.value("eval-interval")) < last_step}
    phases = [phase for phase in outcome.footprint.phases if phase.iteration <= last_step]
    return max(phase.peak_bytes for phase in phases if happens.get(phase.name, True))


def trace_all(checkout: Path, gpu: str, cases: list[Golden]) -> dict[Golden, int | str]:
    """Each case's peak, or why it has none."""
    megatron = fetch(checkout)
    peaks: dict[Golden, int | str] = {}
    jobs = {}
    for golden in cases:
        try:
            job = read_job(read_launch(golden.case / "model_config.yaml", {}), arguments_for(golden), megatron)
        except InputError as error:
            peaks[golden] = str(error)
            continue
        if job.missing:
            peaks[golden] = job.what_to_give()
        else:
            jobs[golden] = job
    traces = [job.trace(golden.case.name, job.stages - 1, gathers=job.gathers) for golden, job in jobs.items()]
    outcomes = run_traces(megatron, gpu, traces, optimizer="muon")
    for (golden, job), outcome in zip(jobs.items(), outcomes, strict=True):
        peaks[golden] = traced_peak(job, outcome, golden.last_step)
    return peaks


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("checkout", type=Path, metavar="MEGATRON_CHECKOUT")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    options = parser.parse_args()
    checkout, patterns = options.checkout.resolve(), options.patterns
    rows, errors, unanswered = [["Case", "GPU", "Traced MiB", "Golden MiB", "Error"]], [], []
    for gpu in ("h100", "gb200"):
        for golden, peak in trace_all(checkout, gpu, list(goldens(checkout, gpu, patterns))).items():
            if isinstance(peak, str):
                unanswered.append(f"{golden.case.name} ({gpu}): {peak}")
                continue
            errors.append(peak / golden.peak_bytes - 1)
            rows.append([golden.case.name, gpu, mib(peak, 0), mib(golden.peak_bytes, 0), f"{errors[-1]:+.1%}"])
    print_table(rows, labels=2)
    print("", *unanswered, sep="\n")
    if not errors:
        sys.exit("no case was answered")
    total, sizes = len(errors) + len(unanswered), sorted(map(abs, errors))
    print(f"\nAnswered: {len(errors)} of {total} ({len(errors) / total:.0%})")
    print(f"Median error: {statistics.median(errors):+.1%}, and {statistics.median(sizes):.1%} without its sign")
    for bound in (0.03, 0.1):
        within = sum(size <= bound for size in sizes)
        print(f"Within {bound:.0%}: {within} ({within / len(sizes):.0%})")


if __name__ == "__main__":
    main()
