"""The host's time for a call on a GPU."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sparsa
from benchmarks.harness import Call, Options, Row, host_time_us
from benchmarks.workloads.weights import check_product
from sparsa import masks

_STEPS = 200


def _tokens(length: int, heads: int, size: int, device: torch.device) -> Tensor:
    return torch.randn(1, length, heads, size, dtype=torch.bfloat16, device=device).transpose(1, 2)


def _each_once(calls: list[Call]) -> Call:
    remaining = iter(calls)
    return lambda: next(remaining)()


def _new_lengths(case: str, device: torch.device, size: int) -> Row:
    """Each call has a length and a mask that none had before. They are built ahead, and not timed."""
    whole = _tokens(4096, 16, size, device)
    inputs = [whole[:, :, : 3000 + step] for step in range(_STEPS + 2)]
    windows = [masks.sliding_window(x.shape[2], 255, device=device) for x in inputs]
    ours = _each_once(
        [partial(F.scaled_dot_product_attention, x, x, x, mask) for x, mask in zip(inputs, windows, strict=True)]
    )
    flash = _each_once([partial(F.scaled_dot_product_attention, x, x, x, is_causal=True) for x in inputs])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        row = Row(case, host_time_us(ours, _STEPS), {"FlashAttention-2": host_time_us(flash, _STEPS)}, unit="us")
    check_product(ours(), F.scaled_dot_product_attention(*[inputs[-1]] * 3, windows[-1].to_dense()))
    row.extra["target us"] = 30
    return row


def _linear(case: str, device: torch.device, trains: bool, block_size: int = 64) -> Row:
    dense = torch.nn.Linear(768, 3072, device=device, dtype=torch.bfloat16)
    sparse = sparsa.nn.SparseLinear.from_dense(dense, 0.9, block_size)
    dense.weight.data = sparse.weight.detach().to_dense()
    x = torch.randn(4, 256, 768, device=device, dtype=torch.bfloat16, requires_grad=trains)
    grad = torch.randn(4, 256, 3072, device=device, dtype=torch.bfloat16)

    def call(layer: torch.nn.Module) -> Call:
        leaves = x, *layer.parameters()
        return (lambda: torch.autograd.grad(layer(x), leaves, grad)[0]) if trains else lambda: layer(x)

    with torch.set_grad_enabled(trains):
        check_product(call(sparse)(), call(dense)())
        rounds = [[host_time_us(call(layer), _STEPS) for layer in (sparse, dense)] for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return Row(case, ours, {"nn.Linear": theirs}, round(1 / 1.3, 2), "us")


def run(options: Options) -> Iterator[Row]:
    cases: dict[str, Callable[..., Row]] = {
        f"attention, a new length, head size {size}": partial(_new_lengths, size=size) for size in (128, 32)
    }
    for size, trains in itertools.product((64, 1), (False, True)):
        cases[f"linear, block {size}, {'f+b' if trains else 'forward'}"] = partial(
            _linear, trains=trains, block_size=size
        )
    for case, measure in cases.items():
        if options.device.type == "cuda" and options.wants(case):
            yield measure(case, options.device)
