"""Input beyond the stated limits is refused, and what is merely large is not read whole."""

import struct
import tracemalloc

import numpy as np
import pytest

from reftrain.config.launch_files import shell_words
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.reference import capacity, start
from reftrain.subjects.reference.job import BUILT_IN
from reftrain.trainer.data import build
from reftrain.trainer.data.samples import Samples, check_parts, split_corpus
from tests.helpers import job_of

RUN = "python pretrain_gpt.py --num-layers 2"


def nested(depth):
    return "if true; then\n" * depth + f"{RUN}\n" + "fi\n" * depth


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def merges(levels, width):
    lines = [f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * width)}]}}" for i in range(levels)]
    return "\n".join(["a0: &a0 {--bf16: true}", *lines, f"MODEL_ARGS: *a{levels}"])


BEYOND = {
    "size": ("#" * 2**20 + "\n", "above the 1 MiB"),
    "blocks": (nested(100), "more than 100 levels deep"),
    "parentheses": (f"A=$(({'(' * 5000}1{')' * 5000}))", "nests too deeply"),
    "a string that doubles": ("A=x\nwhile true; do A+=$A; done", "expands too far"),
    "an array that grows": ('A=(x)\nwhile true; do A+=("${A[@]}"); done', "expands too far"),
    "loops": ("while true; do while true; do :; done; done", "expands too far"),
    "commands": ("".join(f"which x && {RUN} --seed {i}\n" for i in range(51)), "over 50 different"),
    "exports": ("".join(f"export V{i}=1; x\n" for i in range(300)), "expands too far"),
    "numbers": (f"shift {'9' * 5000}\nA=${{{'9' * 5000}}}", "no training command"),
    "YAML's nesting": ("MODEL_ARGS: " + "[" * 100_000, "more than 50 levels deep"),
    "a merge of itself": ("MODEL_ARGS: &a {<<: *a}", "more than 50 levels deep"),
    "merges that multiply": (merges(30, 9), "expands too far"),
    "flags": (RUN + "".join(f" --f{i}" for i in range(60)), "--f49, and 10 more"),
}


@pytest.mark.parametrize("name", BEYOND)
def test_a_launch_file_beyond_a_limit(tmp_path, refusal, monkeypatch, name):
    monkeypatch.setattr(shell_words, "_MOST_WORK", 2**18)
    (tmp_path / "launch").write_text(BEYOND[name][0])
    assert BEYOND[name][1] in refusal("train", tmp_path / "launch")


def test_a_script_at_the_limit_of_nesting(tmp_path):
    (tmp_path / "launch").write_text(nested(99))
    assert read_launch(tmp_path / "launch", {}).flags == ["--num-layers", "2"]


@pytest.mark.parametrize(
    "flag",
    ["num-layers", "num-experts", "hidden-size", "seq-length", "vocab-size", "ranks", "distributed-timeout-minutes"],
)
def test_a_size_beyond_its_limit(refusal, flag):
    assert "above the" in refusal("train", f"--{flag}", 2**40)


def test_a_number_beyond_64_bits(refusal):
    assert "--lr 1e300 is too large" in refusal("train", "--lr", "1e300")


def test_a_size_that_is_not_used_need_not_be_known(tmp_path):
    flags = f"{BUILT_IN} --num-experts 4 --moe-ffn-hidden-size 64 --ffn-hidden-size $(python size.py)"
    (tmp_path / "job.sh").write_text(f"python pretrain_gpt.py {' '.join(flags.split())}")
    assert job_of([tmp_path / "job.sh"]).spec.model.ffn == 64


@pytest.mark.parametrize(
    "flags",
    ["--seq-length 1048576 --micro-batch-size 16384", "--moe-ffn-hidden-size 65536 --micro-batch-size 16384"],
)
def test_a_model_that_cannot_fit_is_refused_before_its_data_is_made(refusal, monkeypatch, flags):
    monkeypatch.delattr(start, "split_corpus")
    assert "GiB or more" in refusal("train", "--device", "cpu", "--without", "global-batch-size", *flags.split())


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_a_jobs_memory_limit_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(f"3:cpu:/job\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    monkeypatch.setattr(capacity, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    (tmp_path / file).write_text("max\n")
    assert capacity.host_bytes() > 2**20
    (tmp_path / file).write_text("1048576\n")
    assert capacity.host_bytes() == 2**20


def test_a_corpus_cut_inside_a_character(tmp_path, refusal):
    (tmp_path / "a.txt").write_bytes("one\ntwo €".encode()[:-1])
    assert "line 2: the file is cut" in refusal("data", "build", tmp_path / "a.txt", "--output", tmp_path / "out")


def test_a_huge_file_is_refused_unread(tmp_path, refusal):
    huge = sparse(tmp_path / "huge.json", 2**40)
    assert "a run of NULs" in refusal("train", huge)
    assert "above the 256 MiB" in refusal("compare", "--scratch-off", huge)
    tokenizer = ["--without", "vocab-size", "--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", huge]
    assert "above the 256 MiB" in refusal("train", *tokenizer)


def test_too_long_a_document(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(build, "LONGEST_TEXT", 100)
    (tmp_path / "a.txt").write_text("a line\n" * 20)
    assert "--document paragraph" in refusal("data", "build", tmp_path / "a.txt", "--output", tmp_path / "out")


def test_a_dataset_larger_than_memory_opens_without_being_read(tmp_path, refusal):
    documents, length = 2**10, 2**29  # a TiB of 16-bit tokens, all 0
    sparse(tmp_path / "a.bin", documents * length * 2)
    index = [np.full(documents, length, "<i4"), np.arange(documents) * length * 2, np.arange(documents + 1)]
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1)
    (tmp_path / "a.idx").write_bytes(header + b"".join(part.tobytes() for part in index))
    spec = job_of(["--data-path", tmp_path / "a", "--seq-length", 2**20]).spec
    tracemalloc.start()
    try:
        check_parts(parts := split_corpus(spec), 2**30)
        batch = Samples(parts["train"], 0, 256).batch(0, 1)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    assert (len(parts["train"].corpus.tokens), batch.shape) == (2**39, (1, 2**20 + 1))
    assert "raise --seq-length" in refusal("train", "--data-path", tmp_path / "a", "--seq-length", 1)
