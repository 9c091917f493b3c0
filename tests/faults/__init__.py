"""Bugs that public trainers shipped, planted in the reference trainer by patching it inside its ranks."""

from tests.faults import gather, gradients, memory, quantization, resume  # noqa: F401
from tests.faults.planting import REGISTERED

FAULTS = dict(sorted(REGISTERED.items()))
