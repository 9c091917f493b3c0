"""The runs that the conformance tests judge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from filelock import FileLock

from reftrain.config.spec import Gather
from reftrain.conformance.observers import Timeline
from reftrain.data.builtin import builtin_corpus
from reftrain.data.indexed import write_corpus
from reftrain.harness.runs import Runs
from reftrain.record import Record
from reftrain.train.events import Listener

SCENARIO = Path(__file__).with_name("scenario.sh")
RESUME_AT = 2

MXFP8 = ["--bf16", "--fp8-format", "e4m3", "--fp8-recipe", "mxfp8", "--moe-router-padding-for-fp8"]
OVERLAP = ["--overlap-grad-reduce", "--overlap-param-gather"]
GATHER: dict[Gather, list[str]] = {
    "off": [],
    "on": ["--fp8-param-gather"],
    "reuse": ["--fp8-param-gather", "--reuse-grad-buf-for-mxfp8-param-ag"],
}


@dataclass(frozen=True)
class Arm:
    gather: Gather
    overlap: bool
    resumed: bool = False

    def __str__(self) -> str:
        return f"{'resume' if self.resumed else 'scratch'}-{self.gather}{'-overlap' if self.overlap else ''}"

    @property
    def flags(self) -> list[str]:
        return [*MXFP8, *GATHER[self.gather], *(OVERLAP if self.overlap else [])]

    @property
    def from_scratch(self) -> "Arm":
        return replace(self, resumed=False)

    @property
    def without_gather(self) -> "Arm":
        return replace(self, gather="off")


ARMS = [Arm(gather, overlap, resumed) for resumed, gather, overlap in product((False, True), GATHER, (False, True))]
BASELINE = Arm("off", overlap=False)


class Matrix:
    def __init__(self, root: Path, device: str, ranks: int) -> None:
        self.root, self.runs = root, Runs(root)
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "corpus.lock"):
            if not (root / "corpus.idx").exists():
                # About three steps' worth of training text, so that every run crosses an epoch boundary.
                corpus = builtin_corpus(256, mean_length=32, seed=1, documents=16 * ranks)
                write_corpus(str(root / "corpus"), map(corpus.document, range(len(corpus.lengths))), 256)
        self._arguments: list[object] = [SCENARIO, "--device", device, "--data-path", root / "corpus"]
        # Two microbatches a step; with four ranks or more, experts are both split and replicated.
        self._arguments += ["--global-batch-size", 4 * ranks, *layout(ranks, 2 - ranks % 2)]
        self.global_batch = 4 * ranks

    def run(self, name: str, *flags: object, observer: Callable[[Path], Listener] | None = None) -> Record:
        """The scenario in fp32, with more flags. An observer is given the run's folder."""
        observers = [partial(observer, self.root / name)] if observer else []
        history = ["--record-memory-history", "--memory-snapshot-path", self.root / name / "snapshot.pickle"]
        return self.runs.get(name, [*self._arguments, *history, *flags], *observers)

    def checkpoints(self, arm: Arm) -> Path:
        return self.root / str(arm) / "checkpoints"

    def resume_flags(self, saver: Arm) -> list[object]:
        self[saver]
        return ["--load", self.checkpoints(saver), "--ckpt-step", RESUME_AT]

    def __getitem__(self, arm: Arm) -> Record:
        load = self.resume_flags(arm.from_scratch) if arm.resumed else []
        return self.run(str(arm), *arm.flags, "--save", self.checkpoints(arm), *load, observer=Timeline)


def layout(ranks: int, expert_parallel: int) -> list[object]:
    return ["--ranks", ranks, "--expert-model-parallel-size", expert_parallel]
