"""Text is read rightly in every encoding that the manual names, and logs with holes too."""

from pathlib import Path

import pytest

from reftrain.errors import InputError
from reftrain.files import read_text
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.logs.folder import read_files
from tests.helpers import DATA

LOG = (DATA / "megatron-0.14/saver/stdout.log").read_text()
TEXTS = [LOG, f"日本語 ✓\n{LOG}", '{"a": "é"}\n', "x" * 4095 + "ééé", "a ~{ b ~} +AGE- c\n"]
MARKED = [("\ufeff", f"utf-{bits}") for bits in ("8", "16-le", "16-be", "32-le", "32-be")]


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: ascii(text[:10]))
@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), *MARKED])
def test_every_encoding(tmp_path, text, mark, encoding):
    (tmp_path / "file").write_bytes((mark + text.replace("\n", "\r\n")).encode(encoding))
    assert read_text(tmp_path / "file") == text


def read_as_log(path, content):
    path.write_bytes(content)
    run = read_files(path)
    figures = [list(series.values) for series in (*run.losses, *run.peaks)]
    return read_launch(path, {}), run.spec, figures, run.losses[0].digest


@pytest.mark.parametrize("count", [1, 3, 64, 4096, 5_000_000])
@pytest.mark.parametrize(
    "at", [0, 1, 2001, *(LOG.index(words) + 5 for words in ("arguments -", "num_layers ", "lm loss"))]
)
def test_a_log_with_a_hole_reads_as_without_it(tmp_path, count, at):
    damaged = LOG[:at] + "\0" * count + LOG[at:]
    assert read_as_log(tmp_path / "log", damaged.encode()) == read_as_log(tmp_path / "log", LOG.encode())


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_log_needs_no_byte_order_mark(tmp_path, encoding):
    assert read_as_log(tmp_path / "log", LOG.encode(encoding)) == read_as_log(tmp_path / "log", LOG.encode())


def test_endless_nuls_are_refused():
    with pytest.raises(InputError, match="/dev/zero is above"):
        read_launch(Path("/dev/zero"), {})


@pytest.mark.parametrize("encoding", ["cp1251", "shift-jis", "utf-16-le"])
def test_other_encodings_are_refused_and_not_guessed(tmp_path, encoding):
    (tmp_path / "file").write_bytes("привет мир\n".encode(encoding) * 20)
    with pytest.raises(InputError, match="line 1: not UTF-8"):
        read_text(tmp_path / "file")
