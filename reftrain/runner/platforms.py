"""Where reftrain runs. Elsewhere it refuses in one line, before an import or a download can fail."""

import os
import platform
import sys

from reftrain.errors import InputError

_FIRST_PYTHON_WITHOUT_WHEELS = (3, 14)
_REMEDY = "run it in WSL or a Linux container"


def refuse_windows() -> None:
    """Ranks are forked, and folders are locked with fcntl."""
    if platform.system() == "Windows":
        raise InputError(f"reftrain does not run on Windows: {_REMEDY}")


def refuse_where_megatron_cannot_run(*sources: str | None) -> None:
    """Each source is a folder or a release number, if it is given."""
    for source in filter(None, sources):
        if platform.system() != "Linux":
            raise InputError(f"Megatron runs only on Linux: {_REMEDY}")
        if sys.version_info >= _FIRST_PYTHON_WITHOUT_WHEELS and not os.path.isdir(os.path.expanduser(source)):
            raise InputError(f"Megatron {source} is no folder, and releases have wheels only for Python 3.11 to 3.13")
