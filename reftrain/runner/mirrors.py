"""A rank's private view of the file system, in which it may change anything.

Before the rank first changes something in a folder, that folder gets a *mirror* inside the rank's own: a link for
each entry. The rank then writes, renames and deletes there, and a link gives way to a copy when its file is changed.
All paths here are absolute, with no link in them but perhaps the last part.
"""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

_LARGEST_COPY = 2**30


class CannotCopyError(Exception):
    pass


def system_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _publish(folder: str, fill: Callable[[str], object]) -> None:
    """A run's ranks share their mirrors. Whichever makes one first, the others see it whole."""
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    partial = tempfile.mkdtemp(dir=os.path.dirname(folder))
    fill(partial)
    with suppress(OSError):
        os.rename(partial, folder)


class Mirrors:
    def __init__(self, root: str) -> None:
        self.root = root

    def start_from(self, other: "Mirrors") -> None:
        if other.exist():
            _publish(self.root, lambda root: shutil.copytree(other.root, root, symlinks=True, dirs_exist_ok=True))

    def exist(self) -> bool:
        return os.path.isdir(self.root)

    def _mirror_of(self, folder: str) -> str:
        return os.path.join(self.root, hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])

    def entry(self, path: str) -> str:
        """Where the rank finds a path: at `path` itself, unless the rank has changed it or a folder above it."""
        parent, name = os.path.split(path)
        if not name:
            return path
        entry = os.path.join(self.contents(parent), name)
        return path if os.path.islink(entry) and os.readlink(entry) == path else entry

    def contents(self, path: str) -> str:
        """As `entry`, but a folder in which the rank has changed something gives its mirror."""
        entry, mirror = self.entry(path), self._mirror_of(path)
        return mirror if entry == path and os.path.isdir(mirror) else entry

    def _own_folder(self, folder: str) -> str:
        def link_entries(mirror: str) -> None:
            with suppress(PermissionError):  # some folders may be entered, but not listed
                for name in os.listdir(folder):
                    os.symlink(os.path.join(folder, name), os.path.join(mirror, name))

        if self.contents(folder) == folder:
            if not os.path.isdir(folder):
                raise system_error(errno.ENOENT, folder)
            _publish(self._mirror_of(folder), link_entries)
            print(f"reftrain: changes in {folder} go to {self._mirror_of(folder)}", file=sys.stderr)
        return self.contents(folder)

    def slot(self, path: str) -> str:
        """Where the path may be made, replaced or removed."""
        parent, name = os.path.split(path)
        return os.path.join(self._own_folder(parent), name)

    def vacancy(self, path: str) -> str:
        if os.path.lexists(self.entry(path)):
            raise system_error(errno.EEXIST, path)
        return self.slot(path)

    def copy(self, path: str, *, with_bytes: bool = True) -> str:
        """Where the path may be changed."""
        if self.entry(path) == path and os.path.isdir(path) and not os.path.islink(path):
            return self._own_folder(path)
        slot = self.slot(path)
        if self.entry(path) == path:
            if with_bytes and os.lstat(path).st_size > _LARGEST_COPY:
                raise CannotCopyError("it is too large to copy")
            partial = os.path.join(tempfile.mkdtemp(dir=self.root), "copy")
            if os.path.islink(path) or (with_bytes and os.path.isfile(path)):
                shutil.copyfile(path, partial, follow_symlinks=False)
            else:
                open(partial, "wb").close()
            os.replace(partial, slot)
        return slot

    def emptied(self, path: str) -> str:
        return self.copy(path, with_bytes=False)

    def movable(self, path: str) -> str:
        if self.entry(path) == path and os.path.isdir(path) and not os.path.islink(path):
            raise CannotCopyError("a folder cannot be moved without copying all of it")
        return self.copy(path)

    def removable_folder(self, path: str) -> str:
        slot = self.slot(path)
        if self.entry(path) == path:
            if os.listdir(self.contents(path)):
                raise system_error(errno.ENOTEMPTY, path)
            os.unlink(slot)
            os.mkdir(slot)
        return slot
