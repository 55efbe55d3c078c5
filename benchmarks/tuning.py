"""Tuned choices beside the rules', on shapes outside the other suites. It uses a cache of its own."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

import sparsa
from benchmarks.harness import Call, Options, Row, time_calls
from benchmarks.workloads.attention import Documents, RandomBlocks, Window, Workload
from benchmarks.workloads.weights import check_product, random_weight, with_gradients
from sparsa.runtime.tuning import choices, tuner


def _attention(work: Workload, backward: bool, device: torch.device) -> Call:
    attend, inputs = partial(sparsa.attention, mask=work.mask(device)), work.inputs(device)
    both = with_gradients(attend, inputs, torch.randn_like(inputs[0]))
    return (lambda: both()[0]) if backward else partial(attend, *inputs)


def _product(kind: str, shape: tuple[int, int], size: int, density: float, tokens: int, device: torch.device) -> Call:
    dtype = torch.float32 if size == 1 else torch.bfloat16
    weight = random_weight(shape, size, density, dtype, device)
    x, y = (torch.randn(tokens, width, dtype=dtype, device=device) for width in shape[::-1])
    if kind == "sampled":
        return lambda: sparsa.masked_matmul(y.T, x, weight.pattern).values()
    return partial(F.linear, x, weight) if kind == "linear" else partial(torch.matmul, weight, x.T.contiguous())


SHAPES: dict[str, Callable[[torch.device], Call]] = {
    "causal 6000, head 64": partial(_attention, Workload(2, 12, 6000, 64, Window()), False),
    "window 2000, head 64": partial(_attention, Workload(1, 12, 20000, 64, Window(2000)), False),
    "window 100, head 128": partial(_attention, Workload(4, 8, 9000, 128, Window(100)), False),
    "window 700, head 96": partial(_attention, Workload(2, 8, 7000, 96, Window(700)), False),
    "window 3000, head 256": partial(_attention, Workload(1, 8, 12000, 256, Window(3000)), False),
    "documents, head 64": partial(_attention, Workload(1, 24, 20000, 64, Documents.log_normal(20000)), False),
    "25% of 32-blocks, head 128": partial(_attention, Workload(2, 8, 6144, 128, RandomBlocks(32, 0.25)), False),
    "decoding, head 64": partial(
        _attention, Workload(16, 16, 24576, 64, RandomBlocks(64, 0.2), group=8, decoding=True), False
    ),
    "window 512, head 128, f+b": partial(_attention, Workload(4, 16, 12000, 128, Window(512)), True),
    "20% of 64-blocks, head 64, f+b": partial(_attention, Workload(4, 16, 10240, 64, RandomBlocks(64, 0.2)), True),
    "linear, 64-blocks at 25%": partial(_product, "linear", (3072, 1536), 64, 0.25, 6000),
    "linear, 128-blocks at 30%": partial(_product, "linear", (5120, 2048), 128, 0.3, 1000),
    "linear, 32-blocks at 20%": partial(_product, "linear", (4096, 1024), 32, 0.2, 3000),
    "linear, 16-blocks at 5%": partial(_product, "linear", (2048, 6144), 16, 0.05, 5000),
    "linear, 64-blocks, 100 tokens": partial(_product, "linear", (11008, 4096), 64, 0.3, 100),
    "product, 8-blocks at 2%": partial(_product, "product", (8000, 8000), 8, 0.02, 320),
    "product, CSR at 1%": partial(_product, "product", (12000, 9000), 1, 0.01, 96),
    "sampled, 64-blocks at 20%": partial(_product, "sampled", (3072, 768), 64, 0.2, 12000),
    "sampled, 32-blocks at 5%": partial(_product, "sampled", (6144, 6144), 32, 0.05, 192),
    "sampled, CSR at 0.5%": partial(_product, "sampled", (10000, 10000), 1, 0.005, 48),
}


@contextlib.contextmanager
def _empty_store() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SPARSA_CACHE_DIR=folder):
        tuner.state.cache_clear()
        try:
            yield
        finally:
            tuner.state.cache_clear()


def _row(case: str, call: Call, device: torch.device) -> Row:
    with _empty_store():
        expected, rule = call(), time_calls({"rule": call}, device)
        with sparsa.tune(progress=False):
            check_product(call(), expected)
        winners = "; ".join(choice.winner for choice in choices.stored())
        return Row(case, time_calls({"tuned": call}, device)["tuned"], rule, 0.97, extra={"winner": winners})


def run(options: Options) -> Iterator[Row]:
    for name, build in SHAPES.items() if options.device.type == "cuda" else ():
        if options.wants(case := f"tuned {name}"):
            yield _row(case, build(options.device), options.device)
