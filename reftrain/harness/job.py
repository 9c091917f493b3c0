"""One rank's whole life: join the others, attach the listeners, train."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from reftrain.config.spec import Spec
from reftrain.measure.phases import measuring
from reftrain.measure.recorder import Recorder
from reftrain.parallel.world import join_world
from reftrain.report.training_log import ConsoleLog, TensorBoardLog
from reftrain.train.events import Listener
from reftrain.train.resume import Resume
from reftrain.train.trainer import Trainer


def train_rank(
    spec: Spec,
    resume: Resume | None,
    record: Path | None,
    observers: Sequence[Callable[[], Listener]],
    rendezvous: str,
) -> None:
    with join_world(spec, rendezvous) as world, measuring(spec, world) as memory, ExitStack() as outputs:
        listeners: list[Listener] = [memory, *(make() for make in observers)]
        if record:
            listeners.append(Recorder(memory, record))
        if world.rank == 0:
            listeners.append(outputs.enter_context(closing(ConsoleLog(memory))))
        # As in Megatron, the last rank writes to TensorBoard.
        if spec.log.tensorboard and world.rank == world.everyone.size - 1:
            listeners.append(outputs.enter_context(closing(TensorBoardLog(memory, spec.log.tensorboard))))
        Trainer(spec, world, resume, listeners).run()
