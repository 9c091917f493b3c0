"""Megatron's memory by formula. Only logs and `explain --trainer` use it, so it gains no features."""
