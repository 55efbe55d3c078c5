"""Products and softmax on graphs, on unstructured matrices, and as the steps of attention."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sparsa
from benchmarks.harness import Call, Options, Row, compare, peak_bytes, time_calls
from benchmarks.workloads.blocks import random_layout
from benchmarks.workloads.graphs import Graph, power_law_graph, standard_graph
from benchmarks.workloads.weights import check_product, random_weight, with_gradients


def run(options: Options) -> Iterator[Row]:
    yield from _graph_rows(options)
    if options.device.type == "cuda":
        yield from _wide_rows(options)
        yield from _unstructured_rows(options)
        yield from _chain_rows(options)
    if options.wants(case := "graph, ten times the entries"):
        yield _growth_row(case, options.device)


def _operands(graph: Graph, features: int) -> tuple[sparsa.SparseTensor, Tensor]:
    device = graph.row_offsets.device
    values = torch.randn(graph.edges, device=device)
    sparse = sparsa.SparseCSRTensor(graph.row_offsets, graph.column_indices, values, graph.shape)
    return sparse, torch.randn(graph.nodes, features, device=device)


def _graph_rows(options: Options) -> Iterator[Row]:
    device, on_gpu = options.device, options.device.type == "cuda"
    forward, training, vector = "graph, sparse @ dense", "graph, f+b to the dense operand", "graph, sparse @ vector"
    reductions = {f"graph, reduce={reduce}": reduce for reduce in ("mean", "amax") if not on_gpu}
    sampled, softmax = "graph, sampled product", "graph, softmax"
    if not any(map(options.wants, (forward, training, vector, sampled, softmax, *reductions))):
        return
    graph, features = standard_graph(device)
    sparse, x = _operands(graph, features)
    theirs, peer = graph.to_torch(sparse.values()), "cuSPARSE" if on_gpu else "torch CSR"

    def beside(case: str, ours: Call, other: Call, target: float | None) -> Iterator[Row]:
        if options.wants(case):
            check_product(ours(), other())
            yield compare(case, ours, {peer: other}, device, target)

    yield from beside(forward, lambda: sparse @ x, lambda: theirs @ x, 1.0 if on_gpu else 2.0)
    grad, column = torch.randn_like(x), x[:, 0].contiguous()
    ours, other = (with_gradients(a.matmul, (x,), grad) for a in (sparse, theirs))
    yield from beside(training, lambda: ours()[0], lambda: other()[0], 2.3 if on_gpu else None)
    yield from beside(vector, lambda: sparse @ column, lambda: theirs @ column, None)
    y, coo = torch.randn_like(x), theirs.to_sparse_coo()
    yield from beside(
        sampled,
        lambda: sparsa.masked_matmul(x, y.T, sparse.pattern).values(),
        lambda: torch.sparse.sampled_addmm(theirs, x, y.T, beta=0).values(),
        4.5 if on_gpu else 2.5,
    )
    peer = "torch COO"
    yield from beside(
        softmax,
        lambda: sparse.softmax(-1).values(),
        lambda: torch.sparse.softmax(coo, 1).values(),
        100 if on_gpu else 4,
    )
    peer = "torch CSR"
    for case, reduce in reductions.items():
        ours, other = (lambda a=a, reduce=reduce: torch.sparse.mm(a, x, reduce) for a in (sparse, theirs))
        yield from beside(case, ours, other, None)


def _wide_rows(options: Options) -> Iterator[Row]:
    for dtype, features in itertools.product((torch.float64, torch.complex128), ((), (32,))):
        if options.wants(case := f"graph, {str(dtype)[6:]} @ {'32 columns' if features else 'vector'}"):
            graph, like = standard_graph(options.device)[0], {"dtype": dtype, "device": options.device}
            theirs, x = graph.to_torch(torch.randn(graph.edges, **like)), torch.randn(graph.nodes, *features, **like)
            ours, other = (partial(torch.matmul, a, x) for a in (sparsa.from_torch(theirs), theirs))
            torch.testing.assert_close(ours(), other())
            yield compare(case, ours, {"cuSPARSE": other}, options.device)
    if options.wants(case := "graph, a new A @ A"):
        graph = power_law_graph(100_000, 400_000, options.device)
        theirs = graph.to_torch(torch.randn(graph.edges, device=options.device))

        def squared() -> Tensor:
            return ((a := sparsa.from_torch(theirs)) @ a).values()

        check_product(squared(), (theirs @ theirs).values())
        yield compare(case, squared, {"cuSPARSE": lambda: theirs @ theirs}, options.device)


def _unstructured_rows(options: Options) -> Iterator[Row]:
    for dtype, target in ((torch.float32, 1.5), (torch.bfloat16, 0.7)):
        if options.wants(case := f"4096 x 4096, 10%, {str(dtype).removeprefix('torch.')}"):
            yield _unstructured_row(case, dtype, options.device, target)


def _unstructured_row(case: str, dtype: torch.dtype, device: torch.device, target: float) -> Row:
    sparse = random_weight((4096, 4096), 1, 0.1, dtype, device)
    dense, x = sparse.to_dense(), torch.randn(4096, 2048, dtype=dtype, device=device)
    theirs = Graph(sparse.pattern.row_offsets, sparse.pattern.column_indices, 4096).to_torch(sparse.values())
    check_product(sparse @ x, dense @ x)
    row = compare(
        case, lambda: sparse @ x, {"dense": lambda: dense @ x, "cuSPARSE": lambda: theirs @ x}, device, target
    )
    row.extra["against cuSPARSE"] = row.peers["cuSPARSE"] / row.ours
    return row


def _chain_rows(options: Options) -> Iterator[Row]:
    for density in (0.5, 0.1):
        for dtype in (torch.float16, torch.float32):
            if options.wants(case := f"chain, {density:.0%}, {str(dtype).removeprefix('torch.')}"):
                yield _chain_row(case, density, dtype, options.device)
                torch.cuda.empty_cache()


def _chain_row(case: str, density: float, dtype: torch.dtype, device: torch.device) -> Row:
    """Step by step, forward and backward: batch 8, 8 heads, 4096 tokens, head size 32, 32-blocks."""
    pattern = sparsa.Pattern.from_layout(random_layout((8, 128, 128), density, device, diagonal=True), 32)
    *inputs, grad = (torch.randn(8, 8, 4096, 32, dtype=dtype, device=device) for _ in range(4))
    call = with_gradients(
        lambda q, k, v: (sparsa.masked_matmul(q, k.mT, pattern) * 32**-0.5).softmax(-1) @ v, inputs, grad
    )

    def reference() -> Any:
        with sparsa.backend("reference"):
            return call()

    for pair in zip(call(), reference(), strict=True):
        check_product(*pair)
    return compare(case, call, {"reference back end": reference}, device, 3)


def _graph_chain(sparse: sparsa.SparseTensor, x: Tensor) -> Tensor:
    return sparsa.masked_matmul(x, x.T, sparse).softmax(-1) @ x


def _growth_row(case: str, device: torch.device) -> Row:
    """Sampled product, softmax and product, forward and backward, over the same for a tenth of the graph."""
    nodes, edges, features = (1_000_000, 16_000_000, 128) if device.type == "cuda" else (200_000, 2_000_000, 64)
    calls, peaks = {}, {}
    for name, divisor in (("small", 10), ("large", 1)):
        graph = power_law_graph(nodes // divisor, edges // divisor, device)
        sparse, x = _operands(graph, features)
        check_product(sparse @ x, graph.to_torch(sparse.values()) @ x)
        calls[name] = with_gradients(_graph_chain, (sparse, x), torch.randn_like(x))
        peaks[name] = peak_bytes(calls[name], device)
    times = time_calls(calls, device)
    extra = {"memory": peaks["large"] / peaks["small"], "large ms": times["large"], "large MB": peaks["large"] / 1e6}
    return Row(case, times["large"] / times["small"], unit="x", extra=extra)
