"""Megatron's log lines and TensorBoard tags, and a progress bar on a terminal."""

import math
import os
import socket
import sys
import time
from datetime import datetime
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from reftrain.config.spec import Spec
from reftrain.config.terms import Evaluation, PhaseName, Step
from reftrain.files import naming_errors
from reftrain.probe.recorder import PhaseMemory
from reftrain.trainer.events import Listener
from reftrain.trainer.kernels.choice import fallback_note
from reftrain.trainer.loop import Trainer

MIB = 2**20


def step_flops(spec: Spec) -> int:
    """Of the matrix products, forward and backward, with causal attention counted as half."""
    model, length = spec.model, spec.data.seq_length
    queries = model.heads * model.head_dim
    attention = model.hidden * 2 * (queries + model.kv_groups * model.head_dim) + queries * length
    mlp = 3 * model.hidden * model.ffn * (model.moe.topk if model.moe else 1)
    return 6 * spec.data.global_batch * length * (model.layers * (attention + mlp) + model.hidden * model.vocab)


def _losses(spec: Spec, step: Step) -> dict[str, float]:
    losses = {"lm loss": step.lm_loss}
    if spec.model.moe and step.balance_loss is not None:
        losses[spec.model.moe.balance.replace("aux_loss", "load_balancing_loss")] = step.balance_loss
    return losses


def _perplexity(loss: float) -> float:
    return math.exp(min(20, loss))


class _Timed(Listener):
    """Keeps the steps since the last log line, and the time spent in them."""

    def __init__(self, memory: PhaseMemory) -> None:
        self._memory = memory
        self._window: list[tuple[Step, float]] = []
        self._started = 0.0

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        self._started = time.perf_counter()

    def stepped(self, trainer: Trainer, step: Step) -> None:
        spec = trainer.spec
        self._window.append((step, time.perf_counter() - self._started))
        if step.iteration % spec.log.interval == 0:
            steps, durations = zip(*self._window, strict=True)
            seconds, self._window = fmean(durations), []
            self._log(spec, list(steps), seconds, step_flops(spec) / seconds / spec.parallel.ranks / 1e12)

    def _log(self, spec: Spec, steps: list[Step], seconds: float, teraflops: float) -> None:
        raise NotImplementedError


class ConsoleLog(_Timed):
    def __init__(self, memory: PhaseMemory) -> None:
        super().__init__(memory)
        self._memory_reported = False
        self._bar: Progress | None = None

    def _print(self, line: str) -> None:
        if self._bar:
            self._bar.console.out(line, highlight=False)
        else:
            print(line, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def phase_started(self, trainer: Trainer, name: PhaseName) -> None:
        super().phase_started(trainer, name)
        iteration = trainer.progress.iteration
        if name == "save":
            folder = trainer.spec.checkpoint.save
            self._print(f"saving checkpoint at iteration {iteration:7d} to {folder} in torch_dist format")
        if name == "step" and self._bar is None and sys.stdout.isatty():
            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            self._bar = Progress(*columns, console=Console(file=sys.stdout), transient=True)
            self._bar.add_task("training", total=trainer.spec.iterations, completed=iteration)
            self._bar.start()

    def phase_ended(self, trainer: Trainer, name: PhaseName) -> None:
        spec, precision = trainer.spec, trainer.spec.precision
        if name == "build":
            backend = trainer.backend
            how = f"MXFP8 {precision.fp8} ({backend.mxfp8}, {backend.name} kernels), gather {precision.gather}"
            self._print(
                f"training on {spec.parallel.ranks} {trainer.world.device.type} rank(s) in "
                f"{how if precision.fp8 else precision.dtype}; memory is {self._memory.meter.description}"
            )
            if note := fallback_note(precision, trainer.world.device.type):
                self._print(f"reftrain: {note}")
            if spec.log.memory_snapshot and trainer.world.device.type != "cuda":
                self._print("reftrain: no effect (snapshots are of CUDA's allocator): --record-memory-history")
        if name == "load":
            self._print(
                f"  successfully loaded checkpoint from {spec.checkpoint.load} [ t 1/1, p 1/1 ] "
                f"at iteration {trainer.progress.iteration}"
            )

    def stepped(self, trainer: Trainer, step: Step) -> None:
        super().stepped(trainer, step)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step.iteration)

    def _log(self, spec: Spec, steps: list[Step], seconds: float, teraflops: float) -> None:
        last, losses = steps[-1], [_losses(spec, step) for step in steps]
        fields = [
            f" [{_now()}] iteration {last.iteration:8d}/{spec.iterations:8d}",
            f"consumed samples: {last.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {seconds * 1000:.1f}",
            *([f"throughput per GPU (TFLOP/s/GPU): {teraflops:.1f}"] if spec.log.throughput else []),
            f"learning rate: {last.learning_rate:.6E}",
            f"global batch size: {spec.data.global_batch:5d}",
            *(f"{name}: {fmean(step[name] for step in losses):.6E}" for name in losses[0]),
            "loss scale: 1.0",
            f"grad norm: {last.grad_norm:.3f}",
            # A non-finite step ends the run, so none is ever skipped.
            "number of skipped iterations:   0",
            "number of nan iterations:   0 |",
        ]
        self._print(" | ".join(fields))
        if not self._memory_reported:
            self._print_memory(last.iteration)
            self._memory_reported = True

    def _print_memory(self, iteration: int) -> None:
        memory = self._memory
        now, peak = memory.phases[-1].resting_bytes, memory.peak_bytes
        # A CPU has no caching allocator: what is reserved is what is allocated.
        self._print(
            f"[Rank 0] (after {iteration} iterations) memory (MB) | allocated: {now / MIB} | "
            f"max allocated: {peak / MIB} | reserved: {(memory.meter.reserved() or now) / MIB} | "
            f"max reserved: {(memory.reserved_bytes or peak) / MIB}"
        )

    def evaluated(self, trainer: Trainer, evaluation: Evaluation) -> None:
        where = f" on {evaluation.part} set" if evaluation.final else ""
        line = (
            f" validation loss at iteration {evaluation.iteration}{where} | lm loss value: "
            f"{evaluation.lm_loss:.6E} | lm loss PPL: {_perplexity(evaluation.lm_loss):.6E} | "
        )
        self._print("\n".join(["-" * (len(line) + 1), line, "-" * (len(line) + 1)]))

    def saved(self, trainer: Trainer, iteration: int) -> None:
        folder = trainer.spec.checkpoint.save
        self._print(f"  successfully saved checkpoint from iteration {iteration:7d} to {folder} [ t 1/1, p 1/1 ]")

    def finished(self, trainer: Trainer) -> None:
        iteration = trainer.progress.iteration
        self._print_memory(iteration)
        event = f"exiting program at iteration {iteration}" if trainer.stopping else "after training is done"
        self._print(f"[{event}] datetime: {_now()} ")


class TensorBoardLog(_Timed):
    def __init__(self, memory: PhaseMemory, folder: str) -> None:
        super().__init__(memory)
        self._writer = EventFile(folder)

    def close(self) -> None:
        self._writer.close()

    def _add(self, trainer: Trainer, scalars: dict[str, float], *, by_samples: bool) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, trainer.progress.iteration)
            if by_samples:
                self._writer.add_scalar(f"{tag} vs samples", value, trainer.progress.consumed_samples)

    def stepped(self, trainer: Trainer, step: Step) -> None:
        super().stepped(trainer, step)
        spec, memory = trainer.spec, self._memory
        if step.iteration % spec.log.tensorboard_interval:
            return
        others = _losses(spec, step)
        scalars = {
            "lm loss": others.pop("lm loss"),
            "learning-rate": step.learning_rate,
            "batch-size": spec.data.global_batch,
            "loss-scale": 1.0,
            "grad-norm": step.grad_norm,
        }
        if "world-size" in spec.log.tensorboard_extras:
            scalars["world-size"] = spec.parallel.ranks
        if "memory" in spec.log.tensorboard_extras:
            others["mem-allocated-bytes"] = now = memory.phases[-1].resting_bytes
            others["mem-max-allocated-bytes"] = memory.peak_bytes
            others["mem-reserved-bytes"] = memory.meter.reserved() or now
        self._add(trainer, scalars, by_samples=True)
        self._add(trainer, others, by_samples=False)

    def _log(self, spec: Spec, steps: list[Step], seconds: float, teraflops: float) -> None:
        if "timers" in spec.log.tensorboard_extras:
            self._writer.add_scalar("iteration-time", seconds, steps[-1].iteration)
            if spec.log.throughput:
                self._writer.add_scalar("throughput", teraflops, steps[-1].iteration)

    def evaluated(self, trainer: Trainer, evaluation: Evaluation) -> None:
        if evaluation.part == "validation":
            scalars = {"lm loss validation": evaluation.lm_loss}
            if "validation-ppl" in trainer.spec.log.tensorboard_extras:
                scalars["lm loss validation ppl"] = _perplexity(evaluation.lm_loss)
            self._add(trainer, scalars, by_samples=True)


def _now() -> str:
    return datetime.now().strftime("%Y-%m-%d %H:%M:%S")


class EventFile:
    """Written by the caller's own thread. TensorBoard's writer has one, where errors are tracebacks."""

    def __init__(self, folder: str) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter  # most runs are spared this slow import

        self._path = Path(folder, f"events.out.tfevents.{time.time():010.0f}.{socket.gethostname()}.{os.getpid()}.0")
        self._file = self._path.open("wb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": value}]})

    def _write(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        with naming_errors(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()

    def close(self) -> None:
        with naming_errors(self._path):
            self._file.close()
