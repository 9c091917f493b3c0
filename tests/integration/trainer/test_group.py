import os

import torch
import torch.distributed as dist

from reftrain.probe.meter import LiveBytesMeter
from reftrain.runner.ranks import run_ranks
from reftrain.trainer.parallel.group import Group


def collectives_leave_nothing(rendezvous):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", rendezvous, world_size=4, rank=rank)
    group, late = Group(dist.group.WORLD, rank, 4), 0
    with LiveBytesMeter() as meter:
        for _ in range(1000):
            group.sum_on_host(torch.ones(1))
            late += meter.current() > 0
            group.all_to_all(torch.ones(4), [1] * 4, [1] * 4)
            late += meter.current() > 0
        buffer = torch.ones(4000)
        for cuts in ([0, 1000, 2000, 3000, 4000], [0, 0, 1, 2000, 4000]):
            group.reduce_scatter(buffer, cuts).wait()
            group.all_gather(buffer, cuts).wait()
    group.barrier()
    assert (late, meter.peak()) == (0, buffer.nbytes)


def test_a_collectives_temporaries_are_dead_when_it_returns():
    """Otherwise the memory checks, which allow no slack, would fail at random."""
    run_ranks(collectives_leave_nothing, 4, timeout=300)
