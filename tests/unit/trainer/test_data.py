import gzip
import json

import numpy as np
import pytest

from reftrain.cli import main
from reftrain.errors import InputError
from reftrain.trainer.data.corpus import builtin_corpus, open_corpus, write_corpus
from reftrain.trainer.data.samples import Samples, check_parts, split_corpus
from tests.helpers import job_of, shared

TEXT = "héllo\nwörld\n\n\n日本語\u2028x\n"


def build(tmp_path, name, content, *flags):
    (tmp_path / name).write_bytes(content)
    assert main(["data", "build", str(tmp_path / name), "--output", str(tmp_path / "out"), *flags]) == 0
    corpus = open_corpus(str(tmp_path / "out"))
    return [corpus.document(index).tolist() for index in range(len(corpus.lengths))]


def as_bytes(*texts):
    return [[*text.encode(), 255] for text in texts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_and_json_lines_however_saved(tmp_path, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert build(tmp_path, "a.txt", saved(TEXT)) == as_bytes(TEXT)
    lines = f'{json.dumps({"text": TEXT}, ensure_ascii=False)}\n\n{{"id": 2, "text": "b"}}'
    assert build(tmp_path, "a.jsonl", saved(lines)) == as_bytes(TEXT, "b")


def test_colour_codes_are_dropped_unless_json_escapes_them(tmp_path):
    assert build(tmp_path, "a.txt", b"\x1b[1;31mred\x1b[0m") == as_bytes("red")
    assert build(tmp_path, "a.jsonl", b'\x1b[1m{"text": "\\u001b[0m"}\x1b[0m') == as_bytes("\x1b[0m")


def test_document_units(tmp_path):
    last = "日本語\u2028x"
    assert build(tmp_path, "a", TEXT.encode(), "--document", "paragraph") == as_bytes("héllo\nwörld", last)
    assert build(tmp_path, "a", TEXT.encode(), "--document", "line") == as_bytes("héllo", "wörld", last)


def test_hugging_face_tokenizer_is_not_left_to_truncate_or_pad(tmp_path):
    # Written as JSON, which every release of the library reads; its Python interface changed in 1.0.
    saved = {
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "<end>": 70_000}, "unk_token": "a"},
        "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert build(tmp_path, "a.txt", b"b a b b", "--tokenizer", str(tmp_path)) == [[1, 0, 1, 1, 70_000]]
    flags = ["--without", "vocab-size", "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", tmp_path]
    assert job_of(flags).spec.data.tokens == 70_001


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "cut', "a.jsonl, line 2: not one whole JSON object"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no string under 'text'"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", b'{"id": ' + b"9" * 5000 + b"}", "too long a number"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0), "unpack it first"),
        ("a.txt", b"\n \n", "no text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input_is_named_and_leaves_the_old_files(tmp_path, refusal, name, content, message):
    build(tmp_path, "good.txt", b"good")
    (tmp_path / name).write_bytes(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in refusal("data", "build", tmp_path / name, "--output", tmp_path / "out")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("suffix", "keep", "message"), [("bin", -2, "describes"), ("idx", -2, "cut short"), ("idx", 5, "not a Megatron")]
)
def test_damaged_token_files(tmp_path, suffix, keep, message):
    write_corpus(str(tmp_path / "a"), [[1, 2], [3]], 256)
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=message):
        open_corpus(str(tmp_path / "a"))


def test_data_that_does_not_fit_the_run(tmp_path):
    assert isinstance(write_corpus(str(tmp_path / "a"), [[300] * 99] * 3, 1000).tokens, np.memmap)

    def parts(*flags):
        return split_corpus(job_of(["--data-path", tmp_path / "a", *flags]).spec)

    assert check_parts(parts("--split", "949,50,1"), 2**30)[0].endswith("validation set, so it is not evaluated")
    with pytest.raises(InputError, match="none of the 3 documents for the train set"):
        check_parts(parts("--split", "1,99"), 2**30)
    with pytest.raises(InputError, match="lower --train-samples"):
        check_parts(parts("--train-samples", 10**13), 2**30)
    with pytest.raises(InputError, match="token 300, outside the vocabulary of 256"):
        Samples(parts()["train"], 0, 256).batch(0, 1)


def test_output_needs_a_name(tmp_path, refusal):
    assert "needs a file name" in refusal("data", "build", __file__, "--output", f"{tmp_path}/")


def test_builtin_corpus_is_seeded():
    assert np.array_equal(builtin_corpus(256, 16, 1).tokens, builtin_corpus(256, 16, 1).tokens)
    assert not np.array_equal(builtin_corpus(256, 16, 1).tokens[:99], builtin_corpus(256, 16, 2).tokens[:99])


def test_opens_files_that_megatron_wrote():
    corpus = open_corpus(str(shared("recordings/trajectory/data/text.idx")))
    assert [corpus.document(index)[-1] for index in range(len(corpus.lengths))] == [255] * 29
