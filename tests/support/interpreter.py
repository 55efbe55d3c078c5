"""Repairs to Triton's interpreter, in which the kernels run when there is no GPU."""

import dataclasses
import functools
import importlib.util

import numpy as np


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
    interpreter.ScanOps.generic_scan = _scan_by_doubling
    _remember_types(interpreter)


def _scan_by_doubling(scan, inputs):
    """Whole tiles at a time, as on a GPU. The interpreter calls the function once for each element."""
    arrays = [x.handle.data for x in inputs]
    places = np.indices(arrays[0].shape)[scan.axis]

    def tensors(parts):
        return [scan.to_tensor(part, x.dtype) for part, x in zip(parts, inputs, strict=True)]

    for level in range(int(places.max()).bit_length()):
        earlier = [np.roll(array, 2**level, scan.axis) for array in arrays]
        joined = scan.combine_fn.fn(*tensors(earlier), *tensors(arrays))
        joined = joined if isinstance(joined, tuple) else (joined,)
        arrays = [np.where(places >= 2**level, x.handle.data, old) for x, old in zip(joined, arrays, strict=True)]
    return tensors(arrays)


def _remember_types(interpreter):
    """It works out the shape and the NumPy type of every intermediate value afresh."""
    import triton.language as tl

    numpy_type, numpy_types = interpreter._get_np_dtype, {}
    make_tensor, make_block, blocks = tl.tensor.__init__, tl.block_type.__init__, {}

    def get_numpy_type(kind):
        if (name := kind.scalar.name) not in numpy_types:
            numpy_types[name] = numpy_type(kind)
        return numpy_types[name]

    def init_block(block, element_ty, shape):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            make_block(block, element_ty, shape)
            blocks[key] = vars(block).copy()
        vars(block).update(blocks[key], element_ty=element_ty)

    @functools.cache
    def sizes_of(shape):
        tensor = object.__new__(tl.tensor)
        make_tensor(tensor, None, tl.block_type(tl.int1, list(shape)) if shape else tl.int1)
        return tensor.shape, tensor.numel

    def init_tensor(tensor, handle, type):
        tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
        tensor.shape, tensor.numel = sizes_of(tuple(type.shape.values) if type.is_block() else ())

    interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__ = get_numpy_type, init_block, init_tensor
