"""Sparse @ dense in C++."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.matmul import dense_route
from sparsa.kernels.matmul.problem import Product, Structure, describe_product
from sparsa.kernels.pattern_ops import ELEMENT_NAMES
from sparsa.runtime.cpp import Library, load_library
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tunable

# Up to this many dense columns are taken one at a time.
_FEW_FEATURES_OF_BLOCKS, _FEW_FEATURES_OF_ENTRIES = 4, 1
# Wide dense rows that are each read this often repay a copy into panels, whose rows do not evict one another.
_PACKED_FEATURES, _PACKED_READS = 128, 32
# Less work than this, in vector operations, does not repay waking a thread.
_WORK_PER_THREAD = 20_000


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("offsets", "columns", "order")),
        *((name, ctypes.c_void_p) for name in ("values", "dense", "bias", "residual", "out")),
        *((name, ctypes.c_int64) for name in ("block_size", "transposed", "values_batch", "activation")),
        *((name, ctypes.c_int64) for name in ("batch", "leads", "height", "features", "depth")),
        *((name, ctypes.c_int64) for name in ("dense_batch", "dense_lead", "dense_row", "dense_feature")),
        *((name, ctypes.c_int64) for name in ("out_row", "out_feature", "threads")),
    )


def _candidates(product: Product, out: Tensor) -> dict[str, Candidate]:
    routes = named(multiply, "packed", [False, True], "packs")
    return routes | ({"dense": _multiply_expanded} if dense_route.is_worth_timing(product) else {})


def _multiply_expanded(product: Product, out: Tensor) -> None:
    dense_route.multiply(product, out, dense_route.expand_plainly)
    if not product.epilogue.is_empty:
        out.copy_(product.epilogue.apply(out))


@tunable("matmul", describe_product, _candidates, written=(1,))
def multiply(product: Product, out: Tensor, *, packs: bool | None = None) -> None:
    structure, dense, library = product.structure, product.dense, _library(out.dtype)
    batch, leads, depth, features = dense.shape
    few = _FEW_FEATURES_OF_ENTRIES if structure.block_size == 1 else _FEW_FEATURES_OF_BLOCKS
    if features <= few and (out.stride(-2) == 1 or out.shape[-2] == 1):
        if dense.stride(-2) != 1:
            product = product._replace(dense=dense.mT.contiguous().mT)
        library.call("by_vectors", _describe(product, out))
        return
    call, packed = _describe(product, out), None
    reads = structure.nnz * structure.block_size**2 // (leads * depth)
    if packs is None:
        packs = features > _PACKED_FEATURES and reads >= _PACKED_READS
    if dense.stride(-1) != 1 or packs:
        width = library.call("width_of_panels", call)
        packed = dense.new_empty((batch * leads, -(-features // width), depth, width))
    library.call("by_panels", call, packed)


def multiply_vector(values: Tensor, structure: Structure, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """One matrix times one vector, all contiguous. It is over so soon that every step in Python counts."""
    sizes, order = structure._cached("one vector", lambda: _describe_one_vector(structure)), structure.order
    _vector_function(out.dtype)(
        sizes, structure.offsets.data_ptr(), structure.columns.data_ptr(), None if order is None else order.data_ptr(),
        values.data_ptr(), x.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr(),
        torch.get_num_threads(),
    )  # fmt: skip


def maximum(product: Product, out: Tensor, winners: Tensor) -> None:
    if product.dense.stride(-1) != 1:
        product = product._replace(dense=product.dense.contiguous())
    _library(out.dtype).call("greatest_terms", _describe(product, out), winners)


@functools.cache
def _library(dtype: torch.dtype) -> Library:
    return load_library(Path(__file__).with_name("cpu.cpp"), {"ELEMENT": ELEMENT_NAMES.get(dtype, "double")})


@functools.cache
def _vector_function(dtype: torch.dtype) -> Callable[..., int]:
    return _library(dtype).bind("by_one_vector", ctypes.POINTER(_Call), *[ctypes.c_void_p] * 7, ctypes.c_int64)


def _describe_one_vector(structure: Structure) -> _Call:
    size = structure.block_size
    return _Call(
        block_size=size, transposed=structure.transposed, batch=1, leads=1, height=structure.height, features=1,
        depth=structure.depth, threads=1 + structure.nnz * max(size, size * size // 8) // _WORK_PER_THREAD,
    )  # fmt: skip


def _describe(product: Product, out: Tensor) -> _Call:
    values, structure, dense, epilogue = product
    size, (batch, _, _, features) = structure.block_size, out.shape
    work = batch * structure.nnz * max(size, size * size * features // 16) + out.numel() // 4
    tensors = (structure.offsets, structure.columns, structure.order, values, dense, epilogue.bias, epilogue.residual)
    return _Call(
        *[None if tensor is None else tensor.data_ptr() for tensor in tensors], out.data_ptr(),
        size, structure.transposed, values.stride(0), epilogue.activation_code, *out.shape, structure.depth,
        *dense.stride(), *out.stride()[2:], min(torch.get_num_threads(), 1 + work // _WORK_PER_THREAD),
    )  # fmt: skip
