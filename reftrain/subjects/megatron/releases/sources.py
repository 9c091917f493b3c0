"""Finding the Megatron and the Transformer Engine to run, and the few packages that their Python imports.

A SOURCE is a folder (a checkout or an unpacked wheel), or a release number. An existing folder wins.
pip fetches each wheel once, into the user's cache. Nothing is installed into the environment.
"""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import platformdirs
from filelock import FileLock
from packaging.version import InvalidVersion, Version

from reftrain.errors import InputError
from reftrain.files import make_folder, read_text
from reftrain.subjects.megatron.releases.known import (
    RELEASES,
    TRANSFORMER_ENGINES,
    release_of,
    series,
    transformer_engine_for,
)

Say = Callable[[str], object]

OUR_ENTRY_SCRIPT = Path(__file__).parents[1] / "rank/entry.py"
_PIP_DOWNLOAD = "-m pip download --no-deps --only-binary :all: --no-input --disable-pip-version-check --retries 2"
_NEWEST_LISTED = 8


@dataclass(frozen=True)
class Wheel:
    project: str
    version: str
    pip_options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.project} {self.version}"


def cache_folder() -> Path:
    return Path(os.environ.get("REFTRAIN_CACHE") or platformdirs.user_cache_path("reftrain")).expanduser().absolute()


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """The cache's folder of that name. If it is missing, one process fills it while the others wait."""
    # Wheels hold compiled modules, and machines of several kinds may share a home folder.
    folder = cache_folder() / "packages" / str(sysconfig.get_config_var("SOABI")) / name
    if folder.is_dir():
        return folder
    make_folder(folder.parent, "the cache (REFTRAIN_CACHE moves it)")
    with FileLock(f"{folder}.lock"):
        for killed in folder.parent.glob(f"{name}.partial-*"):
            shutil.rmtree(killed, ignore_errors=True)
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(prefix=f"{name}.partial-", dir=folder.parent) as scratch:
                partial = Path(scratch, name)
                partial.mkdir()
                fill(partial)
                partial.rename(folder)
    return folder


def unpacked(wheel: Wheel, say: Say) -> Path:
    """A folder that holds the wheel's files, to be put on PYTHONPATH."""

    def fetch(folder: Path) -> None:
        say(f"Fetching {wheel} with pip, into {cache_folder()}")
        with tempfile.TemporaryDirectory() as downloads:
            archive = _download(wheel, Path(downloads))
            try:
                with zipfile.ZipFile(archive) as files:
                    files.extractall(folder)
            except (OSError, zipfile.BadZipFile) as error:
                raise InputError(f"cannot unpack {archive.name} into {cache_folder()}: {error}") from error

    return cached(f"{wheel.project}-{wheel.version}", fetch)


def _download(wheel: Wheel, downloads: Path) -> Path:
    command = [sys.executable, *_PIP_DOWNLOAD.split(), *wheel.pip_options]
    command += ["--dest", str(downloads), f"{wheel.project}=={wheel.version}"]
    pip = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if pip.returncode:
        raise InputError(f"cannot fetch {wheel}: {_cause(pip.stderr)}")
    return next(downloads.glob("*.whl"))


def _cause(pip_errors: str) -> str:
    """pip ends with the same words whether the index lacks the release or cannot be reached."""
    last_lines = "\n".join(f"  {line}" for line in pip_errors.strip().splitlines()[-4:])
    listing = re.search(r"\(from versions: (.*)\)", pip_errors)
    if listing is None:
        return f"pip failed.\n{last_lines}"
    if listing[1] != "none":
        newest = listing[1].split(", ")[-_NEWEST_LISTED:]
        return f"pip finds no such release for this Python and machine. Its newest are {', '.join(newest)}"
    return (
        "pip finds no release of it at all. Either this machine is offline, or there is no wheel for its Python and "
        f"system. To work offline, copy {cache_folder()} from a machine that has run this command, or put the wheel "
        f"in a folder and name that in PIP_FIND_LINKS.\n{last_lines}"
    )


# Each is imported under its project's name, and depends on no other package.
_EINOPS = Wheel("einops", "0.8.2")  # Transformer Engine's attention
_TRITON = Wheel("triton", "3.9.0")  # imported for its decorators; the CPU builds of torch come without it
_PSUTIL = Wheel("psutil", "7.2.2")  # Megatron's checkpoint writer
_PYBIND11 = Wheel("pybind11", "3.1.0")  # compiling a checkout's dataset helpers
_OPTIMIZERS = (Wheel("emerging-optimizers", "0.3.0", ("--ignore-requires-python",)), Wheel("absl-py", "2.3.1"))
_OLD_TOKENIZERS = (Wheel("six", "1.17.0"), Wheel("regex", "2026.12.23"))


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    version: str  # what it calls itself: a commit between two releases has the number of the later one
    commit: str | None = None

    def __str__(self) -> str:
        commit = f" ({self.commit[:7]})" if self.commit else ""
        return f"{self.name} {self.version}{commit}"


def megatron_source(text: str, say: Say) -> Source:
    folder = Path(text).expanduser().absolute()
    if not text or not folder.is_dir():
        version = _release_number(text, "Megatron", [release.newest for release in RELEASES])
        if not release_of(version).wheel_trains:
            raise InputError(
                f"Megatron {version} needs a checkout: wheels before 0.17 hold no training loop. Give the folder of\n"
                f"  git clone --depth 1 --branch core_v{version} https://github.com/NVIDIA/Megatron-LM"
            )
        # The wheels ask for Python 3.12, though they are built for 3.11 too, and run on it with one repair.
        folder = unpacked(Wheel("megatron-core", version, ("--ignore-requires-python",)), say)
    return Source("Megatron", folder, _megatron_version(folder), _commit(folder))


def pinned(megatron: Source, project: str) -> str | None:
    """By a checkout's lock file, or by a wheel's requirements."""
    pattern = rf'(?m)^(?:name = "{project}"\nversion = "|Requires-Dist: {project}==)(\d+(\.\d+)+)'
    for file in [*megatron.folder.glob("uv.lock"), *megatron.folder.glob("*.dist-info/METADATA")]:
        if pin := re.search(pattern, read_text(file)):
            return pin[1]
    return None


def transformer_engine_source(text: str | None, megatron: Source, say: Say) -> Source:
    """Without `text`, the release that suits this Megatron. Its wheel is pure Python."""
    if text is None:
        version = transformer_engine_for(megatron.version, pinned(megatron, "transformer-engine"))
    else:
        folder = Path(text).expanduser().absolute()
        if text and folder.is_dir():
            return Source("Transformer Engine", folder, _transformer_engine_version(folder), _commit(folder))
        version = _release_number(text, "Transformer Engine", TRANSFORMER_ENGINES)
    folder = unpacked(Wheel("transformer-engine", version), say)
    return Source("Transformer Engine", folder, _transformer_engine_version(folder))


def entry_script(megatron: Source) -> Path:
    """The source's own pretrain_gpt.py, or ours for a wheel, which has none."""
    script = megatron.folder / "pretrain_gpt.py"
    return script if script.is_file() else OUR_ENTRY_SCRIPT


def python_path(
    megatron: Source, transformer_engine: Source | None, say: Say, *, async_save: bool = False
) -> list[Path]:
    """What a rank needs at the front of its PYTHONPATH. A package that the environment has is not fetched.

    Without `transformer_engine`, ranks use the environment's own, as they must on a real GPU.
    """
    folders = [megatron.folder]
    wheels = [_PSUTIL]
    if transformer_engine:
        folders.append(transformer_engine.folder)
        wheels += [_EINOPS, _TRITON]
        if _recorded_version(transformer_engine.folder) is None:
            folders.append(_version_record(transformer_engine.version))
    if (megatron.folder / "megatron/core/datasets/Makefile").is_file():
        wheels.append(_PYBIND11)
    if (megatron.folder / "megatron/training/tokenizer/gpt2_tokenization.py").is_file():
        wheels += _OLD_TOKENIZERS
    resiliency = release_of(megatron.version).resiliency
    if async_save and resiliency:
        wheels.append(_resiliency_wheel(resiliency))
    missing = [wheel for wheel in wheels if importlib.util.find_spec(wheel.project.replace("-", "_")) is None]
    return folders + [unpacked(wheel, say) for wheel in missing]


def why_no_async_save(megatron: Source, *, emulated: bool) -> str | None:
    """The emulator fetches the package that writes such a save. Real GPUs have only what is installed."""
    release = release_of(megatron.version)
    needs = f"{megatron} saves asynchronously with nvidia-resiliency-ext"
    if not emulated:
        is_missing = release.resiliency and not importlib.util.find_spec("nvidia_resiliency_ext")
        return f"{needs}, which is not installed" if is_missing else None
    if release.resiliency_torch and series(metadata.version("torch")) < series(release.resiliency_torch):
        return f"{needs} {release.resiliency}, which needs torch {release.resiliency_torch} or later"
    return None


def optimizers_path(optimizer: str, say: Say) -> list[Path]:
    """Muon and its kin come from a package of their own."""
    if optimizer in ("adam", "sgd") or importlib.util.find_spec("emerging_optimizers"):
        return []
    return [unpacked(wheel, say) for wheel in _OPTIMIZERS]


def linear_attention_path(megatron: Source, say: Say) -> list[Path]:
    """flash-linear-attention's kernels, for a trace of gated delta nets and their kin. They are Python and Triton."""
    return [unpacked(Wheel("fla-core", pinned(megatron, "flash-linear-attention") or "0.5.1"), say)]


def _resiliency_wheel(version: str) -> Wheel:
    """It is published only for Python 3.12 and a recent glibc, but its checkpoint writer runs as plain Python."""
    built_for = ("--python-version", "3.12", "--platform", f"manylinux_2_39_{platform.machine()}")
    return Wheel("nvidia-resiliency-ext", version, built_for)


def _release_number(text: str, name: str, listed: Iterable[str]) -> str:
    """Two numbers stand for the newest listed release of that series, or else for its first."""
    if not re.fullmatch(r"\d+\.\d+(\.\d+\S*)?", text) or not _is_version(text):
        example = max(listed, key=Version)
        raise InputError(f"{name} {text!r} is neither a folder nor a release number such as {example}")
    if len(Version(text).release) > 2:
        return str(Version(text))
    same_series = [version for version in listed if series(version) == series(text)]
    return max(same_series, key=Version, default=f"{Version(text)}.0")


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _megatron_version(folder: Path) -> str:
    info = "megatron/core/package_info.py"
    if not (folder / info).is_file():
        raise InputError(f"{folder} is not a Megatron-LM checkout or an unpacked wheel: it has no {info}")
    if not (folder / "megatron/training/training.py").is_file():
        raise InputError(f"{folder} has no megatron/training/training.py. Releases before 0.17 need a checkout")
    parts = dict(re.findall(r"(?m)^(MAJOR|MINOR|PATCH) = (\d+)", read_text(folder / info)))
    return ".".join(parts.get(part, "0") for part in ("MAJOR", "MINOR", "PATCH"))


def _transformer_engine_version(folder: Path) -> str:
    package = "transformer_engine/pytorch"
    if not (folder / package).is_dir():
        raise InputError(f"{folder} is not a Transformer Engine checkout or an unpacked wheel: it has no {package}")
    version = _recorded_version(folder)
    version_file = folder / "build_tools/VERSION.txt"
    if version is None and version_file.is_file():
        version = read_text(version_file).strip()
    if version is None or not _is_version(version):
        raise InputError(f"{folder} does not give its version, in a .dist-info folder or in build_tools/VERSION.txt")
    return version


def _recorded_version(folder: Path) -> str | None:
    for distribution in metadata.distributions(name="transformer_engine", path=[str(folder)]):
        return distribution.version
    return None


def _version_record(version: str) -> Path:
    """Transformer Engine reads its own version from the record of its installation, which a checkout lacks."""

    def write(folder: Path) -> None:
        record = folder / f"transformer_engine-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: transformer_engine\nVersion: {version}\n")

    return cached(f"transformer-engine-{version}-record", write)


def _commit(folder: Path) -> str | None:
    # Without the first test, git would answer for any repository that the folder lies in.
    if not (folder / ".git").exists() or not shutil.which("git"):
        return None
    git = subprocess.run(["git", "-C", folder, "rev-parse", "--verify", "HEAD"], capture_output=True, text=True)
    return git.stdout.strip() or None
