import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import pytest

from reftrain.runner import platforms
from reftrain.runner.leases import Gpu, lease
from reftrain.subjects.reference import subject


def gpus(count, capability=9, name="NVIDIA H100"):
    return tuple(Gpu(str(index), f"uuid-{index}", name, capability, 80 * 2**30) for index in range(count))


@pytest.fixture(autouse=True)
def _own_lease_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("runs_per_gpu", [1, 2])
def test_runs_share_a_gpu_only_as_told_and_never_deadlock(runs_per_gpu):
    users, most, lock = Counter(), Counter(), Lock()

    def run(wanted):
        with lease(gpus(4), wanted, runs_per_gpu) as environment:
            taken = environment["CUDA_VISIBLE_DEVICES"].split(",")
            with lock:
                users.update(taken)
                most.update((users - most).elements())
            time.sleep(0.1)
            with lock:
                users.subtract(taken)
            return len(set(taken))

    with ThreadPoolExecutor(8) as workers:
        assert list(workers.map(run, [3, 4, 1, 2, 8, 1, 3, 2], timeout=60)) == [3, 4, 1, 2, 4, 1, 3, 2]
    assert max(most.values()) == runs_per_gpu


def test_a_gpu_is_known_by_its_uuid_however_it_is_numbered():
    renumbered = [Gpu("7", "uuid-0", "", 9, 0), Gpu("5", "another", "", 9, 0)]
    with lease(gpus(1), 1), lease(renumbered, 1) as environment:
        assert environment == {"CUDA_VISIBLE_DEVICES": "5"}


def test_a_runs_ranks_see_only_their_lease(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(subject, "visible_gpus", lambda: gpus(3))
    monkeypatch.setattr(subject, "run_ranks", lambda *_, environment, **__: seen.append(environment))
    with lease(gpus(3), 1):
        for device in ("cuda", "cpu"):
            subject.ReferenceRuns(tmp_path).launch(None, 2, device, tmp_path)
    assert seen == [{"CUDA_VISIBLE_DEVICES": "1,2"}, {}]


@pytest.mark.parametrize(
    ("found", "has_te", "reason"),
    [
        (gpus(8), True, "needs four Blackwell GPUs, and torch finds NVIDIA H100"),
        (gpus(3, 10), True, "needs four Blackwell GPUs"),
        (gpus(4, 12), True, "needs four Blackwell GPUs"),
        (gpus(4, 10), False, "needs Transformer Engine"),
        (gpus(4, 10), True, "None"),
    ],
)
def test_what_the_gb200_tier_needs(monkeypatch, found, has_te, reason):
    monkeypatch.setattr(platforms, "visible_gpus", lambda: found)
    monkeypatch.setattr(platforms, "find_spec", lambda name: has_te)
    assert str(platforms.missing_hardware("gb200", rehearsal=False)).startswith(reason)
    assert platforms.missing_hardware("gb200", rehearsal=True) is None


@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1)])
def test_a_run_that_was_not_told_to_share_is_never_joined_and_never_joins(first, second):
    def wait_for_it():
        with lease(gpus(1), 1, second):
            return time.monotonic()

    with ThreadPoolExecutor(1) as other:
        with lease(gpus(1), 1, first):
            got_it = other.submit(wait_for_it)
            time.sleep(0.3)
            released = time.monotonic()
        assert got_it.result(60) > released
