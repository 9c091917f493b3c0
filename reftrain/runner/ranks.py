"""Starting local ranks as torchrun would."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from reftrain.runner.fork_server import ForkServer
from reftrain.runner.supervisor import Process, Supervisor, supervised
from reftrain.trainer.hardware import shared_gpu_variables

# Called in each rank with the address at which the ranks meet. It must be picklable.
RankMain = Callable[[str], None]


def _environments(count: int) -> dict[str, dict[str, str]]:
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    if count > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    shared = {**defaults, **os.environ, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return {f"rank {rank}": shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)}


@contextmanager
def local_ranks(count: int, gpus: int) -> Iterator[dict[str, dict[str, str]]]:
    """Each rank's environment, for a program that expects torchrun. Ranks may share GPUs.

    As under torchrun, the ranks meet at a store that is already listening, so nobody else can take its port.
    """
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environments = _environments(count)
    for rank, environment in enumerate(environments.values()):
        environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
        environment.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
        if count > gpus > 0:
            environment.update(LOCAL_RANK=str(rank % gpus), **shared_gpu_variables(rank, chosen={}))
    yield environments


@cache
def start_server() -> ForkServer:
    """The one that has imported torch and the reference trainer."""
    return ForkServer(partial(import_module, "reftrain.subjects.reference.preload"), os.environ)


def run_ranks(
    main: RankMain,
    count: int,
    *,
    logs: Path | None = None,
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
    on_start: Callable[[Iterable[Process]], None] | None = None,
) -> None:
    """Run fresh ranks to their end. Without a folder for `logs`, they share this process's output."""
    environments = {name: own | dict(environment or {}) for name, own in _environments(count).items()}
    with tempfile.TemporaryDirectory(prefix="reftrain-") as meeting:
        folder, has_logs = logs or Path(meeting), logs is not None
        rank = partial(_rank, sys.path, pickle.dumps(main), f"file://{meeting}/store")
        with Supervisor(folder, timeout, has_logs=has_logs) as supervisor:
            supervisor.start(
                partial(start_server().start, partial(supervised, rank, folder, has_log=has_logs)), environments
            )
            if on_start:
                on_start(supervisor.processes.values())
            supervisor.wait()


def _rank(path: list[str], pickled_main: bytes, rendezvous: str) -> None:
    import torch

    sys.path[:] = path
    if "OMP_NUM_THREADS" in os.environ:  # which the server has read already
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0] or torch.get_num_threads()))
    pickle.loads(pickled_main)(rendezvous)
