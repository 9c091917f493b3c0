"""For the tests of checkpoints: the flags that resume Megatron's stored ones, and a load without ranks."""

import torch

from reftrain.subjects.reference.start import find_resume
from reftrain.trainer.checkpoint import tensors as checkpoint
from reftrain.trainer.checkpoint.resume import tensor_shapes
from reftrain.trainer.parallel.buckets import Piece
from tests.helpers import DATA, job_of

STORED = DATA / "megatron-checkpoints"
NO_OUTPUT = ["--without", "save", "--without", "tensorboard-dir", "--device", "cpu"]


def flags_of(name, more="", load=None):
    ours = "--mock-data --vocab-size 59 --ranks 1 --tensor-model-parallel-size 1 --expert-model-parallel-size 1"
    ours += " --without moe-layer-freq --distributed-timeout-minutes 10"
    load = load or STORED / name / "checkpoint"
    return [STORED / name / "launch.sh", *NO_OUTPUT, *ours.split(), "--load", load, *more.split()]


def plan(name, more="", load=None):
    return find_resume(job_of(flags_of(name, more, load)).spec)


def load_whole(spec):
    resume, pieces = find_resume(spec), []
    for name, shape in tensor_shapes(spec.model).items():
        for prefix in [""] if name == "expert_bias" else ["master.", "exp_avg.", "exp_avg_sq."]:
            pieces.append(Piece(prefix + name, tuple(shape), (0,) * len(shape), torch.full(shape, torch.nan)))
    checkpoint.load(resume.folder, resume.chunks, pieces)
    return {piece.name: piece.values for piece in pieces}
