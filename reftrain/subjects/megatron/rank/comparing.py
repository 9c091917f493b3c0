"""The listener behind Equivalent. It gives every layout the same weights, and leaves a record that names no layout.

Where a rank's part of a tensor lies in the whole is taken from Megatron's own description for checkpoints. So this
needs no knowledge of the model.
"""

import pickle
import random
import re
import traceback
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import reftrain
from reftrain.config.terms import PhaseName, Step
from reftrain.errors import CheckError, InputError, RunError
from reftrain.probe.digest import Rows, Shard, digest_of, fingerprints
from reftrain.record.model import Record, State, relative
from reftrain.record.stored import write_record
from reftrain.subjects.megatron.rank.adapter import MegatronAdapter, is_quantized
from reftrain.subjects.megatron.rank.hooks import FUNCTIONS, TRAINING, Finished, Listener, Model, Result, describe

_SUMS = 64
_GAIN_SPREAD, _BIAS_SPREAD = 0.1, 0.01
_DEFAULT_SEED = 1234  # Megatron's, whose weights the sizes in the table of bugs were measured on
_NO_KERNEL = "No dot product attention backend"  # Transformer Engine finds that out only in a step
_NO_PACKAGE = re.compile("not installed|(pip|[Pp]lease) install")
_REFUSALS = (AssertionError, NotImplementedError, ValueError)


class _Place(NamedTuple):
    """Where elements of a rank's tensor lie in a whole one. Both are counted flat."""

    name: str
    shape: tuple[int, ...]
    own: NDArray[np.int64]
    whole: NDArray[np.int64]


class _Part(NamedTuple):
    name: str
    shape: tuple[int, ...]
    positions: NDArray[np.int64]
    values: NDArray[np.float32]


def _whole_name(piece: Any) -> str:
    """Checkpoints stack layers and experts along leading axes."""
    name, stacked = re.sub(r"^(module\.)+", "", piece.key), list(piece.global_offset[: piece.prepend_axis_num])
    before, layers, after = name.partition(".layers.")
    if stacked and layers and not after[0].isdigit():
        name = f"{before}{layers}{stacked.pop(0)}.{after}"
    return name.replace("experts.experts", "experts") + "".join(f" (expert {number})" for number in stacked)


def _places_of(sharded: Any) -> Iterator[_Place]:
    """A factory, such as the one that splits a gated fc1, is given the elements' numbers in place of their values."""
    numbers = torch.arange(sharded.data.numel()).view(sharded.data.shape)
    is_factory = hasattr(sharded, "build_fn")
    pieces = _values_in(replace(sharded, data=numbers).build()) if is_factory else [sharded]
    for piece in pieces:
        shape, offset = (sizes[piece.prepend_axis_num :] for sizes in (piece.global_shape, piece.global_offset))
        own = (piece.data if is_factory else numbers).numpy()
        coordinates = np.indices(own.shape).reshape(own.ndim, -1) + np.array(offset)[:, None]
        yield _Place(_whole_name(piece), tuple(shape), own.ravel(), np.ravel_multi_index(tuple(coordinates), shape))


def _values_in(nested: Any) -> Iterable[Any]:
    return import_module("megatron.core.dist_checkpointing.dict_utils").nested_values([nested])  # type: ignore[no-any-return]


def _start_values(place: _Place, seed: int, is_gain: bool) -> NDArray[np.float32]:
    generator = np.random.default_rng(zlib.crc32(place.name.encode(), seed ^ _DEFAULT_SEED))
    noise = generator.standard_normal(place.shape, np.float32)
    values = is_gain + _GAIN_SPREAD * noise if len(place.shape) == 1 else noise / place.shape[-1] ** 0.5
    return torch.from_numpy(values.ravel()[place.whole]).bfloat16().float().numpy()


def _on_host(tensor: torch.Tensor) -> NDArray[np.float32]:
    return (tensor.dequantize() if is_quantized(tensor) else tensor).detach().float().cpu().numpy().ravel().copy()


def _joined(parts: Iterable[_Part]) -> tuple[dict[str, NDArray[np.float32]], dict[str, float]]:
    """The whole tensors, in which what no rank holds is NaN, and how far apart the copies are where there are any."""
    wholes: dict[str, NDArray[np.float32]] = {}
    filled: dict[str, NDArray[np.bool_]] = {}
    gaps: dict[str, float] = defaultdict(float)
    for name, shape, positions, values in parts:
        if name not in wholes:
            wholes[name], filled[name] = np.full(shape, np.nan, np.float32), np.zeros(np.prod(shape), bool)
        flat, copied = wholes[name].reshape(-1), filled[name][positions]
        gap = np.nan_to_num(np.linalg.norm(flat[positions[copied]] - values[copied]), nan=np.inf)
        gaps[name] = max(gaps[name], float(gap))
        flat[positions[~copied]], filled[name][positions] = values[~copied], True
    return wholes, {name: relative(gap, float(np.linalg.norm(wholes[name]))) for name, gap in gaps.items() if gap}


def _sketch(whole: NDArray[np.float32]) -> list[float]:
    """Each element adds to one of some sums, with a random sign. That keeps a distance to within about a tenth.

    The probe's sketches project all rows alike, so they misjudge a gradient of low rank by a factor of ten at times.
    """
    places = np.random.default_rng(0).permutation(whole.size)
    signs = np.random.default_rng(1).choice([-1.0, 1.0], whole.size)
    return [float(total) for total in np.bincount(places % _SUMS, signs * whole.ravel(), _SUMS)]


def _random_states() -> dict[str, object]:
    tracker = import_module("megatron.core.tensor_parallel.random").get_cuda_rng_tracker()
    states = {"torch": torch.get_rng_state(), "CUDA": torch.cuda.get_rng_state(), **tracker.get_states()}
    plain = {
        name: (state if isinstance(state, torch.Tensor) else state.get_state()).tolist()
        for name, state in states.items()
    }
    return {"Python": random.getstate(), "NumPy": zlib.crc32(pickle.dumps(np.random.get_state())), **plain}


class Comparing(Listener):
    """The masters are set as the model is built. The first step's gather then makes them the model's weights."""

    def __init__(self, folder: Path, last_step: int) -> None:
        """A run that loads a checkpoint of its `last_step` ends with the load."""
        super().__init__(folder)
        self._last_step, self._adapter = last_step, MegatronAdapter(folder, 0, None)
        self._places: dict[str, list[_Place]] = {}
        self._steps: list[Step] = []
        self._states: list[State] = []
        self._has_accepted = False  # the job, by going on to a load or a step

    def attached(self, training: Any, missing: Sequence[PhaseName]) -> None:
        for phase in {"build", "step"} & set(missing):
            raise RunError(f"{TRAINING} has no {FUNCTIONS[phase]}")  # type: ignore[index]

    def built(self, model: Model) -> None:
        adapter = self._adapter
        adapter.found(model)
        try:
            for_checkpoints = [chunk.sharded_state_dict() for chunk in adapter.chunks]
        except _REFUSALS as error:
            raise CheckError(
                f"Megatron accepts it, and then cannot save it as torch_dist: {describe(error)}"
            ) from error
        described = {id(sharded.data): sharded for sharded in _values_in(for_checkpoints) if hasattr(sharded, "key")}
        self._places = {
            name: list(_places_of(described[id(named.tensor)])) for name, named in adapter.parameters.items()
        }
        if adapter.iteration:
            self._note("load", adapter.state())
            self._end_if_done()
            return
        self._note("build", [Shard(name, (0, 0), 0, named.tensor) for name, named in adapter.parameters.items()])
        arguments = import_module(TRAINING).get_args()
        if arguments.fp8 and arguments.fp8_recipe == "delayed":  # its scales would remember other weights
            for name, named in adapter.parameters.items():
                named.tensor.data.copy_(self._start_of(name, named.tensor, arguments.seed).view_as(named.tensor))
        for master in adapter.masters():
            values = self._start_of(master.name, master.values, arguments.seed)
            master.values.copy_(values[master.start : master.stop])

    def _start_of(self, name: str, as_built: torch.Tensor, seed: int) -> torch.Tensor:
        """This rank's part of a parameter, flat."""
        tensor = self._adapter.parameters[name].tensor
        is_gain = bool(tensor.dim() == 1 and as_built.float().mean() > 0.5)
        values = np.empty(tensor.numel(), np.float32)
        for place in self._places[name]:
            values[place.own] = _start_values(place, seed, is_gain)
        return torch.from_numpy(values)

    def phase_started(self, phase: PhaseName) -> None:
        self._has_accepted = True
        if phase == "save" and not any(state.event == "save" for state in self._states):
            self._note("save", self._adapter.state())

    def phase_ended(self, phase: PhaseName, result: Result) -> None:
        adapter = self._adapter
        if phase == "load":
            adapter.iteration = result.loaded_step
        elif phase == "step":
            adapter.iteration += 1
            if adapter.iteration == 1:  # which moved the expert bias by what the layout's own first weights chose
                for bias in adapter.replicated():
                    bias.values.copy_(_BIAS_SPREAD * torch.arange(len(bias.values)).sin()[:, None])
            if adapter.iteration == self._last_step:
                own = (
                    None
                    if result.loss is None
                    else Step(adapter.iteration, 0, result.loss, None, result.grad_norm, adapter.rate())
                )
                self._steps = [step for step in adapter.exchange(own) if step][-1:]
                self._note("step", adapter.state())
                self._end_if_done()

    def _parts(self, shard: Shard) -> Iterator[_Part]:
        values = _on_host(shard.values)
        kind, _, name = ("", "", shard.name) if shard.name in self._places else shard.name.partition(".")
        if name not in self._places:  # the expert bias, which every rank has whole
            yield _Part(shard.name.partition(" (")[0], values.shape, np.arange(len(values)), values)
        for place in self._places.get(name, []):
            owned = (shard.start <= place.own) & (place.own < shard.start + len(values))
            yield _Part(
                f"{kind}.{place.name}".lstrip("."),
                place.shape,
                place.whole[owned],
                values[place.own[owned] - shard.start],
            )

    def _note(self, event: PhaseName, shards: Iterable[Shard]) -> None:
        adapter = self._adapter
        by_rank = adapter.exchange(([part for shard in shards for part in self._parts(shard)], _random_states()))
        if adapter.rank:
            return
        wholes, unequal_copies = _joined(part for parts, _ in by_rank for part in parts)
        matrices = {name: torch.from_numpy(whole.reshape(len(whole), -1)) for name, whole in wholes.items()}
        prints = fingerprints([Rows(name, 0, matrix) for name, matrix in matrices.items()])
        tensors, progress = {name: one.digest for name, one in prints.items()}, adapter.progress()
        self._states.append(
            State(
                event,
                progress,
                tensors,
                digest_of([progress, tensors]),
                sketches={name: _sketch(whole) for name, whole in wholes.items()},
                unequal_copies=unequal_copies,
                random={
                    f"rank {rank}'s random state {name!r}": digest_of(state)
                    for rank, (_, states) in enumerate(by_rank)
                    for name, state in states.items()
                },
            )
        )

    def _end_if_done(self) -> None:
        if self._adapter.iteration == self._last_step:
            absent = self._adapter.absent_on_any_rank()
            if self._adapter.rank == 0:
                record = Record({}, {}, 0, "", self._steps, [], self._states, [], subject="megatron", absent=absent)
                write_record(record, self.folder / "record.json")
            raise Finished

    def finished(self) -> None:
        raise RunError(f"the entry script ended before step {self._last_step}")

    def handles(self, error: BaseException) -> bool:
        """Tells Megatron's refusals from its crashes, and both from a fault of ours or a missing package."""
        if isinstance(error, Finished):
            return True
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        lacks_a_package = isinstance(error, ImportError) or _NO_PACKAGE.search(str(error))
        if lacks_a_package or innermost.filename.startswith(str(Path(reftrain.__file__).parent)):
            return False
        # The line of a long assertion may be any of its lines.
        is_stated = isinstance(error, AssertionError) or (innermost.line or "").startswith("raise")
        is_explained = bool(str(error)) or innermost.name == "validate_args"
        is_deliberate = isinstance(error, _REFUSALS) and is_stated and is_explained
        if _NO_KERNEL in str(error) or ((is_deliberate or isinstance(error, SystemExit)) and not self._has_accepted):
            raise InputError(f"Megatron refuses it: {describe(error)}") from error
        raise CheckError(f"Megatron accepts it, and then crashes: {describe(error)}") from error
