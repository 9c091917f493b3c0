#!/bin/bash
# A classic GPT, for Equivalent.
# Megatron's defaults give it tied embeddings, learned positions, biases, LayerNorm and GELU.

MODEL=(--num-layers 2 --hidden-size 64 --num-attention-heads 4 --attention-dropout 0.1 --hidden-dropout 0.1)
TRAINING=(
    --seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 --lr 1e-3 --weight-decay 0.1 --clip-grad 1.0
    --ddp-bucket-size 15000 --ckpt-format torch_dist
    --tokenizer-type NullTokenizer --vocab-size 255 --split 3,1,0 --no-create-attention-mask-in-dataloader --num-workers 0
)

torchrun pretrain_gpt.py "${MODEL[@]}" "${TRAINING[@]}" ${REFTRAIN_SEED:+--seed "$REFTRAIN_SEED"}
