"""The import linter cannot tell an import that is put off from one at the top of a file."""

import ast
import re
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
    listeners = [f"reftrain.subjects.megatron.rank.{name}" for name in ("probing", "comparing")]
    import_without(NOT_IN_RANKS, [*listeners, "reftrain.runner.supervisor"])


def imported_by(path):
    """`from a import b` may name a module, so it gives a.b."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_test_module_is_imported_and_tests_import_no_benchmark():
    forbidden = {"tests": r"benchmarks\b|(.*\.)?test_", "benchmarks": r"(.*\.)?test_"}
    files = [(path, pattern) for folder, pattern in forbidden.items() for path in (ROOT / folder).rglob("*.py")]
    assert [(path, name) for path, pattern in files for name in imported_by(path) if re.match(pattern, name)] == []


def test_the_trainer_is_short_enough_to_read():
    trainer = ROOT / "reftrain/trainer"
    files = [*trainer.glob("*.py"), *trainer.glob("model/*.py"), *trainer.glob("parallel/*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 2000
