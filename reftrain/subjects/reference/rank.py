"""One rank's whole life: join the others, attach the listeners, train."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from reftrain.config.terms import PhaseName
from reftrain.record.stored import write_record
from reftrain.runner.supervisor import report_progress
from reftrain.subjects.reference.adapter import Probing, measuring
from reftrain.subjects.reference.auditor import Auditor
from reftrain.subjects.reference.capacity import reporting_no_memory
from reftrain.subjects.reference.job import Job
from reftrain.subjects.reference.oracle import Oracle
from reftrain.subjects.reference.training_log import ConsoleLog, TensorBoardLog
from reftrain.trainer.checkpoint.resume import Resume
from reftrain.trainer.events import Listener
from reftrain.trainer.loop import Trainer
from reftrain.trainer.parallel.world import join_world


class _Heartbeat(Listener):
    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        report_progress(f"{name} after step {trainer.progress.iteration}" if name != "build" else name)


def train_rank(job: Job, resume: Resume | None, observers: Sequence[Callable[[], Listener]], rendezvous: str) -> None:
    spec = job.spec
    with join_world(spec, rendezvous) as world, measuring(spec, world) as memory, ExitStack() as attached:
        attached.enter_context(reporting_no_memory(world.rank))
        probing = Probing(memory, digests=bool(job.record), audited=job.audited, watches_host=job.watches_host)
        listeners: list[Listener] = [_Heartbeat(), probing, *(make() for make in observers)]
        if job.audited:
            listeners.append(attached.enter_context(Auditor(probing).attached()))
        if job.with_oracle:
            listeners.append(Oracle(probing))
        if world.rank == 0:
            listeners.append(attached.enter_context(closing(ConsoleLog(memory))))
        # As in Megatron, the last rank writes to TensorBoard.
        if spec.log.tensorboard and world.rank == world.everyone.size - 1:
            listeners.append(attached.enter_context(closing(TensorBoardLog(memory, spec.log.tensorboard))))
        trainer = Trainer(spec, world, resume, listeners)
        trainer.run()
        if job.record:
            record = probing.record(trainer)
            if world.rank == 0:
                write_record(replace(record, labels=dict(job.labels)), job.record)
