"""The models and the settings that Equivalent tries on Megatron, and the settings that a user's script has."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from reftrain.checks.variants import Setting
from reftrain.config.catalog import HYBRID_PATTERNS
from reftrain.config.flags import Flags, without

# Megatron fuses these unless it is told not to. Its fused GELU is another function, so that stays as it is.
UNFUSED = [
    f"no-{fusion}-fusion"
    for fusion in ("rope", "bias-swiglu", "bias-dropout", "masked-softmax", "gradient-accumulation")
]
# For each kind of setting, whether it changes how things round, and its flags. The plainest form has none of them.
_KINDS = {
    "tp": (True, "tensor-model-parallel-size sequence-parallel"),
    "cp": (True, "context-parallel-size cp-comm-type hierarchical-context-parallel-sizes"),
    "etp": (True, "expert-tensor-parallel-size"),
    "ep": (True, "expert-model-parallel-size overlap-moe-expert-parallel-comm delay-wgrad-compute"),
    "pp": (
        False,
        """pipeline-model-parallel-* *virtual-pipeline-stage num-virtual-stages-per-pipeline-rank
        decoder-*-pipeline-num-layers account-for-*-in-pipeline-split *overlap-p2p-communication*
        defer-embedding-wgrad-compute wgrad-deferral-limit""",
    ),
    "instances": (False, "num-distributed-optimizer-instances"),
    "overlap": (False, "overlap-grad-reduce overlap-param-gather ddp-average-in-collective ddp-pad-buckets-*"),
    "recompute": (False, "recompute-* moe-layer-recompute distribute-saved-activations"),
    "per-token-loss": (True, "calculate-per-token-loss"),
    "fusions": (True, "moe-permute-fusion moe-router-fusion"),
    "fused-loss": (True, "cross-entropy-*fusion*"),
    "dispatcher": (True, "moe-token-dispatcher-type moe-shared-expert-overlap moe-router-padding-for-*"),
    "grouped-gemm": (True, "moe-grouped-gemm"),
    "precision-aware": (False, "use-precision-aware-optimizer optimizer-cpu-offload optimizer-offload-fraction"),
}
_DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
_TP_SP = "--tensor-model-parallel-size 2 --sequence-parallel"
_FULL = "--recompute-granularity full --recompute-num-layers 1 --recompute-method"
_OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
_ALLTOALL = "--moe-token-dispatcher-type alltoall"


def _of_kind(kind: str, flags: Flags) -> list[str]:
    return [name for name in flags.names() if any(fnmatch(name, pattern) for pattern in _KINDS[kind][1].split())]


def _staged_pattern(flags: Flags) -> list[str]:
    """A hybrid's pattern, if it also says where the stages end."""
    return [word for name in HYBRID_PATTERNS if "|" in flags.get(name, "") for word in flags.words_of(name)]


def plainest(flags: Flags) -> list[str]:
    """The words that take every setting from a job."""
    named = [name for kind in _KINDS for name in _of_kind(kind, flags)]
    one_stage = [word.replace("|", "") for word in _staged_pattern(flags)]
    return [*without(*named, "use-distributed-optimizer"), *(f"--{name}" for name in UNFUSED), *one_stage]


def _embeds_twice(flags: Flags) -> bool:
    """One rank then adds the table's two gradients in bf16, and a pipeline adds them in fp32."""
    return flags.ties_embeddings or flags.has_mtp


def _setting(name: str, flags: str, claims: str = "", premise: str = "", **facts: Any) -> Setting:
    return Setting(
        name, tuple(flags.split()), premise=tuple(premise.split()), claims=frozenset(claims.split()), **facts
    )


def _exact(name: str, flags: str, claims: str = "", premise: str = "", **facts: Any) -> Setting:
    return _setting(name, flags, claims, premise, rounds_otherwise=False, **facts)


def settings_of_script(flags: Flags, replicas: int, *, emulated: bool) -> Iterator[Setting]:
    """Each kind that the job has, with its own values."""
    in_16_bits = ("precision-aware", "fused-loss", *([] if emulated else ["cp"]))
    # The loss is divided among a replica's microbatches, and only a power of two leaves its rounding alone.
    is_uneven = replicas.bit_count() > 1
    if replicas > 1:
        yield _setting("dp", "--use-distributed-optimizer", rounds_otherwise=is_uneven, replicas=replicas)
    for kind, (rounds_otherwise, _) in _KINDS.items():
        words = [word for name in _of_kind(kind, flags) for word in flags.words_of(name)]
        words += without(*(name for name in UNFUSED if not flags.has(name))) if kind == "fusions" else []
        words += _staged_pattern(flags) if kind == "pp" else []
        rounds_otherwise |= kind == "pp" and _embeds_twice(flags)
        if kind == "pp" and flags.has("defer-embedding-wgrad-compute"):
            # Megatron defers only with this fusion, which adds the gradient in fp32.
            words += without("no-gradient-accumulation-fusion")
            rounds_otherwise = True
        is_one = len(words) == 2 and words[0].endswith("parallel-size") and words[1] == "1"
        # The experts' size defaults to the model's, so there a 1 can matter.
        is_default = is_one and (kind != "etp" or flags.parallel_size("tensor-model") == 1)
        if words and not is_default:
            needs_the_optimizer = kind in ("instances", "overlap", "precision-aware")
            words += ["--use-distributed-optimizer"] * needs_the_optimizer
            if kind == "instances":
                yield Setting(kind, tuple(words), is_uneven, replicas=replicas)
            else:
                yield Setting(kind, tuple(words), rounds_otherwise, needs_16_bits=kind in in_16_bits)


def built_in_settings(flags: Flags, *, emulated: bool, has_apex: bool) -> list[Setting]:
    """Those that this model can take. Settings that need more than the others come first, so that others join them."""
    has_experts, is_latent = flags.has("num-experts"), flags.has("multi-latent-attention")
    has_shared_expert = flags.has("moe-shared-expert-intermediate-size")
    modules = "core_attn layernorm" + " moe" * has_experts + " mla_up_proj" * is_latent
    fusions = [name for name in UNFUSED if has_apex or "gradient" not in name]
    fused = f"{' '.join(without(*fusions))}" + " --moe-permute-fusion" * has_experts
    deeper = "--num-layers 4" + " --moe-layer-freq [0,1,1,1]" * flags.has("moe-layer-freq")
    # Experts are split as attention is, unless they are told otherwise.
    whole_experts = " --expert-tensor-parallel-size 1" * has_experts
    # FP8 has code of its own in these layouts. It gathers whole blocks, which are larger in Hopper's recipe.
    larger = "--seq-length 128 --max-position-embeddings 128"
    if not emulated:
        larger = "--seq-length 512 --max-position-embeddings 512 --hidden-size 128"
        larger += " --q-lora-rank 128 --kv-lora-rank 128" * is_latent
    settings = [
        # A loss that is divided among the microbatches would round otherwise on a third as many.
        _exact(
            "dp3", "--use-distributed-optimizer", "data", "--global-batch-size 6 --calculate-per-token-loss", replicas=3
        ),
        _exact("instances", "--use-distributed-optimizer --num-distributed-optimizer-instances 2", "data", replicas=4),
        _setting("dp", "", "data optimizer", replicas=2),
        _setting("tp-sp", _TP_SP + whole_experts, "tensor"),
        _setting("cp", "--context-parallel-size 2", needs_16_bits=not emulated),
        _setting("pp", "--pipeline-model-parallel-size 2", "pipeline", rounds_otherwise=_embeds_twice(flags)),
        _setting(
            "vpp",
            "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2",
            "pipeline",
            deeper,
            rounds_otherwise=_embeds_twice(flags),
        ),
        _setting("microbatch", "--micro-batch-size 2"),
        _setting("per-token-loss", "--calculate-per-token-loss"),
        _exact("recompute-uniform", f"{_FULL} uniform", "recompute"),
        _exact("recompute-block", f"{_FULL} block", "recompute"),
        _exact("recompute-selective", f"--recompute-granularity selective --recompute-modules {modules}", "recompute"),
        _exact("recompute-mlp", "--recompute-granularity selective --recompute-modules mlp", "recompute"),
        _exact("overlap", _OVERLAP, "optimizer", replicas=2),
        _setting("fusions", fused),
        # Before 0.20 it rounds its gradient to bf16, whatever the job's precision.
        _setting("fused-loss", "--cross-entropy-loss-fusion", needs_16_bits=True),
        _setting("distributed-optimizer", "--use-distributed-optimizer", "optimizer", replicas=2),
        _setting("tp-on-fp8", _TP_SP, premise=larger, in_fp8=True),
        _setting("cp-on-fp8", "--context-parallel-size 2", premise=larger, in_fp8=True),
        _exact("precision-aware", "--use-distributed-optimizer --use-precision-aware-optimizer", needs_16_bits=True),
    ]
    of_experts = [
        _setting("ep", "--expert-model-parallel-size 2"),
        _setting("ep-on-fp8", f"--expert-model-parallel-size 2 {_ALLTOALL}", premise=larger, in_fp8=True),
        _setting("etp", "--expert-tensor-parallel-size 2", "tensor"),
        _setting("tp-etp", _TP_SP, "tensor"),
        _setting(
            "recompute-moe-act",
            "--moe-grouped-gemm --recompute-granularity selective --recompute-modules moe_act",
            "recompute",
        ),
        _setting("alltoall", _ALLTOALL),
        _setting("grouped-gemm", "--moe-grouped-gemm"),
    ]
    if has_shared_expert:
        of_experts.append(_setting("shared-expert-overlap", f"{_ALLTOALL} --moe-shared-expert-overlap"))
    if not has_experts:
        # Which elements drop out depends on the layout, so this one keeps to itself.
        everything = " ".join(claim for setting in settings for claim in (setting.name, *setting.claims))
        settings = [replace(setting, claims=setting.claims | {setting.name}) for setting in settings]
        return [
            *settings,
            _setting("tp", "--tensor-model-parallel-size 2", "tensor"),
            # Hopper's blockwise recipe cannot split so short a sequence.
            _setting(
                "recompute-dropout",
                f"{_FULL} uniform",
                everything,
                f"{_DROPOUT} {_TP_SP}",
                rounds_otherwise=not emulated,
            ),
        ]
    if is_latent:
        # Megatron refuses experts with tensor parallelism that lacks sequence parallelism.
        names = " ".join(setting.name for setting in of_experts)
        dense = " ".join(without(*(name for name in flags.names() if name.startswith(("moe-", "num-experts")))))
        settings.append(_setting("tp", "--tensor-model-parallel-size 2", f"tensor {names}", dense))
    return settings + [replace(setting, claims=setting.claims | {setting.name}) for setting in of_experts]


def possible_checks() -> list[str]:
    """The ids of Equivalent's tests on any job, and some more, for telling a mistyped known failure."""
    models = ("moe", "deepseek", "gpt", "script")
    everything = Flags(
        [],
        ["--num-experts", "2", "--multi-latent-attention", "--moe-shared-expert-intermediate-size", "1"],
    )
    settings = [
        setting.name
        for flags in (everything, Flags([], []))
        for setting in built_in_settings(flags, emulated=True, has_apex=True)
    ]
    gradients = [f"equivalent-gradients-{model}-{name}" for model in models for name in (*settings, *_KINDS)]
    return gradients + [f"equivalent-{name}-{model}" for model in models for name in ("resume", "checkpoint")]
