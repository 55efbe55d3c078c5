"""Linear layers with a sparse weight, beside the dense product and PyTorch's sparse ones."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsa
from benchmarks.harness import Call, Options, Row, compare, time_calls
from benchmarks.workloads.weights import check_product, random_weight, with_gradients

# Against dense, by block size and density.
GPU_TARGETS = {
    (128, 0.5): 1.5, (128, 0.1): 6.5, (64, 0.5): 1.2, (64, 0.1): 5.0,
    (32, 0.5): 0.9, (32, 0.1): 3.0, (16, 0.5): 0.9, (16, 0.1): 1.0,
}  # fmt: skip
GPU_SIZE = 8192
TRAINING_SHARE = 0.8
# Against the best peer.
CPU_TARGETS = {(32, 0.2): 3.5, (32, 0.1): 5.5, (1, 0.1): 2.0, (1, 0.05): 1.8}
CPU_TOKENS, CPU_SHAPE = 512, (3072, 768)


def run(options: Options) -> Iterator[Row]:
    yield from _gpu_rows(options) if options.device.type == "cuda" else _cpu_rows(options)
    yield from _pruned_rows(options)
    yield from _break_even_rows(options)


def _name(block_size: int, density: float) -> str:
    return f"linear {'unstructured' if block_size == 1 else f'block {block_size}'}, {density:.0%}"


def _dense_peers(x: Tensor, weight: Tensor) -> dict[str, Call]:
    peers: dict[str, Call] = {"dense": lambda: F.linear(x, weight)}
    if x.is_cpu and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        peers["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
    return peers


def _sparse_peers(x: Tensor, weight: Tensor, block_size: int) -> dict[str, Call]:
    """PyTorch's products, which are given whichever layout of the tokens suits them."""
    columns = x.T.contiguous()
    peers: dict[str, Call] = {}
    if block_size > 1:
        bsr = weight.to_sparse_bsr((block_size, block_size))
        peers["torch BSR"] = (lambda: F.linear(x, bsr)) if x.is_cuda else (lambda: bsr @ columns)
    if block_size == 1 or x.is_cpu:
        wide = weight.to_sparse_csr()
        csr = torch.sparse_csr_tensor(wide.crow_indices().int(), wide.col_indices().int(), wide.values(), wide.shape)
        operand = x[0] if len(x) == 1 else columns
        peers["cuSPARSE" if x.is_cuda else "torch CSR"] = lambda: csr @ operand
    return peers


def _forward(
    case: str, x: Tensor, weight: sparsa.SparseTensor, target: float | None, *, sparse_peers: bool = True
) -> Row:
    dense = weight.to_dense()
    check_product(F.linear(x, weight), F.linear(x, dense))
    peers = _dense_peers(x, dense) | (_sparse_peers(x, dense, weight.pattern.block_size) if sparse_peers else {})
    return compare(case, lambda: F.linear(x, weight), peers, x.device, target)


def _training(case: str, x: Tensor, weight: sparsa.SparseTensor, target: float | None) -> Row:
    grad = torch.randn(len(x), weight.shape[0], dtype=x.dtype, device=x.device)
    ours, dense = (with_gradients(F.linear, (x, w), grad) for w in (weight, weight.to_dense()))
    (grad_x, grad_weight), (expected_x, expected_weight) = ours(), dense()
    check_product(grad_x, expected_x)
    check_product(grad_weight.values(), weight.pattern.sample(expected_weight).values())
    return compare(case, ours, {"dense": dense}, x.device, target)


def _gpu_rows(options: Options) -> Iterator[Row]:
    device, dtype = options.device, torch.bfloat16
    for (block_size, density), target in GPU_TARGETS.items():
        name = _name(block_size, density)
        training, few = f"{name}, f+b", f"{name}, 16 tokens"
        if not any(map(options.wants, (name, training, few))):
            continue
        weight = random_weight((GPU_SIZE, GPU_SIZE), block_size, density, dtype, device)
        x = torch.randn(GPU_SIZE, GPU_SIZE, dtype=dtype, device=device)
        if options.wants(name):
            row = _forward(name, x, weight, target)
            row.extra["torch BSR ms"] = row.peers.pop("torch BSR")  # The targets are set against dense.
            yield row
        if options.wants(training):
            yield _training(training, x, weight, round(TRAINING_SHARE * target, 2))
        if density == 0.1 and options.wants(few):
            yield _forward(few, x[:16], weight, 3.0 if block_size >= 32 else None, sparse_peers=False)


def _cpu_rows(options: Options) -> Iterator[Row]:
    for (block_size, density), target in CPU_TARGETS.items():
        name = _name(block_size, density)
        weight = random_weight(CPU_SHAPE, block_size, density, torch.float32, options.device)
        x = torch.randn(CPU_TOKENS, CPU_SHAPE[1])
        if options.wants(name):
            yield _forward(name, x, weight, target)
        if options.wants(case := f"{name}, f+b"):
            yield _training(case, x, weight, None)
        if options.wants(case := f"{name}, 1 token"):
            yield _forward(case, x[:1], weight, 1.0)
    if options.wants(case := f"{_name(32, 0.1)}, 400 x 1024 -> 2560"):
        weight = random_weight((2560, 1024), 32, 0.1, torch.float32, options.device)
        yield _forward(case, torch.randn(400, 1024), weight, 5.0, sparse_peers=False)


def _pruned_rows(options: Options) -> Iterator[Row]:
    """Patterns of real pruned networks, from the Deep Learning Matrix Collection."""
    on_gpu = options.device.type == "cuda"
    for path in sorted(options.data.glob("dlmc/*.smtx*")) if options.data else ():
        for dtype in (torch.float32, torch.bfloat16) if on_gpu else (torch.float32,):
            case = f"dlmc {path.name.split('.smtx')[0]}, {str(dtype).removeprefix('torch.')}"
            if options.wants(case):
                pattern = sparsa.io.read(path).pattern
                weight = pattern.sample(torch.randn(pattern.shape, dtype=dtype, device=options.device))
                x = torch.randn(GPU_SIZE if on_gpu else CPU_TOKENS, pattern.shape[1], dtype=dtype, device=weight.device)
                yield _forward(case, x, weight, None)


def _break_even_rows(options: Options) -> Iterator[Row]:
    """The density below which a sparse weight is quicker than a dense one."""
    device, on_gpu = options.device, options.device.type == "cuda"
    tokens, shape = (4096, (4096, 4096)) if on_gpu else (CPU_TOKENS, CPU_SHAPE)
    for dtype in (torch.bfloat16, torch.float32) if on_gpu else (torch.float32,):
        for block_size in (1, 4, 8, 16, 32, 64, 128):
            case = f"break-even block {block_size}, {str(dtype).removeprefix('torch.')}"
            if not options.wants(case):
                continue
            x = torch.randn(tokens, shape[1], dtype=dtype, device=device)
            peers = _dense_peers(x, torch.randn(shape, dtype=dtype, device=device))

            def is_quicker(density: float, x: Tensor = x, size: int = block_size, peers: dict = peers) -> bool:
                weight = random_weight(shape, size, density, x.dtype, device)
                check_product(F.linear(x, weight), F.linear(x, weight.to_dense()))
                times = time_calls({"sparsa": lambda: F.linear(x, weight), **peers}, device, cpu_budget_s=0.15)
                return times.pop("sparsa") < min(times.values())

            yield Row(case, 100 * _greatest_density(is_quicker), unit="%")


def _greatest_density(is_quicker: Callable[[float], bool]) -> float:
    """The greatest density that was seen to win, by bisection to within a tenth of itself; 0 if none did."""
    low, high, won = 1 / 400, 1.0, 0.0
    for _ in range(6):
        middle = math.sqrt(low * high)
        low, high, won = (middle, high, middle) if is_quicker(middle) else (low, middle, won)
    return won
