"""The table of flags."""

from collections import Counter

import pytest

from reftrain.config import catalog
from reftrain.config.catalog import Tag
from reftrain.config.flags import Flags
from reftrain.subjects.megatron.logs.arguments import Arguments


def test_each_flag_stands_in_one_row():
    assert [name for name, count in Counter(name for name, _ in catalog._rows()).items() if count > 1] == []


def test_a_family_has_no_kind_and_a_default_is_of_its_flags_kind():
    assert not [name for name in catalog.KINDS if "*" in name]
    values = {name: Flags([], []).value(name) for name in catalog.KINDS}
    assert (values["clip-grad"], values["moe-router-topk"], values["num-layers"]) == (1.0, 2, None)


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("wandb-anything", Tag.MONITORING),
        ("log-params-norm", Tag.MONITORING | Tag.ALLOCATES),
        ("disable-tp-comm-bulk-wgrad", Tag.USER_BUFFERS | Tag.TUNING),
        ("a-forks-cuda-graph", Tag.CUDA_GRAPHS | Tag.UNBOUNDED),
        ("test-mode", Tag.NONE),
        ("a-forks-own", Tag.NONE),
    ],
)
def test_a_name_comes_before_a_glob(name, tags):
    assert catalog.row_of(name).tags == tags


def test_a_log_gives_the_flags_that_are_not_at_their_defaults():
    printed = {"kv_lora_rank": "512", "v_head_dim": "128", "attention_backend": "AttnBackend.fused"}
    printed |= {"cp_comm_type": "['p2p']", "exp_avg_dtype": "torch.float32", "layernorm_epsilon": "1e-05"}
    printed["moe_token_dispatcher_type"] = "allgather"  # no longer the default in 0.21
    given = ["--kv-lora-rank=512", "--attention-backend=fused", "--moe-token-dispatcher-type=allgather"]
    assert Arguments(printed).as_launch().flags == given
