"""Batched eig with eigenvectors, in microseconds per matrix, beside PyTorch's solver."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import sparsa
from benchmarks.harness import Options, Row, gpu_time_ms, time_calls

# Size: (batch, target in float32, target in complex128).
_GPU_CASES = {
    4: (100_000, 100_000, 20_000),
    8: (100_000, 20_000, 3000),
    16: (10_000, 4000, 700),
    32: (10_000, 1000, 150),
    64: (10_000, 300, 40),
    128: (1000, 60, 15),
}
_CPU_CASES = {4: (10_000, 6), 8: (10_000, 4), 16: (10_000, 3), 32: (1000, 2), 64: (200, 1.8)}


def companions(count: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrices = torch.diag(torch.ones(n - 1, dtype=dtype, device=device), -1).repeat(count, 1, 1)
    matrices[:, 0] = torch.randn(count, n, dtype=dtype, device=device)
    return matrices


def worst_residual(matrices: Tensor) -> float:
    """`|A V - V diag(w)| / (|A| n eps)` over the whole batch."""
    values, vectors = sparsa.linalg.eig(matrices)
    error = matrices.cdouble() @ vectors.cdouble() - vectors.cdouble() * values[:, None]
    norms = [x.abs().sum(-2).amax(-1) for x in (error, matrices)]
    worst = (norms[0] / norms[1]).max().item() / (matrices.shape[-1] * torch.finfo(matrices.dtype).eps)
    if not worst < 20:
        raise AssertionError(f"the residual is {worst}")
    return worst


def _best_us(call: Callable[[], object], count: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6 / count

    return min(once() for _ in range(3))


def lapack_on_all_cores_us(matrices: Tensor) -> float:
    """PyTorch loops over a batch on one core, so each core gets a slice, with LAPACK's own threads off."""
    cores, n = torch.get_num_threads(), matrices.shape[-1]
    sample = matrices[: cores * max(2, 32_768 // n**2)].cpu()
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return _best_us(lambda: list(pool.map(torch.linalg.eig, sample.chunk(cores))), len(sample))
    finally:
        torch.set_num_threads(cores)


def _row(case: str, matrices: Tensor, target: float | None) -> Row:
    count, n, _ = matrices.shape
    residual = worst_residual(matrices)
    if matrices.is_cuda:
        ours = gpu_time_ms(lambda: sparsa.linalg.eig(matrices)) * 1e3 / count
        sample = matrices[: max(2, 128 // n)]  # PyTorch solves one matrix at a time, so a slice has the same rate.
        peer = _best_us(lambda: torch.linalg.eig(sample)[0].cpu(), len(sample))
    else:
        calls = {"ours": lambda: sparsa.linalg.eig(matrices), "peer": lambda: torch.linalg.eig(matrices)}
        ours, peer = (ms * 1e3 / count for ms in time_calls(calls, matrices.device).values())
    lapack = lapack_on_all_cores_us(matrices)
    extra = {f"LAPACK on {torch.get_num_threads()} cores": lapack, "against it": f"{lapack / ours:.3g}x"}
    return Row(case, ours, {"torch.linalg.eig": peer}, target, "us", {**extra, "residual": residual})


def run(options: Options) -> Iterator[Row]:
    device = options.device
    dtypes = (torch.float32, torch.complex128) if device.type == "cuda" else (torch.float32,)
    for position, dtype in enumerate(dtypes):
        name = str(dtype).removeprefix("torch.")
        for n, (count, *targets) in (_GPU_CASES if device.type == "cuda" else _CPU_CASES).items():
            if options.wants(case := f"eig {count} x {n} {name}"):
                yield _row(case, torch.randn(count, n, n, dtype=dtype, device=device), targets[position])
        if options.wants(case := f"eig 2048 x 71 companion {name}"):
            yield _row(case, companions(2048, 71, dtype, device), None)
