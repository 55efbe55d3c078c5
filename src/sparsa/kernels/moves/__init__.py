"""Copying square tiles between stacks of matrices: conversions, transposes and changes of block size."""
