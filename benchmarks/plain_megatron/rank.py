"""One rank: Megatron's entry script, with torch's own peak and the GPU's clock read after each load and step."""

import functools
import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from reftrain.probe.hooks import after_import
from reftrain.subjects.megatron import repairs
from reftrain.subjects.megatron.cache import cache_folder
from reftrain.subjects.megatron.probing import TRAINING
from reftrain.subjects.megatron.rank import die_with_parent, execute_entry

_APEX_EXTENSION = "fused_weight_gradient_mlp_cuda"


def _stand_in_for_apex() -> None:
    """Without Apex, Megatron refuses to fuse the adding of gradients. This one product is all that it needs of it."""

    def add_weight_gradient(x: torch.Tensor, dy: torch.Tensor, main_grad: torch.Tensor) -> None:
        torch.addmm(main_grad, dy.flatten(0, -2).T, x.flatten(0, -2), torch.float32, out=main_grad)

    if not find_spec(_APEX_EXTENSION):
        sys.modules[_APEX_EXTENSION] = module = ModuleType(_APEX_EXTENSION)
        vars(module)["wgrad_gemm_accum_fp32"] = add_weight_gradient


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
    _stand_in_for_apex()
    repairs.install(cache_folder())
    after_import(TRAINING, attach)
    execute_entry(entry, flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
