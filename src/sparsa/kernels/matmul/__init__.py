"""Sparse @ dense on plain tensors."""
