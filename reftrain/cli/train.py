"""`reftrain train`: be one of torchrun's ranks, or start local ones."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from reftrain.runner import ranks
from reftrain.subjects.reference.job import Job, under_torchrun
from reftrain.subjects.reference.sigterm import SaveOnSigterm, relaying_sigterm
from reftrain.subjects.reference.start import Prepared, prepare
from reftrain.trainer.checkpoint.folders import saving_alone
from reftrain.trainer.events import Listener


@contextmanager
def _leading(prepared: Prepared) -> Iterator[None]:
    """One process of a run holds its --save folder, and speaks for it."""
    save = prepared.job.spec.checkpoint.save
    with ExitStack() as locks:
        notes = locks.enter_context(saving_alone(Path(save))) if save else []
        for note in [*prepared.notes, *notes]:
            print(f"reftrain: {note}", flush=True)
        yield


def train(job: Job, observers: Sequence[Callable[[], Listener]] = ()) -> None:
    listeners = [SaveOnSigterm, *observers]
    if under_torchrun():
        prepared = prepare(job, listeners)
        with _leading(prepared) if os.environ["RANK"] == "0" else nullcontext():
            prepared("env://")
        return
    with relaying_sigterm(saves=bool(job.spec.checkpoint.save)) as started:
        prepared = prepare(job, listeners)
        with _leading(prepared):
            ranks.run_ranks(prepared, job.spec.parallel.ranks, on_start=started.extend)
