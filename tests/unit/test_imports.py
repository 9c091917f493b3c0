"""The import linter cannot tell an import that is put off from one at the top of a file."""

import importlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = ["config", "record", "checks", "report", "runner", "cli", "trainer/data"]
# A rank on another machine has only what torch brings along.
NOT_IN_RANKS = ["bs4", "msgspec", "platformdirs", "pynvml", "pytest", "rich", "tensorboard", "tree_sitter", "yaml"]


def import_without(missing, modules):
    program = f"import sys; sys.modules.update(dict.fromkeys({missing})); import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_reading_planning_judging_and_reporting_load_no_torch():
    paths = [path for folder in WITHOUT_TORCH for path in (ROOT / "reftrain" / folder).rglob("*.py")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    others = ["plugin", "subjects.reference.explain", "trainer.checkpoint.resume"]
    import_without(["torch"], [*modules, *(f"reftrain.{name}" for name in others)])


def test_megatrons_ranks_need_none_of_our_dependencies():
    import_without(NOT_IN_RANKS, ["reftrain.subjects.megatron.rank.probing", "reftrain.runner.supervisor"])


def test_every_benchmark_still_imports(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for path in (ROOT / "benchmarks").glob("*.py"):
        importlib.import_module(path.stem)


def test_the_trainer_is_short_enough_to_read():
    trainer = ROOT / "reftrain/trainer"
    files = [*trainer.glob("*.py"), *trainer.glob("model/*.py"), *trainer.glob("parallel/*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 2000
