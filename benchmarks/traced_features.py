"""Traces one small job with each of Megatron's features, from scratch and resumed, on its last pipeline stage.

    python -m benchmarks.traced_features SOURCE [PATTERN...]

It prints the peaks, or why there are none. An old release refuses the flags that it does not have.
"""

from dataclasses import replace
from fnmatch import fnmatch

from benchmarks.common import fetch, job_of, parser_for, print_table, run_traces, scratch_and_resumed
from reftrain.record.model import mib
from reftrain.subjects.megatron.fit.traces import Outcome

BASE = """--ranks 16 --num-layers 2 --hidden-size 1024 --num-attention-heads 8 --seq-length 2048 --micro-batch-size 2
    --vocab-size 32000 --bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope
    --ffn-hidden-size 4096 --use-distributed-optimizer --untie-embeddings-and-output-weights"""
MOE = "--num-experts 8 --expert-model-parallel-size 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall"
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2 --num-layers 4 --global-batch-size 128"
FP8 = "--fp8-format e4m3 --fp8-recipe"
GATHER = "--fp8-param-gather --overlap-grad-reduce --overlap-param-gather"
MLA = "--multi-latent-attention --q-lora-rank 256 --kv-lora-rank 256 --qk-layernorm --enable-experimental"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
PRECISION_AWARE = "--use-precision-aware-optimizer"

HOPPER = {
    "dense": "",
    "fp16": "--without bf16 --fp16",
    "no distributed optimizer": "--without use-distributed-optimizer",
    "context parallel": "--context-parallel-size 2",
    "context parallel by all-to-all": "--context-parallel-size 2 --cp-comm-type a2a",
    "flash attention": "--attention-backend flash --group-query-attention --num-query-groups 2",
    "attention sinks and windows": "--softmax-type learnable --window-size 127,0",
    "deterministic": "--deterministic-mode",
    "QK clipping": "--qk-clip",
    "gated delta net": "--experimental-attention-variant gated_delta_net --linear-attention-freq 2",
    "Mamba": f"--without num-layers {MOE} {TP} --hybrid-layer-pattern M*E- --position-embedding-type none "
    "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec",
    "fused cross entropy of Transformer Engine": "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
    "MoE by all-gather": "--num-experts 8 --expert-model-parallel-size 4",
    "MoE with fusions": f"{MOE} --moe-permute-fusion --moe-router-fusion --moe-aux-loss-coeff 0.01",
    "MoE with a capacity": f"{MOE} --moe-expert-capacity-factor 1.5 --moe-pad-expert-input-to-capacity",
    "MoE with a shared expert": f"{MOE} {TP} --moe-shared-expert-intermediate-size 1024 --moe-shared-expert-overlap",
    "latent attention, MTP": f"{MOE} {MLA} --mtp-num-layers 1 {SELECTIVE} mla_up_proj layernorm moe_act",
    "full recomputation": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "virtual stages, MoE overlap": f"{MOE} {PP} --num-layers-per-virtual-pipeline-stage 1 "
    "--overlap-moe-expert-parallel-comm --delay-wgrad-compute",
    "MTP on a stage of its own": f"{PP} --mtp-num-layers 1 --pipeline-model-parallel-layout Ett|tt|m|L",
    "MTP on a virtual stage of its own": f"{PP} --mtp-num-layers 1 --pipeline-model-parallel-layout Et|t|t|t|m|L",
    "precision-aware": f"{PRECISION_AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype fp16",
    "precision-aware, FP8 moments": f"{PRECISION_AWARE} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8",
    "optimizer on the CPU": f"{PRECISION_AWARE} --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d",
    "activations on the CPU": "--num-layers 4 --cpu-offloading-num-layers 2",
    "fine-grained offloading": f"{MOE} --fine-grained-activation-offloading --offload-modules expert_fc1 moe_act",
    "parallel load": f"{MOE} --ckpt-fully-parallel-load",
    "fully reshardable": "--dist-ckpt-optim-fully-reshardable --async-save",
    "fine-tuning": f"{FP8} blockwise {GATHER} --finetune --no-load-optim --load-main-params-from-ckpt --load x",
    "delayed": f"{FP8} delayed {GATHER} {TP}",
    "delayed MoE": f"{FP8} delayed {GATHER} {MOE}",
    "tensorwise": f"{FP8} tensorwise {GATHER} {TP} {MOE} --first-last-layers-bf16 --num-layers 3",
    "blockwise": f"{FP8} blockwise {GATHER} {TP} {MOE} --moe-router-padding-for-fp8",
}
BLACKWELL = {
    "MXFP8": f"{FP8} mxfp8 {GATHER} --reuse-grad-buf-for-mxfp8-param-ag {TP} {MOE} {MLA}",
    "MXFP8, fused RoPE": f"{FP8} mxfp8 {MLA} --rope-type yarn {MOE} --moe-permute-fusion --moe-router-padding-for-fp8",
    "tensorwise on Blackwell": f"{FP8} tensorwise {GATHER}",
    "NVFP4": f"--fp4-format e2m1 --fp4-recipe nvfp4 {TP} {MOE}",
    "NVFP4 with gather": "--fp4-format e2m1 --fp4-recipe nvfp4 --fp4-param-gather",
}


def problem(outcome: Outcome) -> str:
    if outcome.unrecognized:
        return f"no such flag: {' '.join(outcome.unrecognized)}"
    return f"{outcome.failure.phase}: {outcome.failure.message[:200]!r}" if outcome.failure else ""


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    options = parser.parse_args()
    megatron = fetch(options.source)
    rows = [["Feature", "", "Scratch MiB", "Load MiB"]]
    for gpu, features in (("h100", HOPPER), ("gb200", BLACKWELL)):
        traces = []
        for name, flags in features.items():
            if any(fnmatch(name, pattern) for pattern in options.patterns):
                job = job_of(f"{BASE} {flags}".split(), megatron)
                exported = {"NVTE_CPU_OFFLOAD_V1": "1" if "fine-grained" in name else "0"}
                job = replace(job, launch=replace(job.launch, exported=exported))
                traces += scratch_and_resumed(job, name, job.stages - 1)
        outcomes = run_traces(megatron, gpu, traces)
        for trace, first, second in zip(traces[::2], outcomes[::2], outcomes[1::2], strict=True):
            peak = first.footprint and first.footprint.peak_bytes
            load = second.footprint and second.footprint.load_peak_bytes
            rows.append([trace.title, problem(first) or problem(second), mib(peak, 0), mib(load, 0)])
    print_table(rows, labels=2)


if __name__ == "__main__":
    main()
