#!/bin/bash
# Two replicas of two stages. The output layer's weight gradient is deferred, and reductions overlap.
torchrun --nproc_per_node 4 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --num-attention-heads 16 \
  --seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 16 \
  --bf16 --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather --use-distributed-optimizer \
  --position-embedding-type rope --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 \
  --tokenizer-type NullTokenizer --vocab-size 50257 --mock-data --eval-iters 10 --eval-interval 100 \
  --train-iters 1000 --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine \
  --pipeline-model-parallel-size 2 --defer-embedding-wgrad-compute --overlap-grad-reduce
