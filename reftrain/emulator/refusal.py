"""How the emulator says that it cannot do something."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from reftrain.errors import RunError

_stops_process = False


class NotEmulatedError(RunError):
    """The run asked for something that the emulator does not have."""

    def __str__(self) -> str:
        return f"not emulated: {self.args[0]}"


def stop_process_on_refusal() -> None:
    """Libraries catch exceptions and take another road, which would then be judged as if a GPU had taken it."""
    global _stops_process
    _stops_process = True


def refuse(what: str) -> NoReturn:
    error = NotEmulatedError(what)
    if not _stops_process:
        raise error
    try:
        sys.stdout.flush()
        traceback.print_stack(sys._getframe(1))
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(error.exit_status)


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        refuse(what)


def refusing(name: str) -> Callable[..., NoReturn]:
    """A function that may be imported and passed around, but not called."""

    def missing(*args: object, **kwargs: object) -> NoReturn:
        refuse(name)

    missing.__name__ = missing.__qualname__ = name.rpartition(".")[2]
    return missing
