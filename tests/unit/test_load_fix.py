"""reftrain.load_fix: as a script, and among code that it does not know."""

import copy
import functools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from reftrain import load_fix

SCRIPT = """\
import sys
assert "megatron" not in sys.modules and "torch" not in sys.modules
import megatron.core
from megatron.core.dist_checkpointing import serialization
print(__name__, sys.argv, serialization.force_all_tensors_to_non_fp8([]))
"""
OTHER_MEGATRON = {
    "core/__init__.py": "",
    "core/dist_checkpointing/serialization.py": "def force_all_tensors_to_non_fp8(values):\n    return 'its own'\n",
    "core/dist_checkpointing/dict_utils.py": "nested_values = iter",
    "core/dist_checkpointing/mapping.py": "ShardedBase = object",
}
LIKE_PYTHON = """\
import atexit, multiprocessing, os, pickle, sys, threading

class State:
    pass

def late(when):
    print(when, sys.argv, len(pickle.dumps(State())))

def after_the_script():
    threading.main_thread().join()
    late("thread")

if __name__ == "__main__":
    print(__file__, __spec__, __package__, __cached__, type(__loader__), type(__builtins__), sys.argv, sys.path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.apply(State)) is State)
    threading.Thread(target=after_the_script).start()
    atexit.register(late, "exit")
    os.chdir("/")
    sys.exit(7)
"""
WITH_CHILDREN = """\
import multiprocessing, sys

def start(methods):
    import megatron.core
    if methods:
        child = multiprocessing.get_context(methods[0]).Process(target=start, args=[methods[1:]])
        child.start()
        child.join()
        sys.exit(child.exitcode)

if __name__ == "__main__":
    exec(sys.argv[1])
    start(sys.argv[2:])
"""


def run(*arguments, rank="0", env=(), **options):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"RANK": rank} | dict(env)
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **options)


@pytest.fixture(autouse=True)
def nothing_left_out_yet(monkeypatch):
    monkeypatch.setattr(load_fix, "_left_out", [])
    load_fix._say.cache_clear()


@pytest.fixture
def other_megatron(tmp_path):
    for name, text in OTHER_MEGATRON.items():
        (tmp_path / "megatron" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "megatron" / name).write_text(text)


@pytest.fixture(params=["as a module", "as a copy"])
def launcher(request, tmp_path):
    if request.param == "as a module":
        return ["-m", "reftrain.load_fix"]
    return ["-S", shutil.copy(load_fix.__file__, tmp_path)]  # -S leaves out every installed package, reftrain too


@pytest.mark.usefixtures("other_megatron")
def test_it_runs_the_script_and_stays_out_of_code_that_it_does_not_know(tmp_path, launcher):
    (script := tmp_path / "pretrain_gpt.py").write_text(SCRIPT)
    done = run(*launcher, script, "--lr", "1")
    assert done.stdout == f"__main__ {[str(script), '--lr', '1']} its own\n", done.stderr
    assert [line.partition(" (")[0] for line in done.stderr.splitlines()] == ["load_fix: left out"] * 6
    assert "force_all_tensors_to_non_fp8 is not the code that this repair was written for (fingerprint " in done.stderr
    assert run(*launcher, script, rank="1").stderr == ""


@pytest.mark.parametrize("options", [[], ["-P"]])
def test_the_script_behaves_as_under_plain_python(tmp_path, launcher, options):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(LIKE_PYTHON)
    plain = run(*options, *{"-S"} & {*launcher}, "job/train.py", "-m", cwd=tmp_path)
    fixed = run(*options, *launcher, "job/train.py", "-m", cwd=tmp_path)
    assert (plain.returncode, len(plain.stdout.splitlines()), plain.stderr) == (7, 4, "")
    assert (fixed.returncode, fixed.stdout, fixed.stderr) == (7, plain.stdout, "")


@pytest.mark.usefixtures("other_megatron")
@pytest.mark.parametrize("methods", [["spawn", "forkserver"], ["forkserver", "spawn"]])
def test_children_and_their_children_get_the_fix(tmp_path, launcher, methods):
    (script := tmp_path / "train.py").write_text(WITH_CHILDREN)
    done = run(*launcher, script, "", *methods)
    assert (done.returncode, done.stderr.count(f"left out ({load_fix._HOST})")) == (0, 3), done.stderr


@pytest.mark.usefixtures("other_megatron")
def test_a_second_copy_adds_nothing_and_a_deleted_copy_stops_no_child(tmp_path):
    (script := tmp_path / "train.py").write_text(WITH_CHILDREN)
    fix = shutil.copy(load_fix.__file__, tmp_path)
    done = run(fix, script, f"import load_fix, os; load_fix.install(); os.remove({fix!r})", "spawn")
    assert (done.returncode, done.stderr.count(f"left out ({load_fix._HOST})")) == (0, 1), done.stderr
    assert "load_fix: left out (in a child process)" in done.stderr


@pytest.mark.usefixtures("other_megatron")
def test_every_rank_can_ask_what_was_left_out_even_if_a_module_of_a_zipped_megatron_raises(tmp_path):
    (tmp_path / "megatron/core/dist_checkpointing/exchange_utils.py").write_text("raise OSError('no driver')")
    for package in ("megatron", "megatron/core/dist_checkpointing"):
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "megatron/core/__init__.py").write_text("from . import dist_checkpointing")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "megatron")
    code = "from reftrain import load_fix; load_fix.install(); import megatron.core; print(load_fix.left_out())"
    done = run("-c", code, rank="1", env={"PYTHONPATH": archive})
    assert f"left out ({load_fix._PARALLEL}): OSError: no driver" in done.stdout, done.stderr
    assert done.stderr == ""


def test_a_missing_script_is_named():
    done = run("-m", "reftrain.load_fix", "--num-layers", "2")
    assert (done.returncode, done.stderr.splitlines()[0]) == (2, "load_fix: there is no file --num-layers")


def test_only_consecutive_rows_of_one_tensor_are_joined_in_place():
    whole = torch.arange(12.0).view(4, 3)
    top, bottom = whole.chunk(2)
    assert load_fix._lie_end_to_end([top, bottom])
    for parts in ([bottom, top], [top, bottom.clone()], [top[:1], bottom], list(whole.chunk(3, dim=1)), [top, "text"]):
        assert not load_fix._lie_end_to_end(parts)


class BlockwiseStorage:
    def dequantize(self):
        scales = self._rowwise_scale_inv.repeat_interleave(128, 0)[: len(self._rowwise_data)]
        return self._rowwise_data * scales


class BlockwiseWeight(BlockwiseStorage):
    _is_2D_scaled, dtype = True, torch.float32

    def __init__(self, rows):
        self.shape = (rows, 4)
        self._rowwise_data, self._rowwise_scale_inv = torch.randn(rows, 4), torch.rand(-(-rows // 128), 1)

    def dim(self):
        return 2

    def detach(self):
        return copy.copy(self)


@pytest.mark.parametrize(("rows", "largest_part"), [(64, 64), (1024, 128), (1100, 256)])
def test_a_blockwise_weight_is_dequantized_in_parts_only_by_code_that_it_knows(monkeypatch, rows, largest_part):
    weight, parts = BlockwiseWeight(rows), []

    def dequantize(part):
        parts.append(len(part._rowwise_data))
        return part.dequantize()

    module = SimpleNamespace(dequantize_fp8_tensor=dequantize)
    with load_fix._dequantizing_in_parts(module):
        module.dequantize_fp8_tensor(weight)
        assert parts.pop() == rows
        monkeypatch.setitem(load_fix._EXPECTED, load_fix._BANDS, [load_fix._fingerprint(BlockwiseStorage.dequantize)])
        assert torch.equal(module.dequantize_fp8_tensor(weight), weight.dequantize())
        assert (max(parts), sum(parts)) == (largest_part, rows)

        weight.detach = lambda: weight
        assert torch.equal(module.dequantize_fp8_tensor(weight), weight.dequantize())
        assert parts.pop() == len(weight._rowwise_data) == rows
    assert module.dequantize_fp8_tensor is dequantize


def concatenate(parts):
    return torch.cat(parts)


@functools.wraps(concatenate)
def decorated(parts):
    return -concatenate(parts)


@dataclass(frozen=True)
class Factory:
    merge_fn: object


@pytest.fixture
def merge(monkeypatch):
    """The repaired `apply_factory_merges` of a stand-in for Megatron, which joins halves with `concatenate`."""

    def merge_all(state, factories, key=None):
        return {name: factory.merge_fn(state[name]) for name, factory in factories.items()}

    megatron = SimpleNamespace(
        apply_factory_merges=merge_all,
        dict_list_map_outplace=lambda change, values: {name: change(value) for name, value in values.items()},
        is_float8tensor=lambda _: False,
    )
    for name in ("dist_checkpointing.dict_utils", "fp8_utils"):
        monkeypatch.setitem(sys.modules, f"megatron.core.{name}", megatron)
    monkeypatch.setitem(load_fix._EXPECTED, load_fix._HALVES, [load_fix._fingerprint(concatenate)])
    load_fix._join_halves_without_a_copy(megatron)
    return megatron.apply_factory_merges


@pytest.mark.parametrize(
    ("factory", "options", "is_known"),
    [
        (Factory(concatenate), {}, True),
        (Factory(torch.no_grad()(concatenate)), {}, True),
        (Factory(concatenate), {"key": ()}, False),
        (SimpleNamespace(merge_fn=concatenate), {}, False),
        (Factory(lambda parts: torch.cat(parts[::-1])), {}, False),
        (Factory(eval("lambda parts: parts[0]")), {}, False),
        (Factory(functools.partial(torch.cat, dim=1)), {}, False),
        (Factory(torch.cat), {}, False),
        (Factory(decorated), {}, False),
    ],
)
def test_a_merge_that_it_does_not_know_runs_unchanged(merge, factory, options, is_known):
    whole, merge_fn = torch.arange(12.0).view(4, 3), factory.merge_fn
    halves = list(whole.chunk(2))
    joined = merge({"fc1": halves}, {"fc1": factory}, **options)["fc1"]
    assert torch.equal(joined, merge_fn(halves))
    assert factory.merge_fn is merge_fn
    assert len(load_fix.left_out()) == (not is_known)
    assert joined.data_ptr() == whole.data_ptr() or not is_known


def test_a_method_runs_and_raises_as_before_when_a_repair_cannot_begin():
    class Optimizer:
        def reload_model_params(self):
            raise KeyError("its own")

    load_fix._fill_masters_in_parts(SimpleNamespace(DistributedOptimizer=Optimizer))
    with pytest.raises(KeyError, match="its own"):
        Optimizer().reload_model_params()
    assert "dequantize_fp8_tensor" in load_fix.left_out()[0]


def test_a_closed_log_stops_nothing(monkeypatch, tmp_path):
    with (tmp_path / "log").open("w") as log:
        monkeypatch.setattr(sys, "stderr", log)
    assert not load_fix._is_expected(load_fix._HALVES, "this", concatenate)
    assert load_fix._fingerprint(concatenate) in load_fix.left_out()[0]


def test_an_optimizer_that_it_does_not_know_keeps_its_own_methods(capsys):
    adam = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    for _ in range(2):
        with load_fix._keeping_its_state(adam):
            assert "load_state_dict" not in vars(adam)
    assert capsys.readouterr().err.count("left out (allocate Adam's state once): torch.optim.adam.Adam is not") == 1
