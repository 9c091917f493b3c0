"""The jobs. None was run before it was chosen."""

from typing import NamedTuple


class Job(NamedTuple):
    release: str
    flags: str


_ALL = "--no-gradient-accumulation-fusion --no-create-attention-mask-in-dataloader"  # the first needs no Apex
_LLAMA = f"""{_ALL} --bf16 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 --use-distributed-optimizer"""
_GQA = "--group-query-attention --num-query-groups 4"
_MOE = "--moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.01 --moe-router-dtype fp32"
_OVERLAP = "--overlap-grad-reduce --overlap-param-gather"


def _sizes(ranks: int, layers: int, hidden: int, length: int, micro_batch: int, batch: int, vocabulary: int) -> str:
    return f"""--ranks {ranks} --num-layers {layers} --hidden-size {hidden} --num-attention-heads {hidden // 128}
        --seq-length {length} --micro-batch-size {micro_batch} --global-batch-size {batch} --vocab-size {vocabulary}"""


# They fit on one Hopper GPU together, and were chosen before they were traced.
JOBS = {
    "llama-bf16": Job("0.21", f"{_LLAMA} {_GQA} {_sizes(1, 6, 1536, 4096, 2, 8, 32000)} --ffn-hidden-size 4096"),
    "gpt2-fp16": Job("0.14", f"{_ALL} {_sizes(1, 12, 1024, 1024, 8, 16, 50257)} --fp16 --loss-scale 1024"),
    "delayed-tp": Job(
        "0.21",
        f"""{_LLAMA} {_sizes(2, 4, 2048, 2048, 2, 4, 16000)} --ffn-hidden-size 5632 --tensor-model-parallel-size 2
        --sequence-parallel --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 1024 --fp8-param-gather""",
    ),
    "tensorwise-pp": Job(
        "0.14",
        f"""{_LLAMA} {_GQA} {_sizes(2, 8, 1024, 4096, 1, 6, 32000)} --ffn-hidden-size 3584
        --pipeline-model-parallel-size 2 --fp8-format hybrid --fp8-recipe tensorwise""",
    ),
    "moe-blockwise-ep": Job(
        "0.21",
        f"""{_LLAMA} {_GQA} {_MOE} {_OVERLAP} {_sizes(2, 4, 1024, 4096, 1, 4, 32000)} --num-experts 16
        --moe-router-topk 4 --moe-ffn-hidden-size 1024 --moe-shared-expert-intermediate-size 1024
        --expert-model-parallel-size 2 --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather""",
    ),
    "mla-mtp-moe": Job(
        "0.21",
        f"""{_LLAMA} {_MOE} {_sizes(1, 3, 1024, 4096, 2, 4, 32000)} --multi-latent-attention --q-lora-rank 512
        --kv-lora-rank 256 --qk-layernorm --no-rope-fusion --mtp-num-layers 1 --num-experts 8 --moe-router-topk 2
        --moe-ffn-hidden-size 1024 --moe-permute-fusion --cross-entropy-loss-fusion""",
    ),
    "precision-aware-recompute": Job(
        "0.21",
        f"""{_LLAMA} {_OVERLAP} {_sizes(2, 10, 1024, 8192, 1, 4, 32000)} --ffn-hidden-size 4096
        --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""",
    ),
    "moe-blockwise-finetune": Job(
        "0.14",
        f"""{_LLAMA} {_GQA} {_MOE} {_sizes(1, 4, 1024, 2048, 4, 8, 16000)} --num-experts 8 --moe-router-topk 2
        --moe-ffn-hidden-size 2048 --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather --load x --finetune""",
    ),
}

_DENSE = f"{_LLAMA} {_GQA} --ffn-hidden-size 8192"
_EXPERTS = f"{_LLAMA} {_GQA} {_MOE} --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 4096"
_GPT2 = f"{_ALL} --bf16"
_BLOCKWISE = "--fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather"
_RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def _alone(layers: int, hidden: int, micro_batch: int, vocabulary: int) -> str:
    return _sizes(1, layers, hidden, 4096, micro_batch, 3 * micro_batch, vocabulary)


# For the verdicts, on 0.21. Traces chose their layers, to put them near an H100's limit. A name that ends in
# "expandable" runs with expandable segments.
NEAR_THE_LIMIT = {
    "dense-under": f"{_DENSE} {_alone(27, 3072, 2, 64000)}",
    "dense-over": f"{_DENSE} {_alone(28, 3072, 2, 64000)}",
    "logits-over": f"{_DENSE} {_alone(10, 3072, 4, 200000)}",
    "logits-expandable": f"{_DENSE} {_alone(10, 3072, 4, 200000)}",
    "fp8-over": f"{_DENSE} {_BLOCKWISE} {_alone(30, 3072, 2, 64000)}",
    "moe-under": f"{_EXPERTS} {_alone(15, 2048, 2, 64000)}",
    "moe-over": f"{_EXPERTS} {_alone(17, 2048, 2, 64000)}",
    "moe-fp8-under": f"{_EXPERTS} {_BLOCKWISE} {_alone(15, 2048, 2, 64000)}",
    "gpt2": f"{_GPT2} {_alone(16, 2048, 4, 50257)}",
    "recomputed": f"{_DENSE} {_RECOMPUTED} {_alone(20, 3072, 2, 64000)}",
    "moe": f"{_EXPERTS} {_alone(8, 2048, 2, 64000)}",
    "moe-expandable": f"{_EXPERTS} {_alone(10, 2048, 2, 64000)}",
}
# Six fit on an H100 together.
IN_A_BUDGET = {
    "small-dense": f"{_DENSE} {_alone(3, 1024, 2, 32000)}",
    "small-expandable": f"{_DENSE} {_alone(3, 1024, 2, 32000)}",
    "small-fp8": f"{_DENSE} {_BLOCKWISE} {_alone(4, 1024, 2, 32000)}",
    "small-gpt2": f"{_GPT2} {_alone(6, 1024, 2, 50257)}",
    "small-recomputed": f"{_DENSE} {_RECOMPUTED} {_alone(6, 1024, 2, 32000)}",
    "small-moe": f"{_EXPERTS} {_alone(2, 1024, 1, 32000)}",
}
