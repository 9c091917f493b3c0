"""The GPUs that can be emulated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Properties:
    """Named as in `torch.cuda.get_device_properties`."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int


# The memory is CUDA's total, which is some hundreds of MiB below nvidia-smi's. The H100's is measured. The others are
# the lowest that we found in torch's out-of-memory messages.
GPUS = {
    "a100": Properties("A100 80GB", 8, 0, multi_processor_count=108, total_memory=81_039 << 20),
    "a100-40gb": Properties("A100 40GB", 8, 0, multi_processor_count=108, total_memory=40_448 << 20),
    "h100": Properties("H100", 9, 0, multi_processor_count=132, total_memory=81_079 << 20),
    "h200": Properties("H200", 9, 0, multi_processor_count=132, total_memory=143_155 << 20),
    "b200": Properties("B200", 10, 0, multi_processor_count=148, total_memory=182_630 << 20),
    "gb200": Properties("GB200", 10, 0, multi_processor_count=152, total_memory=188_733 << 20),
}
