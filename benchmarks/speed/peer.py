"""transformers' Glm4MoeForCausalLM, which has the same architecture: bf16, fp32 masters and fused AdamW."""

from typing import Any

import torch

from benchmarks.speed.clock import Clock
from reftrain.config.spec import ModelSpec, Spec


def _model(spec: ModelSpec) -> Any:
    from transformers import AutoModelForCausalLM, Glm4MoeConfig

    assert spec.moe
    config = Glm4MoeConfig(
        vocab_size=spec.vocab,
        hidden_size=spec.hidden,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_groups,
        head_dim=spec.head_dim,
        use_qk_norm=spec.qk_norm,
        rms_norm_eps=spec.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": spec.rope_base, "partial_rotary_factor": 1.0},
        first_k_dense_replace=0,
        n_shared_experts=0,
        n_routed_experts=spec.moe.experts,
        num_experts_per_tok=spec.moe.topk,
        moe_intermediate_size=spec.ffn,
        routed_scaling_factor=spec.moe.scaling,
        use_cache=False,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa", experts_implementation="grouped_mm"
        )


def measure(spec: Spec, steps: int, rendezvous: str) -> dict[str, Any]:
    model, clock, settings = _model(spec.model).train(), Clock(steps), spec.optimizer
    weights = [weight for weight in model.parameters() if weight.numel()]
    masters = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    betas, decay = (settings.beta1, settings.beta2), settings.weight_decay
    optimizer = torch.optim.AdamW(masters, spec.schedule.warmup_init, betas, weight_decay=decay, fused=True)
    for _ in range(spec.exit_interval or 0):
        clock.step_started()
        batch = torch.randint(spec.data.tokens, (spec.data.micro_batch, spec.data.seq_length), device="cuda")
        loss = model(batch, labels=batch).loss
        loss.backward()
        with torch.no_grad():
            torch._foreach_copy_([master.grad for master in masters], [weight.grad for weight in weights])
            model.zero_grad()
            torch.nn.utils.clip_grad_norm_(masters, settings.clip)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        clock.step_ended()
    return clock.result(loss.item())
