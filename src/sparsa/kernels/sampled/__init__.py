"""The sampled product: chosen entries of a product of two dense matrices."""
