"""Logits, gradients and updates against transformers' Glm4MoeForCausalLM, which has the same architecture."""

import pytest
import torch
from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

from reftrain.trainer.data.samples import Samples, split_corpus
from reftrain.trainer.model import layers
from reftrain.trainer.model.parameters import parameters
from tests.first_step import FirstStep, read_first_step
from tests.helpers import local_model, relative_error, scenario_spec

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")


def renamed(spec, ours):
    """Our tensors under transformers' names, and in its layout."""
    theirs = {"model.embed_tokens.weight": ours["embedding"], "lm_head.weight": ours["head"]}
    theirs["model.norm.weight"] = ours["final_norm"]
    same = {"attention.norm": "input_layernorm.weight", "mlp.norm": "post_attention_layernorm.weight"}
    same |= {"attention.projection": "self_attn.o_proj.weight", "mlp.router": "mlp.gate.weight"}
    same |= {f"attention.{x}_norm": f"self_attn.{x}_norm.weight" for x in "qk"}
    if spec.moe:
        same |= {"mlp.fc1": "mlp.experts.gate_up_proj", "mlp.fc2": "mlp.experts.down_proj"}
    for index in range(spec.layers):
        layer = {name.split(".", 2)[2]: value for name, value in ours.items() if name.startswith(f"layers.{index}.")}
        found = {same[name]: value for name, value in layer.items() if name in same}
        by_group = layer["attention.qkv"].view(spec.kv_groups, -1, spec.head_dim, spec.hidden)
        for x, part in zip("qkv", by_group.split([spec.heads // spec.kv_groups, 1, 1], 1), strict=True):
            found[f"self_attn.{x}_proj.weight"] = part.reshape(-1, spec.hidden)
        if not spec.moe:
            found["mlp.gate_proj.weight"], found["mlp.up_proj.weight"] = layer["mlp.fc1"].chunk(2)
            found["mlp.down_proj.weight"] = layer["mlp.fc2"]
        theirs |= {f"model.layers.{index}.{name}": value for name, value in found.items()}
    return theirs


def glm(spec, weights, bias=None):
    moe = spec.moe
    routing = {"first_k_dense_replace": spec.layers}
    if moe:
        routing = {"first_k_dense_replace": 0, "n_routed_experts": moe.experts, "num_experts_per_tok": moe.topk}
        routing |= {"n_group": moe.groups, "topk_group": moe.group_topk, "routed_scaling_factor": moe.scaling}
    rope = {
        "rope_type": "default",
        "rope_theta": spec.rope_base,
        "partial_rotary_factor": spec.rope_dim / spec.head_dim,
    }
    config = Glm4MoeConfig(
        vocab_size=spec.vocab,
        hidden_size=spec.hidden,
        intermediate_size=spec.ffn,
        moe_intermediate_size=spec.ffn,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_groups,
        head_dim=spec.head_dim,
        rms_norm_eps=spec.norm_eps,
        use_qk_norm=spec.qk_norm,
        rope_parameters=rope,
        n_shared_experts=0,
        attn_implementation="eager",
        experts_implementation="eager",
        **routing,
    )
    model = Glm4MoeForCausalLM(config)
    state = renamed(spec, weights)
    assert {name for name, value in model.named_parameters() if value.numel()} == state.keys()
    model.load_state_dict(state, strict=False)
    for layer, values in zip(model.model.layers, [] if bias is None else bias, strict=False):
        layer.mlp.gate.e_score_correction_bias.copy_(values)
    return model


def glm_backward(model, batch):
    logits = model(batch[:, :-1]).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
    loss.backward()
    return logits, loss


def assert_gradients_match(spec, ours, model):
    errors = {name: relative_error(grad, model.get_parameter(name).grad) for name, grad in renamed(spec, ours).items()}
    assert not {name: error for name, error in errors.items() if not error <= 1e-5}


# GLM scores a group by its best two experts, and Megatron by its best topk // group_topk.
GLM_ROUTING = """--num-experts 16 --moe-router-topk 4 --moe-router-num-groups 4 --moe-router-group-topk 2
    --moe-router-load-balancing-type none"""


@pytest.mark.parametrize(
    ("flags", "padding"),
    [("", (1, 1)), ("", (32, 32)), ("", (1, 32)), ("--rotary-percent 0.5", (1, 1)), ("--without num-experts", (1, 1))],
    ids=["moe", "router-padding", "expert-padding", "partial-rope", "dense"],
)
def test_logits_and_gradients(flags, padding, monkeypatch):
    spec, random = scenario_spec(f"{GLM_ROUTING} {flags}").model, torch.Generator().manual_seed(1)
    bias = torch.randn(spec.layers, 16, generator=random) * 0.2 if spec.moe else None
    ours, batch = local_model(spec, bias, *padding), torch.randint(256, (2, 33), generator=random)
    shapes = {parameter.name: parameter.shape for parameter in parameters(spec)}
    theirs = glm(spec, {name: weight.tensor.view(shapes[name]) for name, weight in ours.weights.items()}, bias)

    hidden, labels = ours(batch[:, :-1]).hidden, batch[:, 1:].flatten()
    logits, loss = glm_backward(theirs, batch)
    assert relative_error(hidden @ ours.weights["head"].tensor.T, logits) < 1e-5
    monkeypatch.setattr(layers, "_LOGITS_AT_ONCE", logits.numel() // 3 + 1)  # three uneven pieces
    our_loss, d_hidden = ours.head.loss_and_grad(hidden, labels, 1.0)
    assert our_loss == ours.head.loss(hidden, labels) == pytest.approx(loss.item(), rel=1e-6)
    hidden.backward(d_hidden)
    grads = {name: weight.main_grad.view(shapes[name]) for name, weight in ours.weights.items()}
    assert_gradients_match(spec, grads, theirs)


def test_whole_step_on_four_ranks_against_transformers_and_torch_adamw(matrix):
    flags = f"{GLM_ROUTING} --mock-data --global-batch-size 16 --exit-interval 1"
    record = matrix.run("against-transformers", "--without", "data-path", *flags.split(), observer=FirstStep)
    step, spec = read_first_step(matrix.root / "against-transformers"), scenario_spec(flags)
    batch = torch.tensor(Samples(split_corpus(spec)["train"], spec.seed, 256).batch(0, 16))
    theirs = glm(spec.model, step["before"])
    assert record.steps[0].lm_loss == pytest.approx(glm_backward(theirs, batch)[1].item(), rel=1e-6)
    assert_gradients_match(spec.model, step["grad"], theirs)

    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
    assert record.steps[0].grad_norm == pytest.approx(norm.item(), rel=1e-5)
    groups = [{"params": [one], "weight_decay": 0.1 * (one.dim() > 1)} for one in theirs.parameters()]
    torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95)).step()
    before = renamed(spec.model, step["before"])
    for name, after in renamed(spec.model, step["after"]).items():
        assert relative_error(after - before[name], theirs.get_parameter(name) - before[name]) < 1e-3, name
