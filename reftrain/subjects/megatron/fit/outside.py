"""The GPU, and what a rank takes of it outside torch's allocator.

That depends on the machine's links and on libraries that a trace does not run, so it is a range.
NCCL's sizes are those of its source, release 2.28.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from reftrain.emulator.gpus import Properties
from reftrain.record.allocations import LARGEST_NVLINK_DOMAIN, Communicator
from reftrain.record.explanation import Footprint, Range, total
from reftrain.subjects.megatron.fit import replaced
from reftrain.subjects.megatron.fit.job import TracedJob

_MIB = 2**20
_CONTEXT = 620 * _MIB  # measured on an H100
# Kernels' code and stacks, and the handles of cuBLAS and cuDNN. docs/measurements.md says how they were measured.
_LIBRARIES = Range(240 * _MIB, 1024 * _MIB)
_PAGE = 2 * _MIB  # NCCL rounds each of its allocations up to one
_MOST_CHANNELS = 64  # which a communicator of one rank gets
_NODE = 8


@dataclass(frozen=True)
class Machine:
    gpu: Properties  # with the capacity that is asked about
    is_named: bool = True  # or else only its capacity is known, and it may have no NVLink
    outside: int | None = None  # the user's figure
    logged_outside: int | None = None  # when the job's log ran out of memory

    def domains(self, job: TracedJob) -> list[int]:
        """The numbers of GPUs that NVLink may join."""
        if self.gpu.name == "GB200":
            return [4, 64, LARGEST_NVLINK_DOMAIN]
        in_a_node = job.launch.option("nproc-per-node") or ""
        return [min(int(in_a_node), _NODE) if in_a_node.isdecimal() else _NODE, _NODE, *([] if self.is_named else [1])]


@dataclass(frozen=True)
class _Nccl:
    gpu: Properties
    variables: Mapping[str, str]

    def _setting(self, name: str, default: int) -> int:
        value = self.variables.get(f"NCCL_{name}", "")
        return int(value) if value.isdecimal() else default

    def _channels(self, found: int) -> int:
        most = min(self._setting(name, _MOST_CHANNELS) for name in ("MAX_NCHANNELS", "MAX_CTAS"))
        least = max(self._setting(name, 1) for name in ("MIN_NCHANNELS", "MIN_CTAS"))
        return min(max(min(found, most), least), _MOST_CHANNELS)

    def _tables(self, channels: int) -> Range:
        """channel.cc makes three for each channel, up to a power of two. Without cuMem, buffers take their place."""
        pages = 2 ** math.ceil(math.log2(channels)) * _PAGE
        size = Range(3 * pages, 3 * pages) if self._setting("CUMEM_ENABLE", 1) else Range(0, 4 * pages)
        return total([size, Range(2 * _PAGE, 4 * _PAGE)])  # init.cc's own

    @property
    def _connection(self) -> int:
        """To and from one peer on one channel (transport/p2p.cc): two low-latency buffers, the main one, and flags."""
        return math.ceil((5.2 * _MIB + self._setting("BUFFSIZE", 4 * _MIB)) / _PAGE) * _PAGE + _PAGE

    def _nvls(self, local: int) -> int:
        """transport/nvls.cc: a page for each channel and local rank."""
        if self.gpu.major < 9 or local == 1 or not self._setting("NVLS_ENABLE", 1):
            return 0
        return (16 if self.gpu.major == 9 else 32) * min(local, 32) * _PAGE

    def _within_nvlink(self, used: Communicator) -> Range:
        channels = self._channels(32 if self.gpu.major >= 10 else 24)
        ring, nvls = channels * self._connection, self._nvls(used.size)
        parts = [self._tables(channels)]
        if "collectives" in used.uses:  # an algorithm connects when it is first used; a tree adds the ring's way back
            parts.append(Range(min(ring, nvls or ring), min(used.size - 1, 2) * ring + nvls))
        peers = used.size - 1 if "all-to-all" in used.uses else min(len(used.peers), used.size - 1)
        sends = peers * 2 ** math.ceil(math.log2(channels)) * self._connection
        return total([*parts, Range(sends // 2, sends)])

    def _across_nodes(self, used: Communicator, local: int) -> Range:
        """The channels follow the network cards, of which each GPU may have its own."""
        fewest, most = self._channels(2), self._channels(min(4 * local, 16) * (2 if self.gpu.major >= 10 else 1))
        # Both ends of a network connection have buffers, unless these are on the host (transport/net.cc).
        network = 2 * (self._connection - _PAGE)
        size = 0
        if "collectives" in used.uses and local == 1:  # a ring, a tree and binomial trees
            size += most * min(used.size - 1, 3 + 2 * math.ceil(math.log2(used.size))) * network
        elif "collectives" in used.uses:  # the local ranks share the ring's and the tree's ways out
            size += most * (2 * self._connection + 4 * network // local) + self._nvls(local)
        if used.uses != ["collectives"]:  # shared buffers for the network, and up to 8 channels for a local peer
            size += most * local * 2 * _PAGE + (local - 1) * min(most, 8) * self._connection
        return Range(self._tables(fewest).low, self._tables(most).high + size)

    def communicator(self, used: Communicator, rank: int, domain: int) -> Range:
        if used.size == 1:
            return self._tables(self._channels(_MOST_CHANNELS))
        local = sum(other // domain == rank // domain for other in used.nearby)
        return self._within_nvlink(used) if local == used.size else self._across_nodes(used, local)


def _as_in_the_real_job(used: Communicator, job: TracedJob) -> Communicator:
    """DeepEP and HybridEP exchange tokens through buffers of their own."""
    if replaced.flex_backend(job.given) and used.group.startswith("EXPERT") and "all-to-all" in used.uses:
        return replace(used, uses=["collectives"])
    return used


def outside(traced: Footprint, job: TracedJob, machine: Machine) -> dict[str, Range]:
    if machine.outside is not None:
        return {"as --outside says": Range(machine.outside, machine.outside)}
    nccl, domains = _Nccl(machine.gpu, os.environ | job.environment), machine.domains(job)
    communicators = [_as_in_the_real_job(used, job) for used in traced.communicators]
    sizes = [total(nccl.communicator(used, traced.rank, domain) for used in communicators) for domain in domains]
    parts = {
        "CUDA context": Range(_CONTEXT, _CONTEXT),
        "libraries": _LIBRARIES,
        "NCCL": Range(min(size.low for size in sizes), max(size.high for size in sizes)),
        **replaced.buffers(job.given, domains),
    }
    if job.given.has("async-save"):  # a persistent worker sets its device
        parts["the saving process's context"] = Range(0, _CONTEXT)
    (low, high), logged = total(parts.values()), machine.logged_outside
    if logged is not None and not low <= logged <= high:
        parts["to reach the log's figure"] = Range(min(logged - low, 0), max(logged - high, 0))
    return parts
