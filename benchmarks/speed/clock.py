"""Step times from the device's own clock, so that timing adds no wait."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch

WARM_UP = 5
_KERNELS_LISTED = 30


class Clock:
    """A step beyond the timed ones is profiled."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._ends: list[torch.cuda.Event] = []
        self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profiling = False

    def step_started(self) -> None:
        if len(self._ends) == WARM_UP + self._steps:
            torch.cuda.synchronize()
            self._profiler.start()
            self._profiling = True

    def step_ended(self) -> None:
        self._ends.append(torch.cuda.Event(enable_timing=True))
        self._ends[-1].record()

    def result(self, loss: float) -> dict[str, Any]:
        torch.cuda.synchronize()
        ends = self._ends[WARM_UP - 1 :][: self._steps + 1]
        return {
            "ms": [start.elapsed_time(end) for start, end in pairwise(ends)],
            "mib": torch.cuda.max_memory_allocated() / 2**20,
            "loss": loss,
            "profile": self._kernels() if self._profiling else [],
        }

    def _kernels(self) -> list[str]:
        self._profiler.stop()
        microseconds: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for event in self._profiler.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                name = event.name.removeprefix("void ").replace("at::native::", "")[:110]
                microseconds[name] += event.device_time
                calls[name] += 1
        rows = [(name, time, calls[name]) for name, time in microseconds.most_common(_KERNELS_LISTED)]
        rows.append(("all kernels", microseconds.total(), calls.total()))
        return [f"{time / 1000:7.2f} ms {count:5} x {name}" for name, time, count in rows]
