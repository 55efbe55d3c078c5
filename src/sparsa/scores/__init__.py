"""The expression language of mask functions: its tracer, its bounds on tiles, and its PyTorch and Triton forms."""
