import linecache
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from types import SimpleNamespace

import pytest
import torch

from reftrain.probe import digest
from reftrain.probe.adapter import MXFP8, PerTensor, WeightFormat
from reftrain.probe.meter import LiveBytesMeter, replay
from reftrain.probe.recorder import PhaseMemory
from reftrain.probe.weights import WeightWatch
from reftrain.record.model import Phase, PhaseAudit, sketch_error
from reftrain.trainer.kernels.base import Backend


def test_meter_counts_storages_once_and_until_their_last_view_dies():
    with LiveBytesMeter() as meter:
        first = torch.zeros(1000)
        view = first[:10].view(2, 5)
        assert meter.current() == 4000
        del first
        (view + 1).sum()
        assert (meter.current(), meter.peak()) == (4000, 4044)
        view.resize_(2000)
        assert meter.current() == 8000
        del view
        meter.reset_peak()
        assert (meter.current(), meter.peak()) == (0, 0)


def test_meter_sees_loaded_tensors_and_what_autograd_keeps(tmp_path):
    torch.save(torch.zeros(500), tmp_path / "file")
    with LiveBytesMeter() as meter:
        loaded = torch.load(tmp_path / "file").requires_grad_()
        assert meter.current() == 2000
        loss = loaded.exp().sum()
        assert meter.current() == 4004
        loss.backward()
        loaded.grad = None
        assert meter.current() == 2004


def test_meter_names_what_was_alive_at_the_peak():
    with LiveBytesMeter() as meter:
        spike = [torch.zeros(100), torch.zeros(200)]
        del spike
        _later = torch.zeros(10)
    (alive,) = meter.alive_at_peak()
    assert (alive.count, alive.bytes) == (2, 1200)
    line = int(re.match(r"probe/test_probe.py:(\d+)", alive.line)[1])
    assert "spike = [" in linecache.getline(__file__, line)


def test_allocator_history_is_replayed_to_the_peak_of_the_phase():
    def events(*history):
        return [{"action": do, "addr": at, "size": size, "frames": [{"name": by}]} for do, at, size, by in history]

    _, alive = replay([], events(("alloc", 1, 99, "step"), ("free_completed", 1, 99, ""), ("alloc", 2, 5, "step")))
    phase = [("segment_alloc", 9, 500, ""), ("alloc", 1, 7, "step"), ("free_completed", 1, 7, "")]
    phase += [("alloc", 1, 80, "aside"), ("free_completed", 1, 80, ""), ("alloc", 3, 6, "step")]
    assert [[event["size"] for event in found] for found in replay(alive, events(*phase))] == [[5, 7], [5, 6]]


def test_work_done_aside_is_not_counted():
    with LiveBytesMeter() as meter:
        assert meter.aside(lambda: torch.ones(1000).sum().item()) == 1000
    assert meter.peak() == 0


def test_workspaces_are_charged_from_the_first_forward_pass_on():
    memory = PhaseMemory(SimpleNamespace(release_workspaces=lambda: 64))
    for name, stray in (("build", 0), ("load", 1), ("step", 64), ("save", 65)):
        memory.phases.append(Phase(name, 0, 0, 0, {"workspaces": 0, "unexplained": stray}, None, None, []))
    memory.charge_workspaces()
    assert [tuple(phase.owners.values()) for phase in memory.phases] == [(0, 0), (0, 1), (64, 0), (64, 1)]


def fingerprint_of(matrix, *cuts):
    ends = zip((0, *cuts), (*cuts, len(matrix)), strict=True)
    return digest.combine(digest.share_of([digest.Rows("x", a, matrix[a:b])]) for a, b in ends)["x"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_digest_ignores_the_cut_and_sees_every_bit_and_every_move(dtype):
    matrix = torch.arange(24).view(6, 4).to(dtype)
    assert fingerprint_of(matrix).digest == fingerprint_of(matrix, 1, 5).digest
    others = [matrix[[1, 0, 2, 3, 4, 5]], matrix[:, [1, 0, 2, 3]]]
    for byte, bit in product(range(matrix.nbytes), range(8)):
        others.append(matrix.clone())
        others[-1].view(torch.uint8).view(-1)[byte] ^= 1 << bit
    assert len({fingerprint_of(one).digest for one in (matrix, *others)}) == len(others) + 1


@pytest.mark.parametrize("shape", [(256, 64), (24, 1)])
@pytest.mark.parametrize("size", [1e-5, 0.3])
def test_sketches_give_the_size_of_an_error(shape, size):
    due, noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    assert size / 3 < sketch_error(fingerprint_of(due + size * noise, 7).sketch, fingerprint_of(due).sketch) < size * 3


def flat_fingerprint(matrix, *cuts):
    """As ranks that each own a stretch of elements would make it."""
    whole = digest.Shard("x", tuple(matrix.shape), 0, matrix.flatten())
    ends = zip((0, *cuts), (*cuts, matrix.numel()), strict=True)
    return digest.combine(digest.share_of([*whole.between(a, b).as_rows()]) for a, b in ends)["x"]


@pytest.mark.parametrize("cuts", [(1,), (4,), (5, 6), (3, 9, 22), (23,), tuple(range(1, 24))])
def test_digest_ignores_where_flat_shards_end(cuts):
    matrix = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    assert flat_fingerprint(matrix, *cuts).digest == fingerprint_of(matrix).digest
    assert flat_fingerprint(matrix, *cuts).sketch == pytest.approx(fingerprint_of(matrix).sketch, abs=1e-5)


def test_digest_of_flat_shards_sees_any_two_values_swapped():
    matrix = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    for first, second in combinations(range(12), 2):
        swapped = matrix.clone().view(-1)
        swapped[[first, second]] = swapped[[second, first]]
        assert flat_fingerprint(swapped.view(3, 4), 5, 7).digest != fingerprint_of(matrix).digest


class TwoRanks:
    """Rank 0 of two, whose flat shards meet inside a row and inside a band."""

    def __init__(self, masters):
        whole = digest.Shard("w", tuple(masters.shape), 0, masters.flatten())
        self._shards = [whole.between(0, 40 * 32 + 7), whole.between(40 * 32 + 7, masters.numel())]
        self._rank, self._others = 1, None
        WeightWatch(self, LiveBytesMeter()).expect(PhaseAudit())
        self._rank = 0

    def exchange(self, value):
        self._others = self._others or value
        return [value, self._others]

    def masters(self):
        return [self._shards[self._rank]]

    def replicated(self):
        return []

    def format_of(self, weight):
        return WeightFormat(torch.bfloat16, MXFP8(Backend()))


@pytest.mark.parametrize(("change", "stale", "reencoded"), [("none", 0, 0), ("value", 1, 0), ("encoding", 0, 1)])
def test_a_weight_is_held_to_masters_that_ranks_cut_inside_a_block(change, stale, reencoded):
    masters, recipe = torch.rand(96, 32, generator=torch.Generator().manual_seed(0)) + 1, MXFP8(Backend())
    weights, seen = recipe.quantize(masters.bfloat16()), PhaseAudit()
    codes = weights.columnwise.data.view(torch.uint8)
    if change == "value":
        codes[40, 7] ^= 1
    elif change == "encoding":  # half the elements, under twice the scale
        codes[32:64, 7] -= 8
        weights.columnwise.scales[1, 7] += 1
    watch = WeightWatch(TwoRanks(masters), LiveBytesMeter())
    watch.expect(seen)
    watch.saw_quantized("w", 0, vars(weights), recipe)
    assert list(seen.stale) == ["w, columnwise"] * stale
    assert seen.reencoded == ["w, columnwise"] * reencoded


def stale_with_one_scale(masters, recipe, scale_of_each_half, scale_that_is_read):
    """Two ranks each cast their own masters, which meet inside a row, and both read the result."""
    barrier, board, cut = threading.Barrier(2, timeout=10), {}, 40 * 32 + 7
    whole = digest.Shard("w", tuple(masters.shape), 0, masters.flatten())
    shards = [whole.between(0, cut), whole.between(cut, masters.numel())]
    scaled = torch.cat([one.values.bfloat16().float() * s for one, s in zip(shards, scale_of_each_half, strict=True)])
    data = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(masters.shape)

    def run(rank):
        def exchange(value):
            barrier.wait()
            board[rank] = value
            barrier.wait()
            return [board[0], board[1]]

        form = WeightFormat(torch.bfloat16, per_tensor=recipe)
        adapter = SimpleNamespace(
            exchange=exchange, masters=lambda: [shards[rank]], replicated=list, format_of=lambda name: form
        )
        watch, seen = WeightWatch(adapter, SimpleNamespace(aside=lambda work: work())), PhaseAudit()
        watch.expect(seen)
        watch.saw_scaled("w", "rowwise", data, scale_that_is_read.reciprocal().view(1))
        watch.settle()
        return bool(seen.stale)

    with ThreadPoolExecutor(2) as ranks:
        return list(ranks.map(run, range(2)))


@pytest.mark.parametrize("delayed", [False, True])
def test_a_weight_with_one_scale_is_held_to_every_ranks_masters(delayed):
    masters = torch.randn(96, 32, generator=torch.Generator().manual_seed(0))
    masters[-1, -1] = 7.3
    right, first_ranks = (torch.tensor(448.0) / part.bfloat16().float().abs().max() for part in (masters, masters[:40]))
    recipe = PerTensor(delayed)
    assert stale_with_one_scale(masters, recipe, (right, right), right) == [False, False]
    # The ranks did not agree on an amax, or the bytes are new and the scale is old.
    assert stale_with_one_scale(masters, recipe, (first_ranks, right), right) == [True, True]
    assert stale_with_one_scale(masters, recipe, (right, right), right * 1.001) == [True, True]
    # Only a delayed scale may come from other values.
    assert stale_with_one_scale(masters, recipe, (first_ranks,) * 2, first_ranks) == [not delayed] * 2


def test_a_delayed_scale_is_found_from_its_inverse():
    for scale in torch.rand(300, 1, generator=torch.Generator().manual_seed(0)) * 5000:
        assert scale in PerTensor(delayed=True).scales(0.0, scale.reciprocal())


def test_a_weight_that_changes_between_two_reads_of_a_phase_is_stale():
    masters, recipe = torch.rand(96, 32, generator=torch.Generator().manual_seed(0)) + 1, MXFP8(Backend())
    watch = WeightWatch(TwoRanks(masters), LiveBytesMeter())
    for changed in range(4):
        weights, seen = recipe.quantize(masters.bfloat16()), PhaseAudit()
        watch.expect(seen)
        watch.saw_quantized("w", 0, vars(weights), recipe)
        assert not seen.stale
        weights.tensors()[changed].view(torch.uint8)[0, 0] ^= 1
        watch.saw_quantized("w", 0, vars(weights), recipe)
        assert list(seen.stale) == ["w, rowwise" if changed < 2 else "w, columnwise"]


def test_a_weight_that_stays_as_it_was_is_stale_once_its_masters_have_moved():
    masters = torch.rand(96, 32, generator=torch.Generator().manual_seed(0))
    weights, before, after = masters.bfloat16(), PhaseAudit(), PhaseAudit()
    watch = WeightWatch(TwoRanks(masters), LiveBytesMeter())
    for seen in (before, after):
        watch.expect(seen)
        watch.saw_values("w", 0, weights)
        masters[0] += 1
    assert (list(before.stale), list(after.stale)) == ([], ["w"])


@pytest.mark.parametrize("elements_at_once", [8, 30, 1000])
def test_pieces_have_the_same_fingerprints_together_as_alone(monkeypatch, elements_at_once):
    kinds = product((torch.float32, torch.bfloat16), (5, 3), (4, 2))
    pieces = [
        digest.Rows(str(index), index, torch.randn(rows, width).to(dtype))
        for index, (dtype, rows, width) in enumerate(kinds)
    ]
    alone = {piece.name: digest.fingerprints([piece])[piece.name] for piece in pieces}
    monkeypatch.setattr(digest, "_ELEMENTS_AT_ONCE", elements_at_once)
    assert digest.fingerprints(pieces) == alone


def test_bytes_are_counted_wherever_something_from_before_the_imports_were_frozen_keeps_them():
    script = """
from reftrain.probe.meter import freeze_imports, host_bytes
from reftrain.probe.meter import LiveBytesMeter
cache, nested, constant = {}, (({},),), (bytes(100_000),)
class Owner: pass
def function(default={}): pass
freeze_imports()

def growth(change):
    before = host_bytes(LiveBytesMeter())
    exec(change)
    return host_bytes(LiveBytesMeter()) - before

for place in ("cache[0]", "nested[0][0][0]", "Owner.kept", "function.kept", "function.__defaults__[0][0]"):
    assert 100_000 <= growth(f"{place} = bytes(100_000)") < 101_000, place
assert growth("cache[1] = constant[0]") == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
