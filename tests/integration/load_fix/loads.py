"""The ways to save and load that the fix is tried on."""

from collections.abc import Iterator
from dataclasses import dataclass

from reftrain.subjects.megatron.releases.known import release_of, series

_TENSOR_AND_PIPELINE = """--ranks 4 --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2
    --expert-tensor-parallel-size 1"""


@dataclass(frozen=True)
class Load:
    name: str
    saver: str = "default"  # loads with the same saver share its checkpoint
    flags: str = ""  # of both the saver and the loader
    loader_flags: str = ""


def loads_of(version: str) -> Iterator[Load]:
    portable = " ".join(release_of(version).portable_checkpoints)
    yield Load("resume")
    yield Load("finetune", loader_flags="--finetune")
    yield Load("no-load-optim", loader_flags="--no-load-optim")
    yield Load("main-params", loader_flags="--no-load-optim --load-main-params-from-ckpt")
    yield Load("parallel-load", loader_flags="--ckpt-fully-parallel-load")
    yield Load("tp-and-pp", "tp-and-pp", _TENSOR_AND_PIPELINE)
    yield Load("another-layout", "reshardable" if portable else "default", portable, _TENSOR_AND_PIPELINE)
    if portable:
        yield Load("reshardable", "reshardable", portable)
    if series(version) == (0, 14):
        yield Load("gathered", "gathered", "--no-ckpt-fully-parallel-save")
    yield Load("torch-format", "torch-format", "--ckpt-format torch")
    for dtype in ("bf16", "fp16"):
        flags = f"--use-precision-aware-optimizer --exp-avg-dtype {dtype} --exp-avg-sq-dtype {dtype}"
        yield Load(f"{dtype}-moments", f"{dtype}-moments", flags)
