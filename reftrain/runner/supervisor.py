"""Watching the processes of one run, stopping them all, and saying why the run broke.

Ranks may be forked here, or started by a launcher on other machines. So they report through files in the run's folder:
a log, a stack and an ending each. `supervised` is their side of that.
"""

import argparse
import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

from reftrain.errors import HangError, InputError, ReftrainError, RunError, before_stopping, reporting_a_full_disk

POLL_SECONDS = 0.03
LAUNCHER = "the launcher"
_GRACE_SECONDS = 30  # a launcher needs time to stop its own workers, which are out of our reach
_LAST_WORDS_SECONDS = 1  # the others can report a broken connection before the death that broke it is seen
_STANDSTILL_SECONDS = 3
_FRAMES_SHOWN, _LOG_LINES_SHOWN = 8, 12
_WAITING = re.compile(r'File ".*(torch/distributed/|parallel/group\.py|reference/collectives\.py|emulator/nccl\.py)')
# What a rank hears when a peer has gone. Other machines' clocks may put that before its cause.
_ECHO = re.compile(r"Connection (closed|reset) by peer|remote process exited|NCCL communicator was aborted")
_PROGRESS = "reftrain is in the "
_has_log = False


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


# Starts one process with this environment and log. With a log, it leads a process group of its own.
Start = Callable[[Mapping[str, str], Path | None], Process]


def start_command(command: Sequence[str], environment: Mapping[str, str], log: Path | None) -> Process:
    assert log
    try:
        with log.open("ab") as output:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error


class Supervisor:
    """Leaving it stops every process. A run hangs if none of its logs grows for `timeout` seconds."""

    def __init__(self, folder: Path, timeout: float | None = None, *, has_logs: bool = True) -> None:
        self.processes: dict[str, Process] = {}
        self._folder, self._timeout, self._has_logs = folder, timeout, has_logs
        self._logged_bytes = 0
        self._heard = self._last_moved = time.monotonic()
        self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def file(self, name: str, kind: str) -> Path:
        return self._folder / f"{name.removeprefix('the ').replace(' ', '')}.{kind}"

    def start(self, start: Start, environments: Mapping[str, Mapping[str, str]]) -> None:
        """One process for each name, which is "rank N" or LAUNCHER."""
        marks = [*self._folder.glob("rank*.ending"), *self._folder.glob("rank*.stuck")]
        for stale in [*marks, *(self.file(name, "log") for name in environments)]:
            stale.unlink(missing_ok=True)
        for name, environment in environments.items():
            self.processes[name] = start(environment, self.file(name, "log") if self._has_logs else None)
        self._heard = time.monotonic()

    def wait(self) -> None:
        while not self.has_ended():
            time.sleep(POLL_SECONDS)

    def has_ended(self) -> bool:
        """A run that has broken is stopped. The error has the first cause, and each rank's stack and last output."""
        running = self._running()
        if self._failures():
            self._await(
                lambda: all(self.file(name, "ending").exists() for name in self._running()), _LAST_WORDS_SECONDS
            )
            cause = min(self._failures(), key=lambda failure: (bool(_ECHO.search(str(failure[1]))), failure[0]))[1]
            raise self._with_account(cause)
        if running and self._is_deadlocked(running):
            raise self._with_account(HangError("every rank waits in a collective for another"))
        if running and self._is_silent():
            doing = re.findall(f"(?m)^{_PROGRESS}(.*)", _text(self.file(running[0], "log"))) or ["start-up"]
            raise self._with_account(HangError(f"no rank made progress for {self._timeout:g} s, in the {doing[-1]}"))
        return not running

    def stop(self) -> None:
        """Ranks with logs write their stacks on SIGTERM. Without logs they might save, and wait for a dead peer."""
        if self._is_stopped:  # by now, a process's number may be another's
            return
        self._is_stopped = True
        try:
            if self._has_logs:
                self._signal(signal.SIGTERM)
                self._await(lambda: not self._running(), _GRACE_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            for process in self.processes.values():
                process.wait()

    def _running(self) -> list[str]:
        return [name for name, process in self.processes.items() if process.poll() is None]

    def _await(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _signal(self, number: int) -> None:
        for process in self.processes.values():
            try:
                os.killpg(process.pid, number)
            except (ProcessLookupError, PermissionError):  # it leads no group
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, number)

    def _is_deadlocked(self, running: Sequence[str]) -> bool:
        """A mark may be out of date, so all must last until each rank has looked again."""
        if not all(self.file(name, "stuck").exists() for name in running):
            self._last_moved = time.monotonic()
        return time.monotonic() - self._last_moved > 2 * _STANDSTILL_SECONDS

    def _is_silent(self) -> bool:
        if self._timeout is None or not self._has_logs:
            return False
        logged_bytes = sum(self.file(name, "log").stat().st_size for name in self.processes)
        if logged_bytes != self._logged_bytes:
            self._logged_bytes, self._heard = logged_bytes, time.monotonic()
        return time.monotonic() - self._heard > self._timeout

    def _failures(self) -> list[tuple[float, Exception]]:
        """Each with its time. A death comes before the broken connections that the other ranks report."""
        deaths: list[tuple[float, Exception]] = []
        for name, process in self.processes.items():
            status = process.poll()
            has_told_why = self.file(name, "ending").exists() and pickle.loads(self.file(name, "ending").read_bytes())
            is_early = status == 0 and name != LAUNCHER and not self.file(name, "ending").exists()
            if status is not None and (status or is_early) and not has_told_why:
                deaths.append((time.time() if name == LAUNCHER else 0, RunError(f"{name} {_how_it_ended(status)}")))
        endings = (pickle.loads(file.read_bytes()) for file in self._folder.glob("rank*.ending"))
        return deaths + [ending for ending in endings if ending]

    def _with_account(self, cause: Exception) -> Exception:
        self.stop()
        if not (self._has_logs and isinstance(cause, RunError)):
            return cause
        lines = [str(cause).rstrip()]
        stacks = {int(file.stem.removeprefix("rank")): _stack(file) for file in self._folder.glob("rank*.stack")}
        busy = [rank for rank, stack in stacks.items() if not any(map(_WAITING.match, stack))]
        if isinstance(cause, HangError) and 0 < len(busy) < len(stacks):
            lines.append(f"the others are waiting for {_named(busy)}")
        alike = defaultdict(list)
        for rank, stack in sorted(stacks.items()):
            alike[stack or ("(it left none)",)].append(rank)
        for frames, ranks in sorted(alike.items(), key=lambda entry: len(entry[1])):
            lines += [f"stack of {_named(ranks)}, innermost first:", *(f"    {frame}" for frame in frames)]
        for name in self.processes:
            log = self.file(name, "log")
            last = _text(log).splitlines()[-_LOG_LINES_SHOWN:]
            lines += [f"log of {name}, {log}{':' if last else ', is empty'}", *(f"    {line}" for line in last)]
        return (HangError if isinstance(cause, HangError) else RunError)("\n".join(lines))


def _text(path: Path) -> str:
    return path.read_text(errors="replace")


def phases_begun(folder: Path) -> int:
    """How far the furthest rank of a run got."""
    return max((_text(log).count(_PROGRESS) for log in folder.glob("*.log")), default=0)


def _stack(file: Path) -> tuple[str, ...]:
    """The main thread's, innermost first."""
    main = next((thread for thread in _text(file).split("\n\n") if " in supervised\n" in f"{thread}\n"), "")
    return tuple(line.strip() for line in main.splitlines() if line.startswith("  File"))[:_FRAMES_SHOWN]


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with {status} before its end"
    hint = ", which often means that memory ran out" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"


def supervised(main: Callable[[], object], folder: Path, *, has_log: bool = True) -> None:
    """The whole life of a rank. `folder` is its supervisor's."""
    global _has_log
    _has_log = has_log
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0"
    die_with_parent()
    threading.Thread(target=_mark_while_stuck, args=[folder / f"rank{rank}.stuck"], daemon=True).start()
    stack = folder / f"rank{rank}.stack"
    if has_log:
        # These write the stack even if the rank hangs with the GIL.
        descriptor = os.open(stack, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
        faulthandler.enable(descriptor)
        faulthandler.register(signal.SIGTERM, descriptor, chain=True)
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))

    def leave_ending(error: Exception | None) -> None:
        partial = folder / f"rank{rank}.partial"
        partial.write_bytes(pickle.dumps(error and (time.time(), error)))
        partial.rename(partial.with_suffix(".ending"))

    before_stopping.append(leave_ending)
    try:
        with reporting_a_full_disk():
            main()
    except (Exception, SystemExit) as error:
        if has_log:
            faulthandler.unregister(signal.SIGTERM)
            traceback.print_exc()
            frames = reversed(traceback.extract_tb(error.__traceback__))
            stack.write_text("".join(f'  File "{at.filename}", line {at.lineno} in {at.name}\n' for at in frames))
        leave_ending(_as_reported(error, rank))
        time.sleep(2 * _GRACE_SECONDS)  # until killed: leaving would break the others' collectives
        sys.exit(1)
    leave_ending(None)


def _as_reported(error: BaseException, rank: str) -> Exception:
    if isinstance(error, ReftrainError | BrokenPipeError):
        return error
    cause = _in_words(error) if _has_log else "".join(["\n", *traceback.format_exception(error)])
    return RunError(f"rank {rank} failed: {cause}")


def _in_words(error: BaseException) -> str:
    """argparse exits with a mere number, and a bare assertion has only its line."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is argparse.ArgumentParser.error.__code__:
            return str(frame.f_locals["message"])
    line = "" if str(error) else f": {traceback.extract_tb(error.__traceback__)[-1].line}"
    return "".join(traceback.format_exception_only(error)).rstrip() + line


def report_progress(doing: str) -> None:
    """In a rank. It does nothing unless a supervisor reads the log."""
    if _has_log:
        sys.stderr.write(f"{_PROGRESS}{doing}\n")  # in one piece, for a launcher that joins the ranks' logs


def _mark_while_stuck(mark: Path) -> None:
    """Only an emulated collective is sure to end at once when every rank has come to it."""
    main = threading.main_thread().ident or 0
    while True:
        used = time.process_time()
        time.sleep(_STANDSTILL_SECONDS)
        is_idle = time.process_time() - used < _STANDSTILL_SECONDS / 50
        if is_idle and sys._current_frames()[main].f_code.co_qualname == "Exchange.land":
            mark.touch()
        else:
            mark.unlink(missing_ok=True)


def die_with_parent() -> None:
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    with suppress(ProcessLookupError):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
