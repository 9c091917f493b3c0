"""Tries a new Megatron or Transformer Engine on the emulator, and prints what reftrain must add for it.

    python -m reftrain.subjects.megatron.trial SOURCE [--transformer-engine SOURCE]

It exits with 0 if there is nothing to add, and otherwise with 1.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.version import Version

from reftrain.errors import InputError, RunError, say
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.fit.job import read_job
from reftrain.subjects.megatron.fit.runs import Tracing
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.logs.arguments import Arguments
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.releases import known
from reftrain.subjects.megatron.releases.sources import (
    Source,
    megatron_source,
    pinned,
    python_path,
    transformer_engine_source,
)
from reftrain.subjects.megatron.suite.scenario import EMULATED_GPUS
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.scenarios import MEGATRON

_DUMPED = "quiet"  # the case whose arguments are read
# Between them, these loads reach every repair of the load fix. The suite's own runs are all MXFP8.
_LOADS = {
    "mxfp8": "--ckpt-fully-parallel-load",
    "blockwise": "--hidden-size 128 --moe-ffn-hidden-size 128",
}


def _dump_of(subject: Megatron) -> Arguments:
    """Empty if Megatron did not get that far. The checks then say why."""
    with suppress(RunError):
        subject[_DUMPED]
    log = subject.runs.root / _DUMPED / "logs/rank0.log"
    return Arguments(read_log(log).spec if log.exists() else {})


def _table_changes(megatron: Source, engine: Source, dump: Arguments, nearest_dump: Arguments) -> Iterator[str]:
    """`nearest_dump` is that of the nearest listed release."""
    nearest = known.release_of(megatron.version)
    if known.series(megatron.version) > known.series(nearest.newest):
        new = sorted(dump.keys() - nearest_dump.keys()) or ["NO NEW ARGUMENT WAS SEEN"]
        needs = {"transformer_engine": engine.version, "resiliency": pinned(megatron, "nvidia-resiliency-ext")}
        changes = [f'{name}="{value}"' for name, value in needs.items() if value not in (None, getattr(nearest, name))]
        if pin := pinned(megatron, "transformer-engine"):
            changes.append(f'pins=("{".".join(pin.split(".")[:2])}",)')
        words = [f'"{megatron.version}"', f'"{new[0]}"', *changes]
        yield f"_add({', '.join(words)})"
        yield f"Its marker may be any argument that later releases will keep: {', '.join(new)}"
    elif Version(megatron.version) > Version(nearest.newest):
        yield f"In the row of {nearest.name}, the newest patch release is now {megatron.version}."
    elif dump and (taken_for := known.release_of_dump(dump).name) != nearest.name:
        yield f"By the markers, its logs are taken for those of {taken_for}, not {nearest.name}."
    if known.newer_than_known(None, engine.version):
        yield f'TRANSFORMER_ENGINES gains "{engine.version}".'


def _misread_arguments(dump: Arguments, nearest_dump: Arguments) -> list[str]:
    """Both runs were given the same flags, so any more that the reader finds in the first come from defaults."""
    if not (dump and nearest_dump):
        return ["They are untried: a run ended before it printed its arguments."]
    ours, theirs = (
        [word for word in arguments.as_launch().flags if word.startswith("--") and "/" not in word]  # paths differ
        for arguments in (dump, nearest_dump)
    )
    return [word for word in ours if word not in theirs]


def _unknown_failures(subject: Megatron, pattern: str) -> Iterator[str]:
    checks = [check for check in subject.all_checks if fnmatchcase(str(check), pattern)]
    if not checks:
        raise InputError(f"--checks {pattern} matches no check")
    broken: dict[str, list[str]] = {}
    for check in checks:
        if subject.why_impossible(check):
            continue
        try:
            verdict = subject.judge(check)
        except RunError as error:
            broken.setdefault(str(error).partition("\n")[0], []).append(str(check))
            continue
        if verdict.outcome in ("failed", "no verdict") and not subject.bugs_behind(check, verdict):
            size = "" if verdict.size is None else f" by {verdict.size:,.10g}"
            yield f"{check}: {verdict.outcome}{size}: {verdict.details[0].splitlines()[0]}"
    yield from (f"{len(names)} checks, such as {names[0]}, have no run: {cause}" for cause, names in broken.items())


def _traced_loads(megatron: Source, engine: Source) -> tuple[list[str], list[str]]:
    """Why traces stopped, and the repairs that the load fix left out."""
    stops, left_out = [], []
    launch = read_launch(MEGATRON, {})
    for recipe, flags in _LOADS.items():
        say(f"tracing a load in {recipe}")
        job = read_job(replace(launch, folder=None), ["--fp8-recipe", recipe, *flags.split()], megatron)
        saver = job.trace("save", 0, gathers=True)
        load = replace(job.trace("load", 0, gathers=True, saver=saver, until="load"), load_fix=True)
        with Tracing(python_path(megatron, engine, say), EMULATED_GPUS[recipe], job.environment) as tracing:
            outcome = tracing.run([saver, load], lambda done, running: None)[-1]
        left_out += outcome.left_out
        if outcome.failure or outcome.unrecognized:
            cause = outcome.failure.message if outcome.failure else f"there is no {', '.join(outcome.unrecognized)}"
            stops.append(f"The {recipe} trace stopped, so the load fix is untried there: {cause}")
    return stops, list(dict.fromkeys(left_out))


def trial(settings: Settings, folder: Path, checks: str) -> dict[str, list[str]]:
    """What to add, by where it goes."""
    megatron = megatron_source(settings.megatron or "", say)
    pin = pinned(megatron, "transformer-engine")
    if known.newer_than_known(megatron.version, None):
        settings = replace(settings, transformer_engine=settings.transformer_engine or pin)
    subject = Megatron(folder / "tried", "cpu", settings)
    engine = transformer_engine_source(settings.transformer_engine, megatron, say)
    print(f"{megatron} with {engine}. It pins {f'Transformer Engine {pin}' if pin else 'none'}.", flush=True)
    say("running the checks")
    failures = list(_unknown_failures(subject, checks))
    dump = nearest_dump = _dump_of(subject)
    nearest = known.release_of(megatron.version)
    if nearest.wheel_trains and settings.megatron != nearest.newest:
        nearest_dump = _dump_of(Megatron(folder / "nearest", "cpu", Settings(megatron=nearest.newest)))
    stops, left_out = _traced_loads(megatron, engine)
    logs = "\n".join([*stops, *(log.read_text(errors="replace") for log in subject.runs.root.glob("*/logs/*.log"))])
    return {
        "The table, in releases/known.py": list(_table_changes(megatron, engine, dump, nearest_dump)),
        "Defaults that the log reader takes for flags": _misread_arguments(dump, nearest_dump),
        "What the emulator refuses": sorted(set(re.findall(r"not emulated: (.*)", logs))),
        "Triton sources that twins were not checked against": sorted(set(re.findall(r"interpreting (.*)", logs))),
        "Failures that releases/bugs.toml does not explain": failures,
        "Fingerprints that load_fix.py lacks": left_out + stops,
    }


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=str(__doc__).partition("\n")[0])
    parser.add_argument("megatron", metavar="SOURCE", help="a checkout, or a release number")
    parser.add_argument(
        "--transformer-engine", metavar="SOURCE", help="(default: a new Megatron's pin, or the table's)"
    )
    parser.add_argument("--checks", default="*", metavar="PATTERN", help="only these, such as 'memory-*'")
    options = parser.parse_args(arguments)
    settings = Settings(megatron=options.megatron, transformer_engine=options.transformer_engine)
    folder = Path(tempfile.mkdtemp(prefix="reftrain-trial-"))
    try:
        additions = trial(settings, folder, options.checks)
    except InputError as error:
        parser.error(str(error))
    for place, lines in additions.items():
        print(f"\n{place}:", *(lines or ["nothing"]), sep="\n  ")
    print(f"\nThe runs' logs and records are in {folder}")
    return int(any(additions.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
