"""The product of two sparse tensors, on a given pattern."""
