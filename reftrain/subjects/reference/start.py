"""Starting a job. Whatever can be refused is refused here, before any rank starts."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from reftrain.config.spec import Spec
from reftrain.errors import InputError
from reftrain.files import make_folder
from reftrain.runner.ranks import run_ranks
from reftrain.subjects.megatron.checkpoints import resume as megatron_checkpoint
from reftrain.subjects.reference.capacity import check_host_memory, host_bytes
from reftrain.subjects.reference.job import Job, under_torchrun
from reftrain.subjects.reference.sigterm import SaveOnSigterm, relaying_sigterm
from reftrain.trainer.checkpoint.folders import find_checkpoint, saving_alone
from reftrain.trainer.checkpoint.resume import MANIFEST, Resume, check_save_folder, plan_resume
from reftrain.trainer.data.samples import check_parts, split_corpus
from reftrain.trainer.events import Listener


@dataclass(frozen=True)
class Prepared:
    """A checked job. Calling it runs one rank, so only then is torch imported."""

    job: Job
    resume: Resume | None
    notes: list[str]
    observers: Sequence[Callable[[], Listener]]

    def __call__(self, rendezvous: str) -> None:
        from reftrain.subjects.reference.rank import train_rank

        train_rank(self.job, self.resume, self.observers, rendezvous)


def local_ranks(spec: Spec) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", spec.parallel.ranks))


def find_resume(spec: Spec) -> Resume | None:
    """None means that the run starts from scratch."""
    if (folder := find_checkpoint(spec.checkpoint)) is None:
        return None
    if os.path.exists(folder / MANIFEST):
        return plan_resume(spec, folder)
    if megatron_checkpoint.is_megatrons(folder):
        return megatron_checkpoint.plan_resume(spec, folder)
    raise InputError(f"--load: {folder} has neither our {MANIFEST} nor Megatron's metadata.json")


def prepare(job: Job, observers: Sequence[Callable[[], Listener]] = ()) -> Prepared:
    spec = job.spec
    check_host_memory(spec, local_ranks(spec))
    notes = job.notes + check_parts(split_corpus(spec), host_bytes() // (2 * local_ranks(spec)))
    if resume := find_resume(spec):
        notes += resume.notes
    elif spec.checkpoint.load:
        notes.append(f"no checkpoint in {spec.checkpoint.load} yet, so starting from scratch")
    if spec.device == "cuda" or spec.precision.backend in ("triton", "te"):
        from reftrain.trainer.kernels.choice import choose_backend
        from reftrain.trainer.parallel.world import device_type

        choose_backend(spec.precision.backend, device_type(spec.device))

    if job.record and os.path.isdir(job.record):
        raise InputError(f"--record {job.record} is a folder; name a file")
    notes += check_save_folder(spec, resume)
    # Last, so that a refused job leaves nothing behind.
    record_folder = job.record and job.record.parent
    folders = {
        "--save": spec.checkpoint.save,
        "--tensorboard-dir": spec.log.tensorboard,
        "--record": record_folder,
    }
    if spec.log.memory_snapshot:
        folders["--memory-snapshot-path"] = Path(spec.log.memory_snapshot).parent
    for flag, folder in folders.items():
        if folder:
            make_folder(Path(folder), flag)
    return Prepared(job, resume, notes, observers)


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
    """`reftrain train`: be one of torchrun's ranks, or start local ones."""
    listeners = [SaveOnSigterm, *observers]
    if under_torchrun():
        prepared = prepare(job, listeners)
        with _leading(prepared) if os.environ["RANK"] == "0" else nullcontext():
            prepared("env://")
        return
    with relaying_sigterm(saves=bool(job.spec.checkpoint.save)) as started:
        prepared = prepare(job, listeners)
        with _leading(prepared):
            run_ranks(prepared, job.spec.parallel.ranks, on_start=started.extend)
