"""`reftrain train`, as a user runs it."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reftrain.config.arms import GATHER
from reftrain.errors import RunError, reporting_a_full_disk
from reftrain.files import write_text
from reftrain.subjects.reference.cases import MXFP8
from reftrain.subjects.reference.start import train
from reftrain.subjects.reference.subject import ReferenceRuns
from reftrain.subjects.reference.training_log import EventFile
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.data.corpus import builtin_corpus
from reftrain.trainer.events import Listener
from tests.helpers import DATA, job_of, reftrain

FLAGS = [SCENARIO, "--mock-data", "--device", "cpu", "--expert-model-parallel-size", 2, *MXFP8, *GATHER["reuse"]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    logging = ["--log-throughput", "--log-timers-to-tensorboard", "--log-memory-to-tensorboard"]
    outputs = ["--record", "record.json", "--tensorboard-dir", "board", "--save", "saved"]
    done = reftrain("train", *FLAGS, "--ranks", 2, *logging, *outputs, "--transformer-impl", "local", cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    return folder, done.stdout, json.loads((folder / "record.json").read_text())


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_log_record_and_tensorboard_agree(trained):
    folder, log, record = trained
    losses = [step["lm_loss"] for step in record["steps"]]
    assert record["format"] == 1
    assert [float(loss) for loss in re.findall(r"lm loss: (\S+)", log)] == pytest.approx(losses, rel=1e-6)
    board = scalars(folder / "board")
    assert board["lm loss"] == board["lm loss vs samples"] == pytest.approx(losses, rel=1e-6)
    assert board["learning-rate"] == pytest.approx([step["learning_rate"] for step in record["steps"]])
    assert board["mem-max-allocated-bytes"][-1] == record["ranks"][1]["peak_bytes"]
    assert len(board["lm loss validation"]) == len(record["evaluations"]) == 2
    assert log.count("--transformer-impl") == 1
    assert "\x1b" not in log


def test_lines_and_tags_have_megatrons_shape(trained):
    def shapes(log):
        return {re.sub(r" *[0-9][0-9.E+-]*", "#", line) for line in log.splitlines()}

    recording = DATA / "megatron-0.14/scratch-off"
    ours = {line for line in shapes(trained[1]) if "lm loss:" in line or "memory (MB)" in line}
    assert len(ours) == 2
    assert ours <= shapes((recording / "stdout.log").read_text())
    missing = scalars(recording).keys() - scalars(trained[0] / "board").keys()
    assert missing == {"mem-allocated-count", "load_balancing_loss"}  # the second is a constant zero there


def test_two_torchrun_agents_as_two_nodes_give_the_same_bits(trained, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]

    def node(number):
        place = f"--nnodes 2 --node-rank {number} --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
        torchrun = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1", *place.split()]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        outputs = ["--record", tmp_path / "record.json", "--save", tmp_path / "saved"]
        return reftrain("train", *FLAGS, *outputs, launcher=torchrun, env=environment)

    with ThreadPoolExecutor(2) as nodes:
        for done in nodes.map(node, range(2)):
            assert done.returncode == 0, done.stderr
    record = json.loads((tmp_path / "record.json").read_text())
    assert (record["steps"], record["state_digest"]) == (trained[2]["steps"], trained[2]["state_digest"])
    for shard in ("saved/iter_0000005/__0_0.distcp", "saved/iter_0000005/__1_0.distcp"):
        assert (tmp_path / shard).read_bytes() == (trained[0] / shard).read_bytes()


@pytest.mark.parametrize("flags", ["", "--bf16 --fp8-format hybrid --fp8-param-gather --moe-aux-loss-coeff 1e-2"])
def test_builtin_model_learns_more_than_token_frequencies(tmp_path, flags):
    record = ReferenceRuns(tmp_path).get(
        "run", [*flags.split(), "--device", "cpu", "--train-iters", 80, "--lr", "1e-2"]
    )
    odds = np.bincount(builtin_corpus(256, 64, 1234).tokens)
    odds = odds[odds > 0] / odds.sum()
    assert record.evaluations[-1].lm_loss < -(odds * np.log(odds)).sum() - 1


def test_progress_bar_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "reftrain", "train", "--device", "cpu", "--train-iters", "10"]
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"after training is done" not in shown:
            shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert process.returncode == 0
    assert "━" in shown.decode(errors="replace")


def test_closed_pipe_ends_quietly():
    command = [sys.executable, "-m", "reftrain", "train", "--device", "cpu", "--log-interval", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_full_disk_names_the_file_that_met_it(tmp_path, monkeypatch):
    record = tmp_path / "record.json"
    Path(f"{record}.{os.getpid()}.partial").symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"cannot write .*record\.json: No space left"), reporting_a_full_disk():
        write_text(record, "{}")
    monkeypatch.setattr(Path, "open", lambda *_: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
    with pytest.raises(RunError, match=r"cannot write .*tfevents.*: No space left"), reporting_a_full_disk():
        EventFile(str(tmp_path))


def test_output_to_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "reftrain", "train", "--help"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (3, "reftrain: error: cannot write the output: No space left on device\n")


class Greedy(Listener):
    def gradients_ready(self, trainer):
        trainer.buckets[0].grads.new_empty(2**58)


def test_running_out_of_memory_later_is_one_line():
    with pytest.raises(RunError, match=r"\Arank 0 ran out of memory \(.*allocate.*\). Give smaller sizes.*\Z"):
        train(job_of("--device cpu --train-iters 1"), [Greedy])
