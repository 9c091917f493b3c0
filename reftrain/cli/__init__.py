"""The `reftrain` command."""

import argparse
import os
import shlex
import sys
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path

from reftrain import __version__
from reftrain.config.arms import FOUR_ARMS
from reftrain.config.catalog import Tag, has, tagged
from reftrain.errors import InputError, ReftrainError, RunError, reporting_a_full_disk
from reftrain.runner.platforms import refuse_windows
from reftrain.runner.settings import TIERS, add_options

_TRAIN_HELP = """\
usage: reftrain train [LAUNCH_FILE [ARGUMENT...]] [--ranks N] [--record FILE] [--without FLAG] [Megatron flags]

Train the reference model. LAUNCH_FILE is a Megatron launch script, YAML or log, which is read and never run; flags on
the command line override its flags. Without one, a small built-in model trains on a built-in corpus.

  --ranks N          local ranks to start (default: the script's --nproc_per_node, or the EP size)
  --record FILE      write losses, digests and memory as JSON
  --without FLAG     remove a flag and its value; repeatable
  --device D         auto, cpu or cuda
  --mxfp8-backend B  auto, torch, triton or te

With --save, SIGTERM saves after the current step and stops.
"""


def _train_help() -> str:
    from reftrain.config.resolve import KINDS

    def listing(title: str, names: Sequence[str]) -> str:
        flags = " ".join(f"--{name}" for name in sorted(names))
        lines = textwrap.wrap(flags, 104, break_on_hyphens=False)
        return "\n".join([f"{title}:", *(f"  {line}" for line in lines)])

    implemented = Tag.HONOURED | Tag.REQUIRED | Tag.NEUTRAL
    sections = {
        "Honoured": tagged(Tag.HONOURED),
        "Required in a launch file": tagged(Tag.REQUIRED),
        "Accepted only with the value that reftrain implements": tagged(Tag.NEUTRAL),
        "Accepted, and listed as having no effect": [name for name in KINDS if not has(name, implemented)],
    }
    return "\n".join([_TRAIN_HELP, *(listing(*section) + "\n" for section in sections.items())]) + (
        "\nAny other flag is refused by name."
    )


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Judge runs that already happened. A RUN is a record, a Megatron log, a TensorBoard file, a golden-values "
        "file, or a folder with one run's files."
    )
    parser.epilog = "Exit status: 0 passed, 1 a check failed, 2 bad input, 3 no verdict."
    for name, arm in FOUR_ARMS.items():
        start = "resumed" if arm.resumed else "from scratch"
        meaning = f"{start}, {'with' if arm.gathers else 'without'} --fp8-param-gather"
        parser.add_argument(f"--{name}", metavar="RUN", action="append", help=meaning)
    parser.add_argument(
        "--repeat", metavar="RUN", action="append", help="one of those runs again; its spread sets the tolerances"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--report", type=Path, metavar="DIR", help="also write HTML, Markdown, JUnit and JSON there")


def _build_data(options: argparse.Namespace) -> None:
    from reftrain.config.tokenizer import BYTES, load_tokenizer
    from reftrain.files import make_folder
    from reftrain.trainer.data.build import Documents, build

    as_bytes = options.tokenizer == "bytes"
    tokenizer = BYTES if as_bytes else load_tokenizer(options.tokenizer, "--tokenizer")
    end = tokenizer.end_of_document if options.eod_id is None else options.eod_id
    if end is None or not 0 <= end < tokenizer.size:
        raise InputError(f"give --eod-id, from 0 to {tokenizer.size - 1}: the token that ends each document")
    if os.path.basename(options.output) in ("", ".", ".."):
        raise InputError(f"--output {options.output!r} needs a file name without its ending, such as data/text")
    make_folder(Path(options.output).parent, "--output")
    documents = Documents(options.inputs, options.format, options.json_key, options.document)
    corpus = build(iter(documents), tokenizer, end, options.output)
    print(f"wrote {len(corpus.tokens):,} tokens in {len(corpus.lengths):,} documents to {options.output}.bin and .idx")
    if documents.nulls:
        print(f"skipped {documents.nulls:,} line(s) whose {options.json_key!r} is null")
    kind = "NullTokenizer --vocab-size 255" if as_bytes else "HuggingFaceTokenizer --tokenizer-model"
    model = "" if as_bytes else f" {shlex.quote(options.tokenizer)}"
    print(f"train with: --data-path {shlex.quote(options.output)} --tokenizer-type {kind}{model}")


def _baselines(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="reftrain baselines", allow_abbrev=False)
    parser.add_argument("action", choices=["diff", "update"], help="update refuses if a paired check fails")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="names or patterns, such as 'resume-*' (default: all)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--tier", choices=TIERS, default="cpu", help="make the runs here (default: cpu, which emulates Megatron)"
    )
    source.add_argument("--records", type=Path, metavar="DIR", help="take them from pytest's --reftrain-report DIR")
    parser.add_argument("--baselines", type=Path, default=Path("baselines"), metavar="DIR", help="(default: baselines)")
    add_options(parser.add_argument, "")
    options = parser.parse_intermixed_args(arguments)

    from reftrain.cli.baselines import run

    return run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="reftrain", description="A reference MoE trainer for FP8 parameter gather.")
    parser.add_argument("--version", action="version", version=f"reftrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", help="train, from Megatron's flags or a launch script")
    commands.add_parser("explain", help="show where a job's memory goes, with and without gather")
    _add_compare_options(commands.add_parser("compare", help="judge runs from their logs", allow_abbrev=False))
    commands.add_parser("baselines", help="compare runs with their baselines, or update those")
    known = commands.add_parser("known-failures", help="excuse what a run of the suite failed", allow_abbrev=False)
    known.add_argument("report", type=Path, metavar="DIR", help="the folder of pytest's --reftrain-report")
    known.add_argument("--output", type=Path, required=True, metavar="FILE", help="for --reftrain-known-failures")
    data = commands.add_parser("data", help="make token files").add_subparsers(dest="action", required=True)
    build = data.add_parser("build", help="text or JSON Lines to Megatron's .bin and .idx", allow_abbrev=False)
    build.add_argument("inputs", nargs="+", type=Path, metavar="FILE")
    build.add_argument("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    build.add_argument(
        "--tokenizer",
        default="bytes",
        help="bytes (default), a Hugging Face model, a folder or a tokenizer.json",
    )
    build.add_argument(
        "--format",
        choices=["auto", "text", "jsonl"],
        default="auto",
        help="auto takes JSON Lines if the name says so or the first line is a JSON object, and otherwise text",
    )
    build.add_argument("--json-key", default="text", help="the field that holds a document (default: text)")
    build.add_argument(
        "--document",
        choices=["file", "paragraph", "line"],
        default="file",
        help="what one document is in a text file (default: file)",
    )
    build.add_argument("--eod-id", type=int, help="the token that ends a document (default: the tokenizer's)")
    return parser


def _run(arguments: Sequence[str]) -> int:
    # Megatron's flags are not argparse's business: they must be kept in order, and refused by name.
    match arguments:
        case ["train", *rest] if {"-h", "--help"} & set(rest):
            print(_train_help())
        case ["train", *rest]:
            from reftrain.subjects.reference.job import read_job
            from reftrain.subjects.reference.start import train

            train(read_job(rest))
        case ["explain", *rest]:
            from reftrain.cli.explain import explain

            explain(rest)
        case ["compare", *_]:
            options = _parser().parse_args(arguments)

            from reftrain.cli.compare import run

            return run(options)
        case ["known-failures", *_]:
            from reftrain.cli.known_failures import write_known_failures

            write_known_failures(_parser().parse_args(arguments))
        case ["baselines", *rest]:
            return _baselines(rest)
        case _:
            _build_data(_parser().parse_args(arguments))
    return 0


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, complain, and change the exit status."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    try:
        refuse_windows()
        with reporting_a_full_disk():
            status = _run(sys.argv[1:] if argv is None else list(argv))
            print(end="", flush=True)
            return status
    except ReftrainError as error:
        print(f"reftrain: error: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # whoever read our output has had enough
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own status, 1, would say that a check failed
        traceback.print_exc()
        return RunError.exit_status
    finally:
        _drop_unwritable_output()
