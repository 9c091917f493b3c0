"""How the emulator says that it cannot do something."""

from collections.abc import Callable
from typing import NoReturn

from reftrain.errors import RunError, stop_process

_stops_process = False


class NotEmulatedError(RunError):
    """The run asked for something that the emulator does not have."""

    def __str__(self) -> str:
        return f"not emulated: {self.args[0]}"


def stop_process_on_refusal() -> None:
    global _stops_process
    _stops_process = True


def refuse(what: str) -> NoReturn:
    error = NotEmulatedError(what)
    if not _stops_process:
        raise error
    stop_process(str(error))


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        refuse(what)


def refusing(name: str) -> Callable[..., NoReturn]:
    """A function that may be imported and passed around, but not called."""

    def missing(*args: object, **kwargs: object) -> NoReturn:
        refuse(name)

    missing.__name__ = missing.__qualname__ = name.rpartition(".")[2]
    return missing
