"""Megatron on real GPUs, without the probe."""
