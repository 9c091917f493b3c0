#!/bin/bash
# A model like DeepSeek-V3, for Equivalent: latent attention, a first dense layer, a shared expert and MTP.

MODEL=(
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 128 --swiglu --normalization RMSNorm
    --multi-latent-attention --q-lora-rank 32 --kv-lora-rank 32 --qk-head-dim 32 --qk-pos-emb-head-dim 32
    --v-head-dim 32 --qk-layernorm --position-embedding-type rope --mtp-num-layers 1
    --untie-embeddings-and-output-weights --disable-bias-linear --attention-dropout 0 --hidden-dropout 0
)
MOE=(
    --num-experts 4 --moe-layer-freq "[0,1]" --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 64
    --moe-router-topk 2 --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-router-topk-scaling-factor 2.5 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-2
)
TRAINING=(
    --seq-length 64 --max-position-embeddings 512 --micro-batch-size 1 --lr 1e-3 --weight-decay 0.1 --clip-grad 1.0
    --ddp-bucket-size 15000 --ckpt-format torch_dist
    --tokenizer-type NullTokenizer --vocab-size 255 --split 3,1,0 --no-create-attention-mask-in-dataloader --num-workers 0
)

torchrun pretrain_gpt.py "${MODEL[@]}" "${MOE[@]}" "${TRAINING[@]}" ${REFTRAIN_SEED:+--seed "$REFTRAIN_SEED"}
