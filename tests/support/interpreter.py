"""A repair to Triton's interpreter, in which the kernels run when there is no GPU."""

import importlib.util


def type_comparisons_as_booleans():
    """It labels a comparison with its operands' type. From Triton 3.9, a broadcast one is then refused as a mask."""
    if importlib.util.find_spec("triton") is None:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def create_splat(builder, kind, scalar):
        return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = create_splat
