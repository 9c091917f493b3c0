"""The bugs of docs/verdicts.md that give wrong values or crash, by the releases and flags that meet them."""

from collections.abc import Callable, Container
from typing import NamedTuple

from reftrain.config.flags import Flags
from reftrain.subjects.megatron.releases.known import series


class _Bug(NamedTuple):
    number: int
    minors: range  # of the releases 0.N
    gathered: Container[str] | None  # the recipes with whose gather it shows, or None if it needs no gather
    is_met: Callable[[Flags], bool]
    effect: str


def _overlaps(flags: Flags) -> bool:
    return flags.has("overlap-param-gather")


def _evaluates(flags: Flags) -> bool:
    return "eval-iters" in flags.doubts() or flags.get("eval-iters") != 0


def _has_two_optimizers(flags: Flags) -> bool:
    return flags.parallel_size("expert-model") > 1


def _reloads_masters(flags: Flags) -> bool:
    return (flags.has("load") or flags.has("pretrained-checkpoint")) and flags.has("load-main-params-from-ckpt")


def _splits_latent_attention_alone(flags: Flags) -> bool:
    is_split = flags.parallel_size("tensor-model") > 1 and not flags.has("sequence-parallel")
    return flags.has("multi-latent-attention") and is_split


def _reduces_twice(flags: Flags) -> bool:
    is_aligned = flags.has("overlap-grad-reduce") and not flags.has("no-align-grad-reduce")
    has_aligned_stages = is_aligned and flags.parallel_size("pipeline-model") > 1
    return has_aligned_stages and flags.get("num-distributed-optimizer-instances", 1) > 1


def _has_experts_in_the_dense_buffer(flags: Flags) -> bool:
    is_split_otherwise = flags.parallel_size("expert-tensor") != flags.parallel_size("tensor-model")
    return flags.has("num-experts") and flags.parallel_size("expert-model") == 1 and is_split_otherwise


def _has_a_spare_output_weight(flags: Flags) -> bool:
    is_tied = not flags.has("untie-embeddings-and-output-weights")
    return is_tied and bool(flags.get("mtp-num-layers")) and flags.parallel_size("pipeline-model") > 1


_MXFP8 = ("mxfp8",)
_MASTERS = "the masters are built from FP8 weights, in spite of --load-main-params-from-ckpt"
_NO_LOAD = "with delayed scaling, gather and grouped experts, a checkpoint does not load"
_BUGS = (
    _Bug(
        1,
        range(14, 18),
        _MXFP8,
        lambda flags: _has_two_optimizers(flags) and not _overlaps(flags),
        "MXFP8 gather without --overlap-param-gather sets the dense weights to zero",
    ),
    _Bug(
        2,
        range(14, 17),
        _MXFP8,
        lambda flags: True,
        "MXFP8 gather scrambles the weights if any parameter's size is not a multiple of 64",
    ),
    _Bug(
        3,
        range(14, 16),
        _MXFP8,
        _overlaps,
        "the first step with MXFP8 gather and overlap adds its gradients to weights",
    ),
    _Bug(
        4,
        range(14, 19),
        _MXFP8,
        lambda flags: _overlaps(flags) and flags.has("save"),
        "a save with MXFP8 gather and overlap corrupts the next step",
    ),
    _Bug(
        4,
        range(14, 19),
        _MXFP8,
        lambda flags: _overlaps(flags) and flags.has("check-weight-hash-across-dp-replicas-interval"),
        "a check of the weights' hashes with MXFP8 gather and overlap corrupts the next step",
    ),
    _Bug(
        5,
        range(14, 19),
        _MXFP8,
        lambda flags: _overlaps(flags) and _evaluates(flags),
        "an evaluation with MXFP8 gather and overlap corrupts the next step",
    ),
    _Bug(6, range(14, 18), _MXFP8, lambda flags: _reloads_masters(flags) and _has_two_optimizers(flags), _MASTERS),
    _Bug(
        6,
        range(19, 20),
        _MXFP8,
        lambda flags: _reloads_masters(flags) and not flags.has("no-stream-ckpt-dequant"),
        _MASTERS,
    ),
    _Bug(
        7,
        range(14, 20),
        None,
        lambda flags: flags.has("moe-router-enable-expert-bias") and flags.has("bf16"),
        "the router counts tokens in bf16, which rounds the counts that move the expert bias",
    ),
    _Bug(
        13,
        range(14, 22),
        None,
        _splits_latent_attention_alone,
        "latent attention with tensor parallelism gets wrong gradients without --sequence-parallel",
    ),
    _Bug(
        14,
        range(14, 22),
        None,
        lambda flags: "mlp" in flags.words_of("recompute-modules") and not flags.has("disable-bias-linear"),
        "recomputing a dense MLP that has biases crashes",
    ),
    _Bug(
        15,
        range(16, 22),
        None,
        _reduces_twice,
        "with several optimizer instances and overlap, later pipeline stages reduce their gradients twice",
    ),
    _Bug(
        16,
        range(14, 21),
        None,
        lambda flags: bool(flags.get("mtp-num-layers")) and flags.parallel_size("context") > 1,
        "context parallelism changes the gradients of MTP's loss",
    ),
    _Bug(
        16,
        range(14, 19),
        None,
        lambda flags: bool(flags.get("mtp-num-layers")) and flags.has("calculate-per-token-loss"),
        "a per-token loss changes the gradients of MTP's loss",
    ),
    _Bug(
        17,
        range(15, 20),
        None,
        lambda flags: all(map(flags.has, ("save", "dist-ckpt-optim-fully-reshardable", "overlap-grad-reduce"))),
        "a fully reshardable save scrambles the optimizer's state behind a bucket that ends in padding",
    ),
    _Bug(
        19,
        range(14, 19),
        None,
        _has_experts_in_the_dense_buffer,
        "experts get wrong gradients if their tensor-parallel size is not the model's, without expert parallelism",
    ),
    _Bug(
        20, range(16, 22), None, _has_a_spare_output_weight, "tied embeddings with MTP and a pipeline cannot be saved"
    ),
    _Bug(
        21,
        range(16, 18),
        ("blockwise", "tensorwise", "delayed"),
        lambda flags: _overlaps(flags) and (flags.has("save") or _evaluates(flags)),
        "with gather and overlap, the backward pass after a save or an evaluation reads old weights",
    ),
    _Bug(
        23,
        range(14, 21),
        ("delayed",),
        lambda flags: flags.has("num-experts") and flags.has("moe-grouped-gemm"),
        _NO_LOAD,
    ),
    _Bug(
        23,
        range(21, 22),
        ("delayed",),
        lambda flags: flags.has("num-experts") and not flags.has("no-moe-grouped-gemm"),
        _NO_LOAD,
    ),
)


def warnings_for(flags: Flags, version: str, *, gathered: str | None) -> list[str]:
    """`gathered` is the recipe, if the job gathers."""
    major, minor = series(version)
    return [
        f"In stock Megatron {major}.{minor}, {bug.effect} (bug {bug.number} in docs/verdicts.md)."
        for bug in _BUGS
        if major == 0
        and minor in bug.minors
        and (bug.gathered is None or gathered in bug.gathered)
        and bug.is_met(flags)
    ]
