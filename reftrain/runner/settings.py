"""The options that pytest and `reftrain baselines` share."""

import argparse
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from reftrain.errors import InputError

Tier = Literal["cpu", "gpu", "gb200"]
TIERS = {
    "cpu": "reftrain checks that run anywhere",
    "gpu": "reftrain checks that need a CUDA device",
    "gb200": "the reported experiments at full size, on four Blackwell GPUs with Transformer Engine",
}


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


_OPTIONS: dict[str, dict[str, Any]] = {
    "launch": {
        "type": Path,
        "metavar": "FILE",
        "help": "run the matrix on this launch script, YAML or log, which is only read",
    },
    "flags": {"metavar": "TEXT", "help": "the script's arguments, then Megatron flags that override its own"},
    "ranks": {"type": _count, "metavar": "N", "help": "ranks in the matrix (default: 4, or the launch script's)"},
    "timeout": {"type": _count, "metavar": "SECONDS", "help": "without progress, before a run counts as hung"},
    "runs_per_gpu": {"type": _count, "metavar": "N", "help": "let this many runs share each GPU (default: 1)"},
    "megatron": {"metavar": "SOURCE", "help": "judge this Megatron, not the reference: a folder or a release number"},
    "transformer_engine": {
        "metavar": "SOURCE",
        "help": "for the emulator (default: the release that suits the Megatron)",
    },
    "launcher": {"metavar": "TEXT", "help": "starts Megatron's ranks on real GPUs, such as 'srun -n {ranks} python'"},
    "known_failures": {"metavar": "FILE", "help": "what Megatron is expected to fail, or 'stock' for upstream's bugs"},
    "load_fix": {"action": "store_true", "help": "run Megatron with reftrain.load_fix"},
}
_ONLY_FOR_MEGATRON = ("transformer_engine", "launcher", "known_failures", "against", "load_fix")


def add_options(add: Callable[..., object], prefix: str) -> None:
    for name, details in _OPTIONS.items():
        add(f"--{prefix}{name}".replace("_", "-"), **details)


def split_words(text: str, what: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"cannot split the {what} {text!r}: {error}") from error


@dataclass(frozen=True)
class Settings:
    launch: Path | None = None
    flags: str | None = None
    ranks: int | None = None
    timeout: int | None = None
    runs_per_gpu: int | None = None
    rehearsal: bool = False
    thorough: bool = False
    megatron: str | None = None
    transformer_engine: str | None = None
    launcher: str | None = None
    known_failures: str | None = None
    against: str | None = None
    load_fix: bool = False

    @classmethod
    def from_options(cls, options: argparse.Namespace, prefix: str) -> "Settings":
        given = {field.name: getattr(options, prefix.replace("-", "_") + field.name, None) for field in fields(cls)}
        settings = cls(**{name: value for name, value in given.items() if value is not None})
        if settings.megatron == "" or settings.against == "":
            raise InputError(f"--{prefix}megatron and --{prefix}against take a folder or a release number, not nothing")
        # Records say which Megatron they are of.
        if not (settings.megatron or getattr(options, "records", None)):
            for name in _ONLY_FOR_MEGATRON:
                if given[name]:
                    raise InputError(f"--{prefix}{name.replace('_', '-')} needs --{prefix}megatron")
        return settings

    def as_options(self, prefix: str) -> list[str]:
        given = ((f"--{prefix}{name}".replace("_", "-"), value) for name, value in vars(self).items() if value)
        return [option if value is True else f"{option}={value}" for option, value in given]

    @property
    def words(self) -> tuple[str, ...]:
        """The script's arguments, then the user's flags."""
        return split_words(self.flags or "", "flags")

    def group(self, tier: str) -> str:
        """What reports call a tier's runs."""
        if self.megatron:
            which = f"in {self.megatron}" if Path(self.megatron).is_dir() else self.megatron
            scenario = self.launch.name if self.launch else "built-in scenario"
            fixed = " with the load fix" if self.load_fix else ""
            return f"Megatron-LM {which}{fixed}, {scenario}{', emulated' if tier == 'cpu' else ''}"
        if tier == "gb200":
            return (
                "rehearsal of the gb200 tier: a smaller model, not a GB200 result" if self.rehearsal else "gb200 tier"
            )
        return f"{tier} tier, {self.launch.name if self.launch else 'default scenario'}"
