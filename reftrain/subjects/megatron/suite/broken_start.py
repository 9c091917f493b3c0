"""Finds out whether what broke the first run would break every run, and which flag is behind it."""

import linecache
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.config.arms import Arm
from reftrain.config.flags import Flags, without
from reftrain.config.spec import Gather
from reftrain.errors import EVERY_RUN, HangError, RunError, cause_in
from reftrain.runner.runs import make_once
from reftrain.runner.supervisor import phases_begun
from reftrain.subjects.megatron.logs.tracebacks import frames_in, log_with

_MOST_SUSPECTS = 3
_LINES_ABOVE = 15  # within which the condition that leads to a call is looked for


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]{3,}", text.lower()))


def suspects(flags: Flags, cause: str, log: str) -> list[str]:
    """The flags that the cause speaks of, or that the code reads on its way there. The likeliest come first."""
    code = ["".join(linecache.getlines(file)[max(0, line - _LINES_ABOVE) : line]) for file, line in frames_in(log)]

    def evidence(name: str) -> float:
        variable = re.compile(rf"\b{re.escape(name.removeprefix('no-'))}\b".replace(r"\-", "[-_]"))
        own = _words(" ".join(flags.words_of(name)))
        nearness = max((1 / depth for depth, lines in enumerate(code, 1) if variable.search(lines)), default=0)
        return 2 * bool(variable.search(cause)) + len(own & _words(cause)) / max(len(own), 1) + nearness

    return sorted(filter(evidence, flags.names()), key=evidence, reverse=True)[:_MOST_SUSPECTS]


class BrokenStart:
    """The first case to break is followed by its opposite, in everything that the cases vary.

    If that breaks alike, so would all. The answer is kept beside the runs, where xdist's workers share it.
    """

    def __init__(
        self, root: Path, make: Callable[[Case, Path], None], flags: Flags, gather: Gather, varied: Sequence[str]
    ) -> None:
        """`gather` is "off" if no case gathers. `varied` are the other flags, beside overlap, that only some have."""
        self._root, self._make, self._flags, self._gather, self._varied = root, make, flags, gather, tuple(varied)
        self._folder = root / "broken-start"

    def raise_if_found(self) -> None:
        if (self._folder / "ending").exists():
            self._once(lambda: None)

    def raise_if_shared(self, case: Case, error: RunError) -> None:
        """Once any case has come to its end, it is not."""
        if not any(self._root.glob("*/record.json")):
            self._once(partial(self._diagnose, case, error))

    def _once(self, diagnose: Callable[[], None]) -> None:
        try:
            make_once(self._folder, diagnose)
        except RunError as error:
            raise RunError(str(error.__cause__)) from None

    def _cause_of(self, case: Case) -> str | None:
        folder = self._folder / case.name
        try:
            make_once(folder, partial(self._make, case, folder / "record.json"))
        except RunError as error:
            return cause_in(str(error))
        return None

    def _diagnose(self, case: Case, error: RunError) -> None:
        arm = Arm("off" if case.arm.gathers else self._gather, overlap=not case.arm.overlap)
        flags = ("--eval-iters", "0", *(() if case.more_flags else self._varied))
        if self._cause_of(Case("opposite", arm, case.last_step, flags)) != cause_in(str(error)):
            return
        flag = None if isinstance(error.__cause__, HangError) else self._flag_behind(case, cause_in(str(error)))
        raise RunError(f"{EVERY_RUN}{f', because of --{flag}' if flag else ''}: {error.__cause__}")

    def _flag_behind(self, case: Case, cause: str) -> str | None:
        """A suspect is named only if a run without it gets further, or as far and then breaks otherwise."""
        logs = self._root / case.name / "logs"
        for name in suspects(self._flags, cause, log_with(cause, logs)):
            trial = replace(case, name=f"without-{name}", more_flags=(*case.more_flags, *without(name)))
            other = self._cause_of(replace(trial, with_oracle=False, repeats_updates=False))
            before, now = phases_begun(logs), phases_begun(self._folder / trial.name / "logs")
            if other is None or (other != cause and now >= max(before, 1)):
                return name
        return None
