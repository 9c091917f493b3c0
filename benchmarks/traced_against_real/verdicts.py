"""Verdicts, reserved peaks and budgets, written down first and then put to an H100."""

import json
import math
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.common import fetch, job_of, print_table, run_traces
from benchmarks.plain_megatron.runs import run_plainly
from benchmarks.traced_against_real.jobs import IN_A_BUDGET, NEAR_THE_LIMIT
from reftrain.config.flags import Flags, without
from reftrain.emulator.gpus import GPUS
from reftrain.errors import RunError
from reftrain.record.explanation import total
from reftrain.record.model import in_mib, mib
from reftrain.runner.leases import visible_gpus
from reftrain.subjects.megatron.fit.allocator import least_budget
from reftrain.subjects.megatron.fit.job import TracedJob
from reftrain.subjects.megatron.fit.outside import Machine
from reftrain.subjects.megatron.fit.verdict import JobFit, RankFit

RELEASE = "0.21.0"
STEPS = 8  # reserved memory has been seen to grow in the fifth
BUDGETS = {"more": 1.03, "less": 0.97}
RUNS, FAILS, BROKE = "runs", "out of memory", "broke"
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|Failed to CUDA calloc")


def _job(name: str, **exported: str) -> TracedJob:
    job = job_of([*(NEAR_THE_LIMIT | IN_A_BUDGET)[name].split(), "--eval-iters", "0"], fetch(RELEASE))
    exported["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{name.endswith('expandable')}"
    return replace(job, launch=replace(job.launch, exported=exported))


def predict(file: Path, engine: str) -> None:
    if file.exists():
        raise SystemExit(f"{file} exists, and may hold runs that were made after their predictions")
    jobs = {name: _job(name) for name in NEAR_THE_LIMIT | IN_A_BUDGET}
    traces = [job.trace(name, 0, gathers=job.gathers) for name, job in jobs.items()]
    predicted = {}
    for (name, job), outcome in zip(
        jobs.items(), run_traces(fetch(RELEASE), "h100", traces, engine=engine), strict=True
    ):
        if outcome.footprint is None:
            raise RunError(f"{name} has no trace: {outcome.failure or outcome.unrecognized}")
        rank = RankFit(job, Machine(GPUS["h100"]), outcome.footprint, 0)
        predicted[name] = {
            "fit": JobFit([rank]).fit,
            "peak_bytes": rank.peak.peak_bytes,
            "reserved_bytes": rank.with_reserved().reserved_bytes,
            "outside_bytes": total(rank.outside.values()),
            "of_the_limit": 2 * rank.need / sum(rank.budget),
            "budget_bytes": least_budget(rank.history, as_fraction=True),
        }
    file.write_text(json.dumps({"transformer_engine": engine, "predicted": predicted, "runs": {}}, indent=1))
    judge(file)


def _run(name: str, **exported: str) -> dict[str, Any]:
    job = _job(name, **exported)
    flags = Flags(job.words, [*without("save", "save-interval"), "--train-iters", str(STEPS)]).words()
    with tempfile.TemporaryDirectory() as folder:
        try:
            (steps,) = run_plainly(job.megatron, job, flags, Path(folder))
        except RunError as error:
            print(f"{name}: {error}", flush=True)
            return {"ending": FAILS if _OUT_OF_MEMORY.search(str(error)) else BROKE, "error": str(error)}
    figures = {key: max(step[key] for step in steps) for key in ("peak_bytes", "reserved_bytes", "outside_bytes")}
    return {"ending": RUNS if len(steps) == STEPS else BROKE, **figures}


def _require_the_machine(engine: str) -> None:
    """A run elsewhere would be stored as if it tested the predictions."""
    if not (installed := metadata.version("transformer_engine")).startswith(engine):
        raise SystemExit(f"predict with --transformer-engine {installed}, which this machine has")
    sizes = [gpu.memory_bytes for gpu in visible_gpus()]
    if not (sizes and math.isclose(sizes[0], GPUS["h100"].total_memory, rel_tol=0.005)):
        raise SystemExit(f"the predictions are for a GPU of {in_mib(GPUS['h100'].total_memory)}, and this has none")


def run(file: Path, minutes: float) -> None:
    """It goes on where an earlier call stopped, and tries again what broke. Small jobs run side by side."""
    stored, start = json.loads(file.read_text()), time.monotonic()
    _require_the_machine(stored["transformer_engine"])
    endings: list[str] = []
    batches: list[dict[str, tuple[str, dict[str, str]]]] = [{name: (name, {})} for name in NEAR_THE_LIMIT]
    for side, factor in BUDGETS.items():
        budgets = {name: round(factor * stored["predicted"][name]["budget_bytes"]) for name in IN_A_BUDGET}
        batches.append({f"{name}, {side}": (name, {"BUDGET_BYTES": str(size)}) for name, size in budgets.items()})
    batches = [{title: each for title, each in batch.items() if not _ending(stored, title)} for batch in batches]
    for batch in sorted(filter(None, batches), key=lambda batch: next(iter(batch)) in stored["runs"]):
        if time.monotonic() - start > 60 * minutes:
            print("Time is up. Call this again for the other jobs.")
            break
        with ThreadPoolExecutor(len(batch)) as pool:
            started = {title: pool.submit(_run, name, **exported) for title, (name, exported) in batch.items()}
        stored["runs"] |= {title: future.result() for title, future in started.items()}
        file.write_text(json.dumps(stored, indent=1))
        endings += [stored["runs"][title]["ending"] for title in batch]
        print(f"{time.monotonic() - start:.0f} s: {'; '.join(batch)}: {'; '.join(endings[-len(batch) :])}", flush=True)
        if endings == [BROKE, BROKE]:
            raise SystemExit("The first two jobs broke, so the others would too. Call this again to try them anyway.")


def _ending(stored: dict[str, Any], title: str) -> str | None:
    ending = stored["runs"].get(title, {}).get("ending")
    return ending if ending in (RUNS, FAILS) else None


def _judge_verdicts(stored: dict[str, Any]) -> None:
    rows = [["Job", "Verdict", "Run", "Of the limit", "Peak MiB", "Reserved", "Measured", "Outside", "Measured"]]
    pairs, errors = [], []
    for name in NEAR_THE_LIMIT:
        predicted, real = stored["predicted"][name], stored["runs"].get(name, {})
        pairs.append((predicted["fit"], _ending(stored, name)))
        if _ending(stored, name) == RUNS:
            errors.append(abs(predicted["reserved_bytes"] / real["reserved_bytes"] - 1))
        sizes = (predicted["peak_bytes"], predicted["reserved_bytes"], real.get("reserved_bytes"))
        outside = " to ".join(mib(end, 0) for end in predicted["outside_bytes"])
        row = [name, predicted["fit"], real.get("ending", "not run"), f"{predicted['of_the_limit']:.1%}"]
        rows.append([*row, *(mib(size, 0) for size in sizes), outside, mib(real.get("outside_bytes"), 0)])
    print_table(rows, labels=3)
    verdicts = [fit for fit, _ in pairs]
    near = sum(abs(stored["predicted"][name]["of_the_limit"] - 1) <= 0.1 for name in NEAR_THE_LIMIT)
    print(f"Within 10% of the limit: {near}. Tight: {verdicts.count('tight')}. Unknown: {verdicts.count('unknown')}.")
    if ended := sum(ending is not None for _, ending in pairs):
        print(f"Of {ended} that were run, {pairs.count(('fits', FAILS))} fit and failed,", end=" ")
        print(f"and {pairs.count(('does not fit', RUNS))} did not fit and ran.")
        print(f"Reserved peaks within 5%: {sum(error <= 0.05 for error in errors)} of {len(errors)}")


def judge(file: Path) -> None:
    stored = json.loads(file.read_text())
    _judge_verdicts(stored)
    rows = [["Job", "In 3% more", "In 3% less", "Budget MiB"]]
    for name in IN_A_BUDGET:
        endings = (stored["runs"].get(f"{name}, {side}", {}).get("ending", "not run") for side in BUDGETS)
        rows.append([name, *endings, mib(stored["predicted"][name]["budget_bytes"], 0)])
    print_table(rows, labels=3)
    print(f"Ran in more and failed in less: {sum(row[1:3] == [RUNS, FAILS] for row in rows)} of {len(IN_A_BUDGET)}")
