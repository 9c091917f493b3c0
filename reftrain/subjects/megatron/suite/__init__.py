"""Megatron as the suite's subject."""
