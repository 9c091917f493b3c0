"""What the trainer needs of a machine. Asking imports neither torch nor Transformer Engine."""

import socket
from collections.abc import Mapping
from importlib import metadata

from packaging.version import Version

# Major compute capabilities. The library refuses 12.x, the desktop Blackwells, which lack some GEMM layouts.
BLACKWELL = (10, 11)
OLDEST_RELEASE = (2, 8)


def installed_release() -> str | None:
    try:
        return metadata.version("transformer_engine")
    except metadata.PackageNotFoundError:
        return None


def missing_library() -> str | None:
    if (release := installed_release()) is None:
        return "Transformer Engine, which is not installed (the `te` extra has it)"
    if Version(release).release < OLDEST_RELEASE:
        return f"Transformer Engine {'.'.join(map(str, OLDEST_RELEASE))} or later, not {release}"
    return None


def shared_gpu_variables(rank: int, chosen: Mapping[str, str]) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless it takes them for different machines.

    These machines then talk through sockets, unless the `chosen` variables ask for InfiniBand.
    """
    return {"NCCL_HOSTID": f"{socket.gethostname()}-{rank}", "NCCL_IB_DISABLE": chosen.get("NCCL_IB_DISABLE", "1")}
