"""On a CPU, the emulator gives the bytes that Transformer Engine 2.12 gave on an H200.

On a GPU, `python -m tests.integration.emulator.test_emulator_recipes` prints them again.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("engine", ["2.8.0", "2.21.0"])
def test_the_quantizers_give_the_recorded_bytes(engine):
    from reftrain.subjects.megatron.releases.sources import megatron_source, python_path, transformer_engine_source

    megatron = megatron_source(str(ROOT / "tests/data/stand-in-megatron"), print)
    folders = python_path(megatron, transformer_engine_source(engine, megatron, print), print)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *folders])), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, __file__, "h100"], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == json.loads((ROOT / "tests/data/te-recipes.json").read_text())


if __name__ == "__main__":
    if emulated := sys.argv[1:]:
        import_module("reftrain.emulator").install(*emulated)
    import_module("transformer_engine.pytorch")
    digests = import_module("reftrain.conformance.recipe_cases").digests(import_module("transformer_engine_torch"))
    print(json.dumps(digests, indent=1))
