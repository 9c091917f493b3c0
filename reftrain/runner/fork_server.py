"""A process that does its slow imports once, and then forks a rank for each request.

multiprocessing has such a server too, but only one for each process, and each Megatron needs its own.
"""

import atexit
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import reftrain
from reftrain.errors import RunError

_LOG_LINES_SHOWN = 25
_REAP_SECONDS = 0.02
# Ranks may outlive a signal to the whole process group, and only the server can say how they end.
_UNHEARD = {signal.SIGINT, signal.SIGTERM}
# This very reftrain is imported, and then its folder makes way for the subject's.
_PROGRAM = """\
import sys
sys.path.insert(0, sys.argv[1])
from reftrain.runner.fork_server import serve
sys.path.append(sys.path.pop(0))
serve(sys.argv[2])
"""


class ForkServer:
    """`prepare` must be picklable. Nobody waits for it until a rank is wanted. The server ends with this process."""

    def __init__(self, prepare: Callable[[], object], environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._requests, theirs = socket.socketpair()
        package_folder = Path(reftrain.__file__).parents[1]
        command = [sys.executable, "-P", "-c", _PROGRAM, str(package_folder), pickle.dumps(prepare).hex()]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _UNHEARD)
        try:
            self._process = subprocess.Popen(
                command, env=environment, stdin=theirs.fileno(), stdout=self._log, stderr=self._log
            )
            atexit.register(self.close)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()
        self._process.wait()
        self._requests.close()
        self._log.close()

    def start(self, main: Callable[[], None], environment: Mapping[str, str], log: Path | None) -> "Forked":
        """`main` must be picklable. Without a log, the rank shares this process's output and its process group."""
        channel, theirs = Pipe()
        with theirs, ExitStack() as files, suppress(ConnectionError):  # the missing answer will tell
            outputs = [files.enter_context(log.open("ab")).fileno()] * 2 if log else [1, 2]
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), *outputs])
        try:
            pid = channel.recv()
            channel.send((pickle.dumps(main), dict(environment), os.getcwd(), log is not None))
        except (EOFError, ConnectionError):
            self._log.seek(0)
            ending = self._log.read().splitlines()[-_LOG_LINES_SHOWN:]
            raise RunError("\n  ".join([f"the ranks could not start: {''.join(ending[-1:])}", *ending])) from None
        except BaseException:
            channel.close()  # which ends a rank that is waiting for its orders
            raise
        return Forked(pid, channel)


class Forked:
    """As much of subprocess.Popen as the supervisor uses."""

    def __init__(self, pid: int, channel: Connection) -> None:
        self.pid, self._channel = pid, channel
        self._status: int | None = None

    def poll(self) -> int | None:
        return self.wait() if self._status is not None or self._channel.poll() else None

    def wait(self) -> int:
        if self._status is None:
            self._status = -signal.SIGKILL  # if the server has died, its ranks kill themselves
            with self._channel, suppress(EOFError, ConnectionError):
                self._status = self._channel.recv()
        return self._status


def serve(pickled_prepare: str) -> NoReturn:
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inherited = dict(os.environ)
    pickle.loads(bytes.fromhex(pickled_prepare))()
    set_by_imports = dict(os.environ.items() - inherited.items())
    # What the imports left to be done at exit is not a rank's business, and would take it 0.15 s.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    sys.stdout.flush()
    channels: dict[int, Connection] = {}
    while True:
        if select.select([requests], [], [], _REAP_SECONDS if channels else None)[0]:
            _, received, _, _ = socket.recv_fds(requests, 1, 3)
            if not received:
                os._exit(0)
            channel, outputs = Connection(received[0]), received[1:]
            pid = os.fork()
            if pid == 0:
                requests.close()
                for other in channels.values():
                    other.close()
                _become_rank(channel, outputs, set_by_imports)
            for output in outputs:
                os.close(output)
            channels[pid] = channel
            _tell(channel, pid)
        for pid in list(channels):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with channels.pop(pid) as channel:
                    _tell(channel, os.waitstatus_to_exitcode(status))


def _tell(channel: Connection, number: int) -> None:
    with suppress(ConnectionError):  # whoever asked has given up
        channel.send(number)


def _become_rank(channel: Connection, outputs: list[int], set_by_imports: Mapping[str, str]) -> NoReturn:
    status = 1
    try:
        with channel:
            main, environment, folder, has_log = channel.recv()
        for number, output in enumerate(outputs, 1):
            os.dup2(output, number)
            os.close(output)
        stdout: Any = sys.stdout
        stdout.reconfigure(line_buffering=True)
        if has_log:
            os.setpgid(0, 0)  # it needs no terminal, and whatever it starts can be killed with it
            _take_long_turns()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor takes Ctrl-C, and stops everyone
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _UNHEARD)
        os.environ.clear()
        os.environ.update(environment | set_by_imports)
        os.chdir(folder)
        pickle.loads(main)()
        atexit._run_exitfuncs()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # Tearing the interpreter down takes a second, and Triton then buries the log's end under warnings.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _take_long_turns() -> None:
    """With more ranks than cores, each message would wake gloo's thread, which spins while it waits for its sender."""
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
