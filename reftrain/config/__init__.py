"""From Megatron flags and launch scripts to a frozen spec. Imports no torch."""
