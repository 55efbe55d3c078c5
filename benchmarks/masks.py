"""Building masks until they are ready."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

import sparsa
from benchmarks.harness import Options, Row
from sparsa import masks


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def _step(length: int, heads: int, size: int, device: torch.device) -> Callable[[sparsa.Mask], object]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    q = torch.randn(1, heads, length, size, dtype=dtype, device=device, requires_grad=True)
    return lambda mask: torch.autograd.grad(sparsa.attention(q, q, q, mask), q, q)


def _new_documents(case: str, device: torch.device) -> Row:
    """What a step with a new mask takes beyond the same step again. One head, so that no kernel hides the host."""
    step, extra = _step(32768, 1, 128, device), []
    for _ in range(31):
        ends = (torch.randn(200) + 6.5).exp().clamp(16, 8192).long().cumsum(0).clamp(max=32768)
        lengths, built = ends.unique().diff(prepend=ends.new_zeros(1)).tolist(), []

        def first(lengths: list[int] = lengths, built: list = built) -> None:
            built.append(masks.documents(lengths, causal=True, device=device))
            step(built[0])

        with torch.autograd.set_multithreading_enabled(False):
            extra.append(_seconds(first, device) - _seconds(lambda built=built: step(built[0]), device))
    return Row(case, statistics.median(extra[1:]) * 1e3, extra={"target ms": 0.5})


def _million(case: str, device: torch.device) -> Row:
    length, built = 2**20, []
    step = _step(length, 1, 128, device)
    step(masks.sliding_window(length, 1, device=device))
    before = torch.cuda.memory_allocated()

    def first() -> None:
        built.append(masks.causal(length, device=device) & masks.sliding_window(length, 4096, device=device))
        step(built[0])

    seconds = _seconds(first, device) - _seconds(lambda: step(built[0]), device)
    megabytes = (torch.cuda.memory_allocated() - before + built[0].nbytes) / 1e6
    return Row(case, seconds, unit="s", extra={"target s": 1, "MB": megabytes, "target MB": 10})


def run(options: Options) -> Iterator[Row]:
    if options.device.type != "cuda":
        return
    if options.wants(case := "a new documents mask"):
        yield _new_documents(case, options.device)
    if options.wants(case := "a window over 1,048,576 tokens"):
        yield _million(case, options.device)
