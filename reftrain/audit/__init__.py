"""Watching a run from inside its ranks. The audits only look, aside from the memory meter; the checks judge."""
