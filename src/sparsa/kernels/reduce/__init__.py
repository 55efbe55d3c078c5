"""Reductions over the stored entries of each row or column, and their adjoint."""
