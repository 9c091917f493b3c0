"""What runs inside a rank of Megatron, and starting one."""
