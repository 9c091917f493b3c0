"""Shrinks a Megatron job to a size that a CPU can run. It keeps the job's features, and says what it changed."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from reftrain.config.catalog import HYBRID_PATTERNS, PYTHON_LISTS, Tag
from reftrain.config.flags import Flags
from reftrain.subjects.megatron.job.launch import layer_pattern

# Each stays a multiple of MXFP8's 32 when two tensor-parallel ranks share it.
WIDTHS = {"hidden-size": 128, "ffn-hidden-size": 256}
WIDTHS_IF_GIVEN = {"moe-ffn-hidden-size": 128, "moe-shared-expert-intermediate-size": 128}
LATENT_ATTENTION_WIDTHS = {"qk-head-dim": 32, "qk-pos-emb-head-dim": 32, "v-head-dim": 32}
BLOCK = 128  # the blockwise recipe's
HEADS = 4
EXPERTS = 8
VOCABULARY = 255
BUCKET_SIZE = 50_000  # a few buckets of such a model, as a large job has
USUAL_RANKS, MOST_RANKS = 4, 8
BUCKET_MULTIPLE = 128  # Megatron pads each bucket to a multiple of this and of the number of its shards

# A job within all of these, and within USUAL_RANKS, keeps its size and its data.
TINY_PARAMETERS, TINY_SEQUENCE, TINY_TOKENS_PER_STEP = 10_000_000, 512, 4096

# Adam moves a weight by about the learning rate, and bf16 values near 0.02 are 1.2e-4 apart.
SLOWEST_RATE, RAISED_RATE = 3e-4, 1e-3
WARMUP_STEPS = 2

_WITHOUT_LIBRARY = {
    Tag.DEEPEP: "Tokens reach their experts by plain all-to-all, without DeepEP or HybridEP",
    Tag.USER_BUFFERS | Tag.NCCL: "Communication uses plain collectives, without user buffers or SHARP",
    Tag.CUDA_GRAPHS: "Kernels are launched one by one, without CUDA graphs",
    Tag.GPU_HEALTH: "Nothing watches or restarts the GPUs",
}


@dataclass(frozen=True)
class Shrunk:
    flags: list[str]  # to go after the job's own, as on a command line: `--without NAME` removes a flag
    ranks: int
    changes: list[str]  # sentences for the report


@dataclass(frozen=True)
class _Layout:
    ranks: int
    tensor: int
    context: int
    pipeline: int

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.context * self.pipeline)


class _Edits:
    """The overriding flags, and the sentences that describe them. `given` always reads the job as it was."""

    def __init__(self, given: Flags) -> None:
        self.given = given
        self.flags: list[str] = []
        self.changes: list[str] = []
        self._unreported: list[str] = []

    def set(self, name: str, value: object) -> None:
        old = self.given.get(name)
        if old != value:
            self.flags += [f"--{name}", str(value)]
            self._unreported.append(f"--{name} {value}" + ("" if old is None else f" (was {old})"))

    def set_all(self, values: Mapping[str, object], *, if_given: bool = False) -> None:
        for name, value in values.items():
            if self.given.has(name) or not if_given:
                self.set(name, value)

    def limit(self, name: str, most: int) -> None:
        if self.given.get(name, 0) > most:
            self.set(name, most)

    def turn_on(self, name: str) -> None:
        if not self.given.has(name):
            self.flags.append(f"--{name}")
            self._unreported.append(f"--{name}")

    def remove(self, *names: str) -> None:
        for name in filter(self.given.has, names):
            self.flags += ["--without", name]
            self._unreported.append(f"no --{name}")

    def report(self, summary: str) -> None:
        """One sentence for all edits since the last, if there were any."""
        if self._unreported:
            self.changes.append(f"{summary}: {', '.join(self._unreported)}.")
            self._unreported = []


def shrink(script_flags: Sequence[str], ranks: int, command_line: Sequence[str] = ()) -> Shrunk:
    """The job is `script_flags` under `command_line`, as `Flags` layers them."""
    edits = _Edits(Flags(script_flags, command_line))
    batch = edits.given.get("global-batch-size") or edits.given.get("micro-batch-size", 1) * ranks
    if not _is_tiny(edits.given, ranks, batch):
        layout = _shrink_parallelism(edits, ranks)
        _shrink_depth(edits, layout)
        _shrink_width(edits)
        _shrink_experts(edits)
        batch = _shrink_batch(edits, layout, ranks)
        _replace_data(edits)
        ranks = layout.ranks
    _quicken_schedule(edits, batch)
    _replace_other_libraries(edits)
    return Shrunk(edits.flags, ranks, edits.changes)


def _is_tiny(given: Flags, ranks: int, batch: int) -> bool:
    # Any other tokenizer has a vocabulary of unknown size.
    if given.get("tokenizer-type") != "NullTokenizer":
        return False
    hidden = given.need("hidden-size")
    mlp = given.get("ffn-hidden-size", 4 * hidden)
    experts = given.get("num-experts", 0) * given.get("moe-ffn-hidden-size", mlp)
    layer = hidden * (4 * hidden + 3 * max(mlp, experts))
    parameters = _count_layers(given) * layer + 2 * hidden * given.get("vocab-size", 0)
    sequence = given.need("seq-length")
    return (
        ranks <= USUAL_RANKS
        and parameters <= TINY_PARAMETERS
        and sequence <= TINY_SEQUENCE
        and sequence * batch <= TINY_TOKENS_PER_STEP
    )


def _layers_in(hybrid_pattern: str) -> int:
    return len(hybrid_pattern.partition("/")[0].replace("|", ""))


def _count_layers(given: Flags) -> int:
    return _layers_in(given.hybrid_pattern) or int(given.need("num-layers"))


def _shrink_parallelism(edits: _Edits, ranks: int) -> _Layout:
    """Each kind of parallelism that the job uses gets a size of 2."""
    given = edits.given
    dense_flags = ("tensor-model-parallel-size", "context-parallel-size", "pipeline-model-parallel-size")
    dense_sizes = [given.value(name) for name in dense_flags]
    tensor, context, pipeline = (min(size, 2) for size in dense_sizes)
    # Attention and the experts each divide the same ranks in their own way.
    dense_ranks = tensor * context * pipeline
    expert_tensor, expert = (min(given.parallel_size(kind), 2) for kind in ("expert-tensor", "expert-model"))
    if given.has("use-tp-pp-dp-mapping") and pipeline > 1:
        # Megatron then asks for as many replicas of either. A job that it refuses for that must stay refused.
        if given.dense_ranks == given.expert_ranks:
            expert = min(expert, tensor * context)
            expert_tensor = tensor * context // expert
        elif expert_tensor * expert == tensor * context:
            expert_tensor, expert = 1, expert_tensor * expert // 2
    expert_ranks = expert_tensor * expert * pipeline
    data = 1 if ranks == given.dense_ranks else 2
    new_ranks = min(max(dense_ranks * data, expert_ranks), MOST_RANKS)
    instances = min(given.value("num-distributed-optimizer-instances"), 2)
    if new_ranks * instances > MOST_RANKS:
        instances = 1
    # Only experts that have replicas are gathered between ranks.
    has_expert_replicas = given.has("num-experts") and ranks != given.expert_ranks
    if has_expert_replicas and 2 * expert_ranks * instances <= USUAL_RANKS:
        new_ranks = max(new_ranks, 2 * expert_ranks)
    shards = ranks // (dense_sizes[0] * dense_sizes[2] * given.value("num-distributed-optimizer-instances"))
    if shards and BUCKET_MULTIPLE % shards:
        with_three_replicas = math.lcm(3 * dense_ranks, expert_ranks)
        if with_three_replicas * instances <= MOST_RANKS:
            new_ranks = with_three_replicas
            edits.changes.append(f"A multiple of three replicas pads the buckets, as the job's {shards} do.")
        else:
            edits.turn_on("ddp-pad-buckets-for-high-nccl-busbw")
            edits.report(f"A flag pads the buckets, as the job's {shards} replicas do")
    layout = _Layout(new_ranks * instances, tensor, context, pipeline)

    if layout.ranks != ranks:
        edits.changes.append(f"The job runs on {layout.ranks} ranks, not {ranks}.")
    for name in dense_flags:
        edits.limit(name, 2)
    edits.limit("expert-model-parallel-size", expert)
    if expert_tensor != tensor or given.has("expert-tensor-parallel-size"):
        edits.set("expert-tensor-parallel-size", expert_tensor)
    edits.limit("num-distributed-optimizer-instances", instances)
    # Two context-parallel ranks cannot form a hierarchy.
    if given.has("hierarchical-context-parallel-sizes"):
        edits.remove("hierarchical-context-parallel-sizes", "cp-comm-type")
    edits.report("The parallelism is smaller")
    if data > layout.data:
        edits.changes.append("Data parallelism is lost, but the context-parallel ranks still shard the optimizer.")
    if has_expert_replicas and new_ranks == expert_ranks:
        edits.changes.append("The experts' weights are no longer sharded between replicas: that would take more ranks.")
    return layout


def _shrink_depth(edits: _Edits, layout: _Layout) -> None:
    """As few layers as give every pipeline stage and every kind of layer a place."""
    given = edits.given
    edits.limit("mtp-num-layers", 2)
    layers = _shrink_hybrid_stack(edits, layout) if given.hybrid_pattern else _shrink_gpt_stack(edits, layout)
    edits.set("num-layers", layers)
    for name in filter(given.has, PYTHON_LISTS):
        edits.set(name, shortened_pattern(name, given.get(name), layers))
    for name in ("recompute-num-layers", "cpu-offloading-num-layers"):
        edits.limit(name, 1)
    for end in ("start", "end"):
        edits.limit(f"num-layers-at-{end}-in-bf16", 1)
    edits.report("The model has fewer layers")


def _shrink_hybrid_stack(edits: _Edits, layout: _Layout) -> int:
    """In a pattern such as `*-*E|*E*E/*E`, `|` ends a stage and `/` begins a depth of MTP. Gives its layers."""
    given = edits.given
    decoder, *depths = given.hybrid_pattern.split("/")
    segments = decoder.split("|")
    stages = min(len(segments), layout.pipeline * (2 if len(segments) > given.parallel_size("pipeline-model") else 1))
    # Neighbouring stages merge, and keep one layer of each kind that they had.
    bounds = [len(segments) * stage // stages for stage in range(stages + 1)]
    kept = [_each_once("".join(segments[start:stop])) for start, stop in pairwise(bounds)]
    copies = 2 if stages < layout.pipeline or given.has("first-last-layers-bf16") else 1
    if stages < layout.pipeline and _set_uneven_stages(edits, len(kept[0])):
        copies = 3
    pattern = "/".join(["|".join(kinds * copies for kinds in kept), *map(_each_once, depths[:2])])
    edits.set_all(dict.fromkeys(HYBRID_PATTERNS, pattern), if_given=True)
    return _layers_in(pattern)


def _each_once(layers: str) -> str:
    return "".join(dict.fromkeys(layers))


def _set_uneven_stages(edits: _Edits, shorter_stage: int) -> bool:
    """If the job's stages are uneven, one of the two gets twice the other's layers."""
    uneven = list(filter(edits.given.has, ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")))
    edits.set_all(dict(zip(uneven, (shorter_stage, 2 * shorter_stage), strict=False)))
    return bool(uneven)


def _shrink_gpt_stack(edits: _Edits, layout: _Layout) -> int:
    """Gives the number of layers."""
    given = edits.given
    chunks = 2 if _has_virtual_stages(given) else 1
    stages = layout.pipeline * chunks
    # Two layers must stay in FP8 between the first and the last.
    fewest = 4 if given.has("first-last-layers-bf16") else 2
    other_slots = sum(given.has(f"account-for-{part}-in-pipeline-split") for part in ("embedding", "loss"))
    # Offloading spares a stage's last layer, and Megatron loses its place in a stage that has no other.
    needs_two = other_slots or given.has("fine-grained-activation-offloading")
    slots_per_stage = max(math.ceil((fewest + other_slots) / stages), 2 if needs_two else 1)
    layers = stages * slots_per_stage - other_slots
    if layout.pipeline > 1 and _set_uneven_stages(edits, chunks * slots_per_stage):
        layers = 3 * chunks * slots_per_stage
    if given.has("pipeline-model-parallel-layout"):
        decoder = "|".join(["t" * slots_per_stage] * stages)
        edits.set("pipeline-model-parallel-layout", f"E{decoder}{'m' * min(given.get('mtp-num-layers', 0), 2)}L")
    edits.set_all({"num-layers-per-virtual-pipeline-stage": slots_per_stage}, if_given=True)
    edits.limit("num-virtual-stages-per-pipeline-rank", 2)
    return layers


def shortened_pattern(flag: str, text: str, layers: int) -> str:
    """A pattern for that many layers, which has the same kinds of layer in the order in which they first came."""
    pattern = layer_pattern(flag, text)
    if isinstance(pattern, int):
        return str(min(pattern, 2))
    kinds = list(dict.fromkeys(pattern))
    kinds += [kinds[-1]] * (layers - len(kinds))
    return f"[{','.join(map(str, kinds))}]"


def count_stages(layout: str) -> int:
    """Of a --pipeline-model-parallel-layout such as `Et*3|(tt|)*29,m|L`, in which `|` ends a stage."""
    repeats = re.findall(r"(\([^)]*\)|\|)\*(\d+)", layout)
    return 1 + layout.count("|") + sum(part.count("|") * (int(times) - 1) for part, times in repeats)


def _has_virtual_stages(given: Flags) -> bool:
    pipeline = given.value("pipeline-model-parallel-size")
    if pipeline == 1:
        return False
    if given.has("pipeline-model-parallel-layout"):
        return bool(count_stages(given.get("pipeline-model-parallel-layout")) > pipeline)
    if given.has("num-layers-per-virtual-pipeline-stage"):
        return bool(given.need("num-layers") > pipeline * given.get("num-layers-per-virtual-pipeline-stage"))
    return bool(given.get("num-virtual-stages-per-pipeline-rank", 1) > 1)


def _gathers_blocks(given: Flags) -> bool:
    """Sequence parallelism gathers quantized activations, which must then be whole blocks both ways."""
    is_split = given.has("sequence-parallel") and given.parallel_size("tensor-model") > 1
    return is_split and given.get("fp8-recipe") == "blockwise"


def _shrink_width(edits: _Edits) -> None:
    given = edits.given
    edits.set_all(WIDTHS)
    least = BLOCK if _gathers_blocks(given) else 64
    edits.set_all(WIDTHS_IF_GIVEN | dict.fromkeys(("moe-latent-size", "q-lora-rank"), least), if_given=True)
    if given.has("multi-latent-attention"):
        edits.set_all({"kv-lora-rank": least, **LATENT_ATTENTION_WIDTHS})
    edits.set("num-attention-heads", HEADS)
    heads, groups = given.need("num-attention-heads"), given.get("num-query-groups")
    if given.has("kv-channels"):
        is_as_wide_as_the_model = heads * given.get("kv-channels") == given.get("hidden-size")
        edits.set("kv-channels", WIDTHS["hidden-size"] // HEADS * (1 if is_as_wide_as_the_model else 2))
    if groups == heads:
        edits.set("num-query-groups", HEADS)
    elif groups and groups < given.parallel_size("tensor-model"):  # ranks then share a group's keys
        edits.set("num-query-groups", 1)
    else:
        edits.limit("num-query-groups", HEADS // 2)
    if given.has("fine-grained-activation-offloading"):
        edits.set("min-offloaded-tensor-size", 1)  # or every tensor would now be too small
    if not given.has("ddp-num-buckets"):
        edits.set("ddp-bucket-size", BUCKET_SIZE)
    edits.report("The layers are narrower, and the buckets smaller")


def _shrink_experts(edits: _Edits) -> None:
    if not edits.given.has("num-experts"):
        return
    experts, topk = edits.given.get("num-experts"), edits.given.value("moe-router-topk")
    edits.set("num-experts", EXPERTS)
    edits.limit("moe-router-topk", 2)
    groups = 4 if edits.given.get("moe-router-num-groups", 0) >= 4 else 2
    edits.limit("moe-router-num-groups", groups)
    edits.limit("moe-router-group-topk", groups // 2)
    before = "" if experts == EXPERTS and topk <= 2 else f", not {topk} of {experts}"
    edits.report(f"The router picks {min(topk, 2)} of {EXPERTS} experts{before}")


def _shrink_batch(edits: _Edits, layout: _Layout, ranks: int) -> int:
    """Two microbatches a step, unless the job has only one. Gives the global batch size."""
    given = edits.given
    # MXFP8 needs each rank's piece of a sequence to be a multiple of 32.
    sequence = max(64, (BLOCK if _gathers_blocks(given) else 32) * layout.tensor * layout.context)
    edits.set("seq-length", sequence)
    edits.set("max-position-embeddings", sequence)
    if given.has("window-size"):
        edits.set("window-size", re.sub(r"\d+", lambda size: str(min(int(size[0]), 32)), given.get("window-size")))
    micro_batch = min(given.get("micro-batch-size", 1), 2)
    replicas = ranks // given.dense_ranks
    in_a_round = replicas * given.get("micro-batch-size", 1)
    # With one, the first backward pass is also the last, which starts the reductions.
    has_one = given.get("global-batch-size", in_a_round) == in_a_round and not given.tagged(Tag.BATCH)
    global_batch: int = (1 if has_one else 2) * micro_batch * layout.data
    edits.set("micro-batch-size", micro_batch)
    edits.set("global-batch-size", global_batch)
    edits.limit("microbatch-group-size-per-virtual-pipeline-stage", 2)
    edits.remove(*given.tagged(Tag.BATCH))
    edits.report("A step has fewer tokens")
    return global_batch


def _replace_data(edits: _Edits) -> None:
    edits.remove(*edits.given.tagged(Tag.REAL_DATA))
    edits.turn_on("mock-data")
    edits.set_all({"tokenizer-type": "NullTokenizer", "vocab-size": VOCABULARY, "num-workers": 0})
    edits.limit("make-vocab-size-divisible-by", 128)
    edits.report("The data is Megatron's mock data, with a small vocabulary")


def _quicken_schedule(edits: _Edits, batch: int) -> None:
    """A run whose bf16 weights never change would pass every check of the gather."""
    given = edits.given
    rate = given.get("lr", 0)
    if rate < SLOWEST_RATE:
        rate = RAISED_RATE
        edits.set_all({"lr": rate, "min-lr": rate / 10})
        edits.set_all({"decoupled-lr": 2 * rate, "decoupled-min-lr": rate / 5}, if_given=True)
    edits.report("The learning rate is raised, so that six steps change the weights")
    unit, per_step = ("samples", batch) if given.has("train-samples") else ("iters", 1)
    if given.get("lr-warmup-fraction") or given.get(f"lr-warmup-{unit}", 0) > WARMUP_STEPS * per_step:
        edits.remove("lr-warmup-fraction")
        edits.set_all({f"lr-warmup-{unit}": WARMUP_STEPS * per_step, "lr-warmup-init": rate / 2})
    edits.report("The warm-up is shorter, so that six steps change the weights")


def _replace_other_libraries(edits: _Edits) -> None:
    if edits.given.get("moe-token-dispatcher-type") == "flex":
        edits.set("moe-token-dispatcher-type", "alltoall")
    for tags, summary in _WITHOUT_LIBRARY.items():
        edits.remove(*edits.given.tagged(tags))
        edits.report(summary)
    if edits.given.get("attention-backend") == "flash":
        edits.set("attention-backend", "auto")
    edits.report("Attention does without the flash-attn package")
