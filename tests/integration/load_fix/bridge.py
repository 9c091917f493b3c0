"""Runs in every rank, and puts Megatron's load inside the contexts in which Megatron-Bridge puts its own."""

import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock, patch

# Bridge's `optim.py` imports these for other functions, and they would import all of Bridge's dependencies.
UNUSED = ("megatron.bridge.training.config", "megatron.bridge.training.utils.optimizer_utils")
# The tests are not on a rank's path.
PlainObserver = runpy.run_path(str(Path(__file__).with_name("observer.py")))["Observer"]


class Observer(PlainObserver):
    def attached(self, training, missing):
        super().attached(training, missing)
        with patch.dict(sys.modules, dict.fromkeys(UNUSED, MagicMock())):
            optim = runpy.run_path(f"{os.environ['MEGATRON_BRIDGE']}/megatron/bridge/training/optim.py")
        self._adopting = optim["memory_efficient_fp32_optimizer_state_loading"]
        self._staging = optim["memory_efficient_precision_aware_optimizer_state_checkpointing"]
        self._contexts = ExitStack()

    def loading(self, model):
        super().loading(model)
        adopts = self._contexts.enter_context(self._adopting(model.optimizer))
        stages = self._contexts.enter_context(self._staging(model.optimizer, enabled=True))
        assert adopts or stages

    def phase_ended(self, phase, result):
        self._contexts.close()
        super().phase_ended(phase, result)
