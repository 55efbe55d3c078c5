"""Compiling C++ and CUDA kernels on first use, and the cache on disk that keeps them."""
