"""One rank: Megatron's entry script, with torch's own peak and the GPU's clock read after each load and step."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from reftrain.probe.hooks import after_import
from reftrain.subjects.megatron import repairs
from reftrain.subjects.megatron.cache import cache_folder
from reftrain.subjects.megatron.probing import TRAINING
from reftrain.subjects.megatron.rank import die_with_parent, execute_entry


def main(folder: str, entry: str, *flags: str) -> None:
    phases: list[dict[str, Any]] = []

    def watched(function: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.reset_peak_memory_stats()
        start.record()
        result = function(*arguments, **options)
        end.record()
        end.synchronize()
        phase = {"name": name, "peak_bytes": torch.cuda.max_memory_allocated(), "ms": start.elapsed_time(end)}
        phases.append(phase | ({"loss": float(result[0]["lm loss"])} if name == "step" and result[0] else {}))
        Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(phases))
        return result

    def attach(training: Any) -> None:
        training.load_checkpoint = functools.partial(watched, training.load_checkpoint, "load")
        training.train_step = functools.partial(watched, training.train_step, "step")

    die_with_parent()
    repairs.install(cache_folder())
    after_import(TRAINING, attach)
    execute_entry(entry, flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
