"""`reftrain explain --megatron`: Megatron itself, run without values, one rank for each pipeline stage."""
