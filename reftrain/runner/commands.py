"""Running other people's programs as ranks, or through their own launcher."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from reftrain.errors import InputError, RunError
from reftrain.runner.postmortem import how_it_ended, log_ending
from reftrain.runner.ranks import rank_environment
from reftrain.trainer.hardware import shared_gpu_variables

# A launcher needs time to stop its own workers, which are out of our reach.
_GRACE_SECONDS = 30
_LOG_LINES_SHOWN = 25


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def wait(self) -> object: ...


# Starts one process, in a session of its own, with this environment and log.
Start = Callable[[Mapping[str, str], Path], Process]


@contextmanager
def local_ranks(count: int, gpus: int) -> Iterator[dict[str, dict[str, str]]]:
    """Each rank's environment, as torchrun would set it. Ranks may share GPUs.

    As under torchrun, the ranks meet at a store that is already listening, so nobody else can take its port.
    """
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    environments = {}
    for rank in range(count):
        environment = rank_environment(rank, count) | meeting
        if count > gpus > 0:
            environment |= {"LOCAL_RANK": str(rank % gpus), **shared_gpu_variables(rank, chosen={})}
        environments[f"rank {rank}"] = environment
    yield environments


def start_command(command: Sequence[str], environment: Mapping[str, str], log: Path) -> Process:
    try:
        with log.open("ab") as output:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error


def run_processes(start: Start, environments: Mapping[str, Mapping[str, str]], logs: Path, timeout: float) -> None:
    """One process for each name. If one fails, or no log grows for `timeout` seconds, all are stopped."""
    processes: dict[str, Process] = {}
    files = {name: logs / f"{name.removeprefix('the ').replace(' ', '')}.log" for name in environments}
    try:
        for name, environment in environments.items():
            files[name].write_bytes(b"")
            processes[name] = start(environment, files[name])
        cause = _watch(processes, list(files.values()), timeout)
    finally:
        _stop(list(processes.values()))
    if cause:
        endings = (log_ending(name, file, _LOG_LINES_SHOWN) for name, file in files.items())
        raise RunError("\n".join([cause, *endings]))


def _watch(processes: Mapping[str, Process], logs: Sequence[Path], timeout: float) -> str | None:
    written, heard = 0, time.monotonic()
    while True:
        codes = {name: process.poll() for name, process in processes.items()}
        failed = [f"{name} {how_it_ended(code)}" for name, code in codes.items() if code]
        if failed:
            return "; ".join(failed)
        if None not in codes.values():
            return None
        now_written = sum(log.stat().st_size for log in logs)
        if now_written != written:
            written, heard = now_written, time.monotonic()
        elif time.monotonic() - heard > timeout:
            return f"nothing was logged for {timeout:g} s"
        time.sleep(0.05)


def _stop(processes: Sequence[Process]) -> None:
    def signal_all(number: int) -> None:
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    signal_all(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        while time.monotonic() < deadline and any(process.poll() is None for process in processes):
            time.sleep(0.05)
    finally:
        signal_all(signal.SIGKILL)
        for process in processes:
            process.wait()
