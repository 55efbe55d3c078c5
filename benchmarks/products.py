"""Sparse @ dense on graphs, on unstructured matrices and on blocks."""

import importlib.util
from collections.abc import Iterator

import torch
from torch import Tensor

import sparsa
from benchmarks.harness import Call, Options, Row, compare, time_calls
from benchmarks.workloads.blocks import STANDARD_BLOCK_SIZE, STANDARD_INNER_SIZE, standard_layout
from benchmarks.workloads.graphs import Graph, power_law_graph, standard_graph
from benchmarks.workloads.weights import check_product, random_weight, with_gradients


def run(options: Options) -> Iterator[Row]:
    yield from _graph_rows(options)
    if options.device.type == "cuda":
        yield from _unstructured_rows(options)
        if options.wants(case := "blocks, sparse @ dense"):
            yield _block_row(case, options.device)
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
    if not any(map(options.wants, (forward, training, vector, *reductions))):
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
    for case, reduce in reductions.items():
        ours, other = (lambda a=a, reduce=reduce: torch.sparse.mm(a, x, reduce) for a in (sparse, theirs))
        yield from beside(case, ours, other, None)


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


def _block_row(case: str, device: torch.device) -> Row:
    size, layout = STANDARD_BLOCK_SIZE, standard_layout(device)
    values = torch.randn(int(layout.sum()), size, size, dtype=torch.bfloat16, device=device)
    sparse = sparsa.BlockSparseTensor(values, layout)
    x = torch.randn(*sparse.shape[:-1], STANDARD_INNER_SIZE, dtype=values.dtype, device=device)
    dense = sparse.to_dense()
    check_product(sparse @ x, dense @ x)
    peers: dict[str, Call] = {"dense": lambda: dense @ x}
    if importlib.util.find_spec("blksprs") is None:
        return compare(case, lambda: sparse @ x, peers, device)

    import blksprs

    blksprs.utils.disable_validation()
    full, cache = layout.new_ones((*layout.shape[:2], 1)), {}
    peers["blksprs"] = lambda: blksprs.ops.matmul(values, layout, x.view(-1, size, size), full, full, size, cache)
    check_product(peers["blksprs"]().as_subclass(Tensor).view(x.shape), dense @ x)
    return compare(case, lambda: sparse @ x, peers, device, 3.0)


def _growth_row(case: str, device: torch.device) -> Row:
    """Forward and backward to both operands, as the ratio between a graph and one a tenth of its size."""
    nodes, edges, features = (1_000_000, 16_000_000, 128) if device.type == "cuda" else (200_000, 2_000_000, 64)
    calls, peaks = {}, {}
    for name, divisor in (("small", 10), ("large", 1)):
        graph = power_law_graph(nodes // divisor, edges // divisor, device)
        sparse, x = _operands(graph, features)
        check_product(sparse @ x, graph.to_torch(sparse.values()) @ x)
        calls[name] = with_gradients(torch.matmul, (sparse, x), torch.randn_like(x))
        peaks[name] = _peak_bytes(calls[name], device)
    times = time_calls(calls, device)
    extra = {"memory": peaks["large"] / peaks["small"], "large ms": times["large"], "large MB": peaks["large"] / 1e6}
    return Row(case, times["large"] / times["small"], unit="x", extra=extra)


def _peak_bytes(call: Call, device: torch.device) -> int:
    """The most that a first call allocates, derived tables included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
