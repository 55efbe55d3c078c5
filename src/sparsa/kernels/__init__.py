"""Kernels on plain tensors, one package per operation."""
