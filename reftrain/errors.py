"""The errors that reach a user as one message and an exit status."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


class ReftrainError(Exception):
    exit_status: int


class CheckError(ReftrainError):
    """A check failed."""

    exit_status = 1


class InputError(ReftrainError):
    """A flag or a file is wrong."""

    exit_status = 2


class RunError(ReftrainError):
    """A run started and broke."""

    exit_status = 3


class HangError(RunError):
    pass


EVERY_RUN = "every run breaks"
_BROKEN = re.compile(rf"(?:the run .+? broke|{EVERY_RUN}(?:, because of \S+)?): ")


def tells_of_a_broken_run(message: str) -> bool:
    return bool(_BROKEN.search(message.partition("\n")[0]))


def cause_in(message: str) -> str:
    """Without the run, the rank and our hints, so that runs which break alike give the same."""
    cause = _BROKEN.split(message.partition("\n")[0])[-1]
    return re.sub(r"^(rank \d+ (failed: )?|the ranks could not start: )| \(inside .*\)$", "", cause)


def say(message: str) -> None:
    """What is going on, for whoever waits."""
    print(f"reftrain: {message}", file=sys.stderr, flush=True)


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    """A full disk is not a bug, so it gets a message and no traceback, whichever write meets it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from error


# Each is told why the process is about to be stopped.
before_stopping: list[Callable[[RunError], None]] = []


def stop_process(cause: str) -> NoReturn:
    """For a rank that must not go on. Libraries catch exceptions and take another road, which would then be judged."""
    try:
        sys.stdout.flush()
        traceback.print_stack(sys._getframe(1))
        print(cause, file=sys.stderr, flush=True)
        for tell in before_stopping:
            tell(RunError(cause))
    finally:
        os._exit(RunError.exit_status)
