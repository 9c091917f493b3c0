"""MXFP8: the format, its kernels and the linear layer that uses them."""
