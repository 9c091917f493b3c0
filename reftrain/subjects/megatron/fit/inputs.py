"""All that a traced rank read: modules, files, folders and variables. A cached trace holds while they stay the same.

The server notes what the imports read, and each rank goes on from there.
"""

import gzip
import hashlib
import json
import os
import stat
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any, Literal

from reftrain.runner import guard

_FILE = "inputs.json.gz"
_EVERY_VARIABLE = "="  # which no variable's name can be

Read = tuple[Literal["file", "listing"], str]
# Each as it was when it was first read. A relative path stays so, and means another file in another folder.
_files: dict[Read, object] = {}
_variables: set[str] = set()
_programs: list[str] = []  # what another program reads cannot be seen
_is_noting = False


def _state(kind: str, path: str) -> object:
    try:
        if kind == "listing":
            return sorted(set(os.listdir(path)) - {"__pycache__"})
        status, target = os.stat(path), os.readlink(path) if os.path.islink(path) else None
    except (OSError, ValueError):
        return None
    return (
        [target] if stat.S_ISDIR(status.st_mode) else [target, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    )


def _note(kind: Literal["file", "listing"], given: object) -> None:
    if _is_noting and isinstance(given, str | bytes | os.PathLike):
        path = os.fsdecode(given)
        if (kind, path) not in _files and not path.startswith("/sys/") and guard.is_protected(os.path.abspath(path)):
            _files[kind, path] = _state(kind, path)


def _note_path(function: str, path: object) -> None:
    _note("listing" if function in ("listdir", "scandir") else "file", path)


def _note_code(code: object) -> None:
    """Python runs a module's cached bytecode without opening its source."""
    if isinstance(code, CodeType) and os.path.isabs(code.co_filename):
        _note("file", code.co_filename)


def _note_program(program: object, *_: object) -> None:
    if _is_noting:
        _programs.append(str(program))


def _note_imports() -> None:
    """Those from before the noting began, those of compiled modules, and the folders that were searched in vain."""
    for module in list(sys.modules.values()):
        _note("file", getattr(module, "__dict__", {}).get("__file__"))
    for folder in [*sys.path, *sys.path_importer_cache]:
        _note("listing", folder)


def install() -> None:
    # As they are imported, these look through every variable for settings of their own, which no trace depends on.
    for library in filter(find_spec, ("fsspec", "networkx", "tqdm")):
        import_module(library)
    os.environ["NO_VCS_VERSION"] = "1"  # or Megatron would ask git for its commit
    guard.on_event(guard.PATH_EVENT, _note_path)
    guard.on_event("open", lambda path, *_: _note("file", path))
    guard.on_event("os.listdir", lambda path: _note("listing", path))
    guard.on_event("exec", _note_code)
    for event in ("subprocess.Popen", "os.system", "os.posix_spawn"):
        guard.on_event(event, _note_program)

    environment: Any = type(os.environ)
    get, iterate = environment.__getitem__, environment.__iter__

    def noting_get(self: object, name: str | bytes) -> Any:
        if _is_noting and isinstance(name, str | bytes):
            _variables.add(os.fsdecode(name))
        return get(self, name)

    def noting_iterate(self: object) -> Any:
        if _is_noting:
            _variables.add(_EVERY_VARIABLE)
        return iterate(self)

    environment.__getitem__, environment.__iter__ = noting_get, noting_iterate
    start()


def start() -> None:
    global _is_noting
    _is_noting = True


def stop() -> None:
    global _is_noting
    guard.unguarded(_note_imports)
    _is_noting = False


def write(folder: Path) -> None:
    """In the rank, at its end."""
    stop()
    reads = {"files": list(_files), "states": _digest(list(_files.values())), "variables": sorted(_variables)}
    (folder / _FILE).write_bytes(gzip.compress(json.dumps(reads | {"programs": _programs}).encode(), 1))


def stamp(folder: Path, environment: Mapping[str, str]) -> str | None:
    """It stays the same while all that the folder's trace read does. None if a file has changed since, or may have."""
    try:
        reads = json.loads(gzip.decompress((folder / _FILE).read_bytes()))
    except (OSError, EOFError, ValueError):  # the rank died, or a full disk cut the file short
        return None
    if reads["programs"] or reads["states"] != _digest([_state(*read) for read in reads["files"]]):
        return None
    names = sorted(environment) if _EVERY_VARIABLE in reads["variables"] else reads["variables"]
    return _digest([reads["states"], {name: environment.get(name) for name in names}])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
