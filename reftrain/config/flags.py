"""Flags as given, and which of them anybody read.

No flag is dropped silently: whatever the spec did not read is reported as having no effect.
"""

import difflib
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from reftrain.config import catalog, unknown
from reftrain.errors import InputError

# Stands for unknown words that could be flags, so that --without can remove them.
HIDDEN = "unknown-flags"
_MOST_LISTED = 50


class Placed(str):
    """A word of a launch file, which knows where it stands."""

    place: str

    def __new__(cls, word: str, place: str = "") -> Self:
        placed = super().__new__(cls, word)
        placed.place = place
        return placed


def _place_of(word: str) -> str:
    return word.place if isinstance(word, Placed) else ""


def _error(place: str, problem: str) -> InputError:
    return InputError(f"{place}: {problem}" if place else problem)


@dataclass
class Given:
    name: str
    values: list[str] = field(default_factory=list)
    doubt: str | None = None  # why the flag may not be there at all
    spelled: str = ""
    place: str = field(default="", compare=False)  # in a launch file


def without(*names: str) -> list[str]:
    """The words that remove these flags."""
    return [word for name in names for word in ("--without", name)]


def removed(words: Iterable[str]) -> list[str]:
    """The names that these words remove."""
    return [_canonical(flag.values[0]) for flag in group(words, {}) if flag.name == "without" and flag.values]


def left_out(words: Iterable[str]) -> list[str]:
    """A note for an answer about a job, if these words have made it another job."""
    names = ", ".join(f"--{name}" for name in removed(words) if name != HIDDEN)
    return [f"This is the job without {names}, as --without asked."] if names else []


def _canonical(word: str) -> str:
    name = word.lstrip("-").replace("_", "-")
    return catalog.ALIASES.get(name, name)


def _unpack(words: Iterable[str]) -> Iterator[str]:
    """Undo `"--flag value"` held in one quoted word."""
    for word in words:
        if re.match(r"\s*--[^\s=]+\s", word):
            try:
                yield from (Placed(part, _place_of(word)) for part in shlex.split(word))
            except ValueError as error:
                raise _error(_place_of(word), f"cannot split {unknown.known_part(word)!r}: {error}") from error
        else:
            yield word


def group(words: Iterable[str], kinds: Mapping[str, catalog.Kind]) -> list[Given]:
    """Attach each value to its flag."""
    flags: list[Given] = []
    for word in _unpack(words):
        last = flags[-1] if flags else None
        if last and last.name == "without" and not last.values:
            last.values.append(word)
        elif unknown.known_part(word).startswith("--"):
            name, equals, value = word.partition("=")
            flags.append(Given(_canonical(unknown.known_part(name)), [value] if equals else []))
            flags[-1].spelled, flags[-1].place = unknown.known_part(name), _place_of(word)
            if unknown.as_shell_sees(name) is None:
                flags[-1].doubt = unknown.why(name)
        elif last and _takes(last, word, kinds):
            last.values.append(word)
        elif unknown.as_shell_sees(word) is None:
            flags.append(Given(HIDDEN, doubt=unknown.why(word)))
        elif unknown.known_part(word):
            after = f" after --{last.name}" if last else ""
            hint = "; a launch file goes before the flags" if os.path.isfile(unknown.known_part(word)) else ""
            if last and word.lower() in ("yes", "no", "on", "off"):
                hint = "; it is a switch, which in YAML takes true or false"
            place = last.place if last and _place_of(word) else _place_of(word)
            raise _error(place, f"unexpected {unknown.known_part(word)!r}{after}{hint}")
    return flags


def _takes(flag: Given, word: str, kinds: Mapping[str, catalog.Kind]) -> bool:
    kind = catalog.TEXT if flag.name == "without" else kinds.get(flag.name, catalog.WORDS)
    if flag.values and unknown.why(word) and not unknown.known_part(word):
        # A further word that is wholly unknown could as well be flags, except in a list of datasets.
        return flag.name.endswith("data-path") and unknown.as_shell_sees(word) is None
    if unknown.why(word) and unknown.as_shell_sees(word) == "" and flag.name not in (*kinds, "without"):
        # Bash drops an unset variable, so it is a missing value only after a flag that is known to take one.
        return catalog.KINDS.get(flag.name, catalog.SWITCH).most_values > 0
    # A value set under an unknown condition arrives as one doubted word for each branch.
    other_branch = bool(flag.values and unknown.why(word))
    return len(flag.values) < kind.most_values or other_branch


def _require_known(flag: Given) -> None:
    if reason := flag.doubt or unknown.why("".join(flag.values)):
        raise InputError(
            f"--{flag.name} cannot be known without running the script: {reason}. "
            f"Give --{flag.name} on the command line, or --without {flag.name}"
        )


class Flags:
    """A launch file's flags under the command line's. Values are parsed when they are read.

    Without a `refusal`, flags that `kinds` does not list are kept, for another program to judge.
    """

    def __init__(
        self,
        launch: Sequence[str],
        command_line: Sequence[str],
        kinds: Mapping[str, catalog.Kind] = catalog.KINDS,
        refusal: str | None = None,
    ) -> None:
        self._kinds, self._refusal = kinds, refusal
        self._given: dict[str, Given] = {}
        self._read: set[str] = set()
        self._replaced: list[str] = []
        self._apply(group(launch, kinds))
        self._inherited = dict(self._given)
        self._apply(group(command_line, kinds))
        self._refuse_unknown()

    def _apply(self, flags: list[Given]) -> None:
        earlier = dict(self._given)
        for flag in flags:
            if flag.name == "without":
                self._remove(flag)
                continue
            for other in next((names for names in catalog.ALTERNATIVES if flag.name in names), ()):
                if other != flag.name and other in earlier and self._given.get(other) is earlier[other]:
                    del self._given[other]
                    self._replaced.append(other)
            self._given[flag.name] = flag

    def _remove(self, removal: Given) -> None:
        if not removal.values:
            raise InputError("--without needs the name of a flag")
        name = _canonical(removal.values[0])
        if self._given.pop(name, None) is None and name not in (*self._kinds, HIDDEN) and self._refusal:
            raise InputError(f"--without {name}: there is no such flag{self._suggestion(name)}")

    def _refuse_unknown(self) -> None:
        if hidden := self._given.get(HIDDEN):
            raise InputError(
                f"the training command may hold more flags: {hidden.doubt}. "
                f"Give any such flags on the command line, with --without {HIDDEN}"
            )
        refused = [name for name in self._given if name not in self._kinds]
        if refused and self._refusal:
            listed = [f"--{name:.80}{self._suggestion(name)}" for name in refused[:_MOST_LISTED]]
            listed += [f"and {len(refused) - _MOST_LISTED:,} more"] if len(refused) > _MOST_LISTED else []
            problem = f"{self._refusal}: {', '.join(listed)}. --without FLAG removes a flag"
            raise _error(self._given[refused[0]].place, problem)
        for names in catalog.ALTERNATIVES:
            # Those on the branches of an undecided condition are refused only if somebody needs to know.
            both = [self._given[name] for name in names if name in self._given and not self._given[name].doubt]
            if len(both) > 1:
                raise _error(both[-1].place, f"give only one of {' and '.join(f'--{flag.name}' for flag in both)}")

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.check(name, default)

    def value(self, name: str) -> Any:
        """The flag's value, or else Megatron's default."""
        default = catalog.row_of(name).default
        return self.get(name, default and catalog.KINDS[name].parse(default))

    def parallel_size(self, kind: str) -> int:
        """Of tensor-model, pipeline-model, context, expert-model or expert-tensor parallelism."""
        default = self.parallel_size("tensor-model") if kind == "expert-tensor" else 1
        return int(self.get(f"{kind}-parallel-size", default))

    @property
    def dense_ranks(self) -> int:
        """Those that hold one replica of the model. The experts divide the same ranks in their own way."""
        return math.prod(map(self.parallel_size, ("tensor-model", "pipeline-model", "context")))

    @property
    def expert_ranks(self) -> int:
        return math.prod(map(self.parallel_size, ("expert-model", "expert-tensor", "pipeline-model")))

    @property
    def hybrid_pattern(self) -> str:
        return next((self.get(name) for name in catalog.HYBRID_PATTERNS if self.has(name)), "")

    @property
    def has_mtp(self) -> bool:
        return bool(self.get("mtp-num-layers")) or "/" in self.hybrid_pattern

    @property
    def ties_embeddings(self) -> bool:
        return not self.has("untie-embeddings-and-output-weights")

    def check(self, name: str, default: Any = None) -> Any:
        """Parse a flag's value, without counting the flag as honoured."""
        kind = self._kinds[name]
        if (flag := self._given.get(name)) is None:
            return default
        _require_known(flag)
        if bool(flag.values) != bool(kind.most_values):
            raise _error(flag.place, f"--{name} takes {kind.expected}")
        try:
            values = [kind.parse(value) for value in flag.values]
        except ValueError:
            given = shlex.join(flag.values)
            raise _error(flag.place, f"--{name} {given} is not supported: it must be {kind.expected}") from None
        except OverflowError:
            raise _error(flag.place, f"--{name} {shlex.join(flag.values):.80} is too large") from None
        if (most := catalog.LIMITS.get(name)) and values[0] > most:
            raise _error(flag.place, f"--{name} ({values[0]:,}) is above the {most:,} that reftrain handles")
        if kind.most_values > 1:
            return values
        return values[0] if values else True

    def on(self, name: str) -> bool:
        return bool(self.get(name))

    def has(self, name: str) -> bool:
        """Whether the flag is there, whatever its value. This does not count as reading it."""
        return name in self._given

    def names(self) -> list[str]:
        return list(self._given)

    def tagged(self, tags: catalog.Tag) -> list[str]:
        """The names of those that have any of these tags."""
        return catalog.tagged(tags, self._given)

    def doubts(self) -> dict[str, str]:
        """Why each flag cannot be known without running the script, for those that cannot."""
        reasons = {name: flag.doubt or unknown.why("".join(flag.values)) for name, flag in self._given.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def need(self, name: str, reason: str = "") -> Any:
        if (value := self.get(name)) is None:
            raise InputError(f"--{name} is required{reason and ': '}{reason}")
        return value

    def words(self) -> list[str]:
        """Every flag, as it was spelled."""
        for flag in self._given.values():
            _require_known(flag)
        return [str(word) for flag in self._given.values() for word in (flag.spelled, *flag.values)]

    def words_of(self, name: str) -> list[str]:
        """One flag with its values, or nothing."""
        flag = self._given.get(name)
        return [str(word) for word in (flag.spelled, *flag.values)] if flag else []

    def inherited(self) -> list[Given]:
        """The launch file's flags that were read and that the command line left alone."""
        kept = (flag for name, flag in self._inherited.items() if self._given.get(name) is flag)
        return [flag for flag in kept if flag.name in self._read]

    def without_effect(self, reasons: Mapping[catalog.Tag, str], *, inherited_too: bool) -> dict[str, list[str]]:
        """The names of the flags that nobody read, by reason."""
        by_reason = {"replaced on the command line": list(self._replaced) if inherited_too else []}
        for name, flag in self._given.items():
            if name not in self._read and (inherited_too or self._inherited.get(name) is not flag):
                fitting = (reason for tag, reason in reasons.items() if catalog.has(name, tag))
                by_reason.setdefault(next(fitting, "not used with these settings"), []).append(name)
        return {reason: names for reason, names in by_reason.items() if names}

    def _suggestion(self, name: str) -> str:
        close = difflib.get_close_matches(name, self._kinds, n=1, cutoff=0.87)
        return f" (did you mean --{close[0]}?)" if close else ""
