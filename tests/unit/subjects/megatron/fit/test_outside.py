"""What lies outside torch's allocator, against measurements and the libraries' own sizes."""

from dataclasses import replace
from pathlib import Path

import pytest

from reftrain.emulator.gpus import GPUS
from reftrain.record.allocations import Communicator
from reftrain.record.explanation import Footprint, total
from reftrain.subjects.megatron.fit.job import read_job
from reftrain.subjects.megatron.fit.outside import Machine, outside
from reftrain.subjects.megatron.job.launch import launch_from_arguments
from reftrain.subjects.megatron.releases.sources import Source
from tests.helpers import DATA

MIB = 2**20
JOB = """--ranks 64 --num-layers 4 --hidden-size 7168 --num-attention-heads 4 --seq-length 4096 --micro-batch-size 1
    --vocab-size 128"""
FLEX = "--num-experts 256 --moe-token-dispatcher-type flex"


def job_for(flags):
    return read_job(*launch_from_arguments(flags.split(), {}), Source("Megatron", Path("/nowhere"), "0.21.0"))


def group(size, use="collectives", name="default_pg"):
    return Communicator(name, size, list(range(size)), [use], [])


def parts(communicators=(), flags="", gpu="h100", **exported):
    job = job_for(f"{JOB} {flags}")
    job = replace(job, launch=replace(job.launch, exported=exported))
    return outside(Footprint(0, {}, communicators=list(communicators)), job, Machine(GPUS[gpu]))


@pytest.mark.parametrize(("communicators", "measured"), [(5, 2818), (5, 2882), (7, 3664)])
def test_one_rank_on_an_h100_was_measured_inside_the_range(communicators, measured):
    low, high = total(parts([group(1)] * communicators).values())
    assert low <= measured * MIB <= high < low + 1024 * MIB


def test_an_all_to_all_on_eight_h100s_has_a_connection_for_each_peer_and_channel():
    """NCCL's issue 1685 shows 32 channels, each with allocations of 10 MiB and 2 MiB."""
    assert parts([group(8, "all-to-all")])["NCCL"].high == (7 * 32 * 12 + 32 * 6 + 8) * MIB


def test_nccl_follows_the_scripts_variables():
    usual = parts([group(8)])["NCCL"].high
    assert parts([group(8)], NCCL_NVLS_ENABLE="0")["NCCL"].high == usual - 16 * 8 * 2 * MIB
    assert parts([group(8)], NCCL_BUFFSIZE=str(8 * MIB))["NCCL"].high == usual + 2 * 24 * 4 * MIB
    assert parts([group(1)], NCCL_MAX_NCHANNELS="2")["NCCL"].high == 20 * MIB


def test_a_gb200_may_have_a_rack_on_nvlink():
    experts = [group(64, "all-to-all", "EXPERT_MODEL_PARALLEL_GROUP")]
    assert parts(experts, gpu="b200")["NCCL"].high < 2048 * MIB < 63 * 32 * 12 * MIB
    assert parts(experts, gpu="gb200")["NCCL"].high > 63 * 32 * 12 * MIB
    assert parts(experts, FLEX, gpu="gb200")["NCCL"] == parts([group(64)], gpu="gb200")["NCCL"]


@pytest.mark.parametrize(
    ("flags", "name", "low", "high"),
    [
        (f"{FLEX} --expert-model-parallel-size 8", "DeepEP", 352, 352),
        (f"{FLEX} --expert-model-parallel-size 8 --moe-deepep-num-sms 40", "DeepEP", 672, 672),
        (f"{FLEX} --expert-model-parallel-size 64", "DeepEP", 713, 1817),
        (f"{FLEX} --expert-model-parallel-size 8 --moe-flex-dispatcher-backend hybridep", "HybridEP", 487, 487),
        ("--tp-comm-overlap", "user buffers", 10 * 56 + 96, 12 * 56 + 96),
        ("--tp-comm-overlap --fp8-format e4m3", "user buffers", 7 * 56 + 96, 8 * 56 + 96),
    ],
)
def test_buffers_have_their_sources_sizes(flags, name, low, high):
    assert parts(flags=flags)[name] == pytest.approx((low * MIB, high * MIB), abs=MIB)
    assert job_for(f"{JOB} {flags}").unbounded == []


@pytest.mark.parametrize(
    "flag", ["--moe-flex-dispatcher-backend ncclep", "--moe-paged-stash", "--use-sharp", "--enable-cuda-graph"]
)
def test_what_cannot_be_bounded_is_named(flag):
    (why,) = job_for(f"{JOB} {FLEX} {flag}").unbounded
    assert why.endswith(flag)


@pytest.mark.parametrize("dump", sorted((DATA / "megatron-dumps").glob("*.log")), ids=lambda path: path.stem)
def test_a_logs_defaults_are_no_doubt(dump):
    assert job_for(str(dump)).unbounded == []
