#!/bin/bash
# DeepSeek-V3's published sizes on 1,024 GPUs, with blockwise FP8. The benchmarks read it, and never run it.
torchrun --nnodes 128 --nproc_per_node 8 pretrain_gpt.py \
  --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 --kv-channels 128 \
  --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 \
  --v-head-dim 128 --qk-layernorm --position-embedding-type rope --rotary-scaling-factor 40 \
  --swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights \
  --attention-dropout 0 --hidden-dropout 0 --mtp-num-layers 1 \
  --num-experts 256 --moe-layer-freq '([0]*3+[1]*58)' --moe-ffn-hidden-size 2048 \
  --moe-shared-expert-intermediate-size 2048 --moe-router-topk 8 --moe-router-num-groups 8 --moe-router-group-topk 4 \
  --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5 \
  --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4 --moe-router-dtype fp32 \
  --moe-grouped-gemm --moe-permute-fusion --moe-router-fusion --moe-token-dispatcher-type flex --moe-enable-deepep \
  --tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 64 --expert-tensor-parallel-size 1 \
  --pipeline-model-parallel-size 8 --pipeline-model-parallel-layout 'Et|(tt|)*30mL' \
  --recompute-granularity selective --recompute-modules mla_up_proj mlp \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 \
  --bf16 --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather --moe-router-padding-for-fp8 \
  --cross-entropy-loss-fusion --no-create-attention-mask-in-dataloader \
  --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1 --global-batch-size 8192 \
  --train-iters 440000 --lr 2.2e-4 --min-lr 2.2e-5 \
  --vocab-size 129280 --make-vocab-size-divisible-by 3232 --save checkpoints --load checkpoints
