"""The Transformer Engine backend against a stand-in for the library. The real one is in the conformance suite."""

import sys
from dataclasses import replace
from functools import partial
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from reftrain.checks import memory
from reftrain.config.spec import PrecisionSpec
from reftrain.errors import InputError, RunError
from reftrain.probe.meter import CudaMeter, LiveBytesMeter
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.reference import dry_run
from reftrain.subjects.reference.adapter import Probing, measuring
from reftrain.subjects.reference.cases import MXFP8
from reftrain.subjects.reference.dry_run import MirrorPeers, shortened, world_of_one
from reftrain.subjects.reference.explain import explain_reference
from reftrain.subjects.reference.records import with_expectations
from reftrain.subjects.reference.scenario import scenario_of
from reftrain.subjects.reference.training_log import ConsoleLog
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer import hardware
from reftrain.trainer import loop as trainer
from reftrain.trainer.kernels import choice, te
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.kernels.fused import TransformerEngineBackend
from reftrain.trainer.kernels.te import checked_library
from reftrain.trainer.mxfp8 import E4M3, E5M2, Blocks
from tests.helpers import scenario_spec
from tests.te_double import RELEASES, STREAMS, WORKSPACE_BYTES, Double

EMULATED, NATIVE = Backend(), TransformerEngineBackend()
AUTO = PrecisionSpec(dtype="bf16", fp8="e4m3", gather="on", pad_routing=False, backend="auto")
HOPPER, GB200, DESKTOP = ("NVIDIA H100", 9), ("NVIDIA GB200", 10), ("NVIDIA RTX 5090", 12)


@pytest.fixture
def install(monkeypatch):
    """Puts a release, or none, where the real one would be."""

    def forget():
        te.load_library.cache_clear()
        checked_library.cache_clear()

    def install(release, kind=Double):
        def version(name):
            if release is None:
                raise metadata.PackageNotFoundError(name)
            return release

        found = SimpleNamespace(version=version, PackageNotFoundError=metadata.PackageNotFoundError)
        monkeypatch.setattr(hardware, "metadata", found)
        double = kind(release or RELEASES[0])
        for name, module in double.modules().items():
            monkeypatch.setitem(sys.modules, name, module)
        return double

    monkeypatch.setattr(te, "_WORKSPACE_BYTES", WORKSPACE_BYTES)
    forget()
    yield install
    forget()


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(*gpus):
        found = [SimpleNamespace(name=name, major=major, minor=0) for name, major in gpus]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)

    return plug_in


def quantized(rows, columns, seed, element=E4M3):
    """Some bands of a larger matrix, as in a bucket. Scales vary both ways, and sums of products are exact in fp32."""
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(seed))
    gains = 2.0 ** (draw(3, (rows + 64, 1)) + draw(3, (1, columns)))
    return EMULATED.quantize(draw(-3, 4, gains.shape) * gains, element)[32 : 32 + rows]


def three_products(backend, x, w, dy, sizes):
    dw = torch.ones(w.rowwise.data.shape)
    backend.mxfp8_weight_grad(dy.columnwise, x.columnwise, sizes, dw, add=True)
    return (
        backend.mxfp8_forward(x.rowwise, w.rowwise, sizes),
        backend.mxfp8_input_grad(dy.rowwise, w.columnwise, sizes),
        dw,
    )


@pytest.mark.parametrize("release", RELEASES)
def test_products_equal_the_emulation(install, release):
    double = install(release)
    for sizes, out, inner, element in [
        ([96], 32, 160, E4M3),
        ([128], 256, 128, E5M2),
        ([0, 160, 32, 0, 128, 0], 96, 64, E5M2),
        ([0, 32], 128, 128, E4M3),
        ([0, 0], 32, 32, E4M3),
        ([0], 32, 32, E4M3),
    ]:
        operands = quantized(sum(sizes), inner, 1), quantized(len(sizes) * out, inner, 2)
        operands += (quantized(sum(sizes), out, 3, element),)
        found = three_products(NATIVE, *operands, sizes)
        assert not sum(sizes) or double.calls[-3:] == ["grouped" if len(sizes) > 1 else "dense"] * 3
        torch.testing.assert_close(found, three_products(EMULATED, *operands, sizes), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "scales_shared"), [(128, True), (96, False)])
def test_the_library_reads_the_gathered_bytes_in_place(install, rows, scales_shared):
    double, w = install("2.12.0"), quantized(2 * rows, 128, 1).rowwise
    NATIVE.mxfp8_forward(quantized(64, 128, 2).rowwise, w, [32, 32])
    data, scales = double.addresses[-2]
    assert data == w.data[rows:].data_ptr()
    assert (scales == w.scales[rows:].data_ptr()) == scales_shared


def test_tensors_that_the_library_would_misread_are_refused(install):
    install("2.12.0")
    x = quantized(128, 128, 1)
    shifted = torch.zeros(128 * 4 + 1, dtype=torch.uint8)[1:].view(128, 4)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        NATIVE.mxfp8_forward(Blocks(x.rowwise.data, shifted), x.rowwise, [128])
    with pytest.raises(ValueError, match="contiguous"):
        NATIVE.mxfp8_weight_grad(x.columnwise, x.columnwise, [64, 64], torch.zeros(128, 256).T, add=True)


class Overwrites(Double):
    def gemm(self, a, b, out, layout, accumulate):
        super().gemm(a, b, out, layout, False)


class AddsInBf16(Double):
    def gemm(self, a, b, out, layout, accumulate):
        super().gemm(a, b, out, layout, accumulate)
        out.copy_(out.bfloat16())


class KnowsOnlyE4M3(Double):
    def elements(self, data, element):
        return super().elements(data, "e4m3")


class MisreadsScales(Double):
    def gains(self, scales, lines, length):
        return super().gains(scales, lines, length).roll(32, dims=1)


class ForgetsAStream(Double):
    def grouped_gemm(self, A, B, out, layout, accumulate):
        super().grouped_gemm(A, B, out, layout, accumulate)
        for late in out[STREAMS:]:
            late.zero_()


class HasNoKernel(Double):
    def gemm(self, *arguments):
        raise RuntimeError("no algorithm")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (Overwrites, "dense weight gradient, with E4M3 gradients, differs from the emulation in"),
        (AddsInBf16, "dense weight gradient"),
        (KnowsOnlyE4M3, "dense input gradient, with E5M2"),
        (MisreadsScales, "dense forward product"),
        (ForgetsAStream, "grouped forward product"),
        (HasNoKernel, "dense forward product, with E4M3 gradients, raised RuntimeError.*no algorithm"),
    ],
)
def test_a_library_that_fails_the_self_check_multiplies_nothing(install, fault, named):
    install("2.12.0", fault)
    x = quantized(32, 32, 1).rowwise
    with pytest.raises(RunError, match=rf"Transformer Engine 2\.12\.0 failed its start-up check: the {named}"):
        NATIVE.mxfp8_forward(x, x, [32])


def test_a_library_that_cannot_be_imported_is_refused(install, monkeypatch):
    install("2.12.0")
    monkeypatch.setitem(sys.modules, "transformer_engine_torch", None)
    with pytest.raises(InputError, match=r"installed, but cannot be loaded.*transformer_engine_torch"):
        checked_library("cpu")


@pytest.mark.parametrize(
    ("gpus", "release", "missing", "noted"),
    [
        ([GB200], "2.8.0+f00d", None, False),
        ([GB200, GB200], "2.21.0", None, False),
        ([GB200], None, "Transformer Engine, which is not installed", True),
        ([GB200], "2.7.0", "Transformer Engine 2.8 or later, not 2.7.0", True),
        ([HOPPER], "2.12.0", "NVIDIA H100 is 9.0: .* its quantizer silently returns garbage", False),
        ([HOPPER], None, "a Blackwell GPU", False),
        ([GB200, HOPPER], "2.12.0", "NVIDIA H100", False),
        ([DESKTOP], "2.12.0", r"10.x or 11.x, and NVIDIA RTX 5090 is 12.0\. ", False),
    ],
)
def test_auto_is_native_wherever_te_is_not_refused(install, plug_in, gpus, release, missing, noted):
    install(release)
    plug_in(*gpus)
    assert choice.choose_backend("auto", "cuda").name == ("triton" if missing else "te")
    note = choice.fallback_note(AUTO, "cuda")
    assert missing in note if noted else note is None
    assert choice.fallback_note(replace(AUTO, fp8=None), "cuda") is None
    if missing:
        with pytest.raises(InputError, match=missing):
            choice.choose_backend("te", "cuda")
    assert not te.load_library.cache_info().currsize


def test_a_run_on_the_cpu_is_never_native(install, plug_in):
    install("2.12.0")
    plug_in(GB200)
    assert choice.choose_backend("auto", "cpu").name == "torch"
    with pytest.raises(InputError, match="needs a Blackwell GPU, and this run is on a CPU"):
        choice.choose_backend("te", "cpu")


def test_the_gb200_tier_insists_and_its_rehearsal_does_not():
    for rehearsal, backend in ((False, "te"), (True, "auto")):
        scenario = scenario_of(Settings(rehearsal=rehearsal), "gb200")
        assert {scenario.job_of(case, [], None).spec.precision.backend for case in scenario.cases.values()} == {backend}


class NativeOnTheCpu(Backend):
    """The backend's products, without Triton's kernels."""

    name, mxfp8 = NATIVE.name, NATIVE.mxfp8
    mxfp8_forward, mxfp8_input_grad = NATIVE.mxfp8_forward, NATIVE.mxfp8_input_grad
    mxfp8_weight_grad = NATIVE.mxfp8_weight_grad


def train(flags):
    spec = shortened(scenario_spec(" ".join(["--num-layers 1", *flags])), steps=2)
    world = world_of_one(spec, 0, torch.device("cpu"), partial(MirrorPeers, None))
    with measuring(spec, world) as phases:
        probing = Probing(phases)
        run = trainer.Trainer(spec, world, None, [probing, ConsoleLog(phases)])
        run.run()
    return with_expectations(probing.record(run))


@pytest.fixture
def native_runs(monkeypatch):
    for module in (choice, trainer):
        monkeypatch.setattr(module, "choose_backend", lambda *_: NativeOnTheCpu())
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    monkeypatch.setattr(LiveBytesMeter, "release_workspaces", CudaMeter.release_workspaces)


@pytest.mark.usefixtures("native_runs")
@pytest.mark.parametrize("release", ["2.8.0", "2.21.0"])
def test_a_native_run_says_so_and_obeys_the_memory_rules(install, capsys, release):
    install(release)
    record = train([*MXFP8, "--fp8-param-gather"])
    assert "(native, te kernels)" in capsys.readouterr().out
    assert record.environment.items() >= {"mxfp8": "native", "transformer_engine": release}.items()
    for verdict in (memory.rest_equals_ledger(record), memory.nothing_accumulates(record)):
        assert verdict.passed, verdict
    build, first_step, *_ = record.ranks[0].phases
    assert (build.owners["workspaces"], first_step.owners["workspaces"]) == (0, (1 + STREAMS) * WORKSPACE_BYTES)


@pytest.mark.usefixtures("native_runs")
def test_explain_says_when_it_measured_native_products(install, monkeypatch):
    install("2.12.0")
    record = train(MXFP8)
    monkeypatch.setattr(dry_run, "replay", lambda arms, rank: [record] * len(arms))
    notes = explain_reference(read_launch(SCENARIO, {}, []), [*MXFP8, "--ranks", "1"], replayed=True).notes
    assert notes[-1].startswith("MXFP8 products are native")


@pytest.mark.usefixtures("native_runs")
def test_the_self_check_comes_before_the_build_and_only_for_mxfp8(install, capsys):
    install("2.12.0", Overwrites)
    with pytest.raises(RunError, match="start-up check"):
        train(MXFP8)
    assert "training on" not in capsys.readouterr().out
    assert train(["--bf16"]).environment["mxfp8"] is None


@pytest.mark.parametrize("release", ["2.8.0", "2.21.0"])
def test_a_rank_without_tokens_still_makes_its_workspaces(install, release):
    install(release)
    x, w = quantized(0, 32, 1).rowwise, quantized(64, 32, 2).rowwise
    checked_library("cpu")
    with LiveBytesMeter() as meter:
        NATIVE.mxfp8_forward(x, w, [0, 0])
        assert meter.current() == STREAMS * WORKSPACE_BYTES
