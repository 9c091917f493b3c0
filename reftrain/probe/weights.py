"""Every read of a weight is compared with the masters, and no gradient may take in stale values.

Nothing here asks for a weight that the model did not ask for: that would finish a forgotten gather, and so
mend the very faults that it looks for.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from reftrain.probe import scaling
from reftrain.probe.adapter import Adapter, PerTensor, Recipe
from reftrain.probe.digest import Fingerprint, Rows, Shard, Share, combine, fingerprints, share_of
from reftrain.probe.meter import Meter
from reftrain.record.model import PhaseAudit, sketch_error
from reftrain.trainer.kernels.plain import row_sections
from reftrain.trainer.mxfp8 import E4M3, Blocks

_ELEMENTS_AT_ONCE = 1 << 24
# A small weight is judged on the host: copying it there is quicker than launching the kernels of a fingerprint.
_SMALL_BYTES = 1 << 20
# Far above any gradient, but small enough that a norm of such values is still finite.
_MARK = 2.0**40
# What a stretch of masters should become: the weight's name, the stretch's first row, and its fingerprints.
_Expectation = tuple[str, int, Share]


def _bytes(name: str, first: int, orientations: Mapping[str, Blocks]) -> Iterator[Rows]:
    for way, blocks in orientations.items():
        rows_to_a_scale = len(blocks.data) // len(blocks.scales)
        yield Rows(f"{name}, {way}", first, blocks.data.view(torch.uint8))
        yield Rows(f"{name}, {way} scales", first // rows_to_a_scale, blocks.scales)


def _values(name: str, first: int, orientations: Mapping[str, Blocks], recipe: Recipe) -> Iterator[Rows]:
    for way, blocks in orientations.items():
        # Adding zero turns -0 into 0, which is the same value.
        yield Rows(f"{name}, {way} values", first, recipe.dequantize(blocks) + 0)


def _is_small(tensor: Tensor) -> bool:
    return tensor.nbytes <= _SMALL_BYTES


def _expectations(masters: Shard, dtype: torch.dtype, recipe: Recipe | None) -> Iterator[_Expectation]:
    """With a recipe, the shard must be whole bands."""
    name = masters.name
    for piece in masters.as_rows():
        for rows in row_sections(piece.values, _ELEMENTS_AT_ONCE, recipe.band if recipe else 1):
            first, values = piece.first + rows.start, piece.values[rows].to(dtype)
            forms = [Rows(name, first, values, piece.cut_at)]
            if recipe:
                fresh = vars(recipe.quantize(values))
                forms += [*_bytes(name, first, fresh), *_values(name, first, fresh, recipe)]
            yield name, first, share_of(forms)


def _joined(ends: Iterable[Shard]) -> Iterator[Shard]:
    """Neighbouring ranks' ends of shards, put together into the bands that they were cut from."""
    distinct = {(end.name, end.start): end for end in ends}
    run: list[Shard] = []
    for _, end in sorted(distinct.items()):
        if run and (end.name, end.start) != (run[-1].name, run[-1].stop):
            yield run[0]._replace(values=torch.cat([part.values for part in run]))
            run = []
        run.append(end)
    if run:
        yield run[0]._replace(values=torch.cat([part.values for part in run]))


class _KeptMasters(NamedTuple):
    """Of a weight with one scale, rounded and on the host. Only a read shows which scale they are to be cast with."""

    shard: Shard
    device: torch.device
    recipe: PerTensor

    def cast_for(self, amax: float, inverse_bits: int) -> Iterator[Share]:
        """The values that they become, for each scale that they may have."""
        inverse = torch.tensor([inverse_bits], dtype=torch.int32).view(torch.float32)
        for scale in self.recipe.scales(amax, inverse).to(self.device):
            share: Share = {}
            for piece in self.shard.as_rows():
                for rows in row_sections(piece.values, _ELEMENTS_AT_ONCE):
                    data = scaling.cast(piece.values[rows].to(self.device), scale, E4M3.dtype)
                    values = data.float() * scale.reciprocal()
                    share |= share_of([piece._replace(first=piece.first + rows.start, values=values)])
            yield share


class _ScaledRead(NamedTuple):
    name: str
    inverse_bits: int
    key: str
    values: Fingerprint


class WeightWatch:
    def __init__(self, adapter: Adapter, meter: Meter) -> None:
        self.reads = 0
        self.last_read: dict[str, str] = {}  # digests, by weight and orientation
        self._adapter, self._meter = adapter, meter
        self._phase = PhaseAudit()
        self._marked: set[str] = set()
        self._expected: dict[str, list[tuple[int, Share]]] = {}
        self._last_hashes: dict[str, int] = {}
        # Weights with one scale are judged when their phase ends.
        self._amaxes: dict[str, float] = {}  # every rank knows them all
        self._kept: dict[str, _KeptMasters] = {}
        self._scaled_reads: list[_ScaledRead] = []

    def expect(self, phase: PhaseAudit) -> None:
        """Learn from every rank's masters what the weights must be until the next update."""
        self._phase, self._last_hashes = phase, {}
        self._meter.aside(self._learn)

    def _learn(self) -> None:
        adapter = self._adapter
        own: list[_Expectation] = []
        own_ends: list[Shard] = []
        own_amaxes: dict[str, float] = {}
        for masters in adapter.masters():
            form = adapter.format_of(masters.name)
            if form and form.recipe:
                # A flat shard may end inside a band, which can be quantized only once it is whole.
                masters, ends = masters.split(form.recipe.band)
                own_ends += [end._replace(values=end.values.to("cpu", form.dtype, copy=True)) for end in ends]
            if form and form.per_tensor and len(masters.values):
                rounded = masters._replace(values=masters.values.to("cpu", form.dtype, copy=True))
                self._kept[masters.name] = _KeptMasters(rounded, masters.values.device, form.per_tensor)
                own_amaxes[masters.name] = float(scaling.magnitudes(masters.values).max().to(form.dtype))
            if form:
                own += _expectations(masters, form.dtype, form.recipe)
        replicated = adapter.replicated()
        own += [(rows.name, rows.first, share_of([rows])) for rows in replicated]

        expectations, all_ends, amaxes = zip(*adapter.exchange((own, own_ends, own_amaxes)), strict=True)
        for name, amax in chain.from_iterable(map(dict.items, amaxes)):
            self._amaxes[name] = max(amax, self._amaxes.get(name, 0.0))
        everyones = list(chain(*expectations))
        for bands in _joined(chain(*all_ends)):
            form = adapter.format_of(bands.name)
            if form and form.recipe:
                whole_bands, _ = bands.split(form.recipe.band)
                everyones += _expectations(whole_bands, form.dtype, form.recipe)
        self._expected = defaultdict(list)
        for name, first, share in everyones:
            self._expected[name].append((first, share))
        for rows in replicated:
            self._compare_plain(rows)

    def settle(self) -> None:
        """At the end of a phase, on every rank."""
        if self._amaxes:
            self._meter.aside(self._judge_scaled_reads)
        self._amaxes, self._kept, self._scaled_reads = {}, {}, []

    def _judge_scaled_reads(self) -> None:
        asked = set().union(*self._adapter.exchange({(read.name, read.inverse_bits) for read in self._scaled_reads}))
        own = {
            (name, bits): list(self._kept[name].cast_for(self._amaxes[name], bits))
            for name, bits in asked
            if name in self._kept
        }
        by_rank = self._adapter.exchange(own)
        for name, bits, key, found in self._scaled_reads:
            for_each_scale = zip(*(shares[name, bits] for shares in by_rank if (name, bits) in shares), strict=True)
            allowed = [combine(shares)[name] for shares in for_each_scale] or [Fingerprint()]
            if all(found.checksum != expected.checksum for expected in allowed):
                self._phase.stale.setdefault(key, sketch_error(found.sketch, allowed[0].sketch))

    def _expected_of(self, name: str, first: int, count: int) -> defaultdict[str, Fingerprint]:
        """A rank may read only some rows, such as its own experts'."""
        shares = (share for row, share in self._expected.get(name, []) if first <= row < first + count)
        return defaultdict(Fingerprint, combine(shares))

    def _repeats_last_read(self, key: str, first: int, *tensors: Tensor) -> bool:
        """Then it has been judged. Small tensors are hashed far sooner than they are fingerprinted."""
        if not _is_small(tensors[0]):
            return False
        contents = (part.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for part in tensors)
        last, self._last_hashes[key] = self._last_hashes.get(key), hash((first, *contents))
        return self._last_hashes[key] == last

    def _compare_plain(self, rows: Rows) -> None:
        if _is_small(rows.values):
            rows = rows._replace(values=rows.values.cpu())
        if self._repeats_last_read(rows.name, rows.first, rows.values):
            return
        found = fingerprints([rows])[rows.name]
        expected = self._expected_of(rows.name, rows.first, len(rows.values))[rows.name]
        self.last_read[rows.name] = found.digest
        if found.checksum != expected.checksum:
            self._phase.stale.setdefault(rows.name, sketch_error(found.sketch, expected.sketch))

    def _compare_quantized(self, name: str, first: int, orientations: Mapping[str, Blocks], recipe: Recipe) -> None:
        unjudged = {}
        for way, blocks in orientations.items():
            copy = Blocks(blocks.data.cpu(), blocks.scales.cpu()) if _is_small(blocks.data) else blocks
            if not self._repeats_last_read(f"{name}, {way}", first, copy.data, copy.scales):
                unjudged[way] = copy
        found = fingerprints([*_bytes(name, first, unjudged)])
        for way in unjudged:
            blocks = orientations[way]
            expected = self._expected_of(name, first, len(blocks.data))
            key = f"{name}, {way}"
            data, scales = found[key], found[f"{key} scales"]
            self.last_read[key] = (data + scales).digest
            if (data.checksum, scales.checksum) == (expected[key].checksum, expected[f"{key} scales"].checksum):
                continue
            (values,) = fingerprints([*_values(name, first, {way: blocks}, recipe)]).values()
            if values.checksum != expected[f"{key} values"].checksum:
                self._phase.stale.setdefault(key, sketch_error(values.sketch, expected[f"{key} values"].sketch))
            elif key not in self._phase.reencoded:
                self._phase.reencoded.append(key)

    def _note_scaled(self, name: str, way: str, data: Tensor, inverse: Tensor) -> None:
        key = f"{name}, {way}"
        if _is_small(data):
            data, inverse = data.cpu(), inverse.cpu()
        if not self._repeats_last_read(key, 0, data, inverse):
            found = fingerprints([Rows(name, 0, data.float() * inverse)])[name]
            self.last_read[key] = found.digest
            self._scaled_reads.append(_ScaledRead(name, int(inverse.view(torch.int32)), key, found))

    def saw_scaled(self, name: str, way: str, data: Tensor, inverse_scale: Tensor) -> None:
        """A whole weight with one scale."""
        self.count_read(name, quantized=True)
        self._meter.aside(lambda: self._note_scaled(name, way, data, inverse_scale))

    def saw_values(self, name: str, first: int, values: Tensor) -> None:
        self.count_read(name, quantized=False)
        self._meter.aside(lambda: self._compare_plain(Rows(name, first, values)))

    def saw_quantized(self, name: str, first: int, orientations: Mapping[str, Blocks], recipe: Recipe) -> None:
        self.count_read(name, quantized=True)
        self._meter.aside(lambda: self._compare_quantized(name, first, orientations, recipe))

    def count_read(self, name: str, *, quantized: bool) -> None:
        self.reads += 1
        names = self._phase.read_mxfp8 if quantized else self._phase.read_plain
        if name not in names:
            names.append(name)

    def saw_gradient(self, name: str, gradient: Tensor) -> None:
        """Before a backward pass adds to it."""
        if name not in self._phase.first_gradients:
            self._phase.first_gradients[name] = self._largest(gradient)

    def mark_stale(self, name: str, gradient: Tensor) -> None:
        """Before a backward pass overwrites it. What it held may well be too small to be told from a new gradient."""
        if name not in self._phase.first_gradients and name not in self._marked:
            self._marked.add(name)
            gradient.fill_(_MARK)

    def saw_written(self, name: str, gradient: Tensor) -> None:
        if name in self._marked:
            self._marked.remove(name)
            self._phase.first_gradients[name] = _MARK if self._largest(gradient) >= _MARK / 2 else 0.0

    def _largest(self, gradient: Tensor) -> float:
        return float(self._meter.aside(lambda: torch.stack(torch.aminmax(gradient)).abs().max().item()))
