"""Keeps a rank from changing any file outside its own folder, whatever its flags and its code ask for.

Users point us at the scripts of running jobs, and no list of the flags that write can be complete. So:

1. Python's file functions are given the path's place in the rank's mirrors, and the job goes on.
2. A change that gets past them ends the rank, with the path. Python's audit events report it before it happens.
3. `restrict` has the kernel refuse what Python cannot see: the writes of compiled code and of other programs.

Python child processes install it again, so it imports no torch.
"""

import builtins
import ctypes
import functools
import io
import json
import os
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from reftrain.errors import stop_process
from reftrain.probe.hooks import after_import
from reftrain.runner.mirrors import CannotCopyError, Mirrors

# An audit event of ours: the name of a file function, and a path that it was given.
PATH_EVENT = "reftrain.path"
_VARIABLE = "REFTRAIN_GUARD"
_DEVICES = ("/dev/", "/proc/")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python imports this as it starts. The environment's own module of that name still runs.
_SITECUSTOMIZE = """\
import importlib.machinery, os, sys
sys.path.remove(os.path.dirname(__file__))
sys.path.insert(0, {package_folder!r})
from reftrain.runner import guard
del sys.path[0]
guard.install_in_child()
theirs = importlib.machinery.PathFinder.find_spec("sitecustomize")
if theirs:
    theirs.loader.exec_module(sys.modules[__name__])
"""

Place = Callable[[Mirrors, str], str]
# For each function of `os`, its first parameters, and where each path among them is taken to be.
_PLACES: dict[str, dict[str, Place | None]] = {
    **{name: {"path": Mirrors.contents} for name in ("stat", "lstat", "access", "listdir", "scandir")},
    **{name: {"path": Mirrors.entry} for name in ("readlink", "chdir", "statvfs", "listxattr", "getxattr")},
    **{name: {"path": Mirrors.copy} for name in ("truncate", "chmod", "chown", "utime", "setxattr")},
    **{name: {"path": Mirrors.slot} for name in ("remove", "unlink")},
    **{name: {"src": Mirrors.movable, "dst": Mirrors.slot} for name in ("rename", "replace")},
    "link": {"src": Mirrors.movable, "dst": Mirrors.vacancy},
    "symlink": {"src": None, "dst": Mirrors.vacancy},
    "open": {"path": Mirrors.copy, "flags": None},  # which decide, in `_place_to_open`
    "mkdir": {"path": Mirrors.vacancy},
    "rmdir": {"path": Mirrors.removable_folder},
}
_ON_A_LINK_ITSELF = {"lstat", "readlink", "remove", "unlink", "rename", "replace", "symlink", "mkdir", "rmdir"}
# For each audit event that changes files, where each path is among its arguments, and where the path's dir_fd.
_CHANGES: dict[str, dict[int, int | None]] = {
    **{name: {0: None} for name in ("open", "os.truncate", "os.setxattr", "os.removexattr")},
    **{name: {0: 1} for name in ("os.remove", "os.rmdir")},
    **{name: {0: 2} for name in ("os.mkdir", "os.chmod")},
    **{name: {0: 3} for name in ("os.chown", "os.utime")},
    **{name: {0: 2, 1: 3} for name in ("os.rename", "os.link")},
    "os.symlink": {1: 2},
}


class _Thread(threading.local):
    is_in_guard = False  # whose own calls go straight to the system


_thread = _Thread()
_handlers: dict[str, list[Callable[..., None]]] = {}
_mirrors = Mirrors("")
_writable: tuple[str, ...] = ()


def install(folder: Path, caches: Sequence[Path]) -> None:
    """The rank may change `folder` and `caches`. A forked rank calls it again, and keeps what its server changed."""
    unguarded(_install, folder, caches)


def _install(folder: Path, caches: Sequence[Path]) -> None:
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    for cache in caches:
        with suppress(OSError):  # a home folder may be read-only
            cache.mkdir(parents=True, exist_ok=True)
    # A socket's path has at most 107 bytes, so the folder for temporary files is given a short name.
    temporary = f"/proc/{os.getpid()}/fd/{os.open(folder / 'tmp', os.O_RDONLY)}"
    site = tempfile.mkdtemp(dir=temporary)
    Path(site, "sitecustomize.py").write_text(_SITECUSTOMIZE.format(package_folder=str(Path(__file__).parents[2])))
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if not path.startswith("/proc/")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, *inherited]))
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    os.environ[_VARIABLE] = json.dumps([os.path.realpath(own) for own in (folder, *caches)])
    servers = _mirrors
    install_in_child()
    _mirrors.start_from(servers)


def install_in_child() -> None:
    global _mirrors, _writable
    is_first = not _writable
    _writable = tuple(os.path.join(folder, "") for folder in json.loads(os.environ[_VARIABLE]))
    _mirrors = Mirrors(f"{_writable[0]}mirrors")
    sys.dont_write_bytecode |= not sys.pycache_prefix
    if is_first:
        _redirect_functions()
        for event, places in _CHANGES.items():
            on_event(event, functools.partial(_refuse_change, event, places))
        sys.addaudithook(_hear)


def on_event(event: str, handler: Callable[..., None]) -> None:
    """`handler` is given the audit event's arguments, and sees the real files. Each hook would slow the whole rank."""
    _handlers.setdefault(event, []).append(handler)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers and not _thread.is_in_guard:
        for handler in _handlers[event]:
            unguarded(handler, *arguments)


def unguarded(function: Callable[..., Any], *arguments: Any) -> Any:
    _thread.is_in_guard = True
    try:
        return function(*arguments)
    finally:
        _thread.is_in_guard = False


def is_protected(real_path: str) -> bool:
    folder = os.path.join(real_path, "")
    # Jobs keep local checkpoints in /dev/shm.
    return not folder.startswith(_writable) and (folder.startswith("/dev/shm/") or not folder.startswith(_DEVICES))


def _real(given: Any, dir_fd: int | None, *, follow: bool) -> str:
    """Absolute, and without links. Unless `follow`, its last part may be one."""
    path = f"/proc/self/fd/{given}" if isinstance(given, int) else os.fsdecode(given)
    if dir_fd is not None and dir_fd >= 0:
        path = os.path.join(f"/proc/self/fd/{dir_fd}", path)
    if follow or Path(path).name in ("", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(Path(path).parent), Path(path).name)


def _stop(path: str, why: str) -> NoReturn:
    stop_process(f"the job was stopped before it changed {path}: {why}")


def _refuse_change(event: str, places: Mapping[int, int | None], *arguments: Any) -> None:
    if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & _WRITING):
        return
    for place, dir_fd in places.items():
        follow = event.removeprefix("os.") not in _ON_A_LINK_ITSELF
        path = _real(arguments[place], None if dir_fd is None else arguments[dir_fd], follow=follow)
        if is_protected(path):
            _stop(path, "that write cannot be redirected")


def _redirected(function: str, place: Place, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Any:
    if _thread.is_in_guard or not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        return path
    if dir_fd is None:
        sys.audit(PATH_EVENT, function, path)

    def redirect() -> Any:
        if place in (Mirrors.contents, Mirrors.entry) and not _mirrors.exist():
            return path
        real = _real(path, dir_fd, follow=follow)
        try:
            placed = place(_mirrors, real) if is_protected(real) else real
        except CannotCopyError as error:
            _stop(real, str(error))
        # The audit event of `os.open` leaves the dir_fd out, so a path relative to one cannot stay.
        if placed == real and dir_fd is None:
            return path
        return os.fsencode(placed) if isinstance(path, bytes) else placed

    return unguarded(redirect)


class _Redirecting:
    """Unlike a function, it does not become a method when a class keeps it, and nor does the built-in that it wraps."""

    def __init__(self, function: Callable[..., Any], places: Mapping[str, Place | None]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._places = function, places

    def __reduce__(self) -> str:
        return self._function.__name__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        name = self._function.__name__
        given = dict(zip(self._places, arguments, strict=False))
        follow = options.get("follow_symlinks", name not in _ON_A_LINK_ITSELF)
        for parameter, place in self._places.items():
            holder = given if parameter in given else options
            if name in ("listdir", "scandir") and holder.get(parameter) is None:
                holder[parameter] = os.curdir
            if place and parameter in holder:
                place = _place_to_open(given | options) if name == "open" else place
                dir_fd = options.get(f"{parameter}_dir_fd", options.get("dir_fd"))
                holder[parameter] = _redirected(name, place, holder[parameter], dir_fd, follow=follow)
        return self._function(*given.values(), *arguments[len(given) :], **options)


def _place_to_open(arguments: Mapping[str, Any]) -> Place:
    if "flags" in arguments:
        writes, empties = arguments["flags"] & _WRITING, arguments["flags"] & os.O_TRUNC
    else:
        writes, empties = set("wax+") & set(arguments.get("mode", "r")), "w" in arguments.get("mode", "r")
    return Mirrors.emptied if empties else Mirrors.copy if writes else Mirrors.contents


def _redirect_functions() -> None:
    for name, places in _PLACES.items():
        function = getattr(os, name)
        setattr(os, name, _Redirecting(function, places))
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in supporting:
                supporting.add(getattr(os, name))
    builtins.open = io.open = _Redirecting(open, {"file": Mirrors.copy, "mode": None})
    after_import("torch.serialization", _redirect_torch_save)


def _redirect_torch_save(serialization: Any) -> None:
    """It opens a path in C++."""
    open_writer = serialization._open_zipfile_writer
    serialization._open_zipfile_writer = lambda file: open_writer(_redirected("open", Mirrors.emptied, file))


def restrict() -> None:
    """From now on, this thread and all that it starts can write nowhere else. It needs Landlock, as of Linux 6.2."""
    create_ruleset, add_rule, restrict_self, no_new_privileges = 444, 445, 446, 38
    every_change = 0b111_1111_1111_0010  # all of Landlock's rights to files, but those to read and to execute
    libc = ctypes.CDLL(None, use_errno=True)
    ruleset = libc.syscall(create_ruleset, struct.pack("Q", every_change), ctypes.c_size_t(8), 0)
    if ruleset < 0:
        return
    for folder in filter(os.path.isdir, (*_writable, *_DEVICES)):
        opened = os.open(folder, os.O_PATH)
        libc.syscall(add_rule, ruleset, 1, struct.pack("=Qi", every_change, opened), 0)
        os.close(opened)
    libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(restrict_self, ruleset, 0)
    os.close(ruleset)
