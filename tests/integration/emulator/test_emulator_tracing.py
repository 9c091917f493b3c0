"""The emulator without values. It takes over its process, so one script makes every observation."""

import json
import subprocess
import sys

import pytest

from reftrain.record.allocations import ALLOCATE, CATCH_UP, HOLD_BACK

SCRIPT = """
import json, resource, torch, torch.distributed as dist
import reftrain.emulator
from reftrain.emulator.kernels import attention, mamba

reftrain.emulator.install("h100", values=False)
meter, seen = reftrain.emulator.meter(), {}

def observe(name, work):
    before = meter.current()
    meter.reset_peak()
    kept = work()
    seen[name] = [meter.peak() - before, meter.current() - before]

observe("a terabyte", lambda: (torch.ones(2**38, device="cuda") + 1).sum())
x = torch.ones(2**20, device="cuda", dtype=torch.bfloat16, requires_grad=True)
observe("dropout", lambda: torch.nn.functional.dropout(x, 0.1))
observe("compiled", lambda: torch.compile(lambda: (x.detach().float() * 2 + 1).half())())
y, places = x.detach(), torch.arange(4, device="cuda")
observe("compiled, writing by index", lambda: torch.compile(lambda: y.index_put_((places,), y[:4]))())
square = torch.ones(1024, 1024, device="cuda")
observe("first product", lambda: square @ square)
observe("second product", lambda: square @ square)

def activation(x):
    return (x * x.float().sigmoid()).bfloat16()

observe("an eager activation", lambda: activation(x))
observe("a compiled activation", lambda: torch.compile(activation)(x))
observe("compiled dropout", lambda: torch.compile(lambda: x + torch.nn.functional.dropout(x * 2, 0.1))())
output, gradient = torch.compile(activation)(x), torch.ones_like(x)
observe("its backward pass", lambda: torch.autograd.grad(output, x, gradient))
output = x.softmax(0)
observe("a softmax's backward pass", lambda: torch.autograd.grad(output, x, gradient, retain_graph=True))
output = x[places]
observe("an index's backward pass", lambda: torch.autograd.grad(output, x, gradient[:4]))
rows = torch.ones(32768, 8192, device="cuda", dtype=torch.bfloat16)
observe("a sum over rows", lambda: rows.sum(0))
tokens, rows = torch.zeros(4096, device="cuda", dtype=torch.long), rows[:4096, :2048]
observe("an embedding's gradient", lambda: torch.ops.aten.embedding_dense_backward(rows, tokens, 49152, -1, False))

q, k = (torch.ones(1, heads, 16384, 128, device="cuda", dtype=torch.bfloat16) for heads in (16, 4))
attention.metadata.version = lambda name: "2.18.0"
observe("cuDNN", lambda: attention._cudnn_workspace(q, k, k, deterministic=False))
observe("cuDNN, deterministic", lambda: attention._cudnn_workspace(q, k, k, deterministic=True))
seen["its name"] = [line.line for line in meter.alive_at_peak() if line.bytes == (1 + 128 + 8192) << 20]
q, k = q.transpose(1, 2), k.transpose(1, 2)
observe("flash, deterministic", lambda: attention._flash_attn_backward(q, q, k, k, deterministic=True).sum().item())

packed, weight, each = (x.new_ones(shape).requires_grad_() for shape in [(1, 4096, 10304), (6144, 4), (64,)])
operands = (packed, weight, None, each, each, each, 128)
scan = lambda: mamba.mamba_split_conv1d_scan_combined(*operands, headdim=64, ngroups=8)
observe("Mamba, tuning", scan)
observe("Mamba", scan)
output = scan()
gradient = torch.ones_like(output)
torch.autograd.grad(output, packed, gradient, retain_graph=True)
observe("Mamba's backward pass", lambda: torch.autograd.grad(output, packed, gradient, retain_graph=True))
observe("freed", lambda: square.untyped_storage().resize_(0))

meter.log.events.clear()
with torch.cuda.stream(side := torch.cuda.Stream()):
    on_the_side = torch.empty(7, dtype=torch.uint8, device="cuda")
on_the_side.record_stream(torch.cuda.current_stream())
del on_the_side
torch.cuda.synchronize()
seen["streams"] = [[size, stream == side.number, action] for size, stream, action in meter.log.events]
torch.cuda.memory._set_allocator_settings("expandable_segments:True")
seen["settings"] = meter.log.settings

dist.init_process_group("nccl", rank=700, world_size=4096)
counts = (torch.arange(2**16, device="cuda").view(-1, 4) % 4 < 3).sum(0)
gathered = counts.new_empty(4096 * 4)
dist.all_gather_into_tensor(gathered, counts)
dist.all_reduce(counts)
seen["integers"] = [counts.tolist(), gathered[-4:].tolist(), len(x[torch.arange(2**20, device="cuda") % 2 == 0])]
seen["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(json.dumps(seen), flush=True)
x[x > 0]
"""
MIB = 2**20


def test_a_trace_counts_as_a_gpu_would_and_refuses_a_size_that_it_cannot_know():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.stdout, done.stderr
    seen = json.loads(done.stdout)
    assert seen.pop("gigabytes") < 2
    assert seen == {
        "a terabyte": [2 * 2**40, 4],
        "dropout": [3 * MIB, 3 * MIB],
        "compiled": [2 * MIB, 2 * MIB],
        "compiled, writing by index": [2 * MIB, 0],
        "first product": [36 * MIB, 36 * MIB],
        "second product": [4 * MIB, 4 * MIB],
        "an eager activation": [10 * MIB, 6 * MIB],
        "a compiled activation": [2 * MIB, 2 * MIB],
        "compiled dropout": [3 * MIB, 3 * MIB],
        "its backward pass": [2 * MIB, 2 * MIB],
        "a softmax's backward pass": [4 * MIB, 2 * MIB],
        "an index's backward pass": [2 * MIB, 2 * MIB],
        "a sum over rows": [132 * MIB + 16384, 16384],
        "an embedding's gradient": [192 * MIB + 36_904_960, 192 * MIB],  # as an H100 allocated
        "cuDNN": [(1 + 128 + 128) * MIB, 0],
        "cuDNN, deterministic": [(1 + 128 + 8192) * MIB, 0],
        "its name": ["attention_workspace_at_most"],
        "flash, deterministic": [(1 + 128 + 9 * 128) * MIB, 0],
        # mamba_ssm's own Python, with its kernels left out, takes 164 and 422 MiB.
        "Mamba, tuning": [(164 + 256) * MIB, 64 * MIB],
        "Mamba": [164 * MIB, 64 * MIB],
        "Mamba's backward pass": [pytest.approx(422 * MIB, rel=0.01), 4096 * 10304 * 2],
        "freed": [0, -4 * MIB],
        "streams": [[7, True, ALLOCATE], [0, False, HOLD_BACK], [7, True, 0], [0, False, CATCH_UP]],
        "settings": ["expandable_segments:True,set:while-running"],
        "integers": [[2**26, 2**26, 2**26, 0], [2**14, 2**14, 2**14, 0], 2**19],
    }
    assert done.returncode == 3
    assert "not emulated: aten.index.Tensor in a trace" in done.stderr
