"""reftrain.load_fix on an emulated Megatron 0.21.0, and on Transformer Engine's own Adam."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from reftrain.checks.weights import weights_are_current
from reftrain.runner.settings import Settings
from reftrain.subjects.megatron.rank.start import environment_with
from reftrain.subjects.megatron.releases import sources
from reftrain.subjects.megatron.releases.sources import Wheel, cache_folder, unpacked
from reftrain.subjects.megatron.suite.subject import Megatron
from tests.integration.load_fix.comparison import OBSERVER, cases_of, row_of
from tests.integration.load_fix.loads import loads_of

HERE = Path(__file__).parent


def test_on_megatron_it_loads_the_same_bits_and_passes_the_memory_rules(tmp_path):
    settings = Settings(megatron="0.21.0")
    stock = Megatron(tmp_path / "stock", "cpu", settings, OBSERVER)
    fixed = Megatron(tmp_path / "fixed", "cpu", replace(settings, load_fix=True), OBSERVER)
    loads = {load.name: load for load in loads_of("0.21.0")}
    for precision, name in [("fp8", "parallel-load"), ("fp8", "main-params"), ("bf16", "bf16-moments")]:
        _, outcome, before, after = row_of(stock, fixed, *cases_of(loads[name], precision, stock))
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


def test_transformer_engines_adam_shares_no_state_and_keeps_what_others_set_on_it():
    megatron = sources.megatron_source("0.21.0", print)
    folders = sources.python_path(megatron, sources.transformer_engine_source(None, megatron, print), print)
    environment = os.environ | {"RANK": "0"} | environment_with(folders, {"CUDA_VISIBLE_DEVICES": ""}, cache_folder())
    done = subprocess.run(
        [sys.executable, HERE / "fused_adam.py"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("bf16-moments", "applied (allocate Adam's state once)"),
        ("fp16-moments", "applied (allocate Adam's state once)"),
        ("resume", "left out (allocate Adam's state once): the optimizer has its own load_state_dict"),
    ],
)
def test_it_loads_the_same_bits_inside_megatron_bridges_own_changes_to_adam(tmp_path, monkeypatch, name, said):
    bridge = unpacked(Wheel("megatron-bridge", "0.8.0", ("--ignore-requires-python",)), print)
    monkeypatch.setenv("MEGATRON_BRIDGE", str(bridge))
    settings, observer = Settings(megatron="0.21.0"), HERE / "bridge.py"
    stock = Megatron(tmp_path / "stock", "cpu", settings, observer)
    fixed = Megatron(tmp_path / "fixed", "cpu", replace(settings, load_fix=True), observer)
    load = next(load for load in loads_of("0.21.0") if load.name == name)
    _, outcome, before, after = row_of(stock, fixed, *cases_of(load, "bf16", stock))
    print(name, before, after)
    assert outcome == "the same bits"
    assert int(after.replace(",", "")) <= int(before.replace(",", ""))
    assert f"load_fix: {said}" in (tmp_path / f"fixed/bf16-{name}/logs/rank0.log").read_text()
