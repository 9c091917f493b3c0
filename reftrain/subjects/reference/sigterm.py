"""What SIGTERM does to `reftrain train`: it saves and stops, or ends at once if there is nothing to save.

Each rank decides for itself, so it does not matter who is sent the signal, or how often: a signal to a process
group reaches every rank twice, once directly and once through its parent.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

from reftrain.config.terms import PhaseName
from reftrain.errors import ReftrainError, RunError
from reftrain.runner.supervisor import Process
from reftrain.trainer.events import Listener

if TYPE_CHECKING:
    from reftrain.trainer.loop import Trainer


class TerminatedError(ReftrainError):
    exit_status = 128 + signal.SIGTERM


class _ExpendableOutput:
    """A signal to `reftrain train | tee log` also kills the reader, and that must not cost the checkpoint."""

    def __init__(self, stream: TextIO, signalled: Callable[[], bool]) -> None:
        self._stream, self._signalled = stream, signalled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            if not self._signalled():
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class SaveOnSigterm(Listener):
    """In a rank. Until its first step, the signal kills it: no rank can have finished a step without it."""

    def __init__(self) -> None:
        self._listening = self._signalled = self._announced = False

    def phase_started(self, trainer: "Trainer", name: PhaseName) -> None:
        if name == "step" and trainer.spec.checkpoint.save and not self._listening:
            self._listen(trainer)

    def _listen(self, trainer: "Trainer") -> None:
        def stop(*_: object) -> None:
            self._signalled = True
            trainer.request_stop()

        self._listening = True
        sys.stdout = _ExpendableOutput(sys.stdout, lambda: self._signalled)
        signal.signal(signal.SIGTERM, stop)
        signal.siginterrupt(signal.SIGTERM, False)  # or a collective's or a save's system call could fail

    def phase_ended(self, trainer: "Trainer", name: PhaseName) -> None:
        if trainer.stopping and name in ("step", "evaluation") and trainer.world.rank == 0 and not self._announced:
            self._announced, iteration = True, trainer.progress.iteration
            print(f"reftrain: received SIGTERM, so saving iteration {iteration} and stopping", flush=True)

    def finished(self, trainer: "Trainer") -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # unlike a handler, this lasts through Python's shutdown


@contextmanager
def relaying_sigterm(*, saves: bool) -> Iterator[list[Process]]:
    """In the ranks' parent. The signal is passed on to the processes that the caller puts in the list."""
    ranks: list[Process] = []
    received = False
    why = "before the first step" if saves else "and there is no --save folder"
    terminated = TerminatedError(f"stopped by SIGTERM {why}, so nothing was saved")

    def relay(*_: object) -> None:
        nonlocal received
        received = True
        if not ranks:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            raise terminated
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(rank.pid, signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, relay)
    try:
        yield ranks
    except RunError:
        if any(rank.poll() == -signal.SIGTERM for rank in ranks):
            raise terminated from None
        raise
    finally:
        # On the way out, a repeated signal must not replace the exit status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN if received else previous)
