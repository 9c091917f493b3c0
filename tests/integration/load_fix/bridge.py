"""Runs in every rank, and puts Megatron's load inside the contexts in which Megatron-Bridge puts its own."""

import runpy
import sys
from unittest.mock import MagicMock, patch

from reftrain.probe.hooks import after_import
from reftrain.subjects.megatron.rank.hooks import TRAINING

# Bridge's `optim.py` imports these for other functions, and they would import all of Bridge's dependencies.
UNUSED = ("megatron.bridge.training.config", "megatron.bridge.training.utils.optimizer_utils")


def load_as_bridge_does(training):
    with patch.dict(sys.modules, dict.fromkeys(UNUSED, MagicMock())):
        optim = runpy.run_path(f"{globals()['BRIDGE']}/megatron/bridge/training/optim.py")
    load = training.load_checkpoint

    def load_checkpoint(model, optimizer, *arguments, **options):
        with (
            optim["memory_efficient_fp32_optimizer_state_loading"](optimizer) as adopting,
            optim["memory_efficient_precision_aware_optimizer_state_checkpointing"](optimizer, enabled=True) as staging,
        ):
            assert adopting or staging
            return load(model, optimizer, *arguments, **options)

    training.load_checkpoint = load_checkpoint


after_import(TRAINING, load_as_bridge_does)
