"""A listener that reads torch's own peaks and the GPU's clock after each load and step. BUDGET_BYTES limits it."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from reftrain.subjects.megatron.rank.hooks import Listener, Result

_APEX_EXTENSION = "fused_weight_gradient_mlp_cuda"


def _stand_in_for_apex() -> None:
    """Without Apex, Megatron refuses to fuse the adding of gradients. This one product is all that it needs of it."""

    def add_weight_gradient(x: torch.Tensor, dy: torch.Tensor, main_grad: torch.Tensor) -> None:
        torch.addmm(main_grad, dy.flatten(0, -2).T, x.flatten(0, -2), torch.float32, out=main_grad)

    if not find_spec(_APEX_EXTENSION):
        sys.modules[_APEX_EXTENSION] = module = ModuleType(_APEX_EXTENSION)
        vars(module)["wgrad_gemm_accum_fp32"] = add_weight_gradient


class Observer(Listener):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._phases: list[dict[str, Any]] = []
        _stand_in_for_apex()
        if budget := os.environ.get("BUDGET_BYTES"):
            torch.cuda.set_per_process_memory_fraction(int(budget) / torch.cuda.mem_get_info()[1])

    def phase_started(self, phase: str) -> None:
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.reset_peak_memory_stats()
        self._start.record()

    def phase_ended(self, phase: str, result: Result) -> None:
        if phase not in ("load", "step"):
            return
        self._end.record()
        self._end.synchronize()
        figures = {"peak_bytes": torch.cuda.max_memory_allocated(), "ms": self._start.elapsed_time(self._end)}
        free, total = torch.cuda.mem_get_info()
        figures["reserved_bytes"] = torch.cuda.max_memory_reserved()
        figures["outside_bytes"] = total - free - torch.cuda.memory_reserved()  # if the rank has the GPU to itself
        loss = result.loss if phase == "step" else None
        self._phases.append({"name": phase, **figures, **({} if loss is None else {"loss": loss})})
        (self.folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(self._phases))
