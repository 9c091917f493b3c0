"""Megatron-LM's own files and runs: its logs, its checkpoints, and a probe for a live checkout."""
