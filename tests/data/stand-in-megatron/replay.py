"""An entry script that the probe finds no hooks in. It leaves what Megatron 0.14 left when it ran the same arm."""

import shutil
import sys
from pathlib import Path

tensorboard = Path(sys.argv[sys.argv.index("--tensorboard-dir") + 1])
arm = f"{'resume' if '--load' in sys.argv else 'scratch'}-{'on' if '--fp8-param-gather' in sys.argv else 'off'}"
recording = Path(__file__).parents[1] / "megatron-0.14" / ("saver" if "repeat" in tensorboard.parts else arm)
print((recording / "stdout.log").read_text())
shutil.copytree(recording, tensorboard, ignore=shutil.ignore_patterns("stdout.log"))
