"""Tests of single kernels.

On a GPU they need a process of their own, and starting one takes longer than most of them. So one process runs a
whole batch, and each test reads its own outcome.
"""

import json
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from reftrain.errors import InputError, RunError
from reftrain.runner.runs import make_once
from reftrain.runner.supervisor import report_progress
from reftrain.subjects.reference.subject import Reference

# It is given the device's name, and must be picklable. `pytest -rP` shows the text that it returns.
Trial = Callable[[str], str | None]


@dataclass(frozen=True)
class Batch:
    folder_name: str
    trials: Mapping[str, Trial]  # in the order in which they run

    def check(self, name: str, subject: Reference) -> None:
        shown = self.trials[name]("cpu") if subject.device == "cpu" else self._in_its_process(name, subject)
        if shown:
            print(shown)

    def _in_its_process(self, name: str, subject: Reference) -> str | None:
        folder = subject.root / self.folder_name
        main, written = partial(self._run_all, folder, subject.device), folder / f"{name}.json"
        try:
            make_once(folder, lambda: subject.runs.launch(main, 1, subject.device, folder))
        except RunError:
            # A crash takes no verdict from the trials before it.
            if not written.exists():
                raise
        outcome: dict[str, str] = json.loads(written.read_text())
        if "skipped" in outcome:
            pytest.skip(outcome["skipped"])
        if "failed" in outcome:
            pytest.fail(outcome["failed"], pytrace=False)
        return outcome["passed"]

    def _run_all(self, folder: Path, device: str, rendezvous: str) -> None:
        for name, trial in self.trials.items():
            report_progress(f"test of {name}")
            try:
                outcome = {"passed": trial(device)}
            except pytest.skip.Exception as skip:
                outcome = {"skipped": str(skip)}
            except InputError:
                raise  # a library is missing or broken, which says nothing of the kernel
            except (Exception, pytest.fail.Exception):
                outcome = {"failed": traceback.format_exc()}
            (folder / f"{name}.json").write_text(json.dumps(outcome))
