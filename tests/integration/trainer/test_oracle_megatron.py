"""The router, the schedule and the dataset against megatron-core."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from reftrain.trainer.data.corpus import builtin_corpus, open_corpus, write_corpus
from reftrain.trainer.data.samples import Samples, split_corpus
from reftrain.trainer.kernels.plain import pad_routing
from reftrain.trainer.model import router
from reftrain.trainer.optimizer import learning_rate
from tests.helpers import job_of, scenario_spec

with warnings.catch_warnings(action="ignore"):  # of the GPU libraries that it misses
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer.moe import moe_utils

GB200_ROUTER = replace(scenario_spec().model.moe, experts=64, topk=8, groups=8, group_topk=4)
UNGROUPED = {"groups": 1, "group_topk": 1}
ROUTERS = {
    "gb200": {},
    "sigmoid-unbiased": {"bias_rate": None, **UNGROUPED},
    "sigmoid-top1": {"topk": 1, **UNGROUPED},
    "softmax": {"score": "softmax", "bias_rate": None, **UNGROUPED},
    "softmax-grouped": {"score": "softmax", "bias_rate": None},
    "pre-softmax": {"score": "softmax", "bias_rate": None, "pre_softmax": True},
}


def random_logits():
    return torch.randn(96, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()


def assert_same_value_and_gradient(ours, theirs, logits):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-7)
    upstream = torch.rand(ours.shape, generator=torch.Generator().manual_seed(2))
    grads = [torch.autograd.grad(value, logits, upstream)[0] for value in (ours, theirs)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5 * grads[1].abs().max().item())


@pytest.mark.parametrize("name", ROUTERS)
def test_routing(name):
    moe, logits = replace(GB200_ROUTER, **ROUTERS[name]), random_logits()
    bias = moe.bias_rate and torch.randn(64, generator=torch.Generator().manual_seed(1)) * 0.1
    groups = (moe.groups, moe.group_topk) if moe.groups > 1 else (None, None)
    their_weights, their_map = moe_utils.topk_routing_with_score_function(
        logits, moe.topk, moe.pre_softmax, *groups, moe.scaling, moe.score, bias
    )
    experts, weights = router.route(logits, bias, moe)
    assert torch.equal(router.routing_map(experts, 64), their_map)
    assert_same_value_and_gradient(torch.zeros_like(logits).scatter(1, experts, weights), their_weights, logits)


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
@pytest.mark.parametrize("balance", ["aux_loss", "seq_aux_loss"])
def test_balance_loss(score, balance):
    logits, losses = random_logits(), []
    for part in logits.chunk(3 if balance == "seq_aux_loss" else 1):
        routed, scores = moe_utils.compute_routing_scores_for_aux_loss(part, 8, score)
        losses.append(moe_utils.switch_load_balancing_loss_func(scores, routed.sum(0), len(part), 8, 64, 1.0))
    ours = router.balance_losses(logits[None], 3, replace(GB200_ROUTER, score=score, balance=balance))[0]
    assert_same_value_and_gradient(ours, torch.stack(losses).mean(), logits)


def test_router_padding():
    routed = router.routing_map(router.route(random_logits(), None, GB200_ROUTER)[0], 64)
    routed[:, 5] = False
    assert torch.equal(pad_routing(routed.T, 32).T, moe_utils.pad_routing_map(routed.clone(), 32))


def test_expert_bias_update(monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)
    monkeypatch.setattr(moe_utils.parallel_state, "get_tensor_and_data_parallel_group", lambda **_: None)
    counts, bias = torch.tensor([[5, 0, 10, 5], [1, 2, 3, 7]]), torch.rand(2, 4)
    theirs = moe_utils.get_updated_expert_bias(counts.float(), bias, 1e-3)
    router.update_bias(bias, counts, 1e-3)
    assert torch.equal(bias, theirs)


@pytest.mark.parametrize("style", ["constant", "linear", "cosine", "inverse-square-root"])
@pytest.mark.parametrize(
    ("flags", "warmup", "decay"),
    [
        ("--train-samples 400 --lr-warmup-samples 30 --lr-decay-samples 333", 30, 333),
        ("--train-iters 50 --lr-warmup-iters 5 --lr-decay-iters 40", 40, 320),
        ("--train-iters 50 --lr-warmup-fraction 0.11", 44.0, 400),
        ("--train-iters 50", 0, 400),
    ],
)
def test_schedule(style, flags, warmup, decay):
    rates = f"--lr 3e-3 --min-lr 2e-4 --lr-warmup-init 1e-4 --lr-decay-style {style} --global-batch-size 8"
    schedule, group = job_of(f"{rates} {flags}").spec.schedule, {}
    optimizer = SimpleNamespace(param_groups=[group])
    theirs = OptimizerParamScheduler(optimizer, 1e-4, 3e-3, 2e-4, warmup, decay, style, 0, 0, 1, "constant")
    for samples in range(0, 408, 8):
        assert learning_rate(schedule, samples) == pytest.approx(group["lr"], rel=1e-12)
        theirs.step(8)


def documents(vocabulary):
    corpus = builtin_corpus(vocabulary, mean_length=20, seed=3, documents=200)
    return [corpus.document(index) for index in range(200)]


@pytest.mark.parametrize(("vocabulary", "dtype"), [(256, np.uint16), (100_000, np.int32)])
def test_token_files_are_byte_equal(tmp_path, vocabulary, dtype):
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for document in documents(vocabulary):
        builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    write_corpus(str(tmp_path / "ours"), documents(vocabulary), vocabulary)
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()
    assert open_corpus(str(tmp_path / "theirs")).document(199).tolist() == documents(vocabulary)[199].tolist()


# An epoch of the training part is about 215 samples: part of one, a last one shuffled apart, and not.
@pytest.mark.parametrize("samples", [100, 250, 420, 1000])
@pytest.mark.parametrize("seed", [1234, 7])
def test_sample_order(tmp_path, samples, seed):
    prefix = str(tmp_path / "corpus")
    write_corpus(prefix, documents(256), 256)
    flags = f"--data-path {prefix} --split 85,11,4 --seq-length 16 --train-samples {samples} --seed {seed}"
    parts = split_corpus(job_of(f"{flags} --eval-interval 10 --eval-iters 3").spec)
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=16,
        blend=([prefix], None),
        split="85,11,4",
        path_to_cache=str(tmp_path / "cache"),
        tokenizer=SimpleNamespace(eod=255, unique_identifiers={}, vocab_size=256),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    sizes = [samples, (samples // 2 // 10 + 1) * 3 * 2, 3 * 2]
    assert [part.wanted for part in parts.values()] == sizes
    datasets = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    for part, dataset in zip(parts.values(), datasets, strict=True):
        for index, ours in enumerate(Samples(part, seed, 256).batch(0, part.wanted).tolist()):
            assert (ours[:-1], ours[1:]) == (dataset[index]["tokens"].tolist(), dataset[index]["labels"].tolist())
