#!/bin/bash
# The built-in job for Megatron: the GB200 model's features, small enough for a CPU, and sized to give bugs room.
# The suite adds the data, the batch size and the flags under test. On real GPUs it makes the model wider.

export CUDA_DEVICE_MAX_CONNECTIONS=1

MODEL=(
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --group-query-attention --num-query-groups 2
    --kv-channels 32  # an awkward size: Megatron starts each parameter on a multiple of 64, so QK norms leave gaps
    --qk-layernorm --position-embedding-type rope --swiglu --normalization RMSNorm --norm-epsilon 1e-6
    --untie-embeddings-and-output-weights --disable-bias-linear --attention-dropout 0 --hidden-dropout 0
    --transformer-impl transformer_engine --no-masked-softmax-fusion
)
MOE=(
    --num-experts 4 --moe-ffn-hidden-size 64 --expert-model-parallel-size 2 --moe-grouped-gemm
    --moe-token-dispatcher-type alltoall --moe-permute-fusion --moe-router-padding-for-fp8
    --moe-router-topk 2 --moe-router-num-groups 2 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-2
)
TRAINING=(
    --seq-length 64 --max-position-embeddings 512 --micro-batch-size 1 --train-iters 100 --deterministic-mode
    --lr 1e-3 --min-lr 1e-4 --lr-warmup-init 5e-4 --lr-warmup-iters 2 --lr-decay-style cosine
    --adam-beta2 0.95 --weight-decay 0.1
    --clip-grad 1.0  # it bites in every step
    --bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --use-distributed-optimizer --ckpt-format torch_dist
    --ddp-bucket-size 15000  # several buckets of each kind
)
DATA=(
    --tokenizer-type NullTokenizer --vocab-size 255 --split 3,1,0 --eval-iters 1
    --no-create-attention-mask-in-dataloader --num-workers 0
)

torchrun --nproc_per_node 2 pretrain_gpt.py "${MODEL[@]}" "${MOE[@]}" "${TRAINING[@]}" "${DATA[@]}" ${REFTRAIN_SEED:+--seed "$REFTRAIN_SEED"}
