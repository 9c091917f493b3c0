"""The process that imports Megatron once, and the traced ranks that are forked from it."""

import argparse
import faulthandler
import json
import os
import sys
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch.utils.cpp_extension
from torch import Tensor

from reftrain import emulator, load_fix
from reftrain.emulator.device import unseen
from reftrain.emulator.tensors import monkeypatch
from reftrain.files import without_colours
from reftrain.runner.fork_server import serve
from reftrain.subjects.megatron.probing import TRAINING
from reftrain.subjects.megatron.rank import die_with_parent, execute_entry, import_for_forking
from reftrain.subjects.megatron.trace import checkpoint, pipeline, routing
from reftrain.subjects.megatron.trace.orders import CHECKPOINTS, OUTCOME, Failure, Orders, Outcome, read_outcome
from reftrain.subjects.megatron.trace.tracer import Finished, Tracer

_LONGEST_MESSAGE = 600
_OURS = str(Path(__file__).parents[1])


def _share_storage(emptied: Tensor, recomputed: Tensor) -> None:
    """Megatron compiles this in C++: a tensor that was freed takes over the memory of its recomputation."""
    storage = emptied.untyped_storage()
    unseen(storage.resize_, recomputed.untyped_storage().nbytes())
    storage.__dict__["shares"] = recomputed.untyped_storage()


def _prepare(cache: Path, gpu: str) -> None:
    emulator.install(gpu, values=False)
    build = torch.utils.cpp_extension.load_inline

    def load_inline(name: str, *arguments: Any, **options: Any) -> Any:
        is_known = name == "share_storage_ext"
        return SimpleNamespace(share_storage=_share_storage) if is_known else build(name, *arguments, **options)

    monkeypatch(torch.utils.cpp_extension, load_inline=load_inline)
    import_for_forking(cache)
    # Offloading pins the rank to the cores beside its GPU.
    monkeypatch(import_module("megatron.core.pipeline_parallel.utils"), set_ideal_affinity_for_current_gpu=lambda: None)


def _unrecognized(parser: argparse.ArgumentParser, words: list[str]) -> Iterator[str]:
    """All of them, where argparse would stop at the first bad choice."""
    for word, value in zip(words, [*words[1:], "--"], strict=True):
        action = parser._option_string_actions.get(word)
        if word.startswith("--") and action is None:
            yield word
        elif (
            action
            and action.type in (None, str)
            and action.choices
            and value not in action.choices
            and value[:2] != "--"
        ):
            yield f"{word} {value}"


def _watch_the_parser(unrecognized: list[str], orders: Orders) -> None:
    def refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise ValueError(message)

    def parse(parser: argparse.ArgumentParser, *arguments: Any, **options: Any) -> Any:
        unrecognized[:] = _unrecognized(parser, [*sys.argv[1:], *orders.flags_without_values])
        if orders.until == "parse" or unrecognized:
            raise Finished
        return parse_args(parser, *arguments, **options)

    parse_args = argparse.ArgumentParser.parse_args
    if orders.until == "parse":  # pretrain_gpt.py peeks at its flags before it parses them
        monkeypatch(argparse.ArgumentParser, _check_value=lambda *arguments: None)
    monkeypatch(argparse.ArgumentParser, error=refuse, parse_args=parse)


def _describe(error: BaseException) -> str:
    """Megatron's assertions often have no message, so the line is quoted."""
    kind = "" if isinstance(error, AssertionError | ValueError) else f"{type(error).__name__}: "
    message = textwrap.shorten(without_colours(f"{kind}{error}"), _LONGEST_MESSAGE)
    folder = f"{os.sep}megatron{os.sep}"
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if folder in frame.filename and not frame.filename.startswith(_OURS)]
    if not theirs:
        return message
    last = theirs[-1]
    return f"{message or last.line} (megatron/{last.filename.rpartition(folder)[2]}:{last.lineno})"


def _trace(orders: Orders, folder: Path, checkpoints: Path) -> Outcome:
    if orders.load_fix:
        load_fix.install()
    unrecognized: list[str] = []
    _watch_the_parser(unrecognized, orders)
    checkpoint.install(checkpoints)
    pipeline.install(import_module(TRAINING).get_args)
    routing.route_evenly(import_module("megatron.core.transformer.moe.router"), orders.imbalance)
    fresh = read_outcome(checkpoints).footprint if (checkpoints / OUTCOME).exists() else None
    tracer = Tracer(orders, folder, import_module(TRAINING), fresh)
    failure = None
    try:
        execute_entry(orders.entry, [str(checkpoints) if word == CHECKPOINTS else word for word in orders.flags])
        failure = Failure(tracer.phase, f"{Path(orders.entry).name} ended before it had trained and saved")
    except Finished:
        if unrecognized or orders.until == "parse":
            return Outcome(unrecognized=unrecognized)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        failure = Failure(tracer.phase, _describe(error))
    footprint = None if failure and not tracer.has_stepped else tracer.footprint()
    return Outcome(footprint, failure, vocabulary=tracer.vocabulary)


def main(cache: str, gpu: str) -> None:
    orders, folder, checkpoints = serve(lambda: _prepare(Path(cache), gpu))
    faulthandler.enable()
    die_with_parent()
    try:
        os.chdir(folder)  # whatever else Megatron writes goes with the trace's own files
        outcome = _trace(Orders(**json.loads(orders)), Path(folder), Path(checkpoints))
        Path(folder, OUTCOME).write_text(json.dumps(asdict(outcome)))
    except BaseException:
        traceback.print_exc()
    # Megatron is in the middle of its run, and tearing it down would take seconds.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
