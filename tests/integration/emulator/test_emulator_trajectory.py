"""Megatron 0.14 on the emulator follows a bf16 run that was recorded on an H100, from step 10 to step 30."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest

ROOT = Path(__file__).parents[3]
RECORDING = ROOT.parent / "shared" / "recordings" / "trajectory"
RANKS = 4
# Relative errors while the weights are still all but the same: far below bf16's rounding of one value (2^-9) for
# the loss, which is a mean over thousands of tokens, and that rounding for the norm.
EARLY_STEPS = 5
EARLY_ERROR = {"lm loss": 2e-4, "grad-norm": 2e-3}


def run_ranks(cache, entry, *flags):
    """Import once, then fork."""
    from reftrain import emulator
    from reftrain.subjects.megatron.rank import repairs

    emulator.install()
    repairs.install(Path(cache))
    script = compile(Path(entry).read_text(), entry, "exec")
    exec(script, {"__name__": "imports"})
    sys.argv = [entry, *flags]
    for rank in range(RANKS):
        if not os.fork():
            os.environ["RANK"] = str(rank)
            exec(script, {"__name__": "__main__", "__file__": entry})
            sys.stdout.flush()
            os._exit(0)
    statuses = [os.wait()[1] for _ in range(RANKS)]
    sys.exit(any(statuses))


def recorded_flags():
    words = shlex.split((RECORDING / "bf16" / "launch.sh").read_text().replace("\\\n", " "), comments=True)
    flags = words[words.index("pretrain_gpt.py") + 1 : words.index("--save")]
    flags[flags.index("--data-path") + 1] = str(RECORDING / "data" / "text")
    return [*flags, "--load", str(RECORDING / "bf16" / "checkpoint"), "--data-cache-path", "cache"]


def test_the_emulator_follows_the_recording(tmp_path):
    clone = os.environ.get("REFTRAIN_TEST_MEGATRON_CLONE")
    if not clone or not RECORDING.is_dir():
        pytest.skip(f"needs {RECORDING}, and a clone of Megatron-LM in REFTRAIN_TEST_MEGATRON_CLONE")
    from reftrain.subjects.megatron.releases import sources

    checkout = tmp_path / "checkout"
    checkout.mkdir()
    archive = subprocess.check_output(["git", "-C", clone, "archive", "core_v0.14.0", "megatron", "pretrain_gpt.py"])
    subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    megatron = sources.megatron_source(str(checkout), print)
    engine = sources.transformer_engine_source("2.12.0", megatron, print)  # as in the recording
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *sources.python_path(megatron, engine, print)])),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(RANKS),
        "OMP_NUM_THREADS": "1",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    }
    command = [sys.executable, __file__, sources.cache_folder(), sources.entry_script(megatron), *recorded_flags()]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]

    lines = re.findall(r"iteration +(\d+)/.*lm loss: (\S+).*grad norm: (\S+)", done.stdout)
    assert [int(step) for step, _, _ in lines] == list(range(11, 31))
    bf16, fp32 = (json.loads((RECORDING / name / "scalars.json").read_text()) for name in ("bf16", "fp32"))
    print(*re.findall(r".*max allocated.*", done.stdout))
    for column, name in enumerate(EARLY_ERROR, start=1):
        errors = [abs(float(line[column]) / bf16[name][line[0]] - 1) for line in lines]
        print(f"{name}, error by step:", *(f"{error:.1e}" for error in errors))
        assert max(errors[:EARLY_STEPS]) < EARLY_ERROR[name]
        # Later, tokens' routes flip. The yardstick is how far the H100's own run in fp32 lies from its run in bf16.
        gaps = [abs(fp32[name][step] / bf16[name][step] - 1) for step, _, _ in lines]
        assert max(errors) < max(gaps)
        assert median(errors) < median(gaps)


if __name__ == "__main__":
    run_ranks(*sys.argv[1:])
