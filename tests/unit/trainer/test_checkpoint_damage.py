"""Nothing damaged or hostile gets into a run, and publishing a checkpoint may stop anywhere."""

import contextlib
import io
import itertools
import math
import os
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reftrain.config.spec import CheckpointSpec
from reftrain.errors import InputError
from reftrain.subjects.reference.start import find_resume, prepare
from reftrain.trainer.checkpoint import archive, folders
from reftrain.trainer.checkpoint import tensors as checkpoint
from reftrain.trainer.checkpoint.index import Box
from reftrain.trainer.parallel.buckets import Piece
from tests.checkpoints import load_whole
from tests.helpers import DATA, job_of

STORED = DATA / "format-1"
STORED_FLAGS = [*(STORED / "flags.txt").read_text().split(), "--device", "cpu"]
FILES = ["reftrain.json", ".metadata", "__0_0.distcp", "__1_0.distcp"]


@pytest.fixture
def copy(tmp_path):
    """The state of format-1/checkpoint, with checksums. Never regenerate it: it stands for what users have stored."""
    return shutil.copytree(STORED / "with-checksums", tmp_path / "checkpoint")


def spec_loading(root, *more):
    return job_of([*STORED_FLAGS, "--load", root, *more]).spec


def test_stored_checksums_still_hold(copy):
    manifest = copy / "iter_0000002/reftrain.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    checked, unchecked = spec_loading(copy), spec_loading(STORED / "checkpoint")
    assert find_resume(checked).progress == find_resume(unchecked).progress
    torch.testing.assert_close(load_whole(checked), load_whole(unchecked), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("window_bytes", [12, 40, 1 << 20])
def test_reads_what_torch_reads_however_the_windows_fall(copy, monkeypatch, window_bytes):
    monkeypatch.setattr(archive, "_WINDOW_BYTES", window_bytes)
    ours = load_whole(spec_loading(copy))
    theirs = {name: torch.empty_like(tensor) for name, tensor in ours.items()}
    torch.distributed.checkpoint.load(theirs, checkpoint_id=copy / "iter_0000002", no_dist=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=4), st.data())
def test_any_run_of_elements_splits_into_boxes(axes, data):
    box = Box(*zip(*axes, strict=True))
    elements = np.arange(math.prod(box.shape))
    start, stop = sorted(data.draw(st.integers(0, len(elements))) for _ in range(2))
    parts = [elements.reshape(box.shape)[part.within(box)] for part in box.split(range(start, stop))]
    assert [element for part in parts for element in part.flat] == list(range(start, stop))


@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_anywhere_is_refused_naming_the_file(copy, name):
    path, spec, choose = copy / "iter_0000002" / name, spec_loading(copy), random.Random(0)
    whole = path.read_bytes()
    for position in [0, len(whole) - 1, *choose.sample(range(len(whole)), 40)]:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << choose.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=name):
            load_whole(spec)


@pytest.mark.parametrize("key", ["crc32", "metadata_crc32"])
def test_a_damaged_key_does_not_turn_the_checksums_off(copy, key):
    path = copy / "iter_0000002/reftrain.json"
    path.write_text(path.read_text().replace(f'"{key}"', '"other"'))
    with pytest.raises(InputError, match="checksum does not match"):
        load_whole(spec_loading(copy))


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_missing_file_is_named(refusal, copy, name):
    path = copy / "iter_0000002" / name
    path.write_bytes(path.read_bytes()[:-2])
    assert name in refusal("train", *STORED_FLAGS, "--load", copy)
    path.unlink()
    assert name in refusal("train", *STORED_FLAGS, "--load", copy)


def test_an_earlier_checkpoint_gets_a_job_past_a_damaged_one(copy):
    later = shutil.copytree(copy / "iter_0000002", copy / "iter_0000003")
    (later / "reftrain.json").write_text("{")
    prepared = prepare(job_of([*STORED_FLAGS, "--load", copy, "--save", copy]))
    assert prepared.resume.progress.iteration == 2
    assert "there is also iter_0000003" in " ".join(prepared.notes)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_no_code_runs_from_our_own_files(tmp_path, name):
    root = shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoint")  # no checksums to stop it earlier
    spec, hostile = spec_loading(root), MakesAFolder(tmp_path / "ran")
    path = root / "iter_0000002" / name
    if name == ".metadata":
        path.write_bytes(pickle.dumps(hostile))
    else:
        extents = (chunk.extent for chunks in find_resume(spec).chunks.values() for chunk in chunks)
        extent, saved = next(extent for extent in extents if extent.path == path), io.BytesIO()
        torch.save(hostile, saved)
        with path.open("r+b") as file:
            file.seek(extent.offset)
            file.write(saved.getvalue().rjust(extent.length, b"\0"))
    with pytest.raises(InputError, match=rf"{name}: its pickle names '\w+.mkdir', which is not on the allow-list"):
        load_whole(spec)
    assert not hostile.path.exists()


def test_no_code_runs_from_megatrons_files(refusal, tmp_path):
    root = shutil.copytree(DATA / "megatron-checkpoints/0.14/checkpoint", tmp_path / "checkpoint")
    torch.save({"args": MakesAFolder(tmp_path / "ran")}, root / "iter_0000005/common.pt")
    assert "common.pt: its pickle names" in refusal("train", "--load", root)
    assert not (tmp_path / "ran").exists()


def test_a_hole_in_a_tensor_is_refused(copy):
    resume = find_resume(spec_loading(copy))
    piece = Piece("master.head", (40, 8), (0, 0), torch.empty(40, 8))
    with pytest.raises(InputError, match=r"master.head .* do not fill it"):
        checkpoint.load(copy, {"master.head": resume.chunks["master.head"][1:]}, [piece])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("before", [None, 1, 2], ids=["first", "next", "replacing"])
def test_publishing_may_stop_at_any_operation(tmp_path, monkeypatch, before):
    def make(folder, age):
        folder.mkdir(parents=True)
        for name in "ab":
            (folder / name).write_text(age)
        return folder

    def counted(operation):
        def run(*arguments, **options):
            if next(done) >= allowed:
                raise Killed
            return operation(*arguments, **options)

        return run

    def latest():
        folder = folders.find_checkpoint(CheckpointSpec(load=str(root), save=str(root)))
        return folder and "".join((folder / name).read_text() for name in "ab")

    found = []
    for allowed in range(12):
        root, done = tmp_path / str(allowed), itertools.count()
        if before:
            make(folders.iteration_folder(root, before), "old")
            (root / folders.TRACKER).write_text(str(before))
        partial = make(root / "iter_0000002.partial", "new")
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
                patch.setattr(os, name, counted(getattr(os, name)))
            folders.publish(partial, 2)
            folders.tidy(root)
        found.append(latest())
        folders.tidy(root)
        assert latest() == found[-1]
        assert not list(root.glob("iter_*.*"))
    assert [state for state, _ in itertools.groupby(found)] == [before and "oldold", "newnew"]
