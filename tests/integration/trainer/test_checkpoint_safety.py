"""Nothing is lost when a rank is killed or a disk fills, and damage that one rank finds stops all."""

import random
import resource

import pytest

from reftrain.errors import RunError
from reftrain.subjects.reference.subject import ReferenceRuns
from reftrain.trainer.checkpoint import folders
from reftrain.trainer.events import Listener
from tests.checkpoints import load_whole
from tests.helpers import job_of
from tests.integration.kills import FLAGS, Kill, Trials


def test_damage_that_one_rank_finds_stops_all_before_training(tmp_path, refusal):
    root = tmp_path / "checkpoint"
    ReferenceRuns(tmp_path).get("saver", [*FLAGS.split(), "--save", root, "--exit-interval", 1])
    path = root / "iter_0000001/__1_0.distcp"
    data = bytearray(path.read_bytes())
    data[data.rindex(b"ZZZZ")] ^= 1  # padding, which the zip's own checksums leave out
    path.write_bytes(data)
    assert f"{path}: its checksum" in refusal("train", *FLAGS.split(), "--load", root, "--save", tmp_path / "next")
    assert not any((tmp_path / "next").glob("[!.]*"))


class DiskFills(Listener):
    """From the second save on, the kernel lets one rank's files grow to 16 KiB and no further."""

    def stepped(self, trainer, step):
        if step.iteration == 2 and trainer.world.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))


def test_a_full_disk_leaves_the_previous_checkpoint_whole_and_nothing_else(tmp_path):
    runs, root = ReferenceRuns(tmp_path), tmp_path / "checkpoint"
    with pytest.raises(RunError, match=r"cannot save .* File too large"):
        runs.get("fills", [*FLAGS.split(), "--save", root], DiskFills)
    assert sorted(path.name for path in root.iterdir()) == ["iter_0000001", folders.TRACKER]
    assert all(tensor.isfinite().all() for tensor in load_whole(job_of([*FLAGS.split(), "--load", root]).spec).values())


def test_killed_saves_lose_nothing(tmp_path):
    trials, choose = Trials(tmp_path), random.Random(1)
    between_renames = Kill(asynchronous=False, replacing=True, operation=4)
    assert trials.run("between", between_renames) == "folders 1 2.partial 2.replaced; resumed from 2"
    for asynchronous in (False, True):
        trials.run(f"timed-{asynchronous}", Kill(asynchronous, True, choose.randrange(2), choose.random()))
