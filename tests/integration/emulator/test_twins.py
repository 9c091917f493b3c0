"""Each twin against Triton's interpreter, on every source that it stands in for. And a fork's own kernel."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from reftrain import emulator
from reftrain.conformance import kernel_cases
from reftrain.emulator.kernels import twins
from reftrain.subjects.megatron.releases import sources

ROOT = Path(__file__).parents[3]
FUSIONS = "megatron/core/fusions"
DENSE = """torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 1 --hidden-size 64 --num-attention-heads 2 \\
    --swiglu --disable-bias-linear --seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 \\
    --global-batch-size 1 --train-iters 100 --lr 1e-3 --tokenizer-type NullTokenizer --vocab-size 255 --mock-data"""
SIDE = SimpleNamespace(module=lambda name: nullcontext(importlib.import_module(name)))


def padded_routes():
    module = sys.modules["megatron.core.fusions.fused_pad_routing_map"]
    routed = (torch.rand(40, 5) < torch.linspace(0, 1, 5)).cuda()
    return {"map": module.fused_pad_routing_map(routed, 16)}


CASES = {
    "permutation": [lambda: kernel_cases.permutation(SIDE, tokens=12), lambda: kernel_cases.chunk_sort(SIDE)],
    "fused_mla_yarn_rope_apply": [lambda: kernel_cases.latent_rope(SIDE)],
    "fused_pad_routing_map": [padded_routes],
    "fused_swiglu_triton": [lambda: kernel_cases.swiglu(SIDE)],
}


def results_of(module):
    torch.manual_seed(0)
    return [case() for case in CASES[module]]


def compare(fingerprint, module, place):
    """`place` is Transformer Engine's folder, or the one file of Megatron's."""
    if module == "permutation":
        sys.path.insert(0, place)
    else:
        spec = importlib.util.spec_from_file_location(f"megatron.core.fusions.{module}", place)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    ran, expected = set(), {twin for name, twin in twins.TWINS.items() if name.startswith(f"{module}.")}
    for name, twin in list(twins.TWINS.items()):
        twins.TWINS[name] = lambda launch, twin=twin: (ran.add(twin), twin(launch))
    twins.CHECKED = {fingerprint: module}
    by_twins = results_of(module)
    assert {getattr(twin, "func", twin) for twin in ran} == {getattr(twin, "func", twin) for twin in expected}
    twins.TWINS.clear()
    for found, interpreted in zip(by_twins, results_of(module), strict=True):
        for name, values in interpreted.items():
            allowed = kernel_cases.TOLERANCES.get(values.dtype, 0) * values.abs().max().item()
            torch.testing.assert_close(found[name], values, rtol=0, atol=allowed)


def serve():
    emulator.install()
    importlib.import_module("megatron.core.config").set_experimental_flag(True)  # this Megatron hosts the files
    for request in sys.stdin:
        if not os.fork():
            compare(*ast.literal_eval(request))
            os._exit(0)
        print(os.wait()[1], flush=True)


@pytest.fixture(scope="module")
def agrees():
    host = sources.unpacked(sources.Wheel("megatron-core", "0.16.1", ("--ignore-requires-python",)), print)
    paths = os.pathsep.join(map(str, [host, sources.unpacked(sources._EINOPS, print)]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=environment, **pipes) as server:

        def agrees(*arguments):
            print(tuple(map(str, arguments)), file=server.stdin, flush=True)
            return server.stdout.readline() == "0\n"

        yield agrees


@pytest.mark.parametrize("fingerprint", twins.CHECKED, ids=lambda key: "-".join(twins.CHECKED[key]))
def test_twins_give_what_the_source_gives(agrees, fingerprint, tmp_path):
    module, source = twins.CHECKED[fingerprint]
    if module == "permutation":
        place = sources.transformer_engine_source(source, None, print).folder
    elif "." in source:
        wheel = sources.Wheel("megatron-core", source, ("--ignore-requires-python",))
        place = sources.unpacked(wheel, print) / FUSIONS / f"{module}.py"
    else:
        clone, place = os.environ.get("REFTRAIN_TEST_MEGATRON_CLONE"), tmp_path / f"{module}.py"
        if not clone:
            pytest.skip("needs a clone of Megatron-LM in REFTRAIN_TEST_MEGATRON_CLONE")
        place.write_bytes(subprocess.check_output(["git", "-C", clone, "show", f"{source}:{FUSIONS}/{module}.py"]))
    assert agrees(fingerprint, module, place)


def test_a_fault_in_a_forks_triton_kernel_fails_the_suite(run_pytest, tmp_path):
    """The gate's gradient loses a term, in a kernel that has a twin."""
    fork = shutil.copytree(sources.megatron_source("0.21.0", print).folder, tmp_path / "fork")
    file = fork / FUSIONS / "fused_swiglu_triton.py"
    file.write_text(file.read_text().replace("g * sig * (1.0 + gate * (1.0 - sig)) * up", "g * sig * up"))
    (tmp_path / "job.sh").write_text(DENSE)
    options = ["--pyargs", "reftrain.conformance", "-m", "cpu", "-k", "script-fusions"]
    status, output = run_pytest(*options, "--reftrain-megatron=fork", "--reftrain-launch=job.sh", "-vv")
    assert (status, "the gradient of decoder.layers.0.mlp.linear_fc1" in output) == (1, True), output


if __name__ == "__main__":
    serve()
