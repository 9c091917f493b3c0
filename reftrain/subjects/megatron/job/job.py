"""What the suite and a trace both ask of a launch."""

import os
import re
from pathlib import Path

from reftrain.config import unknown
from reftrain.config.flags import Flags
from reftrain.config.launch_files.command import Launch
from reftrain.subjects.megatron.releases.sources import Source, entry_script

# Megatron's deterministic mode insists on these.
_DETERMINISTIC = {"NCCL_ALGO": "Ring", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
_PLACEMENT = re.compile(r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_\w+|CUDA_VISIBLE_DEVICES")


def find_entry(launch: Launch, megatron: Source) -> Path | None:
    """In Megatron's folder, wherever the script says; or else the user's own, beside the script or here."""
    named = Path(unknown.known_part(launch.entry))
    places = [megatron.folder.joinpath(*named.parts[start:]) for start in range(named.is_absolute(), len(named.parts))]
    if launch.folder:
        places += [launch.folder / named, named.absolute()]
    for path in places:
        if path.is_file():
            return path
    return entry_script(megatron) if named.name == "pretrain_gpt.py" else None


def environment_of(launch: Launch, flags: Flags) -> dict[str, str]:
    """What the script exports, where that is known and is not the launcher's to say."""
    values = {name: unknown.as_shell_sees(value) for name, value in launch.exported.items()}
    exported = {name: value for name, value in values.items() if value and not _PLACEMENT.fullmatch(name)}
    if flags.has("deterministic-mode"):
        return {name: os.environ.get(name, value) for name, value in _DETERMINISTIC.items()} | exported
    return exported
