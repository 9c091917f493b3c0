"""The training loop."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from reftrain.config.spec import BLOCK, Spec
from reftrain.config.terms import Evaluation, PhaseName, Step
from reftrain.errors import RunError
from reftrain.trainer import optimizer
from reftrain.trainer.checkpoint import tensors as checkpoint
from reftrain.trainer.checkpoint.resume import Progress, Resume
from reftrain.trainer.data.samples import Samples, split_corpus
from reftrain.trainer.events import Listener
from reftrain.trainer.kernels.choice import choose_backend
from reftrain.trainer.model.gpt import GPT, Output
from reftrain.trainer.model.layers import PlainLinear
from reftrain.trainer.model.mxfp8_linear import MXFP8Linear
from reftrain.trainer.model.router import update_bias
from reftrain.trainer.mxfp8 import E4M3, E5M2
from reftrain.trainer.parallel.buckets import Piece, build_buckets, state_pieces, weights_of
from reftrain.trainer.parallel.dispatch import ExpertDispatcher
from reftrain.trainer.parallel.world import World


class Trainer:
    def __init__(self, spec: Spec, world: World, resume: Resume | None, listeners: Sequence[Listener]) -> None:
        self.spec, self.world, self._listeners = spec, world, listeners
        self.progress, self.schedule = Progress(), spec.schedule
        self._stop_requested = self.stopping = False
        with self._phase("build"):
            self._build()
            if resume is None:
                self._fill_masters()
                self._publish_masters()
        if resume is not None:
            with self._phase("load"):
                self._load(resume)

    @contextmanager
    def _phase(self, name: PhaseName) -> Iterator[None]:
        for listener in self._listeners:
            listener.phase_started(self, name)
        yield
        for listener in self._listeners:
            listener.phase_ended(self, name)

    def _build(self) -> None:
        spec, world, moe, precision = self.spec, self.world, self.spec.model.moe, self.spec.precision
        parts = split_corpus(spec).items()
        self._samples = {name: Samples(part, spec.seed, spec.data.tokens) for name, part in parts if part.tokens}
        self._saver = checkpoint.Saver(spec, world.checkpoint)
        self.backend = choose_backend(precision.backend, world.device.type)
        self.buckets = build_buckets(spec, world, self.backend)
        self.expert_bias = None
        if moe and moe.bias_rate is not None:
            self.expert_bias = torch.zeros(spec.model.layers, moe.experts, device=world.device)
        grad_element = E5M2 if precision.fp8 == "hybrid" else E4M3
        self.model = GPT(
            spec.model,
            weights_of(self.buckets),
            self.expert_bias,
            self.backend,
            linear=MXFP8Linear(self.backend, grad_element) if precision.fp8 else PlainLinear(self.backend),
            dispatcher=ExpertDispatcher(
                self.backend,
                world.expert_peers,
                experts=moe.experts if moe else 0,
                pad_sent=BLOCK if precision.pad_routing else 1,
                pad_grouped=BLOCK if precision.fp8 else 1,
            ),
        )

    def _fill_masters(self) -> None:
        for bucket in self.buckets:
            for slot in bucket.layout.shard_slots():
                rows, first = bucket.master[slot.rows], slot.first_row
                for row, values in slot.parameter.initial_rows(self.spec.seed, first, first + len(rows)):
                    rows[row - first :][: len(values)] = torch.from_numpy(values)

    def _read_state(self, resume: Resume) -> None:
        pieces = state_pieces(self.buckets, self.expert_bias, moments=resume.moments)
        checkpoint.load(resume.folder, resume.chunks, pieces)

    def _load(self, resume: Resume) -> None:
        self._read_state(resume)
        self.progress, self.schedule = replace(resume.progress), resume.schedule
        self._publish_masters()

    def _publish_masters(self) -> None:
        for bucket in self.buckets:
            bucket.fill_send_buffer()
        self._gather_weights(overlap=False)

    def _gather_weights(self, *, overlap: bool) -> None:
        """With overlap, each gather is awaited where the next forward pass first reads its bucket."""
        for bucket in self.buckets:
            bucket.gather.start()
            if not overlap:
                bucket.gather.finish()

    def request_stop(self) -> None:
        """On any one rank, and from a signal handler too. All ranks hear of it within a batch, then save and stop."""
        self._stop_requested = True

    def run(self) -> None:
        try:
            self._train()
        finally:
            # Also after an error: the checkpoint being written may be the last good state.
            self._finish_save(wait=True)
        for bucket in self.buckets:
            bucket.gather.finish()
        for listener in self._listeners:
            listener.finished(self)

    def _train(self) -> None:
        spec, progress = self.spec, self.progress

        def due(interval: int | None) -> bool:
            return interval is not None and progress.iteration % interval == 0

        while progress.iteration < spec.iterations and not self.stopping:
            with self._phase("step"):
                step = self._step()
            for listener in self._listeners:
                listener.stepped(self, step)
            self._finish_save(wait=False)
            if due(spec.data.eval_interval):
                self._evaluate("validation", final=False)
            self.stopping |= due(spec.exit_interval)
            if self.stopping or due(spec.checkpoint.interval) or progress.iteration == spec.iterations:
                self._save()
        for part in ("validation", "test"):
            if not self.stopping:
                self._evaluate(part, final=True)

    def _microbatches(self, part: str, first: int) -> Iterator[Tensor]:
        """This rank's share of the global batch that starts at sample `first`. Ranks take turns."""
        size, everyone, device = self.spec.data.micro_batch, self.world.everyone, self.world.device
        for start in range(everyone.rank * size, self.spec.data.global_batch, everyone.size * size):
            batch = torch.tensor(self._samples[part].batch(first + start, size))
            # From pinned memory, so that the host need not wait for the last update to end.
            batch = (batch.pin_memory() if device.type == "cuda" else batch).to(device, non_blocking=True)
            yield batch

    def _forward(self, batch: Tensor) -> Output:
        for listener in self._listeners:
            listener.forward_started(self, batch)
        return self.model(batch[:, :-1])

    def _step(self) -> Step:
        spec, progress, moe = self.spec, self.progress, self.spec.model.moe
        # Each microbatch of every rank has an equal share, so summing gradients over ranks averages them.
        share = spec.data.micro_batch / spec.data.global_batch
        totals = torch.zeros(4, dtype=torch.float64, device=self.world.device)  # both losses, squared norm, stop
        counts = None if self.expert_bias is None else torch.zeros_like(self.expert_bias, dtype=torch.int64)
        last = spec.data.global_batch // (spec.data.micro_batch * spec.parallel.ranks) - 1
        for index, batch in enumerate(self._microbatches("train", progress.consumed_samples)):
            if spec.parallel.overlap_reduce and index == last:
                for bucket in self.buckets:
                    bucket.reduce_when_ready()
            self._accumulate(batch, share, totals, counts)
        for bucket in self.buckets:
            bucket.finish_reduce()
        for listener in self._listeners:
            listener.gradients_ready(self)

        totals[2] = optimizer.squared_norm(self.buckets)
        totals[3].fill_(self._stop_requested)
        lm_loss, balance_loss, squared_norm, stop_requests = self.world.everyone.sum_on_host(totals)
        grad_norm, self.stopping = math.sqrt(squared_norm), stop_requests > 0
        if not math.isfinite(lm_loss + grad_norm):
            raise RunError(
                f"iteration {progress.iteration + 1}: the loss is {lm_loss} and the gradient norm {grad_norm}; "
                "stopped before the update"
            )
        rate = optimizer.learning_rate(self.schedule, progress.scheduled_samples)
        progress.iteration += 1
        progress.optimizer_steps += 1
        progress.consumed_samples += spec.data.global_batch
        progress.scheduled_samples += spec.data.global_batch
        for bucket in self.buckets:
            optimizer.adamw(bucket, spec.optimizer, rate, progress.optimizer_steps, grad_norm)
        if moe and moe.bias_rate and counts is not None and self.expert_bias is not None:
            self.world.everyone.sum(counts)
            for listener in self._listeners:
                listener.experts_counted(self, counts)
            update_bias(self.expert_bias, counts, moe.bias_rate)
        self._gather_weights(overlap=spec.parallel.overlap_gather)
        return Step(
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            lm_loss=lm_loss,
            balance_loss=balance_loss if moe and moe.balance != "none" else None,
            grad_norm=grad_norm,
            learning_rate=optimizer.learning_rate(self.schedule, progress.scheduled_samples),
        )

    def _accumulate(self, batch: Tensor, share: float, totals: Tensor, counts: Tensor | None) -> None:
        """One microbatch, forward and backward. Its activations and its graph die with this call."""
        output = self._forward(batch)
        loss, d_hidden = self.model.head.loss_and_grad(output.hidden, batch[:, 1:].flatten(), share)
        totals[0] += loss.double() * share
        roots, grads = [output.hidden], [d_hidden]
        if counts is not None and output.expert_counts is not None:
            counts += output.expert_counts
        if (moe := self.spec.model.moe) and (balance := output.balance_losses) is not None:
            totals[1] += balance.detach().double().mean() * share
            roots.append(balance)
            grads.append(torch.full_like(balance, moe.balance_coeff * share))
        torch.autograd.backward(roots, grads)

    def _evaluate(self, part: str, *, final: bool) -> None:
        if part not in self._samples:
            return
        data, progress = self.spec.data, self.progress
        first = progress.consumed_validation_samples if part == "validation" else 0
        count = data.eval_iters * data.global_batch
        with self._phase("evaluation"):
            loss = self._mean_loss(part, range(first, first + count, data.global_batch))
        # The closing evaluation comes after the last save, so it must leave the state as saved. Any other uses up
        # its samples even if it was cut short, so that a resumed run equals an uninterrupted one.
        if not final:
            progress.consumed_validation_samples += count
        if loss is not None:
            for listener in self._listeners:
                listener.evaluated(self, Evaluation(progress.iteration, part, final, loss))

    @torch.no_grad()
    def _mean_loss(self, part: str, batch_starts: range) -> float | None:
        """None if a stop was requested: the save must not wait for a long evaluation."""
        data, total = self.spec.data, torch.zeros(1, dtype=torch.float64, device=self.world.device)
        for start in batch_starts:
            self.stopping = self.world.everyone.sum_on_host(torch.full_like(total, self._stop_requested))[0] > 0
            if self.stopping:
                return None
            for batch in self._microbatches(part, start):
                total += self.model.head.loss(self._forward(batch).hidden, batch[:, 1:].flatten())
        return self.world.everyone.sum_on_host(total)[0] * data.micro_batch / (len(batch_starts) * data.global_batch)

    def owned_state(self) -> list[Piece]:
        """This rank's share. Every rank holds the expert bias, so only the first counts it."""
        return state_pieces(self.buckets, self.expert_bias if self.world.checkpoint.rank == 0 else None)

    def _save(self) -> None:
        if (root := self.spec.checkpoint.save) is None:
            return
        self._finish_save(wait=True)
        with self._phase("save"):
            self._saver.start(Path(root), self.owned_state(), self.progress, self.schedule)
            if not self.spec.checkpoint.asynchronous:
                self._finish_save(wait=True)

    def _finish_save(self, *, wait: bool) -> None:
        if (iteration := self._saver.finish(wait=wait)) is not None:
            for listener in self._listeners:
                listener.saved(self, iteration)
