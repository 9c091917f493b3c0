import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from reftrain.config.resolve import resolve, trainer_flags
from reftrain.subjects.megatron.job.launch import read_launch
from reftrain.subjects.reference.job import read_job
from reftrain.subjects.scenarios import SCENARIO
from reftrain.trainer.kernels.base import Backend
from reftrain.trainer.model.gpt import GPT
from reftrain.trainer.model.layers import PlainLinear
from reftrain.trainer.model.parameters import parameters
from reftrain.trainer.parallel.dispatch import ExpertDispatcher
from reftrain.trainer.parallel.group import Group

DATA = Path(__file__).with_name("data")
SHARED = Path(__file__).parents[2] / "shared"
ALONE = Group(None, rank=0, size=1)


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs the reference material {name}, which is not part of the project")
    return SHARED / name


def make_folder(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def job_of(flags, environment=None):
    return read_job(flags.split() if isinstance(flags, str) else list(map(str, flags)), environment or {})


def scenario_spec(flags=""):
    """Of any size: it does not start ranks, so their limit does not apply."""
    given = trainer_flags(read_launch(SCENARIO, {}).flags, ["--mock-data", *flags.split()])
    return resolve(given, given.get("ranks", 1))


def reftrain(*arguments, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "reftrain", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@dataclass
class LocalWeight:
    tensor: torch.Tensor
    main_grad: torch.Tensor
    has_grad: bool = False

    def values(self):
        return self.tensor

    def grad_done(self):
        self.has_grad = True


def local_model(spec, expert_bias=None, pad_sent=1, pad_grouped=1):
    """An fp32 model in this process, with random gains and weights large enough to matter."""
    random, weights = torch.Generator().manual_seed(0), {}
    for parameter in parameters(spec):
        values = torch.randn(parameter.rows, parameter.width, generator=random) * 0.15 + parameter.is_vector
        weights[parameter.name] = LocalWeight(values, torch.zeros_like(values))
    count = spec.moe.experts if spec.moe else 0
    dispatcher = ExpertDispatcher(Backend(), ALONE, count, pad_sent, pad_grouped)
    return GPT(spec, weights, expert_bias, Backend(), PlainLinear(Backend()), dispatcher)
