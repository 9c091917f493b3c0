"""Starting local ranks as torchrun would, from a server that has already imported torch."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from reftrain.errors import ReftrainError, RunError

# Called in each rank with the address at which the ranks meet. It must be picklable.
RankMain = Callable[[str], None]

_PRELOAD = ["torch", "torch._dynamo", "torch.distributed.checkpoint", "reftrain.harness.job"]


def run_ranks(main: RankMain, count: int, *, logs: Path | None = None, timeout: float | None = None) -> None:
    """Run fresh ranks to their end. If one fails, stop the others and raise the first cause."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    ranks: list[tuple[BaseProcess, Connection]] = []
    with tempfile.TemporaryDirectory(prefix="reftrain-") as meeting:
        try:
            for rank in range(count):
                receiver, sender = context.Pipe(duplex=False)
                log = logs and logs / f"rank{rank}.log"
                arguments = main, f"file://{meeting}/store", _environment(rank, count), log, sender
                process = context.Process(target=_rank, args=arguments)
                process.start()
                sender.close()
                ranks.append((process, receiver))
            _watch(ranks, timeout)
        finally:
            for started, receiver in ranks:
                started.kill()
                started.join()
                receiver.close()


def _environment(rank: int, count: int) -> dict[str, str]:
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    if count > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {**defaults, **os.environ, **{name: str(value) for name, value in place.items()}}


def _watch(ranks: list[tuple[BaseProcess, Connection]], timeout: float | None) -> None:
    """Each rank's pipe gives an error and when it happened, or just closes when the rank ends."""
    deadline = timeout and time.monotonic() + timeout
    running: dict[Any, int] = {receiver: rank for rank, (_, receiver) in enumerate(ranks)}
    while running:
        if not (ready := wait(running, deadline and deadline - time.monotonic())):
            raise RunError(f"ranks {sorted(running.values())} were still running after {timeout:g} s")
        failures: list[tuple[float, Exception]] = []
        for rank in map(running.pop, ready):
            process, receiver = ranks[rank]
            try:
                failures.append(receiver.recv())
            except EOFError:
                process.join()
                if code := process.exitcode:
                    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                    how += ", which often means that memory ran out" if code == -signal.SIGKILL else ""
                    # A death comes before the broken connections that the other ranks report.
                    failures.append((0.0, RunError(f"rank {rank} {how}")))
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1]


def _rank(main: RankMain, address: str, environment: dict[str, str], log: Path | None, errors: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and stops everyone
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # A forked rank starts with the server's environment, which may be older than the parent's.
    os.environ.clear()
    os.environ.update(environment)
    if log:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    try:
        if threads := environment.get("OMP_NUM_THREADS"):
            import torch

            torch.set_num_threads(int(threads.partition(",")[0]))
        main(address)
    except Exception as error:
        if not isinstance(error, ReftrainError | BrokenPipeError):
            error = RunError(f"rank {environment['RANK']} failed:\n{traceback.format_exc()}")
        errors.send((time.monotonic(), error))
        signal.pause()  # until killed: leaving would break the others' collectives and bury the cause


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
