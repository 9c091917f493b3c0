"""Tracing and replaying one rank, against each other and against real ranks."""

import json
from dataclasses import replace

import pytest
import torch

from reftrain.checks import memory
from reftrain.cli import main
from reftrain.config.arms import Arm
from reftrain.config.spec import spec_from_dict
from reftrain.subjects.reference.cases import MXFP8
from reftrain.subjects.reference.dry_run import MirrorPeers, trace
from reftrain.subjects.reference.records import with_expectations
from reftrain.subjects.scenarios import GB200, SCENARIO
from tests.helpers import job_of, scenario_spec, shared


@pytest.mark.parametrize("rank", [0, 3])
def test_trace_holds_what_a_real_rank_holds(matrix, rank):
    real = matrix[Arm("reuse", overlap=True, resumed=True)]
    traced = trace(spec_from_dict(real.spec), rank, resumed=True).ranks[0].phases
    assert [phase.name for phase in traced] == ["build", "load", "step", "step", "evaluation"]
    assert [phase.owners for phase in traced[:3]] == [phase.owners for phase in real.ranks[rank].phases[:3]]


def test_trace_does_not_depend_on_what_torchs_cpu_attention_needs(monkeypatch):
    def peaks(needs_all_heads):
        monkeypatch.setattr("reftrain.trainer.model.gpt._CPU_ATTENTION_NEEDS_ALL_HEADS", needs_all_heads)
        record = trace(scenario_spec("--ranks 2 --bf16"), 0, resumed=False)
        return [phase.peak_bytes for phase in record.ranks[0].phases]

    assert peaks(needs_all_heads=True) == peaks(needs_all_heads=False)


@pytest.mark.parametrize(
    ("flags", "rank"),
    [
        ("--ranks 1024 --expert-model-parallel-size 8 --bf16 --fp8-format hybrid --fp8-recipe mxfp8", 1023),
        ("--ranks 1024 --bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather", 0),
        (
            "--ranks 6 --expert-model-parallel-size 2 --ddp-bucket-size 20000 --num-experts 12",
            4,
        ),
        ("--ranks 3 --bf16 --without num-experts --without qk-layernorm --ffn-hidden-size 40", 2),
    ],
)
def test_any_rank_of_any_world_equals_the_ledger(flags, rank):
    verdict = memory.rest_equals_ledger(with_expectations(trace(scenario_spec(flags), rank, resumed=True)))
    assert verdict.passed, str(verdict)


def test_stand_in_peers_fill_their_rows_with_this_ranks():
    buffer = torch.tensor([torch.nan] * 3 + [1, 2] + [torch.nan] * 5)[:, None]
    MirrorPeers(None, rank=1, size=3).all_gather(buffer, [0, 3, 5, 10])
    assert buffer.flatten().tolist() == [1, 2, 1, 1, 2, 1, 2, 1, 2, 1]


def test_explain_traced_and_replayed(capsys):
    # Without experts to route to, and with the vocabulary's logits setting the peak, the two should nearly agree.
    flags = [SCENARIO, *MXFP8, "--without", "num-experts", "--vocab-size", 8191, "--device", "cpu", "--json"]

    def explain(*more):
        assert main(["explain", *map(str, flags), *more]) == 0
        return json.loads(capsys.readouterr().out)

    traced, replayed = explain(), explain("--replay")
    assert traced["figures"]["peak_bytes"].startswith("traced")
    assert replayed["figures"]["peak_bytes"].startswith("measured")
    assert traced["verdict"].startswith("Gather pays")
    assert list(traced["arms"]) == ["scratch-off", "scratch-on", "resume-off", "resume-on"]
    for name, arm in replayed["arms"].items():
        assert arm["phases"][-1]["resting_bytes"] == arm["resident_bytes"] == traced["arms"][name]["resident_bytes"]
        assert traced["arms"][name]["peak_bytes"] == pytest.approx(arm["peak_bytes"], rel=0.01)
        assert ("load_peak_bytes" in arm) == name.startswith("resume")


def test_explain_as_text(capsys):
    assert main(["explain", str(SCENARIO), "--expert-model-parallel-size", "2", "--global-batch-size", "2"]) == 0
    text = capsys.readouterr().out
    for words in ("first step", "later steps", "fp32 weights", "activations and temporaries", "does not use FP8"):
        assert words in text


def test_explain_does_not_recommend_what_training_would_refuse(capsys):
    assert main(["explain", str(SCENARIO), *MXFP8, "--without", "use-distributed-optimizer"]) == 0
    assert "needs --use-distributed-optimizer" in capsys.readouterr().out


def test_our_gb200_model_is_the_reporters():
    ours = job_of([GB200]).spec
    theirs = job_of([shared("launch/gb200-report.sh"), "--vocab-size", 129280, "--mock-data"]).spec
    assert ours == replace(
        theirs, data=replace(theirs.data, split=ours.data.split), checkpoint=ours.checkpoint, log=ours.log
    )
