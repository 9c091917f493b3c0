"""What differs between the releases of Megatron and Transformer Engine, and fetching them."""
