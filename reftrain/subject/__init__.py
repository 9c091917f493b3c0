"""A user's own Megatron-LM as the subject of the suite. Only the probe imports torch, inside their ranks."""
