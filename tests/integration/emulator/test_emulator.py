"""The emulated GPU and its collectives.

Installing changes torch for good, so a server installs once and forks the ranks of each scenario.
"""

import copy
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from reftrain import emulator
from reftrain.emulator import nccl

ROOT = Path(__file__).parents[3]
SCENARIOS = {}
REFUSALS = {}


def scenario(ranks):
    def register(function):
        SCENARIOS[function.__name__] = function, ranks
        return function

    return register


def refused(message):
    def register(function):
        REFUSALS[function.__name__] = function, message
        return function

    return register


def gpu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


@scenario(ranks=1)
def results_are_where_their_inputs_are():
    host = torch.ones(4)
    device = host.cuda()
    assert (device * 2).device == torch.device("cuda", 0)
    assert device.new_zeros(3).is_cuda
    assert torch.zeros(3, device=torch.cuda.current_device()).type() == "torch.cuda.FloatTensor"
    assert not (host * 2).is_cuda
    assert not torch.empty_like(device, device="cpu").is_cuda
    assert not host.copy_(device).is_cuda
    assert copy.deepcopy(device).is_cuda
    with torch.device("meta"):
        assert torch.empty(3).is_meta
    with torch.device("cuda"):
        assert torch.arange(3).is_cuda
        assert not torch.arange(3, device="cpu").is_cuda


@scenario(ranks=1)
def weights_in_bf16_are_drawn_in_fp32():
    drawn = []
    for dtype in (torch.bfloat16, torch.float32):
        torch.cuda.manual_seed(0)
        drawn.append(torch.empty(1001, dtype=dtype, device="cuda").normal_(0, 0.02).bfloat16())
    assert torch.equal(*drawn)


@scenario(ranks=1)
def a_librarys_operator_works_on_the_gpu_inside():
    @torch.library.custom_op("library::doubled", mutates_args=())
    def doubled(values: torch.Tensor) -> torch.Tensor:
        twice = values * 2
        assert twice.is_cuda
        return twice

    assert doubled(gpu(1, 2)).tolist() == [2, 4]


@triton.jit
def in_assembly(pointer):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(pointer)], tl.float32, True, 1)


@triton.jit
def squared_if_negative(values):
    return tl.where(values < 0, values * values, values)


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 16})], key=["count"])
@triton.heuristics({"RAGGED": lambda arguments: arguments["count"] % 4 > 0})
@triton.jit
def add_to_squares(pointer, addends, sums, count, BLOCK: tl.constexpr, RAGGED: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count if RAGGED else None
    values = tl.load(pointer + offsets, inside, 0.0)
    tl.store(sums + tl.program_id(0), tl.sum(values))
    tl.store(pointer + offsets, squared_if_negative(values) + tl.load(addends + offsets, inside), inside)


@scenario(ranks=1)
def a_triton_kernel_without_a_twin_is_interpreted_in_place():
    for dtype in (torch.float32, torch.bfloat16):
        whole, addends = torch.randn(64, device="cuda").to(dtype), torch.randn(30, device="cuda")
        part, sums, expected = whole[5:35], whole.new_zeros(2), whole.clone()
        expected[5:35] = torch.where(part < 0, part * part, part) + addends
        expected_sums = torch.stack([block.sum() for block in part.split(16)])
        emulator.meter().reset_peak()
        add_to_squares[lambda meta: (triton.cdiv(30, meta["BLOCK"]),)](part, addends, sums, 30)
        assert emulator.meter().peak() == emulator.meter().current()
        assert torch.equal(whole, expected)
        torch.testing.assert_close(sums, expected_sums)


@scenario(ranks=1)
def megatrons_shared_storage_reaches_every_view_and_is_counted_once():
    from torch.utils.cpp_extension import load_inline

    meter = emulator.meter()
    before = meter.current()
    emptied, recomputed = gpu(0, 0, 0), gpu(1, 2, 3)
    view = emptied[1:]
    emptied.untyped_storage().resize_(0)
    load_inline(name="share_storage_ext", cpp_sources="").share_storage(emptied, recomputed)
    assert view._version == 0
    view.mul_(2)
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        assert recomputed.tolist() == [1, 4, 6]
    del recomputed
    assert emptied.tolist() == [1, 4, 6]
    assert meter.current() - before == 12
    emptied.untyped_storage().resize_(0)
    assert meter.current() == before


class FallsBack(torch.Tensor):
    """As Transformer Engine's tensors do for an operator that they do not know."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return super().__torch_dispatch__(func, types, [[part.values for part in args[0]]], kwargs)


@scenario(ranks=1)
def what_a_subclass_computes_behind_the_modes_is_counted():
    wrapper = torch.Tensor._make_wrapper_subclass(FallsBack, [2], device="cuda")
    wrapper.values = gpu(1, 2)
    before = emulator.meter().current()
    joined = torch.cat([wrapper, wrapper])
    assert joined.is_cuda
    assert emulator.meter().current() - before == 16


@scenario(ranks=1)
def a_move_copies_and_staying_does_not():
    device = gpu(1, 2)
    device.cpu().zero_()
    assert device.tolist() == [1, 2]
    assert device.to("cuda") is device
    file = io.BytesIO()
    torch.save(device, file)
    assert torch.load(io.BytesIO(file.getvalue())).is_cuda
    assert not torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cuda


@scenario(ranks=1)
def a_module_trains_on_the_gpu():
    layer = torch.nn.Linear(8, 4).cuda().bfloat16()
    inputs = torch.ones(3, 8, device="cuda", dtype=torch.bfloat16)
    layer(inputs)[:2].sum().backward()
    assert layer.weight.grad.is_cuda
    assert layer.weight.grad.unique().tolist() == [2]


@scenario(ranks=1)
def the_meter_counts_the_gpus_bytes_and_names_their_lines():
    meter = emulator.meter()
    kept = torch.zeros(1000, device="cuda")
    host = torch.zeros(5000)
    line = sys._getframe().f_lineno + 1
    temporary = kept[:500] + 1
    del temporary, host
    assert (meter.current(), meter.peak()) == (4000, 6000)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4000, 6000)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] == 6000
    assert meter.alive_at_peak()[1].line.startswith(f"emulator/test_emulator.py:{line} ")
    torch.cuda.reset_peak_memory_stats()
    assert meter.aside(lambda: (torch.ones(1000, device="cuda") + kept).sum().item()) == 1000
    assert meter.peak() == 4000
    kept.untyped_storage().resize_(0)
    assert meter.current() == 0


@scenario(ranks=1)
def a_kernels_outputs_are_counted_and_its_temporaries_are_not():
    import transformer_engine_torch as tex

    x = torch.ones(64, 128, device="cuda", dtype=torch.bfloat16)
    weight = x[0]
    out, _, inverse_deviation = tex.rmsnorm_fwd(x, weight, 1e-6, None, None, tex.DType.kBFloat16, 0, False)
    assert emulator.meter().peak() == x.nbytes + out.nbytes + inverse_deviation.nbytes
    assert out._version == 0


@scenario(ranks=1)
def unwritten_memory_is_nan():
    assert torch.empty(5, device="cuda", dtype=torch.bfloat16).isnan().all()


@scenario(ranks=1)
def the_gpu_has_its_own_random_numbers():
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first, second)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first)


def report_device(tensors, answers):
    answers.put(tensors.get().is_cuda and torch.cuda.device_count() == 1)


@scenario(ranks=1)
def a_spawned_process_shares_the_gpu():
    context = multiprocessing.get_context("spawn")
    tensors, answers = context.SimpleQueue(), context.SimpleQueue()
    child = context.Process(target=report_device, args=(tensors, answers))
    child.start()
    tensors.put(gpu(1))
    assert answers.get()
    child.join()


@scenario(ranks=2)
def a_collective_lands_only_when_awaited():
    total = gpu(dist.get_rank() + 1)
    work = dist.all_reduce(total, async_op=True)
    dist.barrier(dist.new_group())
    torch.cuda.current_stream().synchronize()
    assert total.item() == dist.get_rank() + 1
    work.wait()
    assert total.item() == 3


@scenario(ranks=2)
def a_watched_collective_is_awaited_only_through_its_own_kind():
    buffers = [gpu(1), gpu(2), gpu(3)]
    with nccl.watching() as flights:
        handles = [dist.all_reduce(buffer, async_op=True) for buffer in buffers]
    buffers[2].zero_()
    torch.cuda.synchronize()
    dist.barrier()
    assert [flight.awaited for flight in flights] == [False, False, False]
    handles[1].wait()
    assert [flight.awaited for flight in flights] == [True, True, False]
    assert [flight.disturbed for flight in flights] == [False, False, True]


@scenario(ranks=2)
def only_a_sum_in_place_leaves_one_ranks_buffer_free():
    alone, _ = dist.new_subgroups(1)
    buffers = [gpu(1.0), gpu(2.0), gpu(3.0)]
    with nccl.watching() as flights:
        dist.reduce_scatter_tensor(buffers[0], buffers[0], group=alone, async_op=True)
        dist.reduce_scatter_tensor(gpu(0.0), buffers[1], group=alone, async_op=True)
        handle = dist.all_reduce(buffers[2], dist.ReduceOp.AVG, group=alone, async_op=True)
    for buffer in buffers:
        buffer.zero_()
    handle.wait()
    assert [flight.disturbed for flight in flights] == [False, True, True]


@scenario(ranks=2)
def coalesced_gathers_land_together():
    rank = dist.get_rank()
    buffers = [gpu(0, 0), gpu(0, 0)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for buffer in buffers:
            buffer[rank] = rank + 1
            dist.all_gather_into_tensor(buffer, buffer[rank : rank + 1], async_op=True)
    assert [buffer[1 - rank].item() for buffer in buffers] == [0, 0]
    manager.wait()
    assert [buffer.tolist() for buffer in buffers] == [[1, 2], [1, 2]]


@scenario(ranks=2)
def what_nccl_orders_has_landed():
    first, second, third = gpu(1), gpu(2), gpu(3)
    dist.all_reduce(first, async_op=True)
    work = dist.all_reduce(second, async_op=True)
    dist.all_reduce(third, async_op=True)
    work.wait()
    assert (first.item(), second.item(), third.item()) == (2, 4, 3)
    torch.cuda.synchronize()
    assert third.item() == 6


@scenario(ranks=2)
def a_collective_may_read_what_an_earlier_one_writes():
    buffer, shard = gpu(1, 2), gpu(0)
    dist.reduce_scatter_tensor(shard, buffer, async_op=True)
    dist.all_gather_into_tensor(buffer, shard, async_op=True).wait()
    assert buffer.tolist() == [2, 4]


@scenario(ranks=2)
def overwriting_an_input_before_the_wait_shows():
    shard, whole = gpu(1), gpu(0, 0)
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)
    shard.fill_(7)
    work.wait()
    assert whole[dist.get_rank()] == 7


@scenario(ranks=2)
def ranks_may_wait_in_different_orders():
    totals = [gpu(1), gpu(2)]
    works = [dist.all_reduce(total, group=dist.new_group(), async_op=True) for total in totals]
    for work in works if dist.get_rank() else reversed(works):
        work.wait()
    assert [total.item() for total in totals] == [2, 4]


@scenario(ranks=2)
def a_receive_lands_only_when_awaited():
    peer = 1 - dist.get_rank()
    received = gpu(-1)
    operations = [dist.P2POp(dist.isend, gpu(dist.get_rank()), peer), dist.P2POp(dist.irecv, received, peer)]
    works = dist.batch_isend_irecv(operations)
    assert received.item() == -1
    for work in works:
        work.wait()
    assert received.item() == peer


@scenario(ranks=2)
def an_observer_lands_nothing():
    def observe():
        seen = pending.clone()
        dist.all_reduce(seen)
        torch.cuda.synchronize()
        return seen.item()

    pending = gpu(1)
    work = dist.all_reduce(pending, async_op=True)
    assert emulator.meter().aside(observe) == 2
    assert pending.item() == 1
    assert emulator.meter().peak() == 4
    work.wait()
    assert pending.item() == 2


@scenario(ranks=3)
def sums_run_in_rank_order_however_a_buffer_is_cut():
    parts = torch.randn(3, 30, generator=torch.Generator().manual_seed(0))
    expected = parts[0] + parts[1] + parts[2]
    assert not torch.equal(expected, parts[2] + parts[1] + parts[0])
    rank = dist.get_rank()
    whole, shard = parts[rank].cuda(), torch.empty(10, device="cuda")
    dist.reduce_scatter_tensor(shard, whole)
    dist.all_reduce(whole)
    assert torch.equal(whole.cpu(), expected)
    assert torch.equal(shard.cpu(), expected.chunk(3)[rank])


@scenario(ranks=3)
def the_other_collectives_agree_with_gloo():
    def results(device, group):
        rank = dist.get_rank()
        source = torch.arange(6.0, device=device) + 10 * rank
        exchanged = torch.empty(3 * (rank + 1), device=device)
        dist.all_to_all_single(exchanged, source, [rank + 1] * 3, [1, 2, 3], group=group)
        largest, broadcast, reduced, scattered = (source.clone() for _ in range(4))
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
        dist.broadcast(broadcast, 2, group=group)
        dist.reduce(reduced, 1, group=group)
        dist.scatter(scattered, [source + peer for peer in range(3)] if rank == 1 else None, 1, group=group)
        everyone, gathered = [None] * 3, [None] * 3
        dist.all_gather_object(everyone, "x" * rank, group=group)
        dist.gather_object(rank, gathered if rank == 0 else None, group=group)
        tensors = [exchanged, largest, broadcast, scattered, reduced * (rank == 1)]
        return [tensor.tolist() for tensor in tensors], everyone, gathered

    assert results("cuda", None) == results("cpu", dist.new_group(backend="gloo"))


@refused("transformer_engine_torch.fused_topk_with_score_function_fwd")
def a_missing_kernel():
    from transformer_engine_torch import fused_topk_with_score_function_fwd

    fused_topk_with_score_function_fwd()


@refused("transformer_engine_torch.dequantize with this release's arguments")
def an_unknown_argument():
    import transformer_engine_torch as tex

    tex.dequantize(gpu(1), tex.DType.kFloat32, stochastic=True)


@refused("the kernel convert on a tensor in host memory")
def a_kernel_on_the_host():
    import transformer_engine_torch as tex

    tex.dequantize(torch.ones(2), tex.DType.kFloat32)


@refused("the Triton kernel __main__.in_assembly, at which Triton's interpreter stops")
def a_triton_kernel_that_cannot_be_interpreted():
    in_assembly[(1,)](gpu(1))


@refused("the Triton kernel __main__.in_assembly on a tensor in host memory")
def a_triton_kernel_on_the_host():
    in_assembly[(1,)](torch.ones(1))


@refused("torch.cuda.CUDAGraph")
def a_cuda_graph():
    torch.cuda.CUDAGraph()


@refused("the use of CUDA in `torch.hann_window(4, device=")
def a_factory_that_is_not_wrapped():
    torch.hann_window(4, device="cuda")


def run_rank(name, rank, ranks, folder):
    signal.alarm(120)
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        if ranks > 1:
            dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
        (SCENARIOS | REFUSALS)[name][0]()
        if ranks > 1:
            dist.barrier()
    except BaseException:  # a refusal must get past even this
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve():
    emulator.install()
    assert threading.active_count() == 1
    for request in sys.stdin:
        name, ranks, folder = json.loads(request)
        children = [os.fork() or run_rank(name, rank, ranks, Path(folder)) for rank in range(ranks)]
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]), flush=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    command = [sys.executable, "-m", "tests.integration.emulator.test_emulator"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as server:

        def run(name, ranks):
            folder = tmp_path_factory.mktemp(name)
            print(json.dumps([name, ranks, str(folder)]), file=server.stdin, flush=True)
            statuses = json.loads(server.stdout.readline())
            return statuses, "".join(log.read_text() for log in sorted(folder.glob("*.log")))

        yield run


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_emulator(run, name):
    statuses, log = run(name, SCENARIOS[name][1])
    assert set(statuses) == {0}, log


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_thing_and_cannot_be_caught(run, name):
    statuses, log = run(name, 1)
    assert log.splitlines()[-1].startswith(f"not emulated: {REFUSALS[name][1]}"), log
    assert statuses == [emulator.NotEmulatedError.exit_status]


def test_importing_the_package_imports_no_torch():
    code = "import sys, reftrain.emulator; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


if __name__ == "__main__":
    serve()
