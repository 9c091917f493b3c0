"""The one place that wraps Megatron's training functions. It tells listeners when each phase begins and ends."""

import functools
import os
import textwrap
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from reftrain.config.terms import PhaseName
from reftrain.files import without_colours
from reftrain.runner.supervisor import report_progress

TRAINING = "megatron.training.training"
FUNCTIONS: dict[PhaseName, str] = {
    "build": "setup_model_and_optimizer",
    "load": "load_checkpoint",
    "step": "train_step",
    "evaluation": "evaluate",
    "save": "save_checkpoint",
}
_LONGEST_MESSAGE = 600
_OURS = str(Path(__file__).parents[1])


class Finished(BaseException):
    """A listener has seen enough. It is not an Exception, so that Megatron does not take it for a fault."""


def describe(error: BaseException) -> str:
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


class Model:
    """What the builder returns, and a load is given. A fork may differ, so each part is looked up when it is wanted."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    @property
    def chunks(self) -> list[Any]:
        """One for each virtual pipeline stage."""
        return list(self._parts[0])

    @property
    def optimizer(self) -> Any:
        return self._parts[1]

    @property
    def scheduler(self) -> Any:
        return self._parts[2]


class Result:
    """What a phase's function returns, looked up likewise."""

    def __init__(self, returned: Any) -> None:
        self._returned = returned

    @property
    def loss(self) -> float | None:
        """Of a step or an evaluation. Only the last pipeline stage has one."""
        losses = self._returned[0]
        return float(losses["lm loss"]) if losses else None

    @property
    def grad_norm(self) -> float:
        return float(self._returned[5] or 0)

    @property
    def loaded_step(self) -> int:
        return int(self._returned[0])


class Listener:
    """It is made before Megatron's entry script starts. `folder` is the run's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def attached(self, training: Any, missing: Sequence[PhaseName]) -> None:
        """Megatron's training module has been imported. It has no function for the `missing` phases."""

    def build_started(self) -> None: ...

    def loading(self, model: Model) -> None:
        """A load comes next. It happens inside the builder."""

    def built(self, model: Model) -> None:
        """The builder has returned."""

    def phase_started(self, phase: PhaseName) -> None: ...

    def phase_ended(self, phase: PhaseName, result: Result) -> None: ...

    def finished(self) -> None:
        """The entry script has ended well."""

    def handles(self, error: BaseException) -> bool:
        """Whether the listener has dealt with what stopped the entry script. If none has, the run is broken."""
        return False


def attach(listeners: Sequence[Listener], training: Any) -> None:
    """The first listener is the nearest to Megatron: it hears last that a phase starts, and first that it ends."""

    def around_build(build: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        report_progress("build")
        for listener in reversed(listeners):
            listener.build_started()
        returned = build(*arguments, **options)
        for listener in listeners:
            listener.built(Model(returned))
        return returned

    def around(phase: PhaseName, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        report_progress(phase)
        for listener in reversed(listeners):
            if phase == "load":
                listener.loading(Model(arguments))
            listener.phase_started(phase)
        returned = function(*arguments, **options)
        for listener in listeners:
            listener.phase_ended(phase, Result(returned))
        return returned

    missing = [phase for phase, name in FUNCTIONS.items() if not hasattr(training, name)]
    for phase in FUNCTIONS.keys() - missing:
        function = getattr(training, FUNCTIONS[phase])
        wrapper = around_build if phase == "build" else functools.partial(around, phase)
        setattr(training, FUNCTIONS[phase], functools.wraps(function)(functools.partial(wrapper, function)))
    for listener in listeners:
        listener.attached(training, missing)
