"""`explain --megatron` on made-up traces, whose bytes follow the flags in a way that can be worked out by hand."""

import json
import os
import re
from pathlib import Path

import pytest

from reftrain.cli import main
from reftrain.config.flags import Flags
from reftrain.record.allocations import ALLOCATE, Communicator, History, PhaseEvents, pack
from reftrain.record.explanation import ACTIVATIONS, Footprint
from reftrain.record.model import Allocation, Phase
from reftrain.subjects.megatron.fit import explain
from reftrain.subjects.megatron.fit.traces import Failure, Outcome
from reftrain.subjects.megatron.releases.sources import Source
from tests.helpers import DATA

MIB, GIB = 2**20, 2**30
JOB = """--ranks 8 --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --micro-batch-size 1
    --vocab-size 128 --bf16"""
MOE = "--num-experts 64 --moe-router-topk 8 --expert-model-parallel-size 4"
GROUPS = [Communicator(f"group {number}", 1, [0], ["collectives"], []) for number in range(5)]


class MadeUp:
    """It stands in for Tracing. Sizes are in GiB, and activations are those of one sample on stage 0."""

    def __init__(self):
        self.resting, self.activations, self.loading, self.saving = 10, 20, {}, 0
        self.hole = 0  # a block that the build frees, and that the weights then pin
        self.layers = {}  # of the stages that have more than one
        self.lines = []  # alive at every peak
        self.settings, self.failures, self.unrecognized, self.ran = (), {}, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def log(self, trace):
        return Path("/nowhere/rank0.log")

    def run(self, traces, progress):
        self.ran += [trace for trace in traces if trace not in self.ran]
        return [self.outcome(trace) for trace in traces]

    def outcome(self, trace):
        if failure := next((failure for word, failure in self.failures.items() if word in trace.title), None):
            return Outcome(failure=failure)
        if trace.settings.until == "parse":
            return Outcome(unrecognized=self.unrecognized)
        flags, stage = Flags(trace.flags, []), trace.settings.stage
        if trace.settings.until == "forward":
            first_pass = PhaseEvents("step", pack([(self.layers.get(stage, 1), 0, ALLOCATE)]))
            build = Phase("build", 0, 1, 1, {}, None, None, [])
            return Outcome(Footprint(trace.settings.rank, {}, phases=[build], history=History((first_pass,))))
        step = self.activations * flags.get("micro-batch-size") * trace.settings.imbalance / (stage + 1)
        step /= flags.parallel_size("tensor-model") * (10 if flags.get("recompute-granularity") == "full" else 1)
        resting = self.resting * GIB // (2 if flags.has("fp8-param-gather") else 1)
        load = [("load", 0, 0 if trace.load_fix else self.loading.get(stage, 0))] if trace.saver else []
        later = (
            [] if trace.settings.until == "load" else [("step", 1, step), ("step", 2, step), ("save", 2, self.saving)]
        )
        phases, events = [], []
        for name, iteration, size in [("build", 0, self.hole), *load, *later]:
            blocks = [(int(size * GIB), 0, ALLOCATE), (int(size * GIB), 0, 0)] if size else []
            events.append(PhaseEvents(name, pack(blocks + [(resting, 0, ALLOCATE)] * (name == "build"))))
            peak = max(resting, size * GIB) if name == "build" else resting + int(size * GIB)
            phases.append(Phase(name, iteration, peak, resting, {}, None, None, self.lines))
        highest = max(phase.peak_bytes for phase in phases)
        footprint = Footprint(
            trace.settings.rank,
            {"gradients": resting},
            {"gradients": phases[1].peak_bytes} if load else None,
            phases,
            at_peak={"gradients": resting, ACTIVATIONS: highest - resting},
            timeline=[[phase.peak_bytes] for phase in phases],
            history=History(tuple(events), self.settings),
            communicators=GROUPS[:3] if trace.saver else GROUPS,
        )
        return Outcome(footprint)


@pytest.fixture
def traces(monkeypatch):
    made_up = MadeUp()
    monkeypatch.setattr(explain, "Tracing", lambda *_: made_up)
    monkeypatch.setattr(explain, "megatron_source", lambda version, _: Source("Megatron", Path("/nowhere"), version))
    monkeypatch.setattr(explain, "transformer_engine_source", lambda *_: Source("Engine", Path("/nowhere"), "2.12.0"))
    monkeypatch.setattr(explain, "_folders_for", lambda *_: [])
    return made_up


@pytest.fixture
def printed(traces, capsys):
    def run(flags="", job=JOB):
        assert main(["explain", *f"{job} --megatron 0.21.0 {flags}".split()]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def answer(printed):
    return lambda flags="", job=JOB: json.loads(printed(f"{flags} --json", job))


@pytest.mark.parametrize(
    ("flags", "fit", "words"),
    [
        ("", "fits", "On H100 GPUs of 81,079 MiB, the job fits, with 46,755 MiB to spare."),
        ("--gpu-memory 33", "tight", "On GPUs of 33,792 MiB, the job is tight: it may lack 532 MiB, or have 272 MiB"),
        ("--gpu-memory 32", "does not fit", "the job does not fit, by 752 MiB."),
        ("--gpu-memory 32 --outside 2", "fits", "and 2,048 MiB lie outside it."),
        ("--gpu-memory 32 --outside 0", "fits", "with 2,048 MiB to spare"),
        ("--cuda-graph-impl full_iteration", "unknown", "bound the memory of --cuda-graph-impl. What was traced fits"),
        ("--cuda-graph-impl full_iteration --gpu-memory 33", "unknown", "What was traced is tight"),
        ("--cuda-graph-impl full_iteration --gpu-memory 32", "does not fit", "by 752 MiB"),
        ("--cuda-graph-impl none --te-rng-tracker --use-nccl-ub --sft", "fits", "46,755"),
        ("--fp8-dot-product-attention --gpu-memory 32", "tight", "it may lack 1,556 MiB"),
        ("--fp8-dot-product-attention --gpu-memory 20", "does not fit", "by 2,800 MiB"),
    ],
)
def test_the_verdict_follows_the_range_and_what_was_replaced(answer, flags, fit, words):
    said = answer(flags)
    assert (said["fit"], said["fits"]) == (fit, fit == "fits")
    assert words in said["verdict"]
    assert said["arms"]["scratch-off"]["reserved_bytes"] == 30 * GIB


def test_tensors_that_would_fit_do_not_if_the_allocator_cannot_place_them(traces, answer):
    traces.hole = 25
    said = answer("--gpu-memory 40 --suggest")
    assert (said["fit"], said["arms"]["scratch-off"]["peak_bytes"]) == ("does not fit", 30 * GIB)
    assert said["arms"]["scratch-off"]["reserved_bytes"] == 45 * GIB
    assert said["suggestions"][0]["change"] == "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def test_an_allocator_that_cannot_be_replayed_leaves_the_verdict_unknown(traces, answer):
    traces.settings = ("backend:cudaMallocAsync",)
    assert re.search("unknown whether .*backend:cudaMallocAsync", answer()["verdict"])
    traces.hole = 25
    said = answer("--gpu-memory 40 --suggest")
    assert said["fit"] == "unknown", "that allocator may be able to place the tensors"
    assert not any("expandable" in each["change"] for each in said["suggestions"])
    assert answer("--gpu-memory 30")["fit"] == "does not fit"


def test_a_log_does_not_say_whether_its_allocator_could_place_the_tensors(traces, answer, tmp_path):
    traces.hole, traces.activations = 25, 5
    (log := tmp_path / "job.log").write_text((DATA / "cases/oom-32gb.log").read_text().partition("torch.cuda")[0])
    said = answer("--gpu-memory 40 --suggest", job=log)
    assert (said["fit"], said["suggestions"][0]["fit"]) == ("unknown", "fits")
    assert answer("--gpu-memory 30", job=log)["fit"] == "does not fit"
    traces.settings = ("expandable_segments:False",)
    assert answer("--gpu-memory 40", job=log)["fit"] == "does not fit"


def test_a_workspace_that_cudnn_may_not_need_cannot_make_a_job_not_fit(traces, answer):
    assert answer("--gpu-memory 32")["fit"] == "does not fit"
    traces.lines = [Allocation("attention_workspace_at_most", 1, 8 * GIB)]
    assert answer("--gpu-memory 32")["fit"] == "tight"


def test_only_the_loads_and_saves_that_the_job_makes_count(traces, answer):
    traces.loading, traces.saving = {0: 75}, 75
    assert answer()["fit"] == "fits"
    assert "Resumed from a checkpoint, it peaks at 87,040 MiB and does not fit" in answer()["verdict"]
    assert "The job has no --save" in " ".join(answer()["notes"])
    assert "no --save" not in " ".join(answer("--save x")["notes"])
    assert answer("--save x")["fit"] == "does not fit"
    assert answer("--save x --ckpt-format torch")["fit"] == "tight"
    resumed = answer("--load x --suggest")
    assert (resumed["fit"], resumed["own_arm"]) == ("does not fit", "resume-off")
    assert "A resume then peaks 56,320 MiB lower, and fits, with 46,755 MiB to spare" in resumed["verdict"]
    assert [each["change"] for each in resumed["suggestions"]] == ["torchrun ... -m reftrain.load_fix"]


def test_a_load_that_cannot_be_traced_leaves_unknown_only_a_job_that_loads(traces, answer):
    traces.failures = {"resume": Failure("load", "KeyError: 'step'")}
    assert answer()["fit"] == "fits"
    assert "unknown whether the job fits: its resume could not be traced" in answer("--load x")["verdict"]


def test_a_job_has_an_answer_if_only_some_stages_loads_can_be_traced(traces, printed):
    traces.failures, traces.loading = {"resume-off of stage 1": Failure("load", "KeyError: 'step'")}, {0: 75}
    assert "does not fit" in printed("--load x --pipeline-model-parallel-size 2")


def test_a_job_that_is_not_what_its_flags_say_gets_no_verdict(traces, answer, refusal):
    assert answer("--load x --use-checkpoint-args")["fit"] == "unknown"
    assert "only training" in refusal("explain", "--megatron", "0.21.0", *JOB.split(), "--skip-train")


def test_an_entry_script_that_is_not_at_hand_leaves_the_verdict_unknown(answer):
    said = answer(job=f"train.py {JOB}")
    assert (said["fit"], said["fits"]) == ("unknown", False)
    assert "train.py is not at hand" in said["verdict"]
    said = answer("--gpu-memory 20", job=f"train.py {JOB}")
    assert (said["fit"], "py is not at hand" in " ".join(said["notes"])) == ("does not fit", True)


@pytest.mark.parametrize(
    ("message", "status", "words"),
    [
        ("AssertionError: num_layers must be divisible", 2, "refuses this job"),
        ("ImportError: mamba-ssm is required", 3, "reftrain cannot trace this job"),
        ("AssertionError: FLA is not installed", 3, "reftrain cannot trace this job"),
    ],
)
def test_a_missing_package_is_not_megatrons_refusal(traces, capsys, message, status, words):
    traces.failures = {"scratch": Failure("build", message)}
    assert main(["explain", "--megatron", "0.21.0", *JOB.split()]) == status
    assert words in capsys.readouterr().err


def test_a_real_router_is_told_the_imbalance_at_which_the_job_stops_fitting(answer):
    said = answer(f"{MOE} --gpu-memory 40 --outside 0 --pipeline-model-parallel-size 2")
    assert said["imbalance_limit"] == 1.5
    assert "The job stops fitting at an imbalance of about 1.50" in said["verdict"].partition("\n")[0]
    assert "however the router" in answer(f"{MOE} --gpu-memory 100")["verdict"]
    assert answer(f"{MOE} --gpu-memory 40 --outside 0 --moe-expert-capacity-factor -1")["imbalance_limit"] == 1.5
    for balanced in ("--moe-router-force-load-balancing", "--expert-model-parallel-size 1"):
        assert "routing" not in answer(f"{MOE} {balanced}")["verdict"]


def test_the_verdict_does_not_wait_for_the_imbalance(traces, printed, capsys, monkeypatch):
    run, before = traces.run, []

    def watched(some, progress):
        if any(trace.settings.imbalance > 1 for trace in some):
            before.append(capsys.readouterr().out)
        return run(some, progress)

    monkeypatch.setattr(traces, "run", watched)
    assert printed(MOE).startswith("The job stops fitting at")
    assert "the job fits, with 46,755 MiB to spare, if routing is balanced." in before[0]


def test_an_imbalance_is_that_of_one_rank(answer):
    said = answer(f"{MOE} --imbalance 2")
    assert "51,200 MiB, on a rank whose experts get 2 times their share, in step" in said["verdict"]
    assert "every rank" not in json.dumps(said)
    assert "get 4 times their share" in answer(f"{MOE} --imbalance 9")["verdict"]
    assert "get 1.25 times their share" in answer(f"{MOE} --imbalance 9 --moe-expert-capacity-factor 1.25")["verdict"]
    assert "share" not in answer("--imbalance 2")["verdict"]


def test_a_column_says_which_stage_it_is_from(traces, printed):
    traces.loading = {1: 30}
    text = printed("--pipeline-model-parallel-size 2")
    assert re.search(r"On the fullest pipeline stage +stage 0 +stage 1\n", text)
    assert "\nresume-off, stage 1 " in text


def test_the_verdict_comes_before_any_other_arm_is_traced(traces, printed, capsys, monkeypatch):
    fp8 = "--fp8-format e4m3 --use-distributed-optimizer"
    assert "scratch-on" not in printed(f"{fp8} --quick")
    assert [trace.title for trace in traces.ran[1:]] == ["scratch-off"]

    run, before = traces.run, []

    def watched(some, progress):
        if any(trace.title == "scratch-on" for trace in some):
            before.append(capsys.readouterr().out)
        return run(some, progress)

    monkeypatch.setattr(traces, "run", watched)
    rest = printed(fp8)
    assert re.fullmatch(r"(?s)On H100 .* the job fits.* outside it\.\n", before[0])
    assert rest.startswith("\nGather pays")


def test_suggestions_are_the_mildest_of_each_kind_that_work_with_the_cheapest_first(traces, answer, printed):
    flags = "--micro-batch-size 6 --gpu-memory 72 --outside 0 --use-distributed-optimizer --quick --suggest"
    rooms = {each["change"]: each["room_bytes"][0] / GIB for each in answer(flags)["suggestions"]}
    assert list(rooms.items()) == [
        ("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1", 50),
        ("--micro-batch-size 3", 2),
        ("--tensor-model-parallel-size 2 --sequence-parallel", 2),
    ]
    assert "\n  --micro-batch-size 3\n      It fits, with 2,048 MiB to spare.\n" in printed(flags)
    assert "None of the single changes" in answer("--gpu-memory 8 --suggest")["verdict"]
    traces.ran.clear()
    assert (answer("--quick --suggest")["suggestions"], len(traces.ran)) == ([], 2)


def test_a_suggestion_says_what_it_depends_on(traces, answer, monkeypatch):
    def suggested(flags):
        return {each["change"]: each["verdict"] for each in answer(f"{flags} --suggest")["suggestions"]}

    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    assert suggested(f"{MOE} --gpu-memory 25 --outside 0")["--tensor-model-parallel-size 2 --sequence-parallel"] == (
        "It fits, with 5,120 MiB to spare, if routing is balanced. "
        "Megatron then insists on CUDA_DEVICE_MAX_CONNECTIONS=1."
    )
    tight = [change for change in suggested("--gpu-memory 23") if "tensor" in change]
    assert tight == ["--tensor-model-parallel-size 2 --sequence-parallel"], "and not on twice the GPUs"
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", setting := "max_split_size_mb:99999")
    traces.hole, traces.settings = 25, (setting,)
    assert f"PYTORCH_ALLOC_CONF={setting},expandable_segments:True" in suggested("--gpu-memory 40")


def test_a_suggestion_warns_of_the_bugs_that_it_would_bring(answer):
    flags = "--fp8-format e4m3 --fp8-recipe mxfp8 --use-distributed-optimizer --gpu-memory 28 --outside 0 --suggest"
    gather = answer(f"{flags} --megatron 0.14.0")["suggestions"][0]
    assert gather["change"].startswith("--fp8-param-gather")
    assert gather["warnings"]


def test_a_log_gives_its_capacity_and_its_run_outranks_the_trace(traces, answer):
    traces.activations, log = 1, DATA / "cases/oom-32gb.log"
    said = answer(job=log)
    assert (said["fit"], said["capacity_bytes"]) == ("does not fit", round(31.74 * GIB))
    assert said["verdict"].startswith("On GPUs of 32,502 MiB, the job does not fit: the log's run ran out of memory.")
    assert "asked for 1,126 MiB" in said["verdict"]
    assert sum(low for low, _ in said["outside_bytes"].values()) == pytest.approx(1226 * MIB, abs=MIB)


@pytest.mark.parametrize(("activations", "fit"), [(1, "unknown"), (6, "fits")])
def test_a_change_to_a_run_that_ran_out_fits_only_if_the_trace_shows_why_it_did(traces, answer, activations, fit):
    traces.activations, log = activations, DATA / "cases/oom-32gb.log"
    for change, capacity in (("--micro-batch-size 1", 31.74 * GIB), ("--gpu h100", 81_079 * MIB)):
        said = answer(change, job=log)
        assert (said["fit"], said["capacity_bytes"]) == (fit, round(capacity))
        assert "which lacked your changes, ran out of memory" in said["verdict"]
    suggested = {each["change"]: each["fit"] for each in answer("--suggest", job=log)["suggestions"]}
    assert suggested["--micro-batch-size 2"] == fit
    assert not any("expandable" in change or "--recompute-modules" in change for change in suggested), "no help here"


def test_a_logs_argument_that_has_no_flag_leaves_the_verdict_unknown(traces, answer):
    traces.activations, traces.unrecognized = 6, ["--xielu"]
    said = answer("--micro-batch-size 1", job=DATA / "cases/oom-32gb.log")
    assert (said["fit"], "--xielu have no flag" in said["verdict"]) == ("unknown", True)


def test_a_log_from_a_pipe_gives_its_error_too(traces, answer):
    traces.activations, log = 1, DATA / "cases/oom-32gb.log"
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(log.read_bytes())
    with open(reader):
        assert answer(job=f"/dev/fd/{reader}") == answer(job=log)


def test_a_logs_peak_and_newer_error_stand_beside_the_trace(traces, answer, tmp_path):
    traces.activations = 1
    head, _, _ = (DATA / "cases/oom-32gb.log").read_text().partition("torch.cuda")
    (log := tmp_path / "job.log").write_text(
        f"{head}[Rank 0] (after 1 iterations) memory (MB) | allocated: 9000.0 | max allocated: 14000.0 | "
        "reserved: 15000.0 | max reserved: 15000.0\nWatchdog caught collective operation timeout\n"
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 139.81 "
        "GiB of which 1.81 GiB is free. Including non-PyTorch memory, this process has 138.00 GiB memory in use. Of "
        "the allocated memory 127.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but unallocated."
    )
    said = answer(job=log)
    assert said["gpu"] == "h200"
    assert "131,072 MiB reserved, and 10,240 MiB outside its allocator" in said["verdict"]
    assert "at 14,000 MiB, and reserved 15,000 MiB on rank 0 after step 1. The trace has 14,336 MiB" in said["verdict"]


def test_the_report_draws_reserved_memory_under_the_capacity(printed, tmp_path):
    printed(f"--gpu-memory 40 --outside 4 --quick --report {tmp_path}")
    page = (tmp_path / "report.html").read_text()
    assert re.search(r'class="reserved" d="M[\d.]+,150 V37\.5 ', page), "30 GiB of 40"
    assert '<path class="outside" d="M0,0.0 H480 V15.0 H0 Z"/>' in page
    assert 'class="capacity" x2="480" y1="0.0"' in page


@pytest.mark.parametrize("option", ["--gpu-memory 0", "--gpu-memory 81559", "--outside -1", "--outside nan"])
def test_a_size_that_is_none_is_refused(traces, option, capsys):
    try:
        status = main(["explain", "--megatron", "0.21.0", *f"{JOB} {option}".split()])
    except SystemExit as ending:
        status = ending.code
    assert status == 2
    assert option.split()[0] in capsys.readouterr().err


def test_the_verdict_does_not_wait_for_stages_like_an_earlier_one_but_they_may_correct_it(
    traces, answer, printed, monkeypatch
):
    before_the_verdict, real = [], explain.headline

    def headline(*arguments, **options):
        before_the_verdict.append({trace.settings.stage for trace in traces.ran if trace.settings.until == "save"})
        return real(*arguments, **options)

    monkeypatch.setattr(explain, "headline", headline)
    traces.layers = {3: 2, 4: 2}
    flags = "--pipeline-model-parallel-size 8 --load /nowhere --quick"
    answered = answer(flags)
    assert before_the_verdict[0] == {0, 1, 3, 7}
    assert (answered["fit"], len(answered["arms"]["resume-off"]["stages"])) == ("fits", 8)

    traces.loading = {5: 90}
    answered = answer(flags)
    assert answered["fit"] == "does not fit"
    assert re.match(r"On H100 GPUs of 81,079 MiB, the job does not fit.* stage 5", answered["verdict"])
    assert re.search(r"(?s)fits.*\n\nA stage that was traced later changes that.* does not fit", printed(flags))

    traces.loading = {5: 40}
    assert answer(flags)["room_bytes"][0] < 30 * GIB
