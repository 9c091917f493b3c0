"""The folders under --save and --load. Wherever a save is killed, the tracker file leads to a whole checkpoint.

iter_N.partial     being written; never read
iter_N             whole
iter_N.replaced    the earlier iter_N while a new one takes its name; read only if there is no iter_N
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from reftrain.config.spec import CheckpointSpec
from reftrain.errors import InputError
from reftrain.files import read_text, write_text

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # Megatron's name for weights that no run continues
LOCK = ".reftrain.lock"
_ITERATIONS = "iter_" + "[0-9]" * 7
_PATIENCE_SECONDS = 3  # for a run that has been killed, and is not quite gone


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def checkpoint_folders(root: Path) -> list[Path]:
    return sorted([*root.glob(_ITERATIONS), *root.glob(RELEASE)])


def find_checkpoint(settings: CheckpointSpec) -> Path | None:
    """None means that the run starts from scratch."""
    if settings.load is None:
        return None
    root = Path(settings.load)
    if settings.load_step:
        folder = iteration_folder(root, settings.load_step)
    elif os.path.exists(root / TRACKER):
        folder = _tracked(root)
    elif settings.save and root.resolve() == Path(settings.save).resolve():
        # A job that resumes itself: in its first run, or killed just before it first wrote the tracker.
        return max(root.glob(_ITERATIONS), default=None)
    else:
        hint = "--without load starts afresh"
        if root.match(_ITERATIONS) or root.name == RELEASE:
            hint = "Name the folder above it, and choose an iteration with --ckpt-step"
        raise InputError(f"--load {root}: no checkpoint there ({TRACKER} is missing). {hint}")
    for candidate in (folder, folder.with_suffix(".replaced")):
        if os.path.isdir(candidate):
            return candidate
    raise InputError(f"--load: {folder} does not exist" + ("" if settings.load_step else f", but {TRACKER} names it"))


def _tracked(root: Path) -> Path:
    latest = read_text(root / TRACKER).strip()
    if latest == RELEASE:
        return root / RELEASE
    if not latest.isdecimal() or len(latest) > 18:
        raise InputError(f"{root / TRACKER} should hold an iteration number, not {latest[:40]!r}")
    return iteration_folder(root, int(latest))


def tidy(root: Path) -> None:
    """Undo what interrupted saves left behind."""
    for replaced in root.glob(f"{_ITERATIONS}.replaced"):
        if replaced.with_suffix("").exists():
            shutil.rmtree(replaced, ignore_errors=True)
        else:
            replaced.rename(replaced.with_suffix(""))
    for partial in root.glob(f"{_ITERATIONS}.partial"):
        shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, iteration: int) -> None:
    """Give a whole checkpoint its name, then make it the latest. Each stage is on the disk before the next."""
    root, folder = partial.parent, partial.with_suffix("")
    _sync(partial)
    if folder.exists():
        folder.rename(folder.with_suffix(".replaced"))
    partial.rename(folder)
    _sync(root)
    write_text(root / TRACKER, str(iteration))
    _sync(root)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


@contextmanager
def saving_alone(root: Path) -> Iterator[list[str]]:
    """Two runs that save into one folder would mix their files into one checkpoint. Gives notes.

    The kernel drops the lock when its process dies, so a killed run never blocks its restart.
    """
    try:
        file = (root / LOCK).open("a")
    except OSError as error:
        raise InputError(f"--save: cannot open {root / LOCK}: {error.strerror}") from error
    with file:
        yield _lock(file, root)


def _lock(file: IO[str], root: Path) -> list[str]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return []
        except BlockingIOError:
            time.sleep(0.1)
        except OSError as error:  # Lustre, for one, may be mounted without locks
            return [f"{root} cannot be locked ({error.strerror}), so see to it that no other run saves there"]
    raise InputError(f"--save {root}: another run is saving there. Stop it, or choose another folder")
