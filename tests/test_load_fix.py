"""reftrain.load_fix: as a script, among code that it does not know, and on an emulated Megatron 0.21.0."""

import copy
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.load_fix import __main__ as benchmark
from benchmarks.load_fix.loads import loads_of
from reftrain import load_fix
from reftrain.checks.weights import weights_are_current
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.subject import Megatron

SCRIPT = """\
import sys
assert "megatron" not in sys.modules and "torch" not in sys.modules
import megatron.core
from megatron.core.dist_checkpointing import serialization
print(__name__, sys.argv, serialization.force_all_tensors_to_non_fp8([]))
"""
OTHER_MEGATRON = {
    "core/__init__.py": "",
    "core/dist_checkpointing/serialization.py": "def force_all_tensors_to_non_fp8(values):\n    return 'its own'\n",
    "core/dist_checkpointing/dict_utils.py": "nested_values = iter",
    "core/dist_checkpointing/mapping.py": "ShardedBase = object",
}


def run(*arguments, rank="0", **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"RANK": rank}, **options)


@pytest.mark.parametrize("how", ["as a module", "as a copy"])
def test_it_runs_the_script_and_stays_out_of_code_that_it_does_not_know(tmp_path, how):
    for name, text in OTHER_MEGATRON.items():
        (tmp_path / "megatron" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "megatron" / name).write_text(text)
    (script := tmp_path / "pretrain_gpt.py").write_text(SCRIPT)
    # -S leaves out every installed package, reftrain too.
    launcher = ["-m", "reftrain.load_fix"] if how == "as a module" else ["-S", shutil.copy(load_fix.__file__, tmp_path)]

    done = run(*launcher, script, "--lr", "1")
    assert done.stdout == f"__main__ {[str(script), '--lr', '1']} its own\n", done.stderr
    assert [line.partition(" (")[0] for line in done.stderr.splitlines()] == ["load_fix: left out"] * 6
    assert "force_all_tensors_to_non_fp8 is not the code that this repair was written for" in done.stderr
    assert run(*launcher, script, rank="1").stderr == ""


def test_a_missing_script_is_named():
    done = run("-m", "reftrain.load_fix", "--num-layers", "2")
    assert (done.returncode, done.stderr.splitlines()[0]) == (2, "load_fix: there is no file --num-layers")


def test_only_consecutive_rows_of_one_tensor_are_joined_in_place():
    whole = torch.arange(12.0).view(4, 3)
    top, bottom = whole.chunk(2)
    assert load_fix._lie_end_to_end([top, bottom])
    for parts in ([bottom, top], [top, bottom.clone()], [top[:1], bottom], list(whole.chunk(3, dim=1)), [top, "text"]):
        assert not load_fix._lie_end_to_end(parts)


class BlockwiseStorage:
    def dequantize(self):
        scales = self._rowwise_scale_inv.repeat_interleave(128, 0)[: len(self._rowwise_data)]
        return self._rowwise_data * scales


class BlockwiseWeight(BlockwiseStorage):
    _is_2D_scaled, dtype = True, torch.float32

    def __init__(self, rows):
        self.shape = (rows, 4)
        self._rowwise_data, self._rowwise_scale_inv = torch.randn(rows, 4), torch.rand(-(-rows // 128), 1)

    def dim(self):
        return 2

    def detach(self):
        return copy.copy(self)


@pytest.mark.parametrize(("rows", "largest_part"), [(64, 64), (1024, 128), (1100, 256)])
def test_a_blockwise_weight_is_dequantized_in_parts_only_by_code_that_it_knows(monkeypatch, rows, largest_part):
    weight, parts = BlockwiseWeight(rows), []

    def dequantize(part):
        parts.append(len(part._rowwise_data))
        return part.dequantize()

    load_fix._dequantize_in_parts(dequantize, weight)
    assert parts.pop() == rows
    monkeypatch.setitem(load_fix._EXPECTED, load_fix._BANDS, [load_fix._fingerprint(BlockwiseStorage.dequantize)])
    assert torch.equal(load_fix._dequantize_in_parts(dequantize, weight), weight.dequantize())
    assert (max(parts), sum(parts)) == (largest_part, rows)


def test_an_optimizer_that_it_does_not_know_keeps_its_own_methods(capsys):
    adam = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    for _ in range(2):
        with load_fix._keeping_its_state(adam):
            assert "load_state_dict" not in vars(adam)
    assert capsys.readouterr().err.count("left out (allocate Adam's state once): torch.optim.adam.Adam is not") == 1


def test_on_megatron_it_loads_the_same_bits_and_passes_the_memory_rules(tmp_path):
    settings = Settings(megatron="0.21.0", known_failures="stock")
    stock = Megatron(tmp_path / "stock", "cpu", settings, benchmark.OBSERVER)
    fixed = Megatron(tmp_path / "fixed", "cpu", replace(settings, load_fix=True), benchmark.OBSERVER)
    loads = {load.name: load for load in loads_of("0.21.0")}
    for precision, name in [("fp8", "parallel-load"), ("fp8", "main-params"), ("bf16", "bf16-moments")]:
        _, outcome, before, after = benchmark.row_of(stock, fixed, *benchmark.cases_of(loads[name], precision, stock))
        assert outcome == "the same bits"
        # One fc1 in bf16 is 16,384 bytes, and each of the three copies is several of those.
        assert int(after.replace(",", "")) < (3 if precision == "fp8" else 1) * 16_384 < int(before.replace(",", ""))
    # That optimizer keeps its masters in its own state, where the probe must look.
    assert weights_are_current(stock["bf16-bf16-moments"]).passed
    said = (tmp_path / "fixed/fp8-parallel-load/logs/rank0.log").read_text()
    assert (said.count("load_fix: applied"), said.count("load_fix: left out")) == (4, 0)

    checks = {str(check): check for check in fixed.checks}
    for rule in ("memory-load-budget", "memory-gather-cost", "memory-resume-cost", "resume-bits", "coherent-weights"):
        check = checks[f"{rule}-resume-on-overlap"]
        assert fixed.judge(check).passed, fixed.judge(check)
        assert fixed.known_failure(check) is None
