"""Chooses among the C++ kernels, and plans their calls."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.common.dtypes import ELEMENT_NAMES, SCALAR_NAMES
from sparsa.kernels.matmul import dense_route
from sparsa.kernels.matmul.problem import Epilogue, Product, describe_product
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.build.cpp import Library, load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count
from sparsa.runtime.plan import step
from sparsa.runtime.symbols import fixed, larger, smaller
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned

# Up to this many dense columns are taken one at a time.
_FEW_FEATURES_OF_BLOCKS, _FEW_FEATURES_OF_ENTRIES = 4, 1
# Wide dense rows that are each read this often repay a copy into panels, whose rows do not evict one another.
_PACKED_FEATURES, _PACKED_READS = 128, 32
_STRIP_ROWS = 32  # The most that strips.h takes, on any CPU.
# Less work than this, in vector operations, does not repay waking a thread.
_WORK_PER_THREAD = 20_000


def _candidates(product: Product, out: Tensor) -> dict[str, Candidate]:
    routes = named(_multiply_sparse, "packed", [False, True], "packs")
    return routes | ({"dense": multiply_expanded} if dense_route.is_worth_timing(product) else {})


def multiply_expanded(product: Product, out: Tensor) -> None:
    dense_route.multiply(product, out, lambda *arguments: step(dense_route.expand_plainly, *arguments))
    if not product.epilogue.is_empty:
        step(Epilogue.apply_in_place, product.epilogue, out)


def _multiply_entries(product: Product, out: Tensor) -> None:
    values, structure, dense, epilogue = product
    library = load_library(Path(__file__).with_name("entries.cpp"), {"ELEMENT": SCALAR_NAMES[out.dtype]})
    if dense.stride(-2 if dense.shape[-1] == 1 else -1) != 1:
        dense = dense.contiguous()
    tensors = structure.offsets, structure.columns, structure.order, values, dense, out
    sizes = values.stride(0), *out.shape, *dense.stride()[:3], *out.stride()[2:], thread_count()
    call_kernel(library, "multiply", (*tensors, *sizes))
    if not epilogue.is_empty:
        step(Epilogue.apply_in_place, epilogue, out)


def _multiply_sparse(product: Product, out: Tensor, *, packs: bool | None = None) -> None:
    # Vectors of doubles are too short to repay gathering into them.
    if out.dtype.is_complex or (out.dtype is torch.float64 and out.shape[-1] == product.structure.block_size == 1):
        return _multiply_entries(product, out)
    structure, dense, library = product.structure, product.dense, _library(out.dtype)
    size, (batch, leads, depth, features) = fixed(structure.block_size), dense.shape
    few = _FEW_FEATURES_OF_ENTRIES if size == 1 else _FEW_FEATURES_OF_BLOCKS
    if features <= few and (out.stride(-2) == 1 or out.shape[-2] == 1):
        if dense.stride(-2) != 1:
            product = product._replace(dense=dense.mT.contiguous().mT)
        return call_kernel(library, "by_vectors", _describe(product, out, terms_per_operation=8))
    if packs is None:
        if out.dtype is torch.float32 and size >= _STRIP_ROWS and dense.stride(-2) == 1 and out.stride(-2) == 1:
            return call_kernel(library, "by_strips", _describe(product, out))
        packs = features > _PACKED_FEATURES and structure.nnz * size**2 >= _PACKED_READS * leads * depth
    packed = None
    if dense.stride(-1) != 1 or packs:
        lanes, widest = (library.call("width_of_panels", size, count) for count in (1, 2**20))
        width = smaller(widest, ceil_div(features, lanes) * lanes)
        packed = dense.new_empty((batch * leads * ceil_div(features, width) * depth * width,))
    call_kernel(library, "by_panels", _describe(product, out), packed)


multiply = tuned("matmul", _multiply_sparse, describe_product, _candidates, written=(1,))


def maximum(product: Product, out: Tensor, winners: Tensor) -> None:
    if product.dense.stride(-1) != 1:
        product = product._replace(dense=product.dense.contiguous())
    call_kernel(_library(out.dtype), "greatest_terms", _describe(product, out), winners)


def _library(dtype: torch.dtype) -> Library:
    return load_library(Path(__file__).with_name("matmul.cpp"), {"ELEMENT": ELEMENT_NAMES.get(dtype, "double")})


def _describe(product: Product, out: Tensor, terms_per_operation: int = 16) -> tuple[Any, ...]:
    """The `Call` of call.h."""
    values, structure, dense, epilogue = product
    size, (batch, _, _, features) = fixed(structure.block_size), out.shape
    work = batch * structure.nnz * larger(size, size * size * features // terms_per_operation) + out.numel() // 4
    return (
        structure.offsets, structure.columns, structure.order, values, dense, epilogue.bias, epilogue.residual, out,
        size, structure.transposed, values.stride(0), epilogue.activation_code, *out.shape, structure.depth,
        *dense.stride(), *out.stride()[2:], smaller(thread_count(), 1 + work // _WORK_PER_THREAD),
    )  # fmt: skip
