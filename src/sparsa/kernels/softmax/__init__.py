"""Softmax over the stored entries of each row or column."""
