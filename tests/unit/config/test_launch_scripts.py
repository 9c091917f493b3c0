"""Reading launch scripts without running them. Where all is known, bash itself is the oracle."""

import codecs
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reftrain.config.flags import Flags
from reftrain.errors import InputError
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.scenarios import SCENARIO
from tests.helpers import job_of, shared
from tests.unit.scripts import KNOWN, RUN, assert_reads_as_bash, flags_of


@pytest.mark.parametrize("name", KNOWN)
def test_reads_what_bash_would_pass(tmp_path, name):
    assert_reads_as_bash(tmp_path, KNOWN[name])


PARTS = ["$A", "${A}", "$B", '"$B"', '"x $A"', "'$A'", "/", "-", ".", "_", "x", "1", "=", ":", ",", "$((N+1))"]
PARTS += ["${U:-$A}", "${U:-a/b}", "${L[@]}", '"${L[@]}"', '""', "\\$", "\\ ", "\\'", "\\\n"]
PARTS += ['${A:+-s "$B"}', "${U:--t $A}", "${A:+u 'v w'}"]
WORDS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=5).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(WORDS, WORDS, WORDS, WORDS)
def test_any_word_expands_as_in_bash(tmp_path_factory, scalar, element, first, second):
    script = f"A=a; B='b c'; N=2; L=(l 'm n'); Ax=1\nS=s{scalar}\nE=(e{element} f)\n"
    script += f'{RUN} --a x{first}. .{second} "$S" "${{E[@]}}"'
    assert_reads_as_bash(tmp_path_factory.getbasetemp(), script)


def test_runs_nothing(tmp_path):
    touch = f"touch {tmp_path}/ran"
    flags_of(tmp_path, f"{touch}\nA=$({touch})\nB=`{touch}`\neval {touch}\necho > {tmp_path}/ran\n{RUN} --a $A")
    assert not (tmp_path / "ran").exists()


UNKNOWN = {
    "command": ("A=$(date)\n{run} --lr $A", r"\$\(date\)` on line 1"),
    "unset": ("\n{run} --lr $A --bf16", r"\$A on line 2 .* is not set"),
    "argument": ("A=$1\n{run} --lr ${{A}}e-3", r"\$1 on line 1"),
    "arithmetic": ("A=$(nproc)\n{run} --lr $((A * 2))", "nproc"),
    "branches": ("if which x; then A=1; else A=2; fi\n{run} --lr $A", "which x.* line 1"),
    "appended": ("A=(--bf16 --seed 3)\nif which x; then A+=(--lr 1); fi\n{run} ${{A[@]}}", "line 2"),
    "two-commands": ("if which x; then\n{run} --lr 1\nelse\n{run} --lr 2\nfi", "line 1"),
    "loop": ("A=1\nwhile x; do A=2; done\n{run} --lr $A", "line 2"),
    "counter": ("A=1\n((A += 1))\n{run} --lr $A", "line 2"),
    "and": ("A=1\nnvidia-smi | grep -q GB200 && A=2\n{run} --lr $A", "nvidia-smi"),
    "and-tests": ("A=1\nN=$(nproc)\n[ $N -gt 4 ] && ((N > 5)) && A=2\n{run} --lr $A", "line 3"),
    "early-return": ("A=1\nf() {{ which x && return; A=2; }}\nf\n{run} --lr $A", "which x"),
    "attribute": ("declare -i A=2*3\n{run} --lr $A", "declare"),
    "read": ("A=1\nread A < file\n{run} --lr $A", "line 2"),
    "shell-string": ('A=$(date)\nsrun bash -c "{run} --lr $A"', "line 1"),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_value_matters_only_when_read(tmp_path, name):
    script, reason = UNKNOWN[name]
    words = flags_of(tmp_path, script.format(run=f"{RUN} --num-layers 2"))
    assert Flags(words, []).get("num-layers") == 2
    with pytest.raises(InputError, match=f"--lr cannot be known.*{reason}"):
        Flags(words, []).get("lr")
    assert Flags(words, ["--lr", "5"]).get("lr") == 5
    assert Flags(words, ["--without", "lr"]).get("lr") is None


@pytest.mark.parametrize(
    "script",
    [
        "{run} --bf16 $(cat more)",
        "{run} --profile-ranks 0 $(cat more)",
        'A=(--bf16 --swiglu)\nunset "A[0]"\n{run} --qk-layernorm ${{A[@]}}',
        *(f"source missing.sh\n{{run}} --bf16 {more}" for more in ("$MORE", "${{MORE[@]}}", "${{MORE:-}}")),
    ],
)
def test_unknown_that_could_hide_flags_is_refused(tmp_path, script):
    words = flags_of(tmp_path, script.format(run=RUN))
    with pytest.raises(InputError, match="may hold more flags"):
        Flags(words, [])
    assert Flags(words, ["--lr", "5", "--without", "unknown-flags"]).get("lr") == 5


@pytest.mark.parametrize(
    "script",
    [
        'C="{run} --a $A"\nsbatch <<EOF\n#SBATCH -N 1\nsrun bash -x -c "$C" | tee \\$ID.log\nEOF',
        "sbatch --wait <<-EOF\n\tB=$A\n\t{run} \\\n\t--a \\$B\n\tEOF",
        "bash <<'EOF'\nA=4\n{run} --a $A\nEOF",
        "cat <<EOF\n{run} --a 5\nEOF\n{run} --a $A",
        "if which x; then P=pretrain_a.py; else P=pretrain_b.py; fi\npython $P --a $A",
    ],
)
def test_the_command_may_be_handed_on(tmp_path, script):
    assert flags_of(tmp_path, f"A=4\n{script.format(run=RUN)}") == ["--a", "4"]


@pytest.mark.parametrize("folder", ['$(dirname "$0")', '$(cd "$(dirname "${BASH_SOURCE[0]}")" &>/dev/null && pwd)'])
def test_sourced_file_and_guards(tmp_path, folder):
    (tmp_path / "model.sh").write_text("A=4")
    guards = "[ $# -lt 1 ] && exit 1\nif ! which x; then A=9; exit 1; fi"
    assert flags_of(tmp_path, f'source "{folder}/model.sh"\n{guards}\n{RUN} --a $A') == ["--a", "4"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo python pretrain_gpt.py --a 1", "no training command"),
        (f"{RUN} --a 1\n{RUN} --a 2", "two different training commands: line 1 .* line 2"),
        (f'A=1\nB="open\n{RUN} --a', "cannot parse line"),
        (f"[ $# -eq 0 ] && exit\n{RUN} --a 1", "exits on line 1"),
        (f"\n{RUN} $ARGS", r"no training command.*\$ARGS on line 2 .* is not set"),
        ("A=1\nB=<your path>\n", "cannot parse line 2 .*B=<your path>"),
        ("f() { f; }\nf", "calls itself"),
    ],
)
def test_bad_script(tmp_path, script, message):
    with pytest.raises(InputError, match=message):
        flags_of(tmp_path, script)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_however_saved(tmp_path, encoding, newline):
    path = tmp_path / "launch.sh"
    path.write_bytes(codecs.encode(SCENARIO.read_text().replace("\n", newline), encoding))
    assert read_launch(path, {}) == replace(read_launch(SCENARIO, {}), folder=tmp_path)


def test_script_arguments_and_notes(tmp_path):
    script = SCENARIO.read_text().replace("torchrun", "source missing.sh\ntorchrun --nnodes 2").rstrip()
    (tmp_path / "launch.sh").write_text(f"{script} --seed $1 \\\n  # --lr 1 \\\n  --bf16\n")
    job = job_of([tmp_path / "launch.sh", "7", "--mock-data"])
    assert job.spec.seed == 7
    for note in ("not read: the file sourced on line", "--bf16 on line", "only one node's 4 rank(s)"):
        assert note in " ".join(job.notes)


def test_the_reporters_script():
    job = job_of([shared("launch/gb200-report.sh"), "--vocab-size", "129280", "--without", "load"])
    model, moe, precision = job.spec.model, job.spec.model.moe, job.spec.precision
    assert (model.layers, model.hidden, model.kv_groups, model.head_dim, model.vocab) == (8, 2048, 4, 128, 129280)
    assert (moe.experts, moe.topk, moe.groups, moe.group_topk, moe.balance) == (64, 8, 8, 4, "seq_aux_loss")
    assert (precision.fp8, precision.gather, precision.pad_routing) == ("e4m3", "reuse", True)
    assert (job.spec.parallel.ranks, job.spec.parallel.expert_parallel, job.spec.iterations) == (4, 4, 146484375)
    assert job.spec.checkpoint.save.endswith("_gb200_4p_fp8_param_gather")
    assert job.spec.checkpoint.load is None
    listed = " ".join(job.notes).split()
    for name in ("moe-router-pre-softmax", "mscale", "ffn-hidden-size", "sequence-parallel", "transformer-impl"):
        assert listed.count(f"--{name}") == 1
