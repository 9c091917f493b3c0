"""Tries `reftrain explain --megatron` on fifteen public launch files, as a new user would.

    python benchmarks/traced_public_files.py FOLDER [PATTERN...]

FOLDER holds checkouts under their repositories' names, Megatron-LM's among them, which is the one that is traced.
The first try gives nothing but the file. The second gives what the first one's error asks for: the values below, and
the `--without` words that it prints. The files are read, and never run.
"""

import re
import shlex
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

SIZES = "--tensor-model-parallel-size {} --pipeline-model-parallel-size {} --expert-model-parallel-size {} "
SIZES += "--context-parallel-size 1 --micro-batch-size 1 --seq-length 4096 --global-batch-size {} --ranks {}"
PAI_ARGUMENTS = (
    "dsw A37B 1 128 1e-5 1e-6 1024 1024 bf16 2 1 1 1 64 true true false false sel false 100 data data none 9999 9 out"
)
# What each file's owner would know.
VALUES = {
    "Megatron-MoE-ModelZoo/model_configs/benchmarking/DeepSeek-V3.yaml": SIZES.format(2, 1, 64, 256, 512),
    "Megatron-MoE-ModelZoo/model_configs/benchmarking/Qwen3-30B-A3B.yaml": SIZES.format(1, 1, 8, 32, 32)
    + " --moe-grouped-gemm --moe-token-dispatcher-type alltoall --without num-layers-per-virtual-pipeline-stage",
    "Megatron-MoE-ModelZoo/best_practice/qwen3/run_gb200_235b.sh": "",
    "Megatron-LM/examples/llama/train_llama3_8b_h100_fp8.sh": "",
    "Megatron-LM/examples/mixtral/train_mixtral_8x7b_distributed.sh": "--vocab-size 32000 --ranks 32",
    "Megatron-LM/examples/gptoss/02_train.sh": "--pipeline-model-parallel-size 4",
    "Megatron-LM/examples/gpt3/train_gpt3_175b_distributed.sh": "--ranks 1024",
    "Megatron-LM/examples/megatron_fsdp/sbatch_mfsdp_deepseek_v3.sh": "",
    "Megatron-LM/examples/megatron_fsdp/train_llama3_8b_fsdp_h100_fp8.sh": "",
    "Pai-Megatron-Patch/examples/deepseek_v3/run_mcore_deepseek.sh": f"{PAI_ARGUMENTS} --ranks 256 --vocab-size 129280",
    "pretrain-code/pretraining/submit_apertus_8b.sh": "--vocab-size 131072",
    "slime/scripts/run-qwen3-30B-A3B.sh": "--moe-layer-freq 1 --seq-length 8192 --micro-batch-size 1 --ranks 8 "
    "--without unknown-flags --bf16 --use-distributed-optimizer",
    "slime/scripts/models/qwen3-30B-A3B.sh": f"{SIZES.format(1, 1, 8, 8, 8)} --moe-layer-freq 1 --bf16",
    "ms-swift/examples/megatron/moe/moe.sh": "",
    "Megatron-Bridge/src/megatron/bridge/perf_recipes/qwen/gb200/qwen3_moe.py": "",
}
VOCABULARIES = {"DeepSeek-V3.yaml": "129280", "Qwen3-30B-A3B.yaml": "151936"}


def attempt(folder: Path, file: str, more: list[str]) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "reftrain", "explain", "--megatron", "Megatron-LM", file, *more]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def main(folder: Path, patterns: list[str]) -> None:
    files = [file for file in VALUES if any(fnmatch(file, pattern) for pattern in patterns)]
    answered = 0
    for file in files:
        start = time.monotonic()
        result, tries = attempt(folder, file, []), 1
        print(f"\n{file}")
        more = shlex.split(" ".join([VALUES[file], *re.findall(r"(?m)^  (--without .*)", result.stderr)]))
        if Path(file).name in VOCABULARIES:
            more += ["--vocab-size", VOCABULARIES[Path(file).name]]
        if result.returncode and more:
            print(f"  try 1: {result.stderr.partition('error: ')[2].strip()}")
            result, tries = attempt(folder, file, more), 2
        answered += result.returncode == 0
        said = result.stderr.partition("error: ")[2] if result.returncode else result.stdout.partition("\n\n")[0]
        print(f"  try {tries}, {time.monotonic() - start:.0f} s in all: {said.strip()}", flush=True)
    print(f"\nAnswered: {answered} of {len(files)}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or ["*"])
