"""One bf16 job of Megatron, emulated and on a real GPU: losses step by step, and bytes phase by phase.

    python -m benchmarks.emulated_against_real MEGATRON [--transformer-engine SOURCE]

Give the emulator the release of Transformer Engine that is installed. Weights are drawn on the host, so both runs
start alike. The real run's bytes at rest include the libraries' workspaces, which the suite's emulated runs shrink.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.common import parser_for
from reftrain.checks.cases import Case
from reftrain.config.arms import Arm
from reftrain.record.model import Record
from reftrain.runner.settings import Settings, Tier
from reftrain.subjects.megatron.suite.cases import STEPS
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.scenarios import MEGATRON

FLAGS = """--hidden-size 256 --kv-channels 64 --ffn-hidden-size 256 --moe-ffn-hidden-size 512 --seq-length 256
    --global-batch-size 4 --mock-data --use-cpu-initialization --no-gradient-accumulation-fusion
    --without moe-permute-fusion --without deterministic-mode --fp8-recipe blockwise"""
CASE = Case("bf16", Arm("off", overlap=True), STEPS, precision="bf16", saves=True)


def run(folder: Path, tier: Tier, settings: Settings) -> Record:
    megatron = Megatron(folder / tier, tier, settings)
    megatron.cases[CASE.name] = CASE
    return megatron[CASE.name]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("megatron")
    parser.add_argument("--transformer-engine")
    options = parser.parse_args()
    settings = Settings(launch=MEGATRON, flags=FLAGS, megatron=options.megatron)
    with tempfile.TemporaryDirectory() as folder:
        real = run(Path(folder), "gpu", settings)
        emulated = run(Path(folder), "cpu", replace(settings, transformer_engine=options.transformer_engine))

    print(real.environment, emulated.environment, sep="\n")
    for theirs, ours in zip(real.steps, emulated.steps, strict=True):
        loss_error, norm_error = ours.lm_loss / theirs.lm_loss - 1, ours.grad_norm / theirs.grad_norm - 1
        print(
            f"step {ours.iteration}: loss {theirs.lm_loss:.6f} real, {loss_error:+.1e} emulated; norm {norm_error:+.1e}"
        )
    print(f"{'MiB on rank 0':22}{'at rest: real':>14}{'emulated':>10}{'peak above rest: real':>24}{'emulated':>10}")
    for pair in zip(real.ranks[0].phases, emulated.ranks[0].phases, strict=True):
        rests = [phase.resting_bytes / 2**20 for phase in pair]
        spikes = [(phase.peak_bytes - phase.resting_bytes) / 2**20 for phase in pair]
        print(f"{pair[0]!s:22}{rests[0]:14.3f}{rests[1]:10.3f}{spikes[0]:24.3f}{spikes[1]:10.3f}")


if __name__ == "__main__":
    main()
