"""Score functions: traced into programs, differentiated, and evaluated by PyTorch. Kernels emit their own source."""
