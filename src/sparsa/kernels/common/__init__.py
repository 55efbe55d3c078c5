"""What the operators share: how a pattern crosses a schema, the choice of back end, and parts of kernels."""
