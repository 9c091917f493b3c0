"""Hypothesis tries the same examples on every run. FUZZ=100 tries a hundred times as many, at random."""

import os

from hypothesis import settings

FUZZ = int(os.environ.get("FUZZ", "0"))


def seeded(examples):
    return settings(derandomize=not FUZZ, max_examples=examples * (FUZZ or 1), database=None, deadline=None)
