"""The repairs and their import hook, on small packages that have Megatron's names."""

import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

import reftrain
from tests.helpers import make_folder

LIBRARY = f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"
DATASETS = {
    "megatron/core/__init__.py": "",
    "megatron/core/datasets/__init__.py": "",
    "megatron/core/datasets/utils.py": "def compile_helpers(): raise SystemExit('ran make')",
    "megatron/core/datasets/helpers.cpp": """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "helpers_cpp", "first"};
        PyMODINIT_FUNC PyInit_helpers_cpp() { return PyModule_Create(&definition); }""",
    "pybind11.py": "def get_include(): return '.'",
}
CHECKOUT = DATASETS | {"megatron/core/datasets/Makefile": ""}
USE_HELPERS = """
    from megatron.core.datasets.utils import compile_helpers
    compile_helpers()
    from megatron.core.datasets import helpers_cpp
    print(helpers_cpp.__doc__)"""
WRITER = """
import dataclasses, pathlib, pickle

@dataclasses.dataclass
class Metadata:
    version: int = 0

class FileSystemWriterAsync:
    path = pathlib.Path(".")

    def finish(self, metadata, results):
        (self.path / ".metadata").write_bytes(pickle.dumps(dataclasses.replace(metadata, version=1)))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a program after the repairs, in a new process, and gives all that it printed."""

    def run(files, program, **variables):
        folder = make_folder(tmp_path / "source", files)
        start = """
            from pathlib import Path
            from reftrain.probe.hooks import after_import
            from reftrain.subjects.megatron.rank import repairs
            repairs.install(Path("cache").absolute())
        """
        command = [sys.executable, "-B", "-c", textwrap.dedent(start) + textwrap.dedent(program)]
        path = os.pathsep.join([str(folder), str(Path(reftrain.__file__).parent.parent)])
        environment = os.environ | variables | {"PYTHONPATH": path}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()

    return run


def test_callbacks_run_once_and_in_order_between_a_module_and_its_importer(run):
    program = """
        import importlib, importlib.util
        after_import("watched", lambda module: print("first", module.value))
        after_import("watched", lambda module: print("second", type(module.__loader__).__name__))
        importlib.util.find_spec("watched")
        print("not yet")
        import watched
        importlib.reload(watched)
        after_import("watched", lambda module: print("late"))"""
    assert run({"watched.py": "value = 3"}, program).splitlines() == [
        "not yet",
        "first 3",
        "second SourceFileLoader",
        "late",
    ]


def test_a_callback_outlasts_a_failed_import(run):
    program = """
        import sys
        after_import("watched", lambda module: print("called"))
        try:
            import watched
        except AttributeError:
            sys.ready = True
        import watched"""
    assert run({"watched.py": "import sys; sys.ready"}, program) == "called"


def test_the_names_that_python_and_numpy_lack_are_there(run):
    files = {"megatron/core/__init__.py": "", "megatron/core/dist_checkpointing/mapping.py": ""}
    program = """
        from typing import override
        import megatron.core.dist_checkpointing.mapping, numpy
        print(override(numpy.product)((2, 3)))"""
    assert run(files, program) == "6"


def test_mcore_data_survives_a_torch_that_copies_the_metadata(run):
    files = {"megatron/core/__init__.py": "", "megatron/core/dist_checkpointing/strategies/filesystem_async.py": WRITER}
    program = """
        from megatron.core.dist_checkpointing.strategies.filesystem_async import *
        metadata = Metadata()
        metadata.mcore_data = {"weight": (2, 3)}
        FileSystemWriterAsync().finish(metadata, [])
        print(vars(pickle.loads(Path(".metadata").read_bytes())))"""
    assert run(files, program) == "{'version': 1, 'mcore_data': {'weight': (2, 3)}}"


def test_a_checkouts_helpers_are_compiled_outside_it_once_for_each_source(run, tmp_path):
    assert run(CHECKOUT, USE_HELPERS).endswith("\nfirst")
    assert run({}, USE_HELPERS, CXX="no-such-compiler") == "first"
    source = "megatron/core/datasets/helpers.cpp"
    assert run({source: CHECKOUT[source].replace("first", "second")}, USE_HELPERS).endswith("\nsecond")
    files = {path.relative_to(tmp_path / "source") for path in (tmp_path / "source").rglob("*") if path.is_file()}
    assert files == set(map(Path, CHECKOUT))


def test_a_missing_compiler_is_named(run):
    assert "there is no no-such-compiler. Install a C++ compiler" in run(CHECKOUT, USE_HELPERS, CXX="no-such-compiler")


def test_a_wheel_needs_neither_make_nor_a_compiler(run):
    files = {f"megatron/core/datasets/{LIBRARY}": ""} | DATASETS
    program = "from megatron.core.datasets.utils import compile_helpers; print(compile_helpers())"
    assert run(files, program, CXX="no-such-compiler") == "None"


def test_the_fused_kernel_build_is_skipped_only_if_there_is_nothing_to_build(run):
    files = {"megatron/legacy/fused_kernels/__init__.py": "def load(args): return 'built'"}
    program = "from megatron.legacy import fused_kernels; print(fused_kernels.load(None))"
    assert run(files, program) == "None"
    assert run({"megatron/legacy/fused_kernels/own.cu": ""}, program) == "built"


def test_old_mock_data_stays_within_a_small_vocabulary(run):
    old_dataset = """
        import numpy, types

        class MockGPTLowLevelDataset:
            tokenizer = types.SimpleNamespace(vocab_size=4)

            def __getitem__(self, index):
                return numpy.arange(1, 7)"""
    files = {
        f"megatron/core/datasets/{LIBRARY}": "",
        "megatron/core/datasets/gpt_dataset.py": textwrap.dedent(old_dataset),
    }
    program = "from megatron.core.datasets.gpt_dataset import *; print(MockGPTLowLevelDataset()[0])"
    assert run(files | DATASETS, program) == "[1 2 3 0 1 2]"


def test_checkpoint_workers_are_forked_only_on_request(run):
    files = {"torch/__init__.py": "", "torch/multiprocessing.py": "from multiprocessing import get_context"}
    program = """
        from torch import multiprocessing
        print(multiprocessing.get_context("spawn").get_start_method())
        repairs.fork_checkpoint_workers()
        print(multiprocessing.get_context("spawn").get_start_method())"""
    assert run(files, program).split() == ["spawn", "fork"]


def test_a_warning_may_skip_files_and_others_still_name_their_line(run):
    library = """
        import warnings
        def fall_back(): warnings.warn("no groups", FutureWarning, skip_file_prefixes=("/megatron/core",))
        def blame_the_caller(): warnings.warn("too old", stacklevel=2)
        def blame_itself(): warnings.warn("too new")"""
    output = run(
        {"groups.py": textwrap.dedent(library)}, "from groups import *; fall_back(); blame_the_caller(); blame_itself()"
    )
    assert "FutureWarning: no groups" in output
    assert re.search(r"<string>:\d+: UserWarning: too old", output)
    assert re.search(r"groups\.py:\d+: UserWarning: too new", output)


@pytest.mark.parametrize(("place", "is_repaired"), [("cache/packages/fetched", True), ("site-packages", False)])
def test_only_a_fetched_package_of_optimizers_gets_the_name_that_it_lacks(run, tmp_path, place, is_repaired):
    make_folder(tmp_path / place, {"emerging_optimizers/__init__.py": "", "emerging_optimizers/soap.py": "SOAP = 7"})
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path / place)!r})
        import emerging_optimizers
        from emerging_optimizers.legacy_soap import SOAP
        print(SOAP)"""
    assert run({}, program).endswith("7" if is_repaired else "No module named 'emerging_optimizers.legacy_soap'")
