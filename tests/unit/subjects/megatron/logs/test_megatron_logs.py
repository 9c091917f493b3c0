"""The readers of Megatron's logs, TensorBoard files and golden values."""

import math
import pickle
import re
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reftrain.errors import InputError
from reftrain.record.logged import Series, side_by_side
from reftrain.subjects.choice import read_run
from reftrain.subjects.megatron.logs import stdout as log
from tests.unit.samples import EVENTS, LOG, RESUMED, golden

MIB = 2**20
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def written_and_read(content, name="run.log"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_run(folder / name)

    return written_and_read


def facts(run):
    peaks = [(one.rank, list(one.values), list(one.resting), one.reserved_bytes) for one in run.peaks]
    return run.spec, run.loaded_step, run.finished, run.logged.crash, [list(one.values) for one in run.losses], peaks


def iteration(step, loss="lm loss: 2.500000E+00 | ", extra=""):
    return (
        f" [2026-01-01 10:00:00] iteration {step:8d}/ 9000000 | consumed samples: {step:12d} | {extra}global batch "
        f"size:     4 | {loss}loss scale: 1.0 | grad norm: 2.5 | number of skipped iterations:   0 | "
        "number of nan iterations:   0 |\n"
    )


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.splitlines())


def cut_at(width):
    return lambda text: re.sub(rf"(.{{{width}}})(?=.)", "\\1\n", text)


def test_a_real_log():
    run = read_run(RESUMED / "stdout.log")
    assert facts(run)[1:] == (
        4,
        True,
        None,
        [[(5, 8.972881), (6, 8.977047), (7, 8.980527), (8, 8.984505)]],
        [(0, [(5, 3789.3818359375 * MIB)], [(5, 2033.72802734375 * MIB)], 3850 * MIB)],
    )
    assert (run.expected.gather, run.expected.timeline.end_after(4), run.spec["padded_vocab_size"]) == ("on", 8, "6464")
    assert len(run.spec) == LOG[LOG.index("- arguments -") : LOG.index("end of arguments")].count("\n") - 1


def test_tensorboard_says_what_the_log_says():
    events, printed = read_run(RESUMED / "events.out.tfevents"), read_run(RESUMED / "stdout.log")
    assert dict(events.losses[0].values) == pytest.approx(dict(printed.losses[0].values), rel=1e-7)
    assert (events.peaks[0].rank, events.peaks[0].values.last_value) == (3, 3_973_454_848)
    assert (events.loaded_step, events.finished) == (4, True)
    differing = {name for name, value in printed.spec.items() if events.spec[name] != value}
    assert differing == {"rank", "train_iters", "consumed_train_samples"}


AS_FOUND = {
    "torchrun": each_line("[default3]:{}"),
    "srun": each_line(" 3: {}"),
    "logger": each_line("2026-01-01 10:00:00,123 - INFO - megatron.training:{}"),
    "colours": each_line("\x1b[36m(worker pid=7)\x1b[0m \x1b[1;32m{}\x1b[0m"),
    "blank lines": each_line("{}\n"),
    "CRLF": each_line("{}\r"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "stray bytes": lambda text: text.encode().replace(b"\ntraining ...", b"\n\xff\xe2\x96\0\0 50%\r"),
    "extra fields": lambda text: text.replace("| lm loss", "| mtp_1 loss: 1.0E+01 | tokens/s: 7 | lm loss"),
    "records on one line": lambda text: re.sub(r"(\||3850\.0)\n", r"\1", text),
    "another rank's lines": lambda text: text.replace("\n  fp8", "\nNCCL INFO Connecting ... done\n  fp8"),
    "cut last line": lambda text: text[:-50],
    "noise at shutdown": lambda text: text + "Exception ignored in: <x>\nTraceback (most recent call last):\nOSError\n",
    "wrapped at 80": cut_at(80),
    "prefixed and wrapped": lambda text: cut_at(80)(each_line("[default3]:{}")(text)),
    "wrapped at words": lambda text: "\n".join(textwrap.fill(line, 100) for line in text.splitlines()),
}


@pytest.mark.parametrize("how", AS_FOUND)
def test_logs_as_people_have_them(read, how):
    assert facts(read(AS_FOUND[how](LOG))) == facts(read(LOG))


@seeded
@given(width=st.integers(60, 200), block=st.integers(2000, 50_000))
def test_neither_the_terminals_width_nor_the_readers_blocks_matter(read, width, block):
    expected = facts(read(LOG))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "_BLOCK", block)
        assert facts(read(cut_at(width)(LOG))) == expected


@seeded
@given(
    losses=st.lists(st.floats(1e-6, 1e6) | st.none(), min_size=1, max_size=20),
    noise=st.text(st.characters(codec="utf-8", exclude_characters="|\0"), max_size=30),
)
def test_every_printed_loss_is_read_and_one_left_out_is_nan(read, losses, noise):
    printed = ["" if loss is None else f"lm loss: {loss:.6E} | " for loss in losses]
    run = read("log\n" + "".join(noise + iteration(step, loss) for step, loss in enumerate(printed, 1)))
    expected = {step: math.nan if loss is None else loss for step, loss in enumerate(losses, 1)}
    assert dict(run.losses[0].values) == pytest.approx(expected, abs=run.losses[0].rounding, nan_ok=True)


@seeded
@given(end=st.integers(LOG.index("[Rank 0]"), len(LOG)))
def test_a_log_cut_anywhere_gives_no_wrong_figure(read, end):
    whole, cut = read(LOG), read(LOG[:end])
    for found, known in [*zip(cut.losses, whole.losses, strict=False), *zip(cut.peaks, whole.peaks, strict=False)]:
        assert set(found.values) <= set(known.values)
    assert cut.finished == (cut.last_step == 8)


def test_a_log_of_0_20(read):
    memory = "[Rank 2] ({}) memory (MB) | allocated: 10.25 | max allocated: {} | reserved: 90.00 | max reserved: 90.00"
    lines = [
        "  successfully loaded checkpoint from /c [ t 1/2, gtp_remat 1/1, p 1/1 ] at iteration 100\n",
        *(iteration(step).replace(":00]", ":00.123456]") for step in (101, 102, 103)),
        memory.format("after 101 iterations", "20.50") + "\n",
        memory.format("after 102 iterations", "30.50") + " | total device memory used: 99.00\n",
        memory.format("before save_checkpoint for iteration 102", "31.00") + "\n",
        memory.format("after save_checkpoint for iteration 102", "40.00") + "\n",
    ]
    run = read("".join(lines))
    assert [(one.rank, one.after_save, dict(one.values)) for one in run.peaks] == [
        (2, False, {101: 20.5 * MIB, 102: 30.5 * MIB}),
        (2, True, {102: 40 * MIB}),
    ]
    assert [run.losses[0].covers_from(step, run.start) for step in (101, 102, 103)] == [101, 101, 103]


def test_bridges_gigabytes_are_decimal(read):
    (peaks,) = read(
        "[Rank 0] (after 2 iterations) memory (GB) | mem-allocated-gigabytes: 51.072 | mem-active-gigabytes: 52.0 | "
        "mem-max-allocated-gigabytes: 194.41 | mem-max-reserved-gigabytes: 216.5 | mem-alloc-retires: 0\n"
    ).peaks
    assert (peaks.values.last_value, peaks.rounding, peaks.reserved_bytes) == (194.41e9, 5e6, 216.5e9)


def test_only_the_last_start_of_a_job_is_read(read):
    run = read(LOG.replace("8.97", "7.97")[:-700] + "\nsrun: error: node lost\n" + LOG)
    assert facts(run) == facts(read(LOG))
    assert "2 starts" in run.logged.notes[0]


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_BLOCK", 2**14)

    def peak(steps):
        (tmp_path / "long.log").write_text("".join(map(iteration, range(1, steps + 1))))
        tracemalloc.start()
        try:
            assert len(read_run(tmp_path / "long.log").losses[0].values) == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < peak(10_000) + 50_000


def test_a_long_series_reaches_another_process_whole():
    points = [(step, step / 2) for step in range(1, 10_000)]
    series = pickle.loads(pickle.dumps(Series([*points, (5, 0.0)])))
    assert (list(series), series.out_of_order) == (points, 5)


def test_series_longer_than_their_buffers_pair_up():
    twos, threes = (Series((step, step / each) for step in range(0, 30_000, each)) for each in (2, 3))
    assert list(side_by_side(twos, threes)) == [(step, step / 2, step / 3) for step in range(0, 30_000, 6)]


def test_an_event_file_may_be_cut_but_not_damaged(read):
    cut = read(EVENTS[:-1500], "events")
    assert (cut.last_step, cut.finished) == (7, False)
    at = EVENTS.index(b"mem-max-allocated-bytes") + 25
    with pytest.raises(InputError, match="is damaged at byte"):
        read(EVENTS[:at] + bytes([EVENTS[at] ^ 1]) + EVENTS[at + 1 :], "events")


def test_golden_values_from_a_colouring_printer(read):
    run = read(golden({"1": 3.5}).replace("{", "\x1b[1;39m{\x1b[0m"), "no-ending")
    assert list(run.losses[0].values) == [(1, 3.5)]


def test_in_golden_values_nan_means_not_logged(read):
    resumed = read(golden({"1": "nan", "5": "nan", "15": 2, "10": 2.5}), "golden.json")
    assert (resumed.resumed, list(resumed.losses[0].values)) == (True, [(10, 2.5), (15, 2.0)])
    assert read(golden({"1": 3, "5": 2, "10": "nan"}), "no-ending").finished is False


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "empty.log", "has no losses"),
        (bytes(range(256)) * 9, "binary", "has no losses"),
        (b"\x1f\x8b\x08", "run.log.gz", "is compressed"),
        ("just some text", "events.out.tfevents.1", "is damaged at byte 0"),
        (golden({"1": 2.0})[:-9], "golden.json", "not valid JSON"),
        (golden([3.0, 2.0]), "golden.json", "do not name their steps"),
        (golden({"1": "high"}), "golden.json", "has 'high' at step '1'"),
        (golden({"first": 1}), "golden.json", "at step 'first'"),
        ('{"a": 1}', "other.json", "neither a record nor golden values"),
        ("[" * 100_000, "deep.json", "nested too deeply"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_cannot_be_read_is_named(read, content, name, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(content, name)
