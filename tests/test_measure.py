import torch

from reftrain.measure import digest
from reftrain.measure.memory import LiveBytesMeter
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


def test_digest_ignores_the_cut_and_nothing_else():
    def digest_of(matrix, *cuts):
        pieces = [Piece("x", (6, 4), (a, 0), matrix[a:b]) for a, b in zip((0, *cuts), (*cuts, 6), strict=True)]
        return digest.combine(digest.partial_sums([piece]) for piece in pieces)["x"]

    matrix = torch.arange(24.0).view(6, 4)
    signed_zero = matrix.clone()
    signed_zero[0, 0] = -0.0
    assert digest_of(matrix) == digest_of(matrix, 1, 5)
    assert len({digest_of(one) for one in (matrix, signed_zero, matrix[[1, 0, 2, 3, 4, 5]])}) == 3
