"""Sound files of each kind, which the readers' tests read and the fuzzer damages."""

import json

from tests.helpers import DATA

RESUMED = DATA / "megatron-0.14" / "resume-on"
LOG = (RESUMED / "stdout.log").read_text()
EVENTS = (RESUMED / "events.out.tfevents").read_bytes()
MXFP8 = ["--fp8-recipe", "mxfp8"]  # the recorded run used a recipe that only `explain` knows
YAML = """\
ENV_VARS:
  GPUS_PER_NODE: 2
  CUBLAS_WORKSPACE_CONFIG: :4096:8
  WIDTH: 96
BLOCKS: &blocks
  --swiglu: true
  --disable-bias-linear: true
  --untie-embeddings-and-output-weights: true
  --normalization: RMSNorm
  --position-embedding-type: rope
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --num-layers: 9
MODEL_ARGS:
  <<: *blocks
  --num-layers: 3  # replaces the merged value
  --hidden-size: ${WIDTH}
  --num_attention_heads: ${HEADS:-4}
  --seq-length: 64
  --micro-batch-size: 2
  --train-iters: 010
  --lr: 1e-3
  --lr-warmup-fraction: .1
  --split: 949,50,1
  --vocab-size: 255
  --qk-layernorm: false
  --profile-ranks: [0 1]
  --data-path: ${DATA_PATH}/text
TEST_TYPE: regular
"""


def golden(values):
    return json.dumps({"lm loss": {"start_step": 1, "end_step": 15, "step_interval": 5, "values": values}})
