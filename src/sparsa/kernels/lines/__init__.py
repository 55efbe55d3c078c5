"""Softmax and reductions over the stored entries of each row or column ("line"), and their gradients."""
