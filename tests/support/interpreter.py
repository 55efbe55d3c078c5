"""Repairs to Triton's interpreter, in which the kernels run when there is no GPU."""

import dataclasses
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


def skip_needless_work():
    """Saves most of its time. It reaches into the interpreter, so it is only for the release that CI uses."""
    if importlib.util.find_spec("triton") is None or not importlib.import_module("triton").__version__.startswith(
        "3.6"
    ):
        return
    from triton.runtime import interpreter

    # It computes a test for overflow at each integer operation, and drops the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the language again at each call of one Triton function by another.
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch
