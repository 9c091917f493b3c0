import linecache
import re
from types import SimpleNamespace

import torch

from reftrain.measure import digest
from reftrain.measure.cuda_meter import alive_at_peak
from reftrain.measure.live_bytes import LiveBytesMeter
from reftrain.measure.phases import PhaseMemory
from reftrain.record import Phase
from reftrain.train.state import Piece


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
    line = int(re.match(r"tests/test_measure.py:(\d+)", alive.line)[1])
    assert "spike = [" in linecache.getline(__file__, line)


def test_allocator_history_is_replayed_to_the_peak_of_the_phase():
    history = [("alloc", 1, 99), ("free_completed", 1, 99), ("alloc", 2, 5)]  # before the phase
    history += [("segment_alloc", 9, 500), ("alloc", 1, 7), ("free_completed", 1, 7), ("alloc", 3, 6)]
    events = [{"action": action, "addr": address, "size": size} for action, address, size in history]
    assert [event["size"] for event in alive_at_peak(events, 3)] == [5, 7]


def test_workspaces_are_charged_from_the_first_forward_pass_on():
    memory = PhaseMemory(SimpleNamespace(release_workspaces=lambda: 64))
    for name, stray in (("build", 0), ("load", 1), ("step", 64), ("save", 65)):
        memory.phases.append(Phase(name, 0, 0, 0, {"workspaces": 0, "unexplained": stray}, None, None, []))
    memory.finished(None)
    assert [tuple(phase.owners.values()) for phase in memory.phases] == [(0, 0), (0, 1), (64, 0), (64, 1)]


def test_digest_ignores_the_cut_and_nothing_else():
    def digest_of(matrix, *cuts):
        pieces = [Piece("x", (6, 4), (a, 0), matrix[a:b]) for a, b in zip((0, *cuts), (*cuts, 6), strict=True)]
        return digest.combine(digest.partial_sums([piece]) for piece in pieces)["x"]

    matrix = torch.arange(24.0).view(6, 4)
    signed_zero = matrix.clone()
    signed_zero[0, 0] = -0.0
    assert digest_of(matrix) == digest_of(matrix, 1, 5)
    assert len({digest_of(one) for one in (matrix, signed_zero, matrix[[1, 0, 2, 3, 4, 5]])}) == 3
