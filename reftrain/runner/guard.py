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
import json
import os
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, Self

from reftrain.errors import stop_process
from reftrain.probe.hooks import after_import
from reftrain.runner.mirrors import CannotCopyError, Mirrors

# An audit event of ours: the name of a file function, and a path that it was given.
PATH_EVENT = "reftrain.path"
_VARIABLE = "REFTRAIN_GUARD"
_DEVICES = ("/dev/", "/proc/")
_NOT_PATHS = ("", b"", ":memory:")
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


def _on_opening(arguments: Mapping[str, Any]) -> Place:
    if "flags" in arguments:
        writes, empties = arguments["flags"] & _WRITING, arguments["flags"] & os.O_TRUNC
    else:
        writes, empties = set("wax+") & set(arguments.get("mode", "r")), "w" in arguments.get("mode", "r")
    return Mirrors.emptied if empties else Mirrors.copy if writes else Mirrors.entry


# For each function of `os`, its first parameters, and where the path in each is taken to be.
_OF_OS: dict[str, dict[str, Place | None]] = {
    **{name: {"path": Mirrors.entry} for name in ("stat", "lstat", "access", "readlink", "chdir", "statvfs")},
    **{name: {"path": Mirrors.entry} for name in ("listxattr", "getxattr")},
    **{name: {"path": Mirrors.copy} for name in ("truncate", "chmod", "chown", "utime", "setxattr")},
    **{name: {"path": Mirrors.vacancy} for name in ("mkdir", "mkfifo", "mknod")},
    **{name: {"path": Mirrors.removable} for name in ("remove", "unlink")},
    **{name: {"src": Mirrors.movable, "dst": Mirrors.slot} for name in ("rename", "replace")},
    "link": {"src": Mirrors.copy, "dst": Mirrors.vacancy},
    "symlink": {"src": None, "dst": Mirrors.vacancy},
    "rmdir": {"path": Mirrors.removable_folder},
    "open": {"path": Mirrors.copy, "flags": None},  # see `_on_opening`
}
_ON_A_LINK_ITSELF = {"lstat", "readlink", "remove", "unlink", "rename", "replace", "symlink", "mkdir", "rmdir"}
# Likewise for the libraries that open a path in compiled code.
_OF_LIBRARIES: list[tuple[str, str, dict[str, Place | None]]] = [
    ("torch.serialization", "_open_zipfile_writer", {"name_or_buffer": Mirrors.emptied}),
    ("safetensors", "serialize_file", {"tensor_dict": None, "filename": Mirrors.emptied}),
    ("safetensors", "safe_open", {"filename": Mirrors.entry}),
    ("sqlite3", "connect", {"database": Mirrors.copy}),
]
# The arguments of each audit event that changes files. A "path" is relative to the "dir_fd" of the same number.
_CHANGES = {
    "open": "path mode flags",
    **dict.fromkeys(("os.truncate", "os.setxattr", "os.removexattr"), "path"),
    **dict.fromkeys(("os.remove", "os.rmdir"), "path dir_fd"),
    **dict.fromkeys(("os.mkdir", "os.chmod"), "path mode dir_fd"),
    **dict.fromkeys(("os.rename", "os.link"), "path path2 dir_fd dir_fd2"),
    "os.chown": "path uid gid dir_fd",
    "os.utime": "path times ns dir_fd",
    "os.symlink": "target path dir_fd",
}


class _Thread(threading.local):
    is_in_guard = False  # whose own calls go straight to the system


_thread = _Thread()
_handlers: dict[str, list[Callable[..., None]]] = {}
_mirrors = Mirrors("")
_writable: tuple[str, ...] = ()
_settings = ""  # in JSON: the folder of our sitecustomize, and then the writable ones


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
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    os.environ[_VARIABLE] = json.dumps([site, *(os.path.realpath(own) for own in (folder, *caches))])
    servers = _mirrors
    install_in_child()
    os.environ.update(_for_a_child(os.environ))
    _mirrors.start_from(servers)


def install_in_child() -> None:
    global _mirrors, _writable, _settings
    is_first = not _writable
    _settings = os.environ[_VARIABLE]
    _writable = tuple(os.path.join(folder, "") for folder in json.loads(_settings)[1:])
    _mirrors = Mirrors(f"{_writable[0]}mirrors")
    sys.dont_write_bytecode |= not sys.pycache_prefix
    if is_first:
        _redirect_functions()
        for event in _CHANGES:
            on_event(event, functools.partial(_refuse_change, event))
        sys.addaudithook(_hear)


def _for_a_child(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables with which Python installs the guard as it starts."""
    site = json.loads(_settings)[0]
    others = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if not path.startswith("/proc/")]
    path = os.pathsep.join(filter(None, [site, *others]))
    return {_VARIABLE: _settings, "PYTHONPATH": path, "TMPDIR": environment.get("TMPDIR", os.path.dirname(site))}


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


def _refuse_change(event: str, *values: Any) -> None:
    arguments = dict(zip(_CHANGES[event].split(), values, strict=False))
    is_open_already = isinstance(arguments["path"], int) and event in ("open", "os.truncate")
    if is_open_already or not arguments.get("flags", _WRITING) & _WRITING:
        return
    follow = event.removeprefix("os.") not in _ON_A_LINK_ITSELF
    for number in ("", "2"):
        if f"path{number}" in arguments:
            path = _real(arguments[f"path{number}"], arguments.get(f"dir_fd{number}"), follow=follow)
            if is_protected(path):
                _stop(path, "that write cannot be redirected")


def _redirected(function: str, place: Place, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Any:
    if _thread.is_in_guard or not isinstance(path, str | bytes | os.PathLike) or os.fspath(path) in _NOT_PATHS:
        return path
    if dir_fd is None:
        sys.audit(PATH_EVENT, function, path)

    def redirect() -> Any:
        if place is Mirrors.entry and not _mirrors.exist():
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


class _Wrapper:
    """Unlike a function, it does not become a method when a class keeps it, and nor does the built-in that it wraps."""

    def __init__(self, module: ModuleType, name: str, call: Callable[..., Any], *first: object) -> None:
        function = getattr(module, name)
        functools.update_wrapper(self, function, updated=())
        self.__module__ = module.__name__  # pickle looks for it there, and a built-in names `_io` or `posix`
        self._call = functools.partial(call, function, *first)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)


def _call(function: Callable[..., Any], places: Mapping[str, Place | None], /, *arguments: Any, **options: Any) -> Any:
    name, positional = function.__name__, dict(zip(places, arguments, strict=False))
    given = positional | options
    follow = options.get("follow_symlinks", name not in _ON_A_LINK_ITSELF)
    for parameter, place in places.items():
        if place and parameter in given:
            dir_fd = options.get(f"{parameter}_dir_fd", options.get("dir_fd"))
            place = _on_opening(given) if name == "open" else place
            given[parameter] = _redirected(name, place, given[parameter], dir_fd, follow=follow)
    first = [given.pop(parameter) for parameter in positional]
    return function(*first, *arguments[len(first) :], **given)


class _Listing:
    """As much of what `os.scandir` gives as there is to it."""

    def __init__(self, entries: Sequence[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None: ...

    __exit__ = close


def _list(function: Callable[..., Any], path: Any = None) -> Any:
    """`function` is `os.listdir` or `os.scandir`."""
    path = os.curdir if path is None else path
    placed = _redirected(function.__name__, Mirrors.entry, path)
    if _thread.is_in_guard or placed is not path or isinstance(path, bytes) or not unguarded(_mirrors.exist):
        return function(placed)
    entries = unguarded(lambda: _mirrors.listing(_real(path, None, follow=True), list(os.scandir(path))))
    return _Listing(entries) if function.__name__ == "scandir" else [entry.name for entry in entries]


def _start_guarded(process: object, start: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
    """`subprocess.Popen`, whose caller may have made an environment of its own."""
    environment = os.environ if options.get("env") is None else options["env"]
    options["env"] = {**environment, **_for_a_child(environment)}
    if options.get("cwd"):
        options["cwd"] = _redirected("chdir", Mirrors.entry, options["cwd"])
    start(process, *arguments, **options)


def _redirect(module: ModuleType, name: str, places: Mapping[str, Place | None]) -> None:
    setattr(module, name, _Wrapper(module, name, _call, places))


def _redirect_functions() -> None:
    originals, plain_open = vars(os).copy(), open
    for name, places in _OF_OS.items():
        _redirect(os, name, places)
    vars(os).update({name: _Wrapper(os, name, _list) for name in ("listdir", "scandir")})
    for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supporting |= {
            getattr(os, name) for name, function in originals.items() if callable(function) and function in supporting
        }

    _redirect(builtins, "open", {"file": Mirrors.copy, "mode": None})
    # These may have taken their own name for it already.
    for module, name in {"io": "open", "bz2": "_builtin_open", "tarfile": "bltn_open"}.items():
        if getattr(sys.modules.get(module), name, None) is plain_open:
            setattr(sys.modules[module], name, open)
    for module, name, places in _OF_LIBRARIES:
        after_import(module, functools.partial(_redirect, name=name, places=places))
    subprocess.Popen.__init__ = functools.partialmethod(_start_guarded, subprocess.Popen.__init__)  # type: ignore[assignment, method-assign]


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
