"""`reftrain explain`."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from tempfile import NamedTemporaryFile

from reftrain.config.launch_files.command import Launch
from reftrain.emulator.gpus import GPUS
from reftrain.errors import InputError, say
from reftrain.record.explanation import Explanation
from reftrain.record.logged import Logged
from reftrain.report.explanation import render, wrapped
from reftrain.report.files import remove_reports, write_explanation
from reftrain.runner.platforms import refuse_where_megatron_cannot_run
from reftrain.subjects.megatron.estimate.explain import explain_megatron
from reftrain.subjects.megatron.job.launch import launch_from_arguments
from reftrain.subjects.megatron.releases.known import release_of

_USAGE = """%(prog)s LAUNCH_FILE [ARGUMENT...] [options] [--ranks N] [--without FLAG] [Megatron flags]
       %(prog)s [options] --nnodes N --nproc_per_node N pretrain_gpt.py Megatron flags
       %(prog)s [options] --ranks N Megatron flags"""
_ONLY_WITH_MEGATRON = (
    "transformer_engine",
    "gpu",
    "gpu_memory",
    "outside",
    "load_fix",
    "imbalance",
    "quick",
    "suggest",
    "report",
)
_MOST_GIB = 4096  # anything more was meant as MiB
_GIVE_MEGATRON = "That is for the reference trainer. To trace Megatron itself, give --megatron a release or a checkout."


def _factor(text: str) -> float:
    if not 1 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a factor of 1 or more")
    return float(text)


def _gibibytes(text: str) -> int:
    try:
        if 0 <= float(text) <= _MOST_GIB:
            return round(float(text) * 2**30)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number of GiB from 0 to {_MOST_GIB:,}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="reftrain explain",
        usage=_USAGE,
        description="Show whether a job fits and where its memory goes, with and without gather, fresh and resumed.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print bytes, as JSON")
    traced = parser.add_argument_group("Trace Megatron itself")
    traced.add_argument("--megatron", metavar="SOURCE", help="a checkout, or a release number such as 0.21.0")
    traced.add_argument(
        "--transformer-engine", metavar="SOURCE", help="(default: the release tested with that Megatron)"
    )
    traced.add_argument("--gpu", type=str.lower, choices=GPUS, help="(default: gb200 for MXFP8 and NVFP4, else h100)")
    traced.add_argument("--gpu-memory", type=_gibibytes, metavar="GIB", help="CUDA's total, if it is not that GPU's")
    traced.add_argument(
        "--outside", type=_gibibytes, metavar="GIB", help="what lies outside torch's allocator (default: a range)"
    )
    traced.add_argument("--quick", action="store_true", help="trace only the job as given")
    traced.add_argument("--suggest", action="store_true", help="trace single changes that would make it fit")
    traced.add_argument("--load-fix", action="store_true", help="trace loads with reftrain.load_fix")
    traced.add_argument("--imbalance", type=_factor, metavar="F", help="a rank's experts get F times their share")
    traced.add_argument("--report", type=Path, metavar="DIR", help="also write HTML and JSON there")
    others = parser.add_argument_group("Or")
    others.add_argument(
        "--trainer",
        choices=["reftrain", "megatron-0.14", "megatron-0.20"],
        help="trace the reference trainer (the default), or estimate Megatron by formula, without activations",
    )
    others.add_argument("--replay", action="store_true", help="run one rank of the reference trainer on this device")
    return parser


def _refuse_mixtures(options: argparse.Namespace) -> None:
    if options.megatron is not None and (options.trainer or options.replay):
        raise InputError("--megatron traces Megatron itself, so it excludes --trainer and --replay")
    values = {f"--{name.replace('_', '-')}": getattr(options, name) for name in _ONLY_WITH_MEGATRON}
    given = [option for option, value in values.items() if value is not None and value is not False]
    if given and options.megatron is None:
        raise InputError(f"{', '.join(given)} can be used only with --megatron SOURCE")
    if options.gpu_memory == 0:
        raise InputError("--gpu-memory must be above 0")
    if options.replay and options.trainer not in (None, "reftrain"):
        raise InputError("--replay runs only the reference trainer")


def _read(arguments: Sequence[str], *, is_traced: bool) -> tuple[Launch, Sequence[str], Logged]:
    """A trace also needs what a log measured. A pipe gives its text only once, so that is copied."""
    is_piped = is_traced and any(os.path.exists(word) and not os.path.isfile(word) for word in arguments[:1])
    with NamedTemporaryFile("w", encoding="utf-8", errors="replace") if is_piped else nullcontext() as copy:
        launch, flags = launch_from_arguments(arguments, os.environ, copy)
        if not (is_traced and launch.is_from_a_log):
            return launch, flags, Logged()
        from reftrain.subjects.megatron.logs.stdout import read_log

        if copy:
            copy.flush()
        return launch, flags, read_log(Path(copy.name if copy else arguments[0])).logged or Logged()


def _traced(options: argparse.Namespace, launch: Launch, flags: Sequence[str], logged: Logged) -> Explanation:
    """The verdict is printed as soon as it is known."""
    from reftrain.subjects.megatron.fit.explain import Question, explain_by_tracing

    def announce(text: str) -> None:
        if options.json:
            say(text.strip())
        else:
            print(*("\n".join(wrapped(line)) for line in text.split("\n")), sep="\n", flush=True)

    asked = {field.name: getattr(options, field.name) for field in fields(Question) if field.name != "logged"}
    return explain_by_tracing(launch, flags, Question(**asked, logged=logged), announce)


def _untraced(options: argparse.Namespace, launch: Launch, flags: Sequence[str]) -> Explanation:
    """The formulas answer sooner than a trace could be imported."""
    if options.trainer in (None, "reftrain"):
        from reftrain.subjects.reference.explain import explain_reference

        try:
            return explain_reference(launch, flags, replayed=options.replay)
        except InputError as error:
            if options.trainer or options.replay:
                raise
            raise InputError(f"{error}\n{_GIVE_MEGATRON}") from error
    return explain_megatron(launch, flags, release_of(options.trainer.removeprefix("megatron-")))


def explain(arguments: Sequence[str]) -> None:
    options, rest = _parser().parse_known_args(arguments)
    _refuse_mixtures(options)
    refuse_where_megatron_cannot_run(options.megatron)
    launch, flags, logged = _read(rest, is_traced=options.megatron is not None)
    if options.report:
        remove_reports(options.report)
    if options.megatron is None:
        explanation = _untraced(options, launch, flags)
        text = render(explanation)
    else:
        explanation = _traced(options, launch, flags, logged)
        text = "\n" + render(explanation).partition("\n\n")[2]  # what follows the headline
    print(json.dumps(explanation.as_json(), indent=1) if options.json else text)
    if options.report:
        write_explanation(explanation, options.report)
