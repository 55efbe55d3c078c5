"""Score functions beside compiled FlexAttention, their first calls, and the cost of a new closure."""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import sparsa
from benchmarks.harness import Options, Row, compare, time_calls
from sparsa import masks

HEADS, SIZE, WINDOW = 16, 128, 2048
# A function's maker, the shape of what it learns, and the targets: forward, and forward plus backward.
CASES = {
    "positions": (lambda _: lambda s, b, h, i, j: s * (1 + h / 16) - 0.001 * (i - j), None, 1.5, 1.4),
    "gate": (lambda gate: lambda s, b, h, i, j: s - gate[h, j], lambda length: (HEADS, length), 1.5, 1.5),
    "table": (
        lambda table: lambda s, b, h, i, j: s + table[h, ((i - j) // 8).clamp(0, 255)],
        lambda _: (HEADS, 256),
        3.0,
        None,
    ),
}


def _inputs(length: int, device: torch.device, heads: int = HEADS) -> list[Tensor]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return [torch.randn(1, length, heads, SIZE, dtype=dtype, device=device).transpose(1, 2) for _ in range(4)]


def _check(make: Callable, leaves: list[Tensor], grad: Tensor, found: list[Tensor], window: int) -> None:
    """The last head's results, against dense float32."""
    q, k, v = (x[0, -1].detach().float().requires_grad_() for x in leaves[:3])
    learned, places = [x.detach().requires_grad_() for x in leaves[3:]], torch.arange(len(q), device=q.device)
    fn, strips = make(*learned or [None]), []
    for top in range(0, len(q), 512):
        rows, keys = slice(top, top + 512), slice(max(top - window, 0), top + 512)
        i, j = places[rows, None], places[keys]
        scores = fn(q[rows] @ k[keys].T * SIZE**-0.5, 0, HEADS - 1, i, j)
        strips.append(scores.masked_fill((j > i) | (i - j >= window), -torch.inf).softmax(-1) @ v[keys])
    out = torch.cat(strips)
    expected = [out, *torch.autograd.grad(out, [q, k, v, *learned], grad[0, -1].float())]
    for number, (ours, exact) in enumerate(zip(found, expected, strict=False)):
        ours, exact = (ours[0, -1], exact) if number < 4 else (ours[-1], exact[-1])
        error = ((ours - exact).norm() / exact.norm()).item()
        assert error < (2e-2 if grad.element_size() == 2 else 1e-4), f"result {number} is off by {error:.3g}"


def _rows(name: str, options: Options) -> Iterator[Row]:
    device, (make, shape, *targets) = options.device, CASES[name]
    length, window = (256, 64) if options.toy else (15360 if device.type == "cuda" else 4096, WINDOW)
    *inputs, grad = _inputs(length, device)
    learned = [] if shape is None else [torch.randn(shape(length), device=device)]
    leaves = [x.detach().requires_grad_() for x in (*inputs, *learned)]
    mask = masks.sliding_window(length, window - 1, 0, device=device)
    blocks = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < window), None, None, length, length, device)
    torch.compiler.reset()
    flex = torch.compile(flex_attention, dynamic=False)

    def call(attend: Callable, backward: bool) -> Callable[[], list[Tensor]]:
        tensors = leaves if backward else [*inputs, *learned]
        fn = make(*tensors[3:] or [None])

        def run() -> list[Tensor]:
            out = attend(*tensors[:3], fn)
            return [out, *torch.autograd.grad(out, tensors, grad, allow_unused=True)] if backward else [out]

        return run

    for backward, target in zip((False, True), targets, strict=True):
        if not options.wants(case := f"score {name}{' f+b' * backward}"):
            continue
        ours = call(lambda q, k, v, fn: sparsa.attention(q, k, v, mask, score_mod=fn), backward)
        _check(make, leaves, grad, ours(), window)
        peers, notes = {}, {}
        if not options.toy and (device.type == "cuda" or not backward):  # FlexAttention has no gradients on a CPU.
            peers["Flex"] = call(lambda q, k, v, fn: flex(q, k, v, fn, blocks), backward)
            try:
                peers["Flex"]()
            except Exception as error:
                peers, notes = {}, {"Flex": f"fails ({type(error).__name__})"}
        row = compare(case, ours, peers, device, target if device.type == "cuda" or name == "positions" else None)
        plain = time_calls({"plain": call(lambda q, k, v, _: sparsa.attention(q, k, v, mask), backward)}, device)
        row.extra |= {"times the plain call": row.ours / plain["plain"], **notes}
        yield row


def _built_in(name: str, options: Options) -> Iterator[Row]:
    """A built-in term on the best kernels, beside the portable ones."""
    device, length = options.device, 4096
    *inputs, grad = _inputs(length, device)
    inputs = [x.requires_grad_() for x in inputs]
    bias, slopes = torch.randn(HEADS, length, length, dtype=grad.dtype, device=device), torch.rand(HEADS, device=device)
    term = {"softcap": 30.0, "alibi_slopes": slopes / 8, "bias": bias}[name]

    def run(backend: str | None, backward: bool) -> list[Tensor]:
        with sparsa.backend(backend) if backend else contextlib.nullcontext(), torch.set_grad_enabled(backward):
            out = sparsa.attention(*inputs, "causal", **{name: term})
            return [out, *torch.autograd.grad(out, inputs, grad)] if backward else [out]

    for ours, exact in zip(run(None, True), run("reference", True), strict=True):
        assert (ours.float() - exact).norm() < 2e-2 * exact.float().norm()
    for backward in False, True:
        ours, portable = (functools.partial(run, backend, backward) for backend in (None, "triton"))
        yield compare(f"score {name}{' f+b' * backward}", ours, {"portable": portable}, device)


def _first_call(device_name: str) -> None:
    """Prints the seconds of a function's first forward call, in a process that has run plain attention."""
    q = _inputs(1024, device := torch.device(device_name))[0]
    sparsa.attention(q, q, q, "causal").cpu()
    gate, start = torch.zeros(HEADS, 1024, device=device), time.perf_counter()
    sparsa.attention(q, q, q, "causal", score_mod=lambda s, b, h, i, j: s.tanh() * gate[h, j] + (i - j) % 5).cpu()
    print(time.perf_counter() - start)


def _first_calls(device: torch.device) -> Iterator[Row]:
    code = f"from benchmarks.scores import _first_call; _first_call({str(device)!r})"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"SPARSA_CACHE_DIR": f"{folder}/sparsa", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for case, target in ("score, first call", 5), ("score, first call in a later process", 1):
            seconds = float(subprocess.check_output([sys.executable, "-c", code], env=environment))
            yield Row(case, seconds, unit="s", extra={"target s": target})


def _fresh_closure(name: str, device: torch.device) -> Row:
    """The host's time beyond that of a call with a soft cap, which has no function to trace."""
    make, shape = CASES[name][:2]
    q = _inputs(128, device)[0] if device.type == "cuda" else torch.randn(1, HEADS, 2, 8)
    table = None if shape is None else torch.randn(shape(128), device=device)
    extra = []
    for _ in range(300):
        start = time.perf_counter()
        sparsa.attention(q, q, q, softcap=30.0)
        middle = time.perf_counter()
        sparsa.attention(q, q, q, score_mod=make(table))
        extra.append(time.perf_counter() - 2 * middle + start)
    return Row(f"score {name}, fresh closure", statistics.median(extra) * 1e6, unit="us", extra={"target us": 50})


def run(options: Options) -> Iterator[Row]:
    for name in CASES:
        if options.wants(f"score {name}") or options.wants(f"score {name} f+b"):
            yield from _rows(name, options)
    for name in ("softcap", "alibi_slopes", "bias") if options.device.type == "cuda" else ():
        if options.wants(f"score {name}"):
            yield from _built_in(name, options)
    for name in CASES:
        if options.wants(f"score {name}, fresh closure"):
            yield _fresh_closure(name, options.device)
    if options.wants("score, first call") and not options.toy:
        yield from _first_calls(options.device)
