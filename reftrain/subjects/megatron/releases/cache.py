"""Published wheels, which pip fetches once into the user's cache. Nothing is installed into the environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from reftrain.errors import InputError
from reftrain.files import make_folder

Say = Callable[[str], object]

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
