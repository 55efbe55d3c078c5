"""Everyday operations on matrices from science, against SciPy, and a new graph against `index_add`. CPU only."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import sparsa
from benchmarks.harness import Call, Options, Row, compare, peak_bytes
from benchmarks.workloads.weights import check_product

_FILES = ("bcsstk13", "pubmed", "usroads")


def run(options: Options) -> Iterator[Row]:
    if options.device.type != "cpu":
        return
    for name in _FILES if options.data and not options.toy else ("random",):
        yield from _matrix_rows(name, options)
    if options.wants(case := "new graph, one product, f+b"):
        yield _new_graph_row(case, *((50, 200) if options.toy else (2_000, 10_000)))


def _matrix(name: str, options: Options) -> scipy.sparse.csr_array:
    """A file's pattern with random values, as some files have none."""
    generator = np.random.default_rng(0)
    if name == "random":
        size = 60 if options.toy else 2_000
        matrix = scipy.sparse.csr_array(generator.random((size, size)) < 0.02)
    else:
        matrix = sparsa.io.read(options.data / "mtx" / f"{name}.mtx.gz").to_scipy()
    indices = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)  # SciPy's quickest
    return scipy.sparse.csr_array((generator.standard_normal(matrix.nnz), *indices), matrix.shape)


def _unseen(matrix: sparsa.SparseTensor) -> sparsa.SparseTensor:
    """The matrix, once its pattern has forgotten all that was derived from it."""
    matrix.pattern._tables = type(matrix.pattern._tables)()
    return matrix


def _check(ours: Tensor, theirs: Any) -> None:
    """Within the rounding of a few hundred terms."""
    found = ours.to_scipy() if isinstance(ours, sparsa.SparseTensor) else ours.numpy()
    tolerance = 256 * torch.finfo(ours.dtype).eps * abs(theirs).max()
    error = abs(found - theirs).max() if found.shape == theirs.shape else np.inf
    if not error <= tolerance:
        raise AssertionError(f"a result of shape {found.shape} is off by {error}, more than {tolerance}")


def _matrix_rows(name: str, options: Options) -> Iterator[Row]:
    def beside(case: str, ours: Call, theirs: Call, target: float | None) -> Iterator[Row]:
        if options.wants(case := f"{name}, {case}"):
            _check(ours(), theirs())
            yield compare(case, ours, {"SciPy": theirs}, options.device, target)

    real = _matrix(name, options)
    for dtype in ("float64", "float32"):
        m = real.astype(dtype)
        a = sparsa.from_scipy(m)
        square = functools.partial(lambda x: _unseen(x) @ x, a)
        for row in beside(f"new A @ A, {dtype}", square, lambda m=m: m @ m, 1.0):
            result = m @ m
            row.extra["tensors' peak MB"] = peak_bytes(square, options.device) / 1e6
            row.extra["SciPy's result MB"] = sum(x.nbytes for x in (result.data, result.indices, result.indptr)) / 1e6
            yield row

    for dtype, m in (("float64", real), ("complex128", real * (1 - 2j))):
        a, x = sparsa.from_scipy(m), torch.randn(m.shape[1], dtype=getattr(torch, dtype))
        wide = torch.randn(m.shape[1], 16, dtype=x.dtype)
        yield from beside(f"row sums, {dtype}", lambda a=a: a.sum(1), lambda m=m: m.sum(1), 1.0)
        for case, y, target in (("vector", x, 1.0), ("16 columns", wide, None)):
            ours, theirs = functools.partial(a.__matmul__, y), functools.partial(m.__matmul__, y.numpy())
            yield from beside(f"A @ {case}, {dtype}", ours, theirs, target)

    a, size = sparsa.from_scipy(real), real.shape[0]
    chosen = torch.randperm(size)[: size // 2]
    for case, index in (("sorted", chosen.sort().values), ("shuffled", chosen)):
        ours, theirs = (lambda i=index: _unseen(a)[i][:, i]), (lambda i=index.numpy(): real[i][:, i])  # noqa: B008
        yield from beside(f"new A[idx][:, idx], {case}", ours, theirs, 0.67)
    eye, their_eye = sparsa.eye(size, dtype=a.dtype), scipy.sparse.eye_array(size, format="csr")
    yield from beside("new A + I", lambda: _unseen(a) + _unseen(eye), lambda: real + their_eye, 0.67)


def _new_graph_row(case: str, nodes: int, count: int) -> Row:
    edges, x, grad = (
        torch.randint(nodes, (2, count)),
        torch.randn(nodes, 64, requires_grad=True),
        torch.randn(nodes, 64),
    )

    def ours() -> tuple[Tensor, ...]:
        out = sparsa.from_edge_index(edges, shape=(nodes, nodes)) @ x
        return out.detach(), *torch.autograd.grad(out, x, grad)

    def theirs() -> tuple[Tensor, ...]:
        out = torch.zeros_like(x).index_add_(0, edges[0], x.index_select(0, edges[1]))
        return out.detach(), *torch.autograd.grad(out, x, grad)

    for pair in zip(ours(), theirs(), strict=True):
        check_product(*pair)
    return compare(case, ours, {"index_add": theirs}, x.device, 1.0)
