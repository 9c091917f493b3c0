"""Features that a trace replaces by their nearest form, and what each does to the real job's memory.

It changes nothing, or it has buffers whose size its source gives, or it saves activations, or it cannot be bounded.
"""

from reftrain.config import catalog
from reftrain.config.catalog import Tag
from reftrain.config.flags import Flags, without
from reftrain.record.explanation import Footprint, Range

_MIB = 2**20
_TRACED_AS = {
    Tag.DEEPEP: "the all-to-all dispatcher is traced in place of DeepEP or HybridEP",
    Tag.USER_BUFFERS: "tensor-parallel communication is traced without overlap or user buffers",
    Tag.CUDA_GRAPHS: "layers are traced without CUDA graphs, which keep their activations in a pool of their own",
    Tag.NCCL: "buffers are traced as ordinary tensors",
    Tag.FP8_ATTENTION: "attention is traced in 16 bits",
    Tag.GROUPED_TENSORS: "experts are traced as Transformer Engine's ordinary grouped layers",
    Tag.PACKING: "sequences are traced at their full length, and not packed",
}


def _word(flags: Flags, name: str) -> str | None:
    """The value of a flag that only Megatron parses."""
    return next(iter(flags.words_of(name)[1:]), None)


def flex_backend(flags: Flags) -> str | None:
    if flags.get("moe-token-dispatcher-type") != "flex":
        return None
    return _word(flags, "moe-flex-dispatcher-backend") or "deepep"


def _turns_a_feature_on(name: str, flags: Flags) -> bool:
    return flags.get(name) != "none" if name == "cuda-graph-impl" else not catalog.has(name, Tag.TUNING)


def nearest_form(flags: Flags) -> tuple[list[str], list[str]]:
    """The words that turn a job into one that can be traced, and a caveat for each feature that it loses."""
    words, caveats = [], []
    for tag, caveat in _TRACED_AS.items():
        named = flags.tagged(tag)
        words += without(*named)
        if tag is Tag.DEEPEP and flex_backend(flags):
            named.insert(0, "moe-token-dispatcher-type flex")
            words += ["--moe-token-dispatcher-type", "alltoall"]
        if any(_turns_a_feature_on(name, flags) for name in named):
            caveats.append(f"For {', '.join(f'--{name}' for name in named)}, {caveat}.")
    if flags.has("async-save") and not flags.has("use-persistent-ckpt-worker"):
        words.append("--use-persistent-ckpt-worker")
        caveats.append("--async-save is traced with --use-persistent-ckpt-worker, which recent releases insist on.")
    has_a_group_for_each_head = flags.get("num-query-groups") == flags.get("num-attention-heads")
    if flags.has("multi-latent-attention") and flags.has("group-query-attention") and has_a_group_for_each_head:
        words += ["--without", "group-query-attention"]
        caveats.append(
            "--group-query-attention is left out, since it groups no heads here. "
            "From 0.16 on, Megatron refuses it beside --multi-latent-attention, so remove it from the job too."
        )
    checkpoint_format = flags.value("ckpt-format")
    if checkpoint_format != "torch_dist":
        words += ["--ckpt-format", "torch_dist"]
        caveats.append(f"For --ckpt-format {checkpoint_format}, the load and the save are traced as torch_dist's.")
    return words, caveats


def unbounded(flags: Flags) -> list[str]:
    named = [f"--{name}" for name in flags.tagged(Tag.UNBOUNDED) if _turns_a_feature_on(name, flags)]
    if flex_backend(flags) not in (None, "deepep", "hybridep"):
        named.append(f"--moe-flex-dispatcher-backend {flex_backend(flags)}")
    return [f"reftrain can neither trace nor bound the memory of {', '.join(named)}"] if named else []


def _tokens(flags: Flags) -> int:
    """Of a microbatch, on a tensor-parallel group."""
    return int(flags.get("seq-length") * flags.get("micro-batch-size") // flags.parallel_size("context"))


def _dispatched(flags: Flags) -> tuple[int, int]:
    """The tokens that a rank hands to its dispatcher, and the ranks that they go to."""
    parts = flags.parallel_size("tensor-model") if flags.has("sequence-parallel") else 1
    return _tokens(flags) // parts, flags.parallel_size("expert-model") * flags.parallel_size("expert-tensor")


def _width(flags: Flags) -> int:
    return int(flags.get("moe-latent-size") or flags.get("hidden-size"))


def _deepep(flags: Flags) -> Range:
    """By the size hints in DeepEP 1.2's csrc/config.hpp, with the queues of its default configurations."""
    _, ranks = _dispatched(flags)
    sms = _word(flags, "moe-flex-dispatcher-num-sms") or _word(flags, "moe-deepep-num-sms") or ""
    channels = (int(sms) if sms.isdecimal() else 20) // 2
    slot = 2 * _width(flags) + 128 * (8 + 4 + 4) + 8  # a token, its experts, weights and scales, and its source
    queue = 256 if ranks <= 8 else 288 if ranks <= 64 else 560 if ranks <= 128 else 720
    within_a_node = channels * min(ranks, 8) * queue * slot + 32 * _MIB  # with the workspace
    if ranks <= 8:
        return Range(within_a_node, within_a_node)
    # A queue of 128 is rounded up to whole chunks of 32 at most. NVSHMEM's heap grows by 512 MiB, and holds its own
    # buffers too.
    low, high = (channels * (ranks // 8) * 2 * queue * (slot + 16) for queue in (128, 160))
    return Range(within_a_node + low, within_a_node + high + 2 * 512 * _MIB)


def _hybridep(flags: Flags, domain: int) -> int:
    """By csrc/hybrid_ep/buffer in DeepEP's hybrid-ep branch. There is room for all tokens to reach one rank."""
    tokens, ranks = _dispatched(flags)
    local_experts = flags.get("num-experts", 1) // flags.parallel_size("expert-model")
    nodes = -(-ranks // domain)
    token, scales, weights = 2 * _width(flags), _width(flags) // 32, 4 * local_experts * min(ranks, domain)
    size = tokens * ranks * (token + scales + weights)
    if nodes > 1:  # what a rank sends, and three buffers for each other node
        size += tokens * (token + scales + nodes * weights + (nodes - 1) * (3 * token + scales + 3 * weights))
    return int(size)


def _user_buffers(flags: Flags) -> Range:
    """By Transformer Engine's initialize_ub: eight all-gathers (six in old releases) and four reduce-scatters."""
    elements, workspace = _tokens(flags) * flags.get("hidden-size"), 3 * 32 * _MIB
    gathered = [1 if flags.has("fp8-format") else 2]
    if flags.has("fp8-format") and flags.has("first-last-layers-bf16"):
        gathered.append(2)
    # A file may have a reduce-scatter run in FP8, or as a ring, which doubles its buffer.
    fewest, most = (1, 4) if flags.has("tp-comm-overlap-cfg") else (2, 2)
    low = elements * (6 * gathered[0] + 4 * fewest)
    return Range(low + workspace, sum(elements * (8 * size + 4 * most) + workspace for size in gathered))


def buffers(flags: Flags, domains: list[int]) -> dict[str, Range]:
    """`domains` are the numbers of GPUs that NVLink may join."""
    parts = {}
    if flex_backend(flags) == "deepep":
        parts["DeepEP"] = _deepep(flags)
    if flex_backend(flags) == "hybridep":
        sizes = [_hybridep(flags, domain) for domain in domains]
        parts["HybridEP"] = Range(min(sizes), max(sizes))
    if flags.has("tp-comm-overlap"):
        parts["user buffers"] = _user_buffers(flags)
    return parts


def most_saved(flags: Flags, traced: Footprint) -> int:
    """How far the real job's allocated peak may lie below the traced one."""
    steps = [phase for phase in traced.phases if phase.name == "step"]
    saved = sum(line.bytes for line in traced.peak_phase.alive_at_peak if line.line == "attention_workspace_at_most")
    if flags.tagged(Tag.SAVES_ACTIVATIONS):  # at best, all are kept in 8 bits
        saved += max((phase.peak_bytes - phase.resting_bytes) // 2 for phase in steps)
    if flex_backend(flags):  # the all-to-all has a copy of every route on each side
        saved += 2 * _dispatched(flags)[0] * flags.value("moe-router-topk") * 2 * _width(flags)
    if flags.has("tp-comm-overlap"):  # a gathered input and its gradient lie in user buffers
        saved += 2 * _tokens(flags) * 2 * flags.get("hidden-size")
    if flags.value("ckpt-format") != "torch_dist":  # the others pass through the host
        others = (phase.peak_bytes for phase in traced.phases if phase.name not in ("load", "save"))
        saved += traced.peak_phase.peak_bytes - max(others)
    return saved
