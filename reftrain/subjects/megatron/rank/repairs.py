"""What a Megatron needs in order to run on today's torch, NumPy and Python, with nothing written into its folder.

No repair touches the model, the optimizer or a device's memory. They run in each rank, on real GPUs too, and import
nothing of reftrain but the import hook.
"""

import argparse
import functools
import hashlib
import importlib.util
import multiprocessing
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import sysconfig
import typing
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from reftrain.probe.hooks import after_import


def install(cache: Path) -> None:
    """Call it before Megatron is imported. A checkout's dataset helpers are compiled into `cache`, once."""
    if sys.version_info < (3, 12):
        _add_typing_override()
        _accept_skip_file_prefixes()
    after_import("megatron.core.dist_checkpointing.mapping", _add_numpy_product)
    after_import("megatron.core.dist_checkpointing.strategies.filesystem_async", _keep_mcore_data)
    after_import("megatron.core.datasets", functools.partial(_provide_dataset_helpers, cache=cache))
    after_import("megatron.core.datasets.utils", _skip_make)
    after_import("megatron.core.datasets.gpt_dataset", _keep_mock_tokens_in_vocabulary)
    after_import("megatron.legacy.fused_kernels", _skip_fused_kernel_build)
    after_import("emerging_optimizers", functools.partial(_add_legacy_soap, cache=cache))


def fork_checkpoint_workers() -> None:
    """For an emulated GPU only: a real one cannot be used in a forked process.

    Megatron spawns its checkpoint workers, and each then spends seconds on importing torch and Megatron again.
    """

    def always_fork(torch_multiprocessing: Any) -> None:
        torch_multiprocessing.get_context = lambda method=None: multiprocessing.get_context("fork")

    after_import("torch.multiprocessing", always_fork)


def read_help_texts_once() -> None:
    """For a process that forks ranks, once it has imported Megatron.

    Recent releases take their flags' help from the source of their config classes, whenever they build a parser.
    """
    factory: Any = getattr(sys.modules.get("megatron.training.argument_utils"), "ArgumentGroupFactory", None)
    if hasattr(factory, "_get_field_docstrings"):
        read = functools.partial(factory._get_field_docstrings, factory.__new__(factory))
        factory._get_field_docstrings = staticmethod(functools.cache(read))
        sys.modules["megatron.training.arguments"].add_megatron_arguments(argparse.ArgumentParser())


def _add_typing_override() -> None:
    """Recent releases import this decorator of Python 3.12."""
    import typing_extensions

    typing.override = typing_extensions.override  # type: ignore[attr-defined]


def _accept_skip_file_prefixes() -> None:
    """0.21 warns with this argument of Python 3.12, in process_groups_config.py and language_module.py.

    It only chooses the line that a warning names, so it is dropped.
    """
    original = warnings.warn

    def warn(
        message: Any, category: Any = None, stacklevel: int = 1, source: Any = None, *, skip_file_prefixes: Any = ()
    ) -> None:
        original(message, category, max(stacklevel, 1) + 1, source)

    warnings.warn = warn


def _add_numpy_product(mapping: ModuleType) -> None:
    """NumPy 2 dropped this alias, with which 0.14 sizes its shards."""
    import numpy

    if not hasattr(numpy, "product"):
        numpy.product = numpy.prod  # type: ignore[attr-defined]


def _add_legacy_soap(optimizers: Any, cache: Path) -> None:
    """0.21 imports SOAP under a name that emerging-optimizers 0.3.0 lacks, and otherwise finds no Muon either.

    Only the copy that reftrain chose and fetched is repaired. With the user's own, their job would fail too.
    """
    is_ours = Path(optimizers.__file__).resolve().is_relative_to((cache / "packages").resolve())
    name = f"{optimizers.__name__}.legacy_soap"
    if is_ours and not importlib.util.find_spec(name):
        sys.modules[name] = importlib.import_module(f"{optimizers.__name__}.soap")


def _keep_mcore_data(filesystem_async: Any) -> None:
    """0.14 and 0.15 hang `mcore_data` on a checkpoint's metadata, and cannot load the checkpoint without it.

    Some releases of torch, 2.11 among them, write a copy of the metadata that has only the declared fields.
    """
    finish = filesystem_async.FileSystemWriterAsync.finish

    @functools.wraps(finish)
    def finish_with_mcore_data(writer: Any, metadata: Any, results: Any) -> None:
        finish(writer, metadata, results)
        # With multi-storage-client, Megatron writes the metadata itself.
        if not hasattr(metadata, "mcore_data") or getattr(writer, "use_msc", False):
            return
        file = Path(writer.path, ".metadata")
        written = pickle.loads(file.read_bytes())
        if not hasattr(written, "mcore_data"):
            written.mcore_data = metadata.mcore_data
            partial = file.with_name(".metadata.partial")
            partial.write_bytes(pickle.dumps(written))
            partial.replace(file)

    filesystem_async.FileSystemWriterAsync.finish = finish_with_mcore_data


def _provide_dataset_helpers(datasets: Any, cache: Path) -> None:
    """Let `megatron.core.datasets.helpers_cpp` be found in the cache, unless Megatron's folder has a current one."""
    folder = Path(datasets.__path__[0])
    source = folder / "helpers.cpp"
    library = folder / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"
    if library.is_file():
        is_wheel = not (folder / "Makefile").is_file()
        if is_wheel or library.stat().st_mtime >= source.stat().st_mtime:
            return
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    built = cache / "dataset-helpers" / digest / library.name
    if not built.is_file():
        _compile_once(source, built)
    datasets.__path__.insert(0, str(built.parent))


def _compile_once(source: Path, library: Path) -> None:
    from filelock import FileLock  # torch depends on it

    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{library}.lock"):
        if library.is_file():
            return
        print(f"Compiling {source} into {library.parent}", flush=True)
        partial = library.with_suffix(".partial")
        compiler = subprocess.run([*_compiler_command(), source, "-o", partial], capture_output=True, text=True)
        if compiler.returncode:
            raise RuntimeError(f"cannot compile Megatron's {source}:\n{compiler.stderr[-2000:]}")
        partial.replace(library)


def _compiler_command() -> list[str]:
    """Raises no ImportError, which Megatron would take for a missing optional package."""
    problem = "cannot compile Megatron's dataset helpers"
    remedy = "or give a release number in place of the folder: wheels come compiled"
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(compiler[0]):
        raise RuntimeError(f"{problem}: there is no {compiler[0]}. Install a C++ compiler or set CXX, {remedy}")
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").is_file():
        raise RuntimeError(f"{problem}: {python_headers} has no Python.h. Install Python's headers, {remedy}")
    try:
        import pybind11
    except ImportError:
        raise RuntimeError(f"{problem}: there is no pybind11. Install it, {remedy}") from None
    return [*compiler, "-O2", "-shared", "-fPIC", "-std=c++17", f"-I{python_headers}", f"-I{pybind11.get_include()}"]


def _skip_make(dataset_utils: Any) -> None:
    """Megatron runs `make` in its own folder. That writes into a checkout, and fails in a wheel."""
    dataset_utils.compile_helpers = lambda: None


def _keep_mock_tokens_in_vocabulary(gpt_dataset: Any) -> None:
    """Old releases' mock documents count up to 4,095, whatever the vocabulary. Later ones wrap around, as this does."""
    documents = gpt_dataset.MockGPTLowLevelDataset
    get_document = documents.__getitem__

    @functools.wraps(get_document)
    def get_wrapped_document(dataset: Any, index: int) -> Any:
        document = get_document(dataset, index)
        # The releases that wrap around keep the vocabulary's size, and not the tokenizer.
        return document if hasattr(dataset, "vocab_size") else document % dataset.tokenizer.vocab_size

    documents.__getitem__ = get_wrapped_document


def _skip_fused_kernel_build(fused_kernels: Any) -> None:
    """Up to 0.16, `load` asks nvcc for its version and makes a build folder, and then compiles nothing.

    A fork that has kernels of its own there keeps its `load`.
    """
    if not any(Path(fused_kernels.__path__[0]).glob("*.cu")):
        fused_kernels.load = lambda args: None
