"""A rank's private view of the file system, in which it may change anything.

A folder in which the rank changes something gets a *mirror* inside the rank's own. The mirror has the entries that
the rank wrote, and marks for those that it removed. All else is still found in the real folder.
All paths here are absolute, with no link in them but perhaps the last part.
"""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress

_LARGEST_COPY = 2**30


class CannotCopyError(Exception):
    pass


def _system_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Mirrors:
    """A run's ranks share them."""

    def __init__(self, root: str) -> None:
        self.root = root

    def exist(self) -> bool:
        return os.path.isdir(self.root)

    def start_from(self, other: "Mirrors") -> None:
        if other.exist():
            partial = tempfile.mkdtemp(dir=os.path.dirname(self.root))
            shutil.copytree(other.root, partial, symlinks=True, dirs_exist_ok=True)
            with suppress(OSError):  # another rank was first
                os.rename(partial, self.root)

    def _mirror_of(self, folder: str) -> str:
        return os.path.join(self.root, hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])

    def _mark_of(self, path: str) -> str:
        return f"{self._mirror_of(path)}.removed"

    def entry(self, path: str) -> str:
        """Where the rank finds a path."""
        folder, name = os.path.split(path)
        if not name:
            return path
        found_at = self.entry(folder)
        if found_at != folder:
            return os.path.join(found_at, name)
        own = os.path.join(self._mirror_of(folder), name)
        return own if os.path.lexists(own) or os.path.exists(self._mark_of(path)) else path

    def _is_untouched(self, path: str) -> bool:
        """The rank has neither replaced nor removed it, nor a folder above it."""
        return self.entry(path) == path

    def _is_a_real_folder(self, path: str) -> bool:
        return self._is_untouched(path) and os.path.isdir(path) and not os.path.islink(path)

    def listing(self, folder: str, real: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
        """What the rank finds in an untouched folder that has the `real` entries."""
        if not os.path.isdir(self._mirror_of(folder)):
            return real
        kept = [entry for entry in real if self._is_untouched(os.path.join(folder, entry.name))]
        return [*kept, *os.scandir(self._mirror_of(folder))]

    def _own_folder(self, folder: str) -> str:
        if not self._is_untouched(folder):
            return self.entry(folder)
        if not os.path.isdir(folder):
            raise _system_error(errno.ENOENT, folder)
        with suppress(FileExistsError):
            os.makedirs(self._mirror_of(folder))
            print(f"reftrain: changes in {folder} go to {self._mirror_of(folder)}", file=sys.stderr)
        return self._mirror_of(folder)

    def slot(self, path: str) -> str:
        """Where the path may be replaced."""
        folder, name = os.path.split(path)
        return os.path.join(self._own_folder(folder), name)

    def vacancy(self, path: str) -> str:
        """Where it may be made."""
        if os.path.lexists(self.entry(path)):
            raise _system_error(errno.EEXIST, path)
        return self.slot(path)

    def copy(self, path: str, *, with_bytes: bool = True) -> str:
        """Where it may be changed."""
        if self._is_a_real_folder(path):
            return self._own_folder(path)
        slot = self.slot(path)
        if self._is_untouched(path) and os.path.lexists(path):
            if with_bytes and os.lstat(path).st_size > _LARGEST_COPY:
                raise CannotCopyError("it is too large to copy")
            partial = os.path.join(tempfile.mkdtemp(dir=self.root), "copy")
            if os.path.islink(path) or (with_bytes and os.path.isfile(path)):
                shutil.copyfile(path, partial, follow_symlinks=False)
            else:
                open(partial, "wb").close()
            with suppress(FileExistsError):  # another rank was first
                os.link(partial, slot, follow_symlinks=False)
        return slot

    def emptied(self, path: str) -> str:
        return self.copy(path, with_bytes=False)

    def _leaving(self, path: str, slot: str) -> str:
        open(self._mark_of(path), "wb").close()
        return slot

    def removable(self, path: str) -> str:
        if self._is_a_real_folder(path):
            raise _system_error(errno.EISDIR, path)
        return self._leaving(path, self.emptied(path))

    def movable(self, path: str) -> str:
        if self._is_a_real_folder(path):
            raise CannotCopyError("a folder cannot be moved without copying all of it")
        return self._leaving(path, self.copy(path))

    def removable_folder(self, path: str) -> str:
        slot = self.slot(path)
        if self._is_untouched(path):
            if self.listing(path, list(os.scandir(path))):
                raise _system_error(errno.ENOTEMPTY, path)
            os.mkdir(slot)
        return self._leaving(path, slot)
