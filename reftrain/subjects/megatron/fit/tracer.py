"""Follows a traced rank through Megatron's phases, names its bytes, and ends it when it has seen enough."""

import argparse
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from torch import Tensor

from reftrain import load_fix
from reftrain.config.terms import Owner, PhaseName
from reftrain.emulator.device import LIBRARY_CACHES, MEMORY
from reftrain.emulator.refusal import refuse_unless
from reftrain.emulator.tensors import monkeypatch
from reftrain.emulator.tracing import COMMUNICATORS
from reftrain.probe.meter import Live
from reftrain.probe.recorder import PhaseMemory
from reftrain.record.allocations import History, PhaseEvents
from reftrain.record.explanation import ACTIVATIONS, LIBRARIES, Footprint
from reftrain.subjects.megatron.fit import checkpoint, inputs, peers, stand_ins
from reftrain.subjects.megatron.fit.history import PhaseLog
from reftrain.subjects.megatron.fit.traces import (
    CHECKPOINTS,
    OUTCOME,
    STEPS,
    Failure,
    Outcome,
    TracerSettings,
    read_outcome,
)
from reftrain.subjects.megatron.rank.adapter import MegatronAdapter
from reftrain.subjects.megatron.rank.hooks import FUNCTIONS, Finished, Listener, Model, Result, describe

_OTHER = "kept between steps"
_TEMPORARIES = "load: temporaries"
_AGAIN = "load: moments allocated again"
# By the file that allocates them.
_LOAD_TERMS = {
    "dist_checkpointing/utils.py": "load: FP8 weights dequantized",
    "core/fp8_utils.py": "load: FP8 weights dequantized",
    "transformer/mlp.py": "load: fc1's halves concatenated",
    "transformer/utils.py": "load: fc1's halves concatenated",
    "moe/experts.py": "load: fc1's halves concatenated",
    "optimizer/distrib_optimizer.py": _AGAIN,
    "optimizer/optimizer.py": _AGAIN,
}
_BUFFERS = "distributed/param_and_grad_buffer.py"


class Terms:
    """The formulas' names, where those have one. `held` says who owns what at the end of a phase."""

    def __init__(self, held: Mapping[Owner, list[Tensor]], weights: str, quantized: str) -> None:
        names = {"weights": f"{weights} weights", "mxfp8": f"{quantized} weights"}
        self._twice = f"{weights} weights, a second time"
        self._order = [names["weights"], self._twice, names["mxfp8"], "gradients", "masters", "moments"]
        self._order += [*dict.fromkeys(_LOAD_TERMS.values()), _TEMPORARIES, _OTHER, LIBRARIES, ACTIVATIONS]
        self._owners = {
            id(tensor.untyped_storage()): names.get(owner, owner)
            for owner, tensors in held.items()
            for tensor in tensors
        }

    def _name(self, live: Live) -> str | None:
        file = live.origin[0][0] if live.origin else ""
        if file in LIBRARY_CACHES:
            return LIBRARIES
        storage = live.storage()
        if storage is None:
            return None
        return self._owners.get(id(storage)) or (self._twice if file.endswith(_BUFFERS) else None)

    def _sorted(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: sizes[name] for name in self._order if sizes.get(name)}

    def _sum(self, alive: Iterable[Live], unnamed: str) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for live in alive:
            sizes[self._name(live) or unnamed] += live.size
        return self._sorted(sizes)

    def at_rest(self, alive: Iterable[Live]) -> dict[str, int]:
        return self._sum(alive, _OTHER)

    def at_work(self, alive: Iterable[Live]) -> dict[str, int]:
        return self._sum(alive, ACTIVATIONS)

    def while_loading(self, alive: Iterable[Live], afterwards: Mapping[str, int]) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for live in alive:
            file = live.origin[0][0] if live.origin else ""
            by_file = next((name for ending, name in _LOAD_TERMS.items() if file.endswith(ending)), _TEMPORARIES)
            sizes[self._name(live) or by_file] += live.size
        # Adam may replace its state once more after the peak. One copy is then the state itself.
        for owner in ("moments", "masters"):
            replaced = min(sizes[_AGAIN], max(0, afterwards.get(owner, 0) - sizes[owner]))
            sizes[owner] += replaced
            sizes[_AGAIN] -= replaced
        return self._sorted(sizes)


class _ParserError(ValueError):
    pass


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


class Tracer(Listener):
    def __init__(self, folder: Path, settings: TracerSettings) -> None:
        super().__init__(folder)
        inputs.start()
        self._settings = settings
        # A resumed rank is given what the same rank did from scratch.
        checkpoints = folder / CHECKPOINTS
        self._fresh = read_outcome(checkpoints).footprint if (checkpoints / OUTCOME).exists() else None
        self._phase: PhaseName = "build"
        self._vocabulary: int | None = None
        self._unrecognized: list[str] = []
        self._other_ranks: list[int] = []
        self._adapter = MegatronAdapter(folder, 0, None)
        self._memory = PhaseMemory(MEMORY)
        self._log = PhaseLog(settings, self._went_through)
        self._timeline: list[list[int]] = []
        self._events: list[PhaseEvents] = []
        self._resting: dict[str, int] = {}
        self._loading: dict[str, int] | None = None
        self._at_peak: dict[str, int] = {}

    def attached(self, training: Any, missing: Sequence[PhaseName]) -> None:
        for phase in missing:
            is_needless = phase == "evaluation" and not self._settings.evaluation_batch
            refuse_unless(is_needless, f"a trace of a Megatron whose training module has no {FUNCTIONS[phase]}")
        self._get_args = training.get_args
        self._watch_the_parser()
        checkpoint.install(self.folder / CHECKPOINTS)
        peers.install(training)
        stand_ins.answer_for_neighbours(training.get_args)
        stand_ins.route_evenly(import_module("megatron.core.transformer.moe.router"), self._settings.imbalance)
        self._log.watch_the_schedule()

    def _watch_the_parser(self) -> None:
        def refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
            raise _ParserError(message)

        def parse(parser: argparse.ArgumentParser, *arguments: Any, **options: Any) -> Any:
            self._unrecognized = list(_unrecognized(parser, [*sys.argv[1:], *self._settings.flags_without_values]))
            if self._settings.until == "parse" or self._unrecognized:
                raise Finished
            return parse_args(parser, *arguments, **options)

        parse_args = argparse.ArgumentParser.parse_args
        if self._settings.until == "parse":  # pretrain_gpt.py peeks at its flags before it parses them
            monkeypatch(argparse.ArgumentParser, _check_value=lambda *arguments: None)
        monkeypatch(argparse.ArgumentParser, error=refuse, parse_args=parse)

    def build_started(self) -> None:
        for word in sys.argv:  # this notes a file that a flag names, which compiled code may read unseen
            os.path.exists(word)
        # Only some stages read data, and the others would hear from rank 0 that there is any.
        self._get_args().do_train = True
        self._get_args().do_valid = bool(self._settings.evaluation_batch)

    def loading(self, model: Model) -> None:
        if self._memory.phases:
            return
        stage = import_module("megatron.core.parallel_state").get_pipeline_model_parallel_rank()
        refuse_unless(stage == self._settings.stage, "a trace of this order of ranks")
        self._adapter.found(model)
        modules = (module for chunk in self._adapter.chunks for module in chunk.modules())
        self._vocabulary = next((module.vocab_size for module in modules if hasattr(module, "vocab_size")), None)
        stand_ins.insist_on_tokens(self._adapter.chunks)
        self._log.watch_the_model(self._adapter.chunks)
        self._end("build")
        if self._settings.until in ("parse", "build"):
            raise Finished
        if self._settings.until != "forward":
            self._other_ranks = peers.heaviest_ranks(model.optimizer)

    def built(self, model: Model) -> None:
        self.loading(model)  # which ends the build, if no load has
        self._phase = "step"

    def phase_started(self, phase: PhaseName) -> None:
        self._phase = phase
        if phase == "evaluation":
            args = vars(self._get_args())
            name = "eval_global_batch_size" if "eval_global_batch_size" in args else "global_batch_size"
            self._outside_evaluation = {name: args[name]}
            args[name] = self._settings.evaluation_batch

    def _went_through(self) -> None:
        if self._settings.until == "forward":
            self._end("step")
            raise Finished

    def phase_ended(self, phase: PhaseName, result: Result) -> None:
        if phase == "evaluation":
            vars(self._get_args()).update(self._outside_evaluation)
        if phase == "step":
            self._adapter.iteration += 1
        self._end(phase)
        if phase in (self._settings.until, "save"):
            raise Finished
        if self._adapter.iteration == 1 and self._fresh and self._fresh.phases[1].resting_bytes == MEMORY.current():
            self._go_on_as(self._fresh)
            raise Finished

    def finished(self) -> None:
        self._leave(Failure(self._phase, f"{Path(sys.argv[0]).name} ended before it had trained and saved"))

    def handles(self, error: BaseException) -> bool:
        if isinstance(error, Finished):
            self._leave(None)
        else:
            traceback.print_exception(error)
            self._leave(Failure("parser" if isinstance(error, _ParserError) else self._phase, describe(error)))
        return True

    def _leave(self, failure: Failure | None) -> None:
        footprint = None
        if self._memory.phases and (not failure or self._adapter.iteration == STEPS):
            resting = dict(self._resting)
            libraries, phases = resting.pop(LIBRARIES, 0), self._memory.phases
            footprint = Footprint(
                self._settings.rank,
                resting,
                self._loading,
                phases,
                libraries,
                self._at_peak,
                self._timeline,
                history=History(tuple(self._events), self._log.allocator_settings()),
                communicators=list(COMMUNICATORS.values()),
            )
        outcome = Outcome(
            footprint, failure, self._unrecognized, self._vocabulary, load_fix.left_out(), self._other_ranks
        )
        (self.folder / OUTCOME).write_bytes(msgspec.json.encode(outcome))
        inputs.write(self.folder)

    def _go_on_as(self, fresh: Footprint) -> None:
        """After their first steps the two hold the same bytes, so the rest need not be traced twice."""
        if max(phase.peak_bytes for phase in fresh.phases[2:]) > self._memory.peak_bytes:
            self._at_peak = fresh.at_peak or {}
        self._memory.phases += fresh.phases[2:]
        self._timeline += fresh.timeline[2:]
        self._events += fresh.history.phases[2:] if fresh.history else ()

    def _end(self, phase: PhaseName) -> None:
        settings, held = self._get_args(), self._adapter.held()
        weights = "bf16" if settings.bf16 else "fp16" if settings.fp16 else "fp32"
        terms = Terms(held, weights, "FP4" if getattr(settings, "fp4", None) else "FP8")
        if phase not in ("evaluation", "save"):
            self._resting = terms.at_rest(MEMORY.alive())
        if phase == "load":
            at_peak = self._loading = terms.while_loading(MEMORY.at_peak(), self._resting)
        else:
            at_peak = terms.at_work(MEMORY.at_peak())
        if MEMORY.peak() > self._memory.peak_bytes:
            self._at_peak = at_peak
        events, timeline = self._log.end_phase(phase)
        self._events.append(events)
        self._timeline.append(timeline)
        self._memory.end_phase(phase, self._adapter.iteration, held)
