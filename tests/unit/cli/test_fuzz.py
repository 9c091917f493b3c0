"""Whatever is done to a file, its reader gives a result or one message."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reftrain.cli.compare import compare
from reftrain.config.resolve import KINDS
from reftrain.config.tokenizer import BYTES
from reftrain.errors import InputError
from reftrain.subjects.choice import read_run
from reftrain.subjects.megatron.estimate.explain import explain_megatron
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.megatron.releases.known import release_of
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.data.build import Documents, build
from reftrain.trainer.data.corpus import open_corpus, write_corpus
from reftrain.trainer.data.samples import Part, Samples, check_parts
from tests.helpers import DATA, job_of
from tests.unit.samples import EVENTS, LOG, MXFP8, YAML, golden
from tests.unit.scripts import KNOWN, RUN, assert_reads_as_bash
from tests.unit.seeds import seeded

SYNTAX = r"""$ ${ } $( ) $(( )) (( [ ] [[ ]] " ' ` \ # ; ;; & && | < << <<EOF > = += : :- % * @ ! - -- -1 0 1e999 nan
    ² é 9999999999999999999 if fi do done eval shift local unset source return {} [] &a *a <<: null None True ...."""
PIECES = st.sampled_from([piece.encode() for piece in [*SYNTAX.split(), "", " ", "\n", "\x1b[", "\1", "\2"]])


@st.composite
def damaged(draw, *samples):
    """A sample with a few spans replaced by syntax, stray bytes or another part of itself, and perhaps cut short."""
    sample = draw(st.sampled_from(samples))
    content = sample if isinstance(sample, bytes) else sample.encode()
    random = draw(st.randoms(use_true_random=True))  # Hypothesis's own integers would crowd the file's start
    for _ in range(draw(st.integers(1, 4))):
        at, source = random.randrange(len(content) + 1), random.randrange(len(content) + 1)
        piece = draw(PIECES | PIECES | st.just(content[source : source + 30]) | st.binary(max_size=2))
        content = content[:at] + piece + content[at + random.choice([0, 0, 1, 2, 8]) :]
    return content[: random.randrange(len(content) + 1)] if random.random() < 0.1 else content


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def result_or_message(attempt):
    message = ""
    try:
        attempt()
    except InputError as error:
        message = str(error)
    assert "\0" not in message, "an unknown value's mark reached the user"


def try_launch(path, flags=()):
    result_or_message(partial(job_of, [path, *flags]))
    result_or_message(lambda: explain_megatron(read_launch(path, {}), flags, release_of("0.14")))


HERE_DOCUMENT = f'A="--a 1"\nsbatch <<EOF\nsrun bash -c "{RUN} $A \\$B"\nEOF\n'


@seeded(300)
@given(damaged(SCENARIO.read_text(), HERE_DOCUMENT, *KNOWN.values()))
def test_scripts(folder, content):
    (folder / "launch.sh").write_bytes(content)
    try_launch(folder / "launch.sh", ["--mock-data"])


@seeded(80)
@given(damaged(YAML))
def test_yaml(folder, content):
    (folder / "launch.yaml").write_bytes(content)
    try_launch(folder / "launch.yaml", ["--mock-data", "--bf16"])


@seeded(25)
@given(damaged(LOG[: LOG.index("> initializing")].replace("." * 20, "." * 10)))
def test_dumps(folder, content):
    (folder / "launch.log").write_bytes(content)
    try_launch(folder / "launch.log", MXFP8)


VALUES = st.sampled_from(["0", "1", "2", "3", "32", "0.5", "-1", "1e30", str(2**62), "", "²", "[1]*2", "9" * 5000])


@seeded(100)
@given(st.lists(st.tuples(st.sampled_from(sorted(KINDS)), VALUES), min_size=1, max_size=3))
def test_flags(flags):
    words = [f"--{name}={value}" if KINDS[name].most_values else f"--{name}" for name, value in flags]
    try_launch(SCENARIO, ["--mock-data", "--bf16", *words])


GOLDEN = golden({"1": 3.5, "5": 2.25, "10": "nan", "15": 2})
RECORD = json.dumps(json.loads((DATA / "format-1/record.json").read_text()))


@seeded(60)
@given(damaged(LOG[LOG.index("[before the start") :], LOG, EVENTS, GOLDEN, RECORD))
def test_runs(folder, content):
    (folder / "run").write_bytes(content)
    result_or_message(lambda: compare({arm: read_run(folder / "run") for arm in ("resume-off", "resume-on")}))


@seeded(40)
@given(damaged('{"text": "h\\u00e9llo"}\n\n{"id": [1, 2], "text": "wörld"}\n'), st.sampled_from(["text", "jsonl"]))
def test_corpora(folder, content, kind):
    (folder / "corpus").write_bytes(content)
    documents = iter(Documents([folder / "corpus"], kind, "text", "paragraph"))
    result_or_message(lambda: build(documents, BYTES, 255, str(folder / "built")))


@seeded(100)
@given(st.integers(0, 69), st.integers(1, 255))
def test_an_index_with_any_byte_changed(folder, at, change):
    write_corpus(str(folder / "tokens"), [[1, 2, 3], [4], [5, 6]], 256)
    index = bytearray((folder / "tokens.idx").read_bytes())
    index[at] ^= change
    (folder / "tokens.idx").write_bytes(index)

    def read_every_sample():
        corpus = open_corpus(str(folder / "tokens"))
        check_parts({"train": (part := Part(corpus, range(len(corpus.lengths)), 6, 2))}, 2**20)
        assert Samples(part, 0, 256).batch(0, 6).shape == (6, 3)

    result_or_message(read_every_sample)


def compound(inner):
    joined = st.tuples(inner, st.sampled_from(["+", "-", "*", " + ", " - ", " * "]), inner).map("".join)
    divided = st.tuples(inner, st.sampled_from([" / 3", " % 5", "/N"])).map("".join)
    return joined | divided | inner.map("({})".format) | inner.map("(-({}))".format)


@seeded(60)
@given(st.recursive(st.sampled_from(["(-7)", "(1-N)", "4096", "N", "$N", "${N}"]), compound, max_leaves=8))
def test_any_arithmetic_is_bashs(folder, expression):
    assert_reads_as_bash(folder, f"N=6\nA=$(( {expression} ))\n{RUN} --a $A $(({expression}))")


CONDITIONS = st.sampled_from(['[ "$A" = 1 ]', "[[ $A == *2 && -n $B ]]", "((N > 1))", '! test -z "$B"', "false"])
STEPS = st.sampled_from(["A=1", "A+=2", 'B="$A x"', "B=", "N=$((N + 1))", 'L+=("$B" $A)', "unset B", ": ${B:=d}"])


def block(inner):
    return st.one_of(
        st.builds("{}\n{}".format, inner, inner),
        st.builds(
            "if {}; then\n{}\nelif {}; then {}\nelse\n{}\nfi".format, CONDITIONS, inner, CONDITIONS, inner, inner
        ),
        st.builds("{} && {{ {}\n}}".format, CONDITIONS, inner),
        st.builds("case $A in\n1|12) {}\n;;\n*) {}\n;;\nesac".format, inner, inner),
        st.builds("for i in a b; do # twice\n{}\ndone".format, inner),
        st.builds("(\n{}\n)".format, inner),
    )


@seeded(60)
@given(st.recursive(STEPS, block, max_leaves=8))
def test_any_program_ends_as_in_bash(folder, program):
    assert_reads_as_bash(folder, f'A=0; B=b; N=1; L=()\n{program}\n{RUN} --a "$A" ".$B" $N ${{L[@]}}')
